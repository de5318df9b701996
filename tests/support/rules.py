"""A second algorithm, written as a user of the scheduler would, which needs all three phases."""

import torch

from shardwise.kernels.master import join_master, split_master
from shardwise.optim.base import Optimizer
from shardwise.schedule.rule import Rule


class ColumnMomentumRule(Rule):
    state = {"momentum": torch.float32}  # noqa: RUF012

    def check(self, options):
        assert options["lr"] >= 0

    def measure(self, grad, update):
        return grad.double().square().sum(dim=0)

    def apply(self, chunk):
        for weight, extension, grad, momentum, update in zip(
            *(chunk.weights, chunk.extensions, chunk.grads, chunk.state["momentum"], chunk.updates),
            strict=True,
        ):
            if update.guard is not None and not update.guard.isfinite():
                continue
            norms = update.sums.sqrt().float() * chunk.grad_scale
            momentum.mul_(0.9).add_(grad.float() * chunk.grad_scale / (norms + 0.1))
            master = join_master(weight, extension) - update.options["lr"] * momentum
            new_weight, new_extension = split_master(master, weight.dtype)
            weight.copy_(new_weight)
            if extension is not None:
                extension.copy_(new_extension)


class ColumnMomentum(Optimizer):
    """Momentum on gradients whose columns are divided by their norms over the logical tensor."""

    def __init__(self, params, lr, **common):
        super().__init__(params, ColumnMomentumRule(), {"lr": lr}, **common)
