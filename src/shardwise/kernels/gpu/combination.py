"""Linear combinations in Triton, in one pass over each tensor."""

import torch
import triton
import triton.language as tl

from shardwise.kernels.arguments import Combination
from shardwise.kernels.gpu.formats import nearest_bf16, store_master, widen
from shardwise.kernels.gpu.launch import BLOCK, launch
from shardwise.kernels.gpu.noise import noise_word, signed

_TERMS = 4  # that one launch adds up


@triton.jit(do_not_specialize=["seed"])
def combine_kernel(
    out: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    fourth: tl.tensor,
    first_factor: tl.tensor,
    second_factor: tl.tensor,
    third_factor: tl.tensor,
    fourth_factor: tl.tensor,
    size: tl.tensor,
    seed: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    total = widen(tl.load(first + at, inside, other=0.0)) * first_factor
    if second is not None:
        total += widen(tl.load(second + at, inside, other=0.0)) * second_factor
    if third is not None:
        total += widen(tl.load(third + at, inside, other=0.0)) * third_factor
    if fourth is not None:
        total += widen(tl.load(fourth + at, inside, other=0.0)) * fourth_factor
    if seed is not None:
        store_master(out, None, at, inside, total, noise_word(seed, at))
    elif out.dtype.element_ty == tl.bfloat16:
        tl.store(out + at, nearest_bf16(total), inside)
    else:
        tl.store(out + at, total.to(out.dtype.element_ty), inside)


def combine(combinations: list[Combination]) -> None:
    for out, tensors, factors, seed in combinations:
        if len(tensors) > _TERMS:
            earlier, cut = torch.empty_like(out, dtype=torch.float32), 1 - _TERMS
            combine([Combination(earlier, tensors[:cut], factors[:cut])])
            combine([Combination(out, [earlier, *tensors[cut:]], [1.0, *factors[cut:]], seed)])
        elif size := out.numel():
            absent = _TERMS - len(tensors)
            launch(
                combine_kernel,
                triton.cdiv(size, BLOCK),
                *(out, *tensors, *[None] * absent),
                *(*map(float, factors), *[0.0] * absent),
                *(size, None if seed is None else signed(seed)),
                BLOCK=BLOCK,
            )
