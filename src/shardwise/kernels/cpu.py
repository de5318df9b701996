"""The kernels in Numba.

Each takes a table with a row of addresses per tensor, so that thousands of small tensors cost one
call, and a range of the table's work, so that one large tensor is shared among threads.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from numba import carray, float32, float64
from torch import Tensor

from shardwise.kernels.arguments import AdamWBatch, SquaresBatch
from shardwise.kernels.cpu_formats import FORMATS, Array, compiled, pointer
from shardwise.kernels.threads import run_in_parts

# Independent running sums: enough to fill the vector units without reordering any addition.
_ACCUMULATORS = 128


@cache
def _adamw_kernel(weight_dtype: torch.dtype, grad_dtype: torch.dtype) -> Callable[..., None]:
    weight_type, extension_type, _, load_master, store_master = FORMATS[weight_dtype]
    grad_type, _, widen, _, _ = FORMATS[grad_dtype]

    @compiled
    def update(
        weight: Array, extension: Array, grad: Array, exp_avg: Array, exp_avg_sq: Array, c: Array
    ) -> None:
        grad_scale, decay, one_minus_beta1, beta2, one_minus_beta2, root_correction = c[:6]
        eps, step_size = c[6:]
        for i in range(weight.size):
            g = widen(grad[i]) * grad_scale
            m = exp_avg[i] + (g - exp_avg[i]) * one_minus_beta1
            v = exp_avg_sq[i] * beta2 + g * one_minus_beta2 * g
            denominator = np.sqrt(v) * root_correction + eps
            master = load_master(weight, extension, i) * decay - m * step_size / denominator
            exp_avg[i] = m
            exp_avg_sq[i] = v
            store_master(weight, extension, i, master)

    @compiled
    def kernel(table: Array, coefficients: Array, start: int, stop: int) -> None:
        offset = 0
        for row in table:
            size, weight, extension, grad, exp_avg, exp_avg_sq, which = row
            first, last = max(start - offset, 0), min(stop - offset, size)
            offset += size
            if first < last:
                update(
                    carray(pointer(weight), size, weight_type)[first:last],
                    carray(pointer(extension), size, extension_type)[first:last],
                    carray(pointer(grad), size, grad_type)[first:last],
                    carray(pointer(exp_avg), size, float32)[first:last],
                    carray(pointer(exp_avg_sq), size, float32)[first:last],
                    coefficients[which],
                )

    return kernel


def adamw(batch: AdamWBatch) -> None:
    distinct = {id(coefficients): coefficients for coefficients in batch.coefficients}
    numbers = {key: number for number, key in enumerate(distinct)}
    rounded = np.array(list(distinct.values()), dtype=np.float32)
    table = _table(
        map(Tensor.numel, batch.weights),
        map(Tensor.data_ptr, batch.weights),
        [0 if extension is None else extension.data_ptr() for extension in batch.extensions],
        *(map(Tensor.data_ptr, part) for part in (batch.grads, batch.exp_avgs, batch.exp_avg_sqs)),
        [numbers[id(coefficients)] for coefficients in batch.coefficients],
    )
    allowed = np.array([guard is None or math.isfinite(guard.item()) for guard in batch.guards])
    for (weight_dtype, weights), (grad_dtype, grads) in product(
        _by_dtype(batch.weights), _by_dtype(batch.grads)
    ):
        rows = table[allowed & weights & grads]
        if elements := int(rows[:, 0].sum()):
            kernel = _adamw_kernel(weight_dtype, grad_dtype)
            run_in_parts(partial(kernel, rows, rounded), elements, elements)


@cache
def _squares_kernel(dtype: torch.dtype) -> Callable[..., None]:
    element_type, _, widen, _, _ = FORMATS[dtype]

    @compiled
    def tile_sum(values: Array, sums: Array) -> float:
        for i in range(_ACCUMULATORS):
            sums[i] = 0.0
        for start in range(0, values.size, _ACCUMULATORS):
            run = values[start : start + _ACCUMULATORS]
            for i in range(run.size):
                value = float64(widen(run[i]))
                sums[i] += value * value
        total = 0.0
        for i in range(_ACCUMULATORS):
            total += sums[i]
        return total

    @compiled
    def kernel(table: Array, start: int, stop: int) -> None:
        sums = np.empty(_ACCUMULATORS)
        offset = 0
        for row in table:
            tiles, size, tile, values_address, out_address = row
            values = carray(pointer(values_address), size, element_type)
            out = carray(pointer(out_address), tiles, float64)
            for i in range(max(start - offset, 0), min(stop - offset, tiles)):
                out[i] = tile_sum(values[i * tile : (i + 1) * tile], sums)
            offset += tiles

    return kernel


def sum_squares(batch: SquaresBatch) -> None:
    table = _table(
        map(Tensor.numel, batch.outs),
        map(Tensor.numel, batch.values),
        batch.tiles,
        map(Tensor.data_ptr, batch.values),
        map(Tensor.data_ptr, batch.outs),
    )
    for dtype, chosen in _by_dtype(batch.values):
        rows = table[chosen]
        tiles, elements = rows[:, :2].sum(axis=0).tolist()
        run_in_parts(partial(_squares_kernel(dtype), rows), tiles, elements)


def _table(*columns: Iterable[int]) -> Array:
    return np.stack([np.fromiter(column, np.int64) for column in columns], axis=1)


def _by_dtype(tensors: Sequence[Tensor]) -> list[tuple[torch.dtype, Array]]:
    """Each type that occurs, with a mask of the tensors that have it."""
    dtypes = [tensor.dtype for tensor in tensors]
    return [(dtype, np.array([each is dtype for each in dtypes])) for dtype in set(dtypes)]
