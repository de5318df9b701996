"""Inner products in Triton, for the optimizers that compare gradients."""

import triton
import triton.language as tl

from shardwise.kernels.arguments import ProductsBatch
from shardwise.kernels.gpu.formats import widen
from shardwise.kernels.gpu.launch import BLOCK, launch


@triton.jit
def sum_tile(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Sum the products over this program's tile. With no `right`, they are squares."""
    index = tl.program_id(0).to(tl.int64)
    start = index * tile
    stop = tl.minimum(start + tile, size)
    sums = tl.zeros([BLOCK], tl.float64)
    while start < stop:
        at = start + tl.arange(0, BLOCK)
        first = widen(tl.load(left + at, at < stop, other=0.0)).to(tl.float64)
        if right is None:
            sums += first * first
        else:
            sums += first * widen(tl.load(right + at, at < stop, other=0.0)).to(tl.float64)
        start += BLOCK
    tl.store(out + index, tl.sum(sums))


@triton.jit
def products_kernel(
    left: tl.tensor,
    right: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    tile: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    sum_tile(left, right, out, size, tile, BLOCK)


def sum_products(batch: ProductsBatch) -> None:
    for left, right, tile, out in zip(*batch, strict=True):
        if size := left.numel():
            launch(products_kernel, out.numel(), left, right, out, size, tile, BLOCK=BLOCK)
