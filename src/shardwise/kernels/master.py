"""An fp32 master weight, held as the model's own weight plus an *extension*.

- fp32 weights are their own master, and have no extension.
- A bf16 weight is the master's top 16 bits, rounded half away from zero. The extension is the
  signed 16-bit remainder, so the pair is the master bit for bit.
- An fp16 weight's extension is the whole master.

The weight always wins. One that the user overwrites keeps at most half an ulp of the old
extension, and an extension of zeros is a valid start for any weight.
"""

import math

import torch
from torch import Tensor

WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

BF16_NAN = 0x7FC0
BF16_INFINITY = 0x7F80


def join_master(weight: Tensor, extension: Tensor | None) -> Tensor:
    """The master that the pair stands for. It may alias `weight`."""
    widened = weight.float()
    if extension is None:
        return widened
    if weight.dtype == torch.float16:
        return torch.where(extension.half() == weight, extension, widened)
    # Beside a zero or an infinity, a stale remainder would decode to NaN.
    magnitude = weight.view(torch.int16) & 0x7FFF
    is_ordinary = magnitude.clamp(max=1) * (BF16_INFINITY - magnitude).clamp_(0, 1)
    return widened.view(torch.int32).add_(extension * is_ordinary).view(torch.float32)


def split_master(master: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weight of `dtype` and the extension that stand for `master`. Both may alias it."""
    if dtype == torch.float32:
        return master, None
    if dtype == torch.float16:
        return master.half(), master
    # Rounding some NaNs, such as CUDA's own, would carry into the sign bit and give zero.
    bits = master.nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
    remainder = bits.to(torch.int16)
    top = bits.add_(0x8000).bitwise_right_shift_(16).to(torch.int16)
    return top.view(torch.bfloat16), remainder
