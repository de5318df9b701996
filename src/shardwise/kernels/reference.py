"""The kernels in plain torch: the definition that the tuned backends must match."""

import torch
from torch import Tensor

from shardwise.kernels import codes
from shardwise.kernels.arguments import (
    AccumulateBatch,
    AdamWBatch,
    AdamWCoefficients,
    ColumnsAdamWBatch,
    CompactAdamWBatch,
    Descent,
    GaussianBatch,
    Perturbation,
    SquaresBatch,
)
from shardwise.kernels.master import join_master, store_master
from shardwise.kernels.noise import gaussian_noise, mask, rounding_noise, square_root

# A whole gradient in fp64 might not fit the device.
_ELEMENTS_AT_ONCE = 1 << 22


def _next_master(
    master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, c: AdamWCoefficients
) -> Tensor:
    """Also updates the moments. One operation at a time, so that each is rounded to fp32."""
    grad = grad.float() * c.grad_scale
    exp_avg += (grad - exp_avg) * c.one_minus_beta1
    exp_avg_sq.copy_(exp_avg_sq * c.beta2 + grad * c.one_minus_beta2 * grad)
    denominator = square_root(exp_avg_sq) * c.root_correction + c.eps
    return master * c.decay - exp_avg * c.step_size / denominator


def adamw(batch: AdamWBatch) -> None:
    for weight, extension, grad, exp_avg, exp_avg_sq, c, guard in zip(*batch, strict=True):
        if guard is None or guard.isfinite():
            weight = weight.view(-1)
            extension = None if extension is None else extension.view(-1)
            flat = grad.view(-1), exp_avg.view(-1), exp_avg_sq.view(-1)
            store_master(_next_master(join_master(weight, extension), *flat, c), weight, extension)


def compact_adamw(batch: CompactAdamWBatch) -> None:
    for weight, extension, grad, *coded, seed, c, guard in zip(*batch, strict=True):
        if guard is None or guard.isfinite():
            m_codes, m_scales, v_codes, v_scales = coded
            m, v = codes.decode(m_codes, m_scales), codes.decode(v_codes, v_scales)
            master = _next_master(join_master(weight, extension), grad, m, v, c)
            noise = rounding_noise(seed, weight)
            store_master(master, weight, extension, noise)
            codes.encode(m, m_codes, m_scales, (noise >> 8) & 0xFFF)
            codes.encode(v, v_codes, v_scales, noise >> 20)


def columns_adamw(batch: ColumnsAdamWBatch) -> None:
    for weight, extension, grad, m, v, columns, c, guard in zip(*batch, strict=True):
        chosen = weight[:, columns].contiguous()
        adamw(
            AdamWBatch(
                [chosen], [extension], [grad[:, columns].contiguous()], [m], [v], [c], [guard]
            )
        )
        weight[:, columns] = chosen


def descend(descents: list[Descent]) -> None:
    for d in descents:
        if d.guard is None or d.guard.isfinite():
            steps: Tensor | float = d.step_size
            if d.scales is not None:
                rows = d.first_row + torch.arange(len(d.weight), device=d.weight.device)
                steps = d.scales[rows // d.span] * d.step_size
            master = join_master(d.weight, d.extension) * d.decay - d.direction.float() * steps
            store_master(master, d.weight, d.extension, rounding_noise(d.seed, d.weight))


def gaussian(batch: GaussianBatch) -> None:
    for out, words, scale in zip(*batch, strict=True):
        out.copy_(gaussian_noise(words, out) * scale)


def perturb(perturbations: list[Perturbation]) -> None:
    for p in perturbations:
        noise = gaussian_noise(p.words, p.source) * p.size
        values = noise.masked_fill_(mask(p.words, noise, p.sparsity), 0)
        values += join_master(p.source, p.extension) * p.decay
        store_master(values, p.target, p.extension, rounding_noise(p.seed, values))


def accumulate(batch: AccumulateBatch) -> None:
    for total, grad, grad_scale, restarts, guard in zip(*batch, strict=True):
        if guard is None or guard.isfinite():
            scaled = grad.float().view(total.shape) * grad_scale
            total.copy_(scaled if restarts else scaled + total)


def sum_squares(batch: SquaresBatch) -> None:
    for values, tile, out in zip(*batch, strict=True):
        tiles = max(1, _ELEMENTS_AT_ONCE // tile)
        for run, sums in zip(values.view(-1).split(tiles * tile), out.split(tiles), strict=True):
            padded = torch.nn.functional.pad(run.double(), (0, -run.numel() % tile))
            sums.copy_(padded.square_().view(-1, tile).sum(dim=1))
