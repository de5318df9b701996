"""Sums of squares in Triton, for gradient norms."""

import triton
import triton.language as tl

from shardwise.kernels.arguments import SquaresBatch
from shardwise.kernels.gpu.inner_products import sum_tile
from shardwise.kernels.gpu.launch import BLOCK, launch


@triton.jit
def squares_kernel(
    values: tl.tensor, out: tl.tensor, size: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr
) -> None:
    sum_tile(values, None, out, size, tile, BLOCK)


def sum_squares(batch: SquaresBatch) -> None:
    for values, tile, out in zip(*batch, strict=True):
        if size := values.numel():
            launch(squares_kernel, out.numel(), values, out, size, tile, BLOCK=BLOCK)
