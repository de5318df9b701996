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
        for rows in chunk:
            update = rows.update
            if update.guard is not None and not update.guard.isfinite():
                continue
            norms = update.sums.sqrt().float() * update.grad_scale
            momentum = rows.state["momentum"]
            momentum.mul_(0.9).add_(rows.grad.float() * update.grad_scale / (norms + 0.1))
            master = join_master(rows.weight, rows.extension) - update.options["lr"] * momentum
            weight, extension = split_master(master, rows.weight.dtype)
            rows.weight.copy_(weight)
            if extension is not None:
                rows.extension.copy_(extension)


class ColumnMomentum(Optimizer):
    """Momentum on gradients whose columns are divided by their norms over the logical tensor."""

    def __init__(self, params, lr, **common):
        super().__init__(params, ColumnMomentumRule(), {"lr": lr}, **common)
