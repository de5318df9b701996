"""The kernels in plain torch: the definition that the tuned backends must match."""

import torch

from shardwise.kernels.arguments import AdamWBatch, SquaresBatch
from shardwise.kernels.master import join_master, split_master

# A whole gradient in fp64 might not fit the device.
_ELEMENTS_AT_ONCE = 1 << 22


def adamw(batch: AdamWBatch) -> None:
    for weight, extension, grad, exp_avg, exp_avg_sq, c, guard in zip(*batch, strict=True):
        if guard is not None and not guard.isfinite():
            continue
        weight, exp_avg, exp_avg_sq = weight.view(-1), exp_avg.view(-1), exp_avg_sq.view(-1)
        extension = None if extension is None else extension.view(-1)

        # One operation at a time, so that nothing is fused and each is rounded to fp32.
        grad = grad.view(-1).float() * c.grad_scale
        exp_avg += (grad - exp_avg) * c.one_minus_beta1
        exp_avg_sq.copy_(exp_avg_sq * c.beta2 + grad * c.one_minus_beta2 * grad)
        # Torch's fp32 square root is not correctly rounded on every CPU.
        denominator = exp_avg_sq.double().sqrt().float() * c.root_correction + c.eps
        master = join_master(weight, extension) * c.decay - exp_avg * c.step_size / denominator

        new_weight, new_extension = split_master(master, weight.dtype)
        weight.copy_(new_weight)
        if extension is not None and new_extension is not None:
            extension.copy_(new_extension)


def sum_squares(batch: SquaresBatch) -> None:
    for values, tile, out in zip(*batch, strict=True):
        tiles = max(1, _ELEMENTS_AT_ONCE // tile)
        for run, sums in zip(values.view(-1).split(tiles * tile), out.split(tiles), strict=True):
            padded = torch.nn.functional.pad(run.double(), (0, -run.numel() % tile))
            sums.copy_(padded.square_().view(-1, tile).sum(dim=1))
