"""Random inputs for each kernel, including edge cases such as zeros, infinities and NaN.

`Inputs` are the values at one index of a kernel's batch, with their tensors on the CPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, dtype

from shardwise.kernels import (
    AdamWBatch,
    AdamWCoefficients,
    Combination,
    Descent,
    Perturbation,
    codes,
)
from shardwise.kernels.master import convert_remainder, split_master
from shardwise.kernels.noise import key_of, noise_seed, stream_words

Inputs = Sequence[Any]
Shape = tuple[int, int]
DescentDtypes = tuple[dtype, dtype | None, dtype]  # of the weight, master_extra and direction

DESCENT_DTYPES: list[DescentDtypes] = [
    (torch.float32, None, torch.float32),
    (torch.float16, torch.float32, torch.float16),
    (torch.bfloat16, torch.int16, torch.float32),
    (torch.bfloat16, torch.int8, torch.bfloat16),
    (torch.float16, None, torch.float32),
    (torch.bfloat16, None, torch.bfloat16),
]
_ODD_VALUES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-30, 65504.0]


def batch_of(entries: Sequence[Inputs], kind: Any = AdamWBatch) -> Any:
    """Combine the inputs for several tensors into the argument that a kernel takes."""
    if kind in (Combination, Descent, Perturbation):
        return [kind(*inputs) for inputs in entries]
    return kind(*zip(*entries, strict=True))


def copy_to(inputs: Inputs, device: str) -> Inputs:
    def copy(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(copy, value))
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    return list(map(copy, inputs))


def random_adamw_inputs(
    size: int, weight_dtype: dtype, grad_dtype: dtype, step: int, guard: float | None = None
) -> Inputs:
    """Inputs for `adamw`. A `guard` is the gradient's squared norm."""
    weight, master_extra = split_master(torch.randn(size), weight_dtype)
    weight = weight.clone()
    grad = torch.randn(size) * 10 ** torch.empty(size).uniform_(-4, 1)
    if size > 100:
        # As if the user overwrote these weights, leaving their `master_extra` stale.
        weight[:70] = torch.tensor(_ODD_VALUES * 10)
        grad[80:87] = torch.tensor(_ODD_VALUES)
    coefficients = AdamWCoefficients.at_step(
        step, lr=1e-2, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1, grad_scale=0.7
    )
    norm = None if guard is None else torch.tensor(guard, dtype=torch.float64)
    moments = torch.randn(size) * 0.1, torch.rand(size)
    return weight, master_extra, grad.to(grad_dtype), *moments, coefficients, norm


def encoded(values: Tensor, code_dtype: dtype) -> tuple[Tensor, Tensor]:
    scales = torch.empty(len(values), codes.groups_in(values.shape[1]))
    codes.encode(values, result := torch.empty_like(values, dtype=code_dtype), scales)
    return result, scales


def random_compact_inputs(
    shape: Shape, weight_dtype: dtype, grad_dtype: dtype, step: int, guard: float | None = None
) -> Inputs:
    weight, master_extra, *tensors, coefficients, norm = random_adamw_inputs(
        math.prod(shape), weight_dtype, grad_dtype, step, guard
    )
    weight, grad, m, v = (tensor.view(shape) for tensor in (weight, *tensors))
    if master_extra is not None:
        master_extra = convert_remainder(master_extra.view(shape), torch.int8)
    m[-1:], v[-1:], grad[-1:] = 0, 0, 0
    coded = *encoded(m**3, torch.int8), *encoded(v**9, torch.uint8)
    return weight, master_extra, grad, *coded, noise_seed(step, 2**33), coefficients, norm


def random_columns_inputs(
    shape: Shape, count: int, weight_dtype: dtype, grad_dtype: dtype, guard: float | None = None
) -> Inputs:
    weight, _, grad, *_ = random_adamw_inputs(math.prod(shape), weight_dtype, grad_dtype, 1)
    _, master_extra, _, m, v, *rest = random_adamw_inputs(
        shape[0] * count, weight_dtype, grad_dtype, 2, guard
    )
    columns = torch.randperm(shape[1])[:count]
    return weight.view(shape), master_extra, grad.view(shape), m, v, columns, *rest


def random_accumulate_inputs(
    size: int,
    total_dtype: dtype,
    grad_dtype: dtype,
    scale: float,
    restarts: bool,
    guard: float | None = None,
) -> Inputs:
    total, _, grad, *_, norm = random_adamw_inputs(size, total_dtype, grad_dtype, 1, guard)
    return total, grad, scale, restarts, norm


def random_descent(
    shape: Shape,
    dtypes: DescentDtypes,
    scales: Shape | None = None,
    span: int = 1,
    guard: float | None = None,
) -> Inputs:
    weight, master_extra, grad, *_, norm = random_adamw_inputs(
        math.prod(shape), *dtypes[::2], 1, guard
    )
    master_extra = dtypes[1] and convert_remainder(master_extra, dtypes[1]).view(shape)
    tensors = weight.view(shape), master_extra, grad.view(shape)
    return *tensors, 0.999, 0.03, noise_seed(3, 2**31), norm, scales and torch.rand(scales), span, 2


def random_perturbation(size: int, dtypes: DescentDtypes, sparsity: float) -> Inputs:
    source, master_extra, *_ = random_descent((1, size), dtypes)
    words = stream_words(key_of(size), 2**32 - 5)
    return source, master_extra, torch.zeros_like(source), 0.999, 0.03, words, sparsity, 2**32 - 7


def random_combination(size: int, out: dtype, terms: Sequence[dtype], seed: int | None) -> Inputs:
    """Inputs for `combine`."""
    tensors = [torch.randn(size).to(each) for each in terms]
    if size > 100:
        tensors[0][: len(_ODD_VALUES)] = torch.tensor(_ODD_VALUES)
    return torch.zeros(size, dtype=out), tensors, torch.randn(len(terms)).tolist(), seed
