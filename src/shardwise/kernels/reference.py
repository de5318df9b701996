"""The kernels in plain torch: the definition that the Numba and Triton backends must match.

They are also the fallback where Triton cannot run, so they work in slices to keep their temporary
memory within `temporary_bytes`.
"""

from collections.abc import Iterable, Iterator
from functools import reduce

import torch
from torch import Tensor

from shardwise.kernels import codes
from shardwise.kernels.arguments import (
    AccumulateBatch,
    AdamWBatch,
    AdamWCoefficients,
    ColumnsAdamWBatch,
    Combination,
    CompactAdamWBatch,
    Descent,
    GaussianBatch,
    Perturbation,
    ProductsBatch,
    SquaresBatch,
)
from shardwise.kernels.master import join_master, store_master
from shardwise.kernels.noise import advance, gaussian_noise, mask, rounding_noise, square_root

# The peak bytes of temporaries per element of a slice, for each kind of kernel.
_PLAIN_BYTES, _NOISY_BYTES, _COMPACT_BYTES = 40, 64, 96
_LEAST_TEMPORARY_BYTES, _MOST_TEMPORARY_BYTES = 4 << 20, 128 << 20


def temporary_bytes(largest_numel: int) -> int:
    """The peak temporary memory of a kernel whose largest tensor has `largest_numel` elements.

    A kernel that works on whole rows exceeds this if a single row does not fit in it.
    """
    return max(_LEAST_TEMPORARY_BYTES, min(4 * largest_numel, _MOST_TEMPORARY_BYTES))


def _slice_numel(tensors: Iterable[Tensor], bytes_per_value: int) -> int:
    return temporary_bytes(max(map(Tensor.numel, tensors), default=0)) // bytes_per_value


