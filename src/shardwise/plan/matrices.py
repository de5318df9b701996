"""Estimate the memory and time that Muon's whole-matrix updates take on one rank."""

from typing import NamedTuple

import torch

from shardwise.parallel.matrices import Matrices
from shardwise.schedule.state.slices import UPDATE_NUMEL
from shardwise.schedule.step.matrices import BATCHES_AT_ONCE, batch_bytes, stack_bytes

_BFLOAT16, _FLOAT32 = 2, 4
# Of a slice while its direction is made: in exact precision, and when its state is decoded.
_SLICE_BYTES = {False: 3 * _FLOAT32, True: 12 * _FLOAT32}


class MatrixWork(NamedTuple):
    """The matrices that are orthogonalized, or stacks of them, by their shapes."""

    shapes: tuple[torch.Size, ...] = ()
    ns_steps: int = 0
    is_compact: bool = False

    @property
    def numel(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    @property
    def direction_bytes(self) -> int:
        return _BFLOAT16 * self.numel

    @property
    def flops(self) -> int:
        """Of all ranks. A step on m x n, with m <= n, is two products of 2mmn and one of 2mmm."""
        return self.ns_steps * sum(
            shape.numel()
            * min(shape[-2:])
            * (4 * max(shape[-2:]) + 2 * min(shape[-2:]))
            // max(shape[-2:])
            for shape in self.shapes
        )

    def beside_parameters(self, ranks: int, *, is_streamed: bool, on_gpu: bool) -> int:
        """The bytes of directions. Unless tasks lag, a batch is applied before a third is begun."""
        batches = BATCHES_AT_ONCE if is_streamed or not on_gpu else BATCHES_AT_ONCE - 1
        return min(batches * self._batch(ranks), self.direction_bytes // ranks)

    def slice_scratch(self, ranks: int, *, on_gpu: bool) -> int:
        """The bytes that making the direction of one slice takes."""
        largest = max((shape.numel() for shape in self.shapes), default=0) // ranks
        return (
            min(largest, UPDATE_NUMEL["cuda" if on_gpu else "cpu"]) * _SLICE_BYTES[self.is_compact]
        )

    def transform_scratch(self, ranks: int, *, fast_bfloat16: bool) -> int:
        """The bytes of the exchange between ranks, and of the iteration in one call."""
        # Without bf16 products, each result exists in fp32, rounded, and widened again.
        matrix, gram = (3 * _BFLOAT16, _BFLOAT16) if fast_bfloat16 else (4 * _FLOAT32, _FLOAT32)
        iteration = max(
            (
                Matrices(shape, None).count_within(stack_bytes() // _BFLOAT16)
                * (matrix * shape[-2:].numel() + gram * min(shape[-2:]) ** 2)
                for shape in self.shapes
            ),
            default=0,
        )
        return iteration + (2 * self._batch(ranks) if ranks > 1 else 0)

    def _batch(self, ranks: int) -> int:
        # A rank gets the whole of a matrix, but only its own part of a stack.
        sizes = (shape.numel() // (ranks if shape[2:] else 1) for shape in self.shapes)
        largest = _BFLOAT16 * max(sizes, default=0)
        return max(min(batch_bytes(), self.direction_bytes // ranks), largest)
