"""Lazy `cat`, `narrow` and `transpose` of arrays, which read only the values that are asked for."""

import math
from collections.abc import Sequence
from typing import TypeVar

from shardwise.formats.arrays.arrays import Array, Computed, Joined, Run, boxes_to_fill
from shardwise.formats.arrays.boxes import Box
from shardwise.formats.arrays.dtypes import Bytes, Dtype
from shardwise.formats.io import work

T = TypeVar("T")


def cat(arrays: Sequence[Array], dim: int, dtype: Dtype) -> Array:
    shape = list(arrays[0].shape)
    shape[dim] = sum(array.shape[dim] for array in arrays)
    lengths = [math.prod(array.shape[dim:]) for array in arrays]
    runs = (
        Run(array, outer * length, length)
        for outer in range(math.prod(shape[:dim]))
        for array, length in zip(arrays, lengths, strict=True)
    )
    return Joined(shape, dtype, runs)


def narrow(array: Array, dim: int, start: int, length: int) -> Array:
    before, size, after = array.shape[:dim], array.shape[dim], array.shape[dim + 1 :]
    inner = math.prod(after)
    runs = (
        Run(array, (outer * size + start) * inner, length * inner)
        for outer in range(math.prod(before))
    )
    return Joined((*before, length, *after), array.dtype, runs)


def transpose(array: Array, dim0: int, dim1: int) -> Array:
    whole = Box.whole(array.shape)

    def swapped(values: tuple[T, ...]) -> tuple[T, ...]:
        changed = list(values)
        changed[dim0], changed[dim1] = values[dim1], values[dim0]
        return tuple(changed)

    def fill(start: int, stop: int, out: Bytes) -> None:
        for box, target in boxes_to_fill(result, start, stop, out):
            wanted = Box(swapped(box.offsets), swapped(box.sizes))
            corner = tuple(at + size - 1 for at, size in zip(*wanted, strict=True))
            end = Box(corner, wanted.sizes).start_in(whole) + 1
            for span in Box.covering(array.shape, wanted.start_in(whole), end):
                for piece in span.cut(max(1, work.CHUNK_BYTES // array.dtype.itemsize)):
                    if overlap := piece.overlap(wanted):
                        first = piece.start_in(whole)
                        data = array.read(first, first + piece.numel).view(target.dtype)
                        values = data.reshape(piece.sizes)[overlap.index_in(piece)]
                        target.swapaxes(dim0, dim1)[overlap.index_in(wanted)] = values

    result = Computed(swapped(array.shape), array.dtype, fill)
    return result
