"""The kernels in plain torch: the definition that the tuned backends must match."""

from collections.abc import Sequence

import torch

from shardwise.kernels.master import join_master, split_master
from shardwise.kernels.tasks import AdamWTask, SquaresTask


def adamw(tasks: Sequence[AdamWTask]) -> None:
    for task in tasks:
        if task.guard is not None and not task.guard.isfinite():
            continue
        c = task.coefficients
        weight, exp_avg, exp_avg_sq = (
            tensor.view(-1) for tensor in (task.weight, task.exp_avg, task.exp_avg_sq)
        )
        extension = None if task.extension is None else task.extension.view(-1)

        # One operation at a time, so that nothing is fused and each is rounded to fp32.
        grad = task.grad.view(-1).float() * c.grad_scale
        exp_avg += (grad - exp_avg) * c.one_minus_beta1
        exp_avg_sq.copy_(exp_avg_sq * c.beta2 + grad * c.one_minus_beta2 * grad)
        # Torch's fp32 square root is not correctly rounded on every CPU.
        denominator = exp_avg_sq.double().sqrt().float() * c.root_correction + c.eps
        master = join_master(weight, extension) * c.decay - exp_avg * c.step_size / denominator

        new_weight, new_extension = split_master(master, weight.dtype)
        weight.copy_(new_weight)
        if extension is not None and new_extension is not None:
            extension.copy_(new_extension)


def sum_squares(tasks: Sequence[SquaresTask]) -> None:
    for values, tile, out in tasks:
        padded = torch.nn.functional.pad(values.view(-1).double(), (0, -values.numel() % tile))
        out.copy_(padded.square_().view(-1, tile).sum(dim=1))
