"""The kernels in Numba.

Each takes a table with a row of addresses per task, so that thousands of small tensors cost one
call, and a range of the table's work, so that one large tensor is shared among threads.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import torch
from numba import carray, float32, float64

from shardwise.kernels.cpu_formats import FORMATS, Array, compiled, pointer
from shardwise.kernels.tasks import AdamWCoefficients, AdamWTask, SquaresTask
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


def adamw(tasks: Sequence[AdamWTask]) -> None:
    tables: dict[tuple[torch.dtype, torch.dtype], list[int]] = defaultdict(list)
    distinct: dict[AdamWCoefficients, int] = {}
    for weight, extension, grad, exp_avg, exp_avg_sq, coefficients, guard in tasks:
        if guard is None or math.isfinite(guard.item()):
            tables[weight.dtype, grad.dtype] += (
                weight.numel(),
                weight.data_ptr(),
                0 if extension is None else extension.data_ptr(),
                grad.data_ptr(),
                exp_avg.data_ptr(),
                exp_avg_sq.data_ptr(),
                distinct.setdefault(coefficients, len(distinct)),
            )
    rounded = np.array(list(distinct), dtype=np.float32)
    for dtypes, cells in tables.items():
        table = np.array(cells, dtype=np.int64).reshape(-1, 7)
        elements = int(table[:, 0].sum())
        run_in_parts(partial(_adamw_kernel(*dtypes), table, rounded), elements, elements)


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


def sum_squares(tasks: Sequence[SquaresTask]) -> None:
    tables: dict[torch.dtype, list[int]] = defaultdict(list)
    for values, tile, out in tasks:
        tables[values.dtype] += out.numel(), values.numel(), tile, values.data_ptr(), out.data_ptr()
    for dtype, cells in tables.items():
        table = np.array(cells, dtype=np.int64).reshape(-1, 5)
        tiles, elements = table[:, :2].sum(axis=0).tolist()
        run_in_parts(partial(_squares_kernel(dtype), table), tiles, elements)