def _slices(length: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _flat(tensor: Tensor | None, part: slice) -> Tensor | None:
    return None if tensor is None else tensor.view(-1)[part]


def _is_allowed(guard: Tensor | None) -> bool:
    return guard is None or bool(guard.isfinite())


def _next_master(
    master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, c: AdamWCoefficients
) -> Tensor:
    """Return the master after an AdamW step, and update the moments in place.

    Each operation is separate, so that each result is rounded to fp32 as in the other backends.
    """
    grad = grad.float() * c.grad_scale
    exp_avg += (grad - exp_avg) * c.one_minus_beta1
    exp_avg_sq.copy_(exp_avg_sq * c.beta2 + grad * c.one_minus_beta2 * grad)
    denominator = square_root(exp_avg_sq) * c.root_correction + c.eps
    return master * c.decay - exp_avg * c.step_size / denominator


def adamw(batch: AdamWBatch) -> None:
    step = _slice_numel(batch.weights, _PLAIN_BYTES)
    for weights, master_extras, *others, c, guard in zip(*batch, strict=True):
        for part in _slices(weights.numel(), step) if _is_allowed(guard) else ():
            weight, grad, m, v = (tensor.view(-1)[part] for tensor in (weights, *others))
            pair = weight, _flat(master_extras, part)
            store_master(_next_master(join_master(*pair), grad, m, v, c), *pair)


def compact_adamw(batch: CompactAdamWBatch) -> None:
    step = _slice_numel(batch.weights, _COMPACT_BYTES)
    for weight, master_extra, *others, seed, c, guard in zip(*batch, strict=True):
        height, width = weight.shape
        for rows in _slices(height, step // width) if _is_allowed(guard) else ():
            pair = weight[rows], None if master_extra is None else master_extra[rows]
            _update_compact(pair, [t[rows] for t in others], advance(seed, rows.start * width), c)


def _update_compact(
    pair: tuple[Tensor, Tensor | None], others: list[Tensor], seed: int, c: AdamWCoefficients
) -> None:
    grad, m_codes, m_scales, v_codes, v_scales = others
    m, v = codes.decode(m_codes, m_scales), codes.decode(v_codes, v_scales)
    master = _next_master(join_master(*pair), grad, m, v, c)
    noise = rounding_noise(seed, master)
    store_master(master, *pair, noise)
    codes.encode(m, m_codes, m_scales, (noise >> 8) & 0xFFF)
    codes.encode(v, v_codes, v_scales, noise >> 20)


def columns_adamw(batch: ColumnsAdamWBatch) -> None:
    step = _slice_numel(batch.weights, _NOISY_BYTES)
    for weight, master_extra, grad, m, v, columns, c, guard in zip(*batch, strict=True):
        count = len(columns)
        for rows in _slices(len(weight), step // count) if _is_allowed(guard) else ():
            part = slice(rows.start * count, rows.stop * count)
            pair = weight[rows, columns].flatten(), _flat(master_extra, part)
            moments = m.view(-1)[part], v.view(-1)[part]
            master = _next_master(join_master(*pair), grad[rows, columns].flatten(), *moments, c)
            store_master(master, *pair)
            weight[rows, columns] = pair[0].view(-1, count)


def descend(descents: list[Descent]) -> None:
    step = _slice_numel((d.weight for d in descents), _NOISY_BYTES)
    for d in (d for d in descents if _is_allowed(d.guard)):
        # Without scales, slice by element: the matrix may be a single very long row.
        width = 1 if d.scales is None else d.weight.shape[1]
        for rows in _slices(d.weight.numel() // width, step // width):
            part = slice(rows.start * width, rows.stop * width)
            steps: Tensor | float = d.step_size
            if d.scales is not None:
                index = torch.arange(rows.start, rows.stop, device=d.weight.device)
                steps = d.scales[(d.first_row + index) // d.span] * d.step_size
            pair = d.weight.view(-1)[part], _flat(d.master_extra, part)
            move = d.direction.view(-1, width)[rows].float() * steps
            master = join_master(*pair) * d.decay - move.view(-1)
            store_master(master, *pair, rounding_noise(advance(d.seed, part.start), master))


def gaussian(batch: GaussianBatch) -> None:
    step = _slice_numel(batch.outs, _NOISY_BYTES)
    for outs, (seed, mixer), scale in zip(*batch, strict=True):
        for part in _slices(outs.numel(), step):
            out = outs.view(-1)[part]
            out.copy_(gaussian_noise((advance(seed, part.start), mixer), out) * scale)


def perturb(perturbations: list[Perturbation]) -> None:
    step = _slice_numel((p.source for p in perturbations), _NOISY_BYTES)
    for p in perturbations:
        for part in _slices(p.source.numel(), step):
            source, master_extra = p.source.view(-1)[part], _flat(p.master_extra, part)
            words = advance(p.words[0], part.start), p.words[1]
            values = gaussian_noise(words, source) * p.size
            values.masked_fill_(mask(words, values, p.sparsity), 0)
            values += join_master(source, master_extra) * p.decay
            seed = advance(p.seed, part.start)
            store_master(
                values, p.target.view(-1)[part], master_extra, rounding_noise(seed, values)
            )


def accumulate(batch: AccumulateBatch) -> None:
    step = _slice_numel(batch.totals, _PLAIN_BYTES)
    for totals, grad, grad_scale, restarts, guard in zip(*batch, strict=True):
        for part in _slices(totals.numel(), step) if _is_allowed(guard) else ():
            total, scaled = totals.view(-1)[part], grad.view(-1)[part].float() * grad_scale
            total.copy_(scaled if restarts else scaled + total)


def combine(combinations: list[Combination]) -> None:
    step = _slice_numel((c.out for c in combinations), _NOISY_BYTES)
    for out, tensors, factors, seed in combinations:
        for part in _slices(out.numel(), step):
            terms = (t.view(-1)[part].float() * f for t, f in zip(tensors, factors, strict=True))
            total = reduce(Tensor.add_, terms)
            if seed is None:
                out.view(-1)[part] = total
            else:
                noise = rounding_noise(advance(seed, part.start), total)
                store_master(total, out.view(-1)[part], None, noise)


def sum_products(batch: ProductsBatch) -> None:
    step = _slice_numel(batch.lefts, _PLAIN_BYTES)
    for left, right, tile, out in zip(*batch, strict=True):
        for tiles in _slices(len(out), step // tile):
            part = slice(tiles.start * tile, tiles.stop * tile)
            run = left.view(-1)[part].double().mul_(right.view(-1)[part])
            out[tiles] = torch.nn.functional.pad(run, (0, -len(run) % tile)).view(-1, tile).sum(1)


def sum_squares(batch: SquaresBatch) -> None:
    step = _slice_numel(batch.values, _PLAIN_BYTES)
    for values, tile, out in zip(*batch, strict=True):
        for tiles in _slices(len(out), step // tile):
            run = values.view(-1)[tiles.start * tile : tiles.stop * tile]
            padded = torch.nn.functional.pad(run.double(), (0, -run.numel() % tile))
            out[tiles] = padded.square_().view(-1, tile).sum(dim=1)
