"""Linear combinations on the CPU, in one pass over each tensor."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from numba import carray, float32

from shardwise.kernels.arguments import Combination
from shardwise.kernels.cpu.compiler import cached_kernel, compiled
from shardwise.kernels.cpu.formats import (
    FORMATS,
    Array,
    format_of,
    nearest_bf16,
    nearest_fp16,
    pointer,
)
from shardwise.kernels.cpu.noise import noise_word
from shardwise.kernels.noise import NOISE_STRIDE
from shardwise.kernels.threads import run_in_parts

# Elements handled at a time: few enough that the tensors are all read side by side.
_RUN = 256


@cache
def _kernel(
    out_dtype: torch.dtype, narrow_dtype: torch.dtype, is_stochastic: bool
) -> Callable[..., None]:
    """Each term is either fp32 or of `narrow_dtype`."""
    element, master_extra_type, widen_out, _, store = format_of(out_dtype, None)
    narrow_type, _, widen, _, _ = FORMATS[narrow_dtype]
    nearest = {torch.bfloat16: nearest_bf16, torch.float16: nearest_fp16}.get(out_dtype, widen_out)

    @compiled
    def add_wide(total: Array, term: Array, factor: float) -> None:
        for i in range(total.size):
            total[i] += term[i] * factor

    @compiled
    def add_narrow(total: Array, term: Array, factor: float) -> None:
        for i in range(total.size):
            total[i] += widen(term[i]) * factor

    @compiled
    def write(total: Array, out: Array, no_extra: Array, seed: int) -> None:
        for i in range(total.size):
            if is_stochastic:
                store(out, no_extra, i, total[i], noise_word(seed, i))
            else:
                out[i] = nearest(total[i])

    @cached_kernel
    def kernel(entry: Array, terms: Array, factors: Array, start: int, stop: int) -> None:
        out, seed = entry
        scratch, no_extra = np.empty(_RUN, float32), np.empty(0, master_extra_type)
        for at in range(start, stop, _RUN):
            total = scratch[: min(_RUN, stop - at)]
            for i in range(total.size):
                total[i] = -0.0  # which changes nothing that it is added to, not even -0.0
            for k in range(len(factors)):
                address = pointer(terms[k, 0])
                if terms[k, 1] == 4:
                    add_wide(total, carray(address, stop, float32)[at:], factors[k])
                else:
                    add_narrow(total, carray(address, stop, narrow_type)[at:], factors[k])
            target = carray(pointer(out), stop, element)[at:]
            write(total, target, no_extra, seed + at * NOISE_STRIDE)

    return kernel


def combine(combinations: list[Combination]) -> None:
    """Write each sum of scaled tensors to its `out`."""
    for out, tensors, factors, seed in combinations:
        narrow = {tensor.dtype for tensor in tensors} - {torch.float32}
        if len(narrow) > 1:  # fp16 weights, whose gradients are kept in bf16
            tensors, narrow = [tensor.float() for tensor in tensors], set()
        kernel = _kernel(out.dtype, narrow.pop() if narrow else out.dtype, seed is not None)
        entry = np.array([out.data_ptr(), seed or 0], np.int64)
        terms = np.array([(tensor.data_ptr(), tensor.itemsize) for tensor in tensors], np.int64)
        work = partial(kernel, entry, terms, np.array(factors, np.float32))
        run_in_parts(work, out.numel(), out.numel())
