"""The kernels in Triton, launched on the current stream.

Division and roots round to nearest and nothing is fused, so results equal the reference's. bf16 is
converted with integer operations, which Triton's interpreter also gets right.
"""

import torch
import triton
import triton.language as tl

from shardwise.kernels import master
from shardwise.kernels.arguments import AdamWBatch, SquaresBatch

# Four elements a thread. With more, 16-bit and 32-bit values would meet through shared memory.
BLOCK = 512
LAUNCH_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}

_BF16_INFINITY = tl.constexpr(master.BF16_INFINITY)
_NAN_BITS = tl.constexpr(master.BF16_NAN << 16)


@triton.jit
def _widen(values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _load_master(
    weight: tl.tensor, extension: tl.tensor, at: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    stored = tl.load(weight + at, inside, other=0.0)
    value = _widen(stored)
    if stored.dtype == tl.bfloat16:
        bits = value.to(tl.int32, bitcast=True)
        magnitude = (bits >> 16) & 0x7FFF
        remainder = tl.load(extension + at, inside, other=0).to(tl.int32)
        bits += tl.where((magnitude != 0) & (magnitude < _BF16_INFINITY), remainder, 0)
        value = bits.to(tl.float32, bitcast=True)
    elif stored.dtype == tl.float16:
        whole = tl.load(extension + at, inside, other=0.0)
        value = tl.where(whole.to(tl.float16).to(tl.float32) == value, whole, value)
    return value


@triton.jit
def _store_master(
    weight: tl.tensor, extension: tl.tensor, at: tl.tensor, inside: tl.tensor, value: tl.tensor
) -> None:
    if weight.dtype.element_ty == tl.bfloat16:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), _NAN_BITS)
        top = ((bits + 0x8000) >> 16).to(tl.int16)
        tl.store(weight + at, top.to(tl.bfloat16, bitcast=True), inside)
        tl.store(extension + at, bits.to(tl.int16), inside)
    elif weight.dtype.element_ty == tl.float16:
        tl.store(weight + at, value.to(tl.float16), inside)
        tl.store(extension + at, value, inside)
    else:
        tl.store(weight + at, value, inside)


@triton.jit
def adamw_kernel(
    weight: tl.tensor,
    extension: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    guard: tl.tensor,
    size: tl.tensor,
    grad_scale: tl.tensor,
    decay: tl.tensor,
    one_minus_beta1: tl.tensor,
    beta2: tl.tensor,
    one_minus_beta2: tl.tensor,
    root_correction: tl.tensor,
    eps: tl.tensor,
    step_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    if guard is not None:
        checked = tl.load(guard)
        # By its exponent, because comparisons with NaN are false.
        if (checked.to(tl.int64, bitcast=True) >> 52) & 0x7FF == 0x7FF:
            return
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size

    g = _widen(tl.load(grad + at, inside, other=0.0)) * grad_scale
    m = tl.load(exp_avg + at, inside, other=0.0)
    m += (g - m) * one_minus_beta1
    v = tl.load(exp_avg_sq + at, inside, other=1.0) * beta2 + g * one_minus_beta2 * g
    denominator = tl.sqrt_rn(v) * root_correction + eps
    value = _load_master(weight, extension, at, inside) * decay
    value -= tl.div_rn(m * step_size, denominator)

    tl.store(exp_avg + at, m, inside)
    tl.store(exp_avg_sq + at, v, inside)
    _store_master(weight, extension, at, inside, value)


@triton.jit
def squares_kernel(
    values: tl.tensor, out: tl.tensor, size: tl.tensor, tile: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64)
    start = index * tile
    stop = tl.minimum(start + tile, size)
    sums = tl.zeros([BLOCK], tl.float64)
    while start < stop:
        at = start + tl.arange(0, BLOCK)
        run = _widen(tl.load(values + at, at < stop, other=0.0)).to(tl.float64)
        sums += run * run
        start += BLOCK
    tl.store(out + index, tl.sum(sums))


def adamw(batch: AdamWBatch) -> None:
    for weight, extension, grad, exp_avg, exp_avg_sq, coefficients, guard in zip(
        *batch, strict=True
    ):
        if size := weight.numel():
            adamw_kernel[(triton.cdiv(size, BLOCK),)](
                *(weight, extension, grad, exp_avg, exp_avg_sq, guard, size),
                *map(float, coefficients),
                BLOCK=BLOCK,
                **LAUNCH_OPTIONS,
            )


def sum_squares(batch: SquaresBatch) -> None:
    for values, tile, out in zip(*batch, strict=True):
        if size := values.numel():
            squares_kernel[(out.numel(),)](values, out, size, tile, BLOCK=BLOCK, **LAUNCH_OPTIONS)


def try_launch(device: torch.device) -> None:
    """Raise if Triton cannot build and launch a kernel on this machine."""
    values = torch.ones(BLOCK, dtype=torch.float32, device=device)
    sum_squares(SquaresBatch([values], [BLOCK], [values.new_empty(1, dtype=torch.float64)]))
