"""Inner products on the CPU: of two gradients, or of one with itself for its norm."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from numba import carray, float64
from torch import Tensor

from shardwise.kernels.arguments import ProductsBatch, SquaresBatch
from shardwise.kernels.cpu.compiler import cached_kernel, compiled
from shardwise.kernels.cpu.formats import FORMATS, Array, pointer
from shardwise.kernels.cpu.tables import addresses, by_dtype, table_of
from shardwise.kernels.threads import run_in_parts

# Independent running sums: enough to fill the vector units without reordering any addition.
_ACCUMULATORS = 128


@cache
def _kernel(left_dtype: torch.dtype, right_dtype: torch.dtype | None) -> Callable[..., None]:
    """With no `right_dtype`, it squares the left values, and a row needs only their address."""
    is_square = right_dtype is None
    left_type, _, widen_left, _, _ = FORMATS[left_dtype]
    right_type, _, widen_right, _, _ = FORMATS[right_dtype or left_dtype]

    @compiled
    def tile_sum(left: Array, right: Array, sums: Array) -> float:
        for i in range(_ACCUMULATORS):
            sums[i] = 0.0
        for start in range(0, left.size, _ACCUMULATORS):
            first, second = left[start : start + _ACCUMULATORS], right[start:]
            for i in range(first.size):
                value = float64(widen_left(first[i]))
                sums[i] += value * (value if is_square else float64(widen_right(second[i])))
        total = 0.0
        for i in range(_ACCUMULATORS):
            total += sums[i]
        return total

    @cached_kernel
    def kernel(table: Array, start: int, stop: int) -> None:
        sums = np.empty(_ACCUMULATORS)
        offset = 0
        for row in table:
            tiles, size, tile, left_address = row[:4]
            right_address, out_address = row[-2:]
            left = carray(pointer(left_address), size, left_type)
            right = carray(pointer(right_address), size, right_type)
            out = carray(pointer(out_address), tiles, float64)
            for i in range(max(start - offset, 0), min(stop - offset, tiles)):
                out[i] = tile_sum(left[i * tile : (i + 1) * tile], right[i * tile :], sums)
            offset += tiles

    return kernel


def sum_products(batch: ProductsBatch) -> None:
    """Sum the products of two tensors over each run of consecutive values, in fp64.

    Args:
        batch: The pairs of tensors, the length of a run in each, and the tensors that get the sums.
    """
    lefts, rights, tiles, outs = batch
    sizes = map(Tensor.numel, outs), map(Tensor.numel, lefts), tiles
    table = table_of(*sizes, *map(addresses, (lefts, rights, outs)))
    for (left_dtype, first), (right_dtype, second) in product(by_dtype(lefts), by_dtype(rights)):
        rows = table[first & second]
        count, elements = rows[:, :2].sum(axis=0).tolist()
        if count:
            run_in_parts(partial(_kernel(left_dtype, right_dtype), rows), count, elements)


def sum_squares(batch: SquaresBatch) -> None:
    """Sum the squares of each run of consecutive values, in fp64.

    Args:
        batch: The tensors, the length of a run in each, and the tensors that get the sums.
    """
    table = table_of(
        map(Tensor.numel, batch.outs),
        map(Tensor.numel, batch.values),
        batch.tiles,
        map(Tensor.data_ptr, batch.values),
        map(Tensor.data_ptr, batch.outs),
    )
    for dtype, chosen in by_dtype(batch.values):
        rows = table[chosen]
        tiles, elements = rows[:, :2].sum(axis=0).tolist()
        run_in_parts(partial(_kernel(dtype, None), rows), tiles, elements)
