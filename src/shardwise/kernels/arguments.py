"""The arguments of each kernel, which are the same for every backend.

A *batch* is a tuple of parallel lists, with one index for each tensor to update, all on one device.
The tensors at one index are contiguous and have the same number of elements. Their shapes are
ignored unless a class says otherwise.

A *guard* is the gradient's squared norm, as a one-element fp64 tensor on the same device. If it is
inf or NaN, the kernel writes nothing at that index, so a GPU skips the update without a host sync.
With None, the update always runs.

A `master_extra` holds the bits of the fp32 master weight that a 16-bit weight lacks: see `master`.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class AdamWCoefficients(NamedTuple):
    """The scalars of one AdamW step, computed in fp64. Kernels round each to fp32 once."""

    grad_scale: float
    decay: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    root_correction: float
    eps: float
    step_size: float

    @classmethod
    def at_step(
        cls,
        step: int,
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        grad_scale: float = 1.0,
        span: int = 1,
    ) -> "AdamWCoefficients":
        """Compute the coefficients for the bias correction of `step`, which counts from 1.

        Args:
            grad_scale: The factor for the gradient, such as the clipping coefficient.
            span: How many steps this one update stands for. The moments decay over all of them.
        """
        beta1, beta2 = betas
        return cls(
            grad_scale=grad_scale,
            decay=1 - lr * weight_decay,
            one_minus_beta1=1 - beta1**span,
            beta2=beta2**span,
            one_minus_beta2=1 - beta2**span,
            root_correction=1 / math.sqrt(1 - beta2**step),
            eps=eps,
            step_size=lr / (1 - beta1**step),
        )


class AdamWBatch(NamedTuple):
    """For `adamw`, which updates each weight, its `master_extra` and its moments in place."""

    weights: Sequence[Tensor]
    master_extras: Sequence[Tensor | None]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    coefficients: Sequence[AdamWCoefficients]
    guards: Sequence[Tensor | None]


class CompactAdamWBatch(NamedTuple):
    """For `compact_adamw`: AdamW with 8-bit moments (see `codes`) and an 8-bit bf16 remainder.

    Shapes matter here: each tensor is a matrix, and its scales have a column for each quantization
    group of a row.
    """

    weights: Sequence[Tensor]
    master_extras: Sequence[Tensor | None]
    grads: Sequence[Tensor]
    exp_avg_codes: Sequence[Tensor]
    exp_avg_scales: Sequence[Tensor]
    exp_avg_sq_codes: Sequence[Tensor]
    exp_avg_sq_scales: Sequence[Tensor]
    seeds: Sequence[int]  # from `noise.noise_seed`
    coefficients: Sequence[AdamWCoefficients]
    guards: Sequence[Tensor | None]


class ColumnsAdamWBatch(NamedTuple):
    """For `columns_adamw`: AdamW on only some `columns` of each weight and gradient matrix.

    `master_extras` and the moments hold only those columns. The indices are int64, in range and
    distinct.
    """

    weights: Sequence[Tensor]
    master_extras: Sequence[Tensor | None]
    grads: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    columns: Sequence[Tensor]
    coefficients: Sequence[AdamWCoefficients]
    guards: Sequence[Tensor | None]


class Descent(NamedTuple):
    """For `descend`: `master = master * decay - direction * (scale * step_size)` on a matrix.

    `scales` is an fp32 matrix with one column, or as many as the weight has. The weight is a slice
    of a taller matrix, starting at `first_row`. Row `r` of that matrix uses row `r // span` of
    `scales`. Without `scales`, the scale is 1.
    """

    weight: Tensor
    master_extra: Tensor | None  # exact or compact; without it, 16-bit weights round randomly
    direction: Tensor
    decay: float
    step_size: float
    seed: int  # from `noise.noise_seed`
    guard: Tensor | None
    scales: Tensor | None = None
    span: int = 1
    first_row: int = 0


class Perturbation(NamedTuple):
    """For `perturb`: `target = source * decay + noise * size`. `target` may be `source`."""

    source: Tensor
    master_extra: Tensor | None  # read with `source`, and written with `target`
    target: Tensor
    decay: float
    size: float
    words: tuple[int, int]  # from `noise.stream_words`
    sparsity: float  # the fraction of the noise that is set to zero
    seed: int  # for rounding, from `noise.noise_seed`


class GaussianBatch(NamedTuple):
    """For `gaussian`, which fills each fp32 or bf16 tensor with noise of deviation `scale`."""

    outs: Sequence[Tensor]
    words: Sequence[tuple[int, int]]  # from `noise.stream_words`
    scales: Sequence[float]


class AccumulateBatch(NamedTuple):
    """For `accumulate`: `total += grad * grad_scale`, starting from zero where `restarts`.

    Totals are bf16 or fp32.
    """

    totals: Sequence[Tensor]
    grads: Sequence[Tensor]
    grad_scales: Sequence[float]
    restarts: Sequence[bool]
    guards: Sequence[Tensor | None]


class Combination(NamedTuple):
    """For `combine`: `out = sum(tensor * factor)`, added in order in fp32, and rounded once.

    There is at least one tensor, and any of them may be `out`.
    """

    out: Tensor
    tensors: Sequence[Tensor]
    factors: Sequence[float]
    seed: int | None = None  # from `noise.noise_seed`, to round stochastically


class SquaresBatch(NamedTuple):
    """For `sum_squares`: `out[i]` is the fp64 sum of squares of the i-th `tile` values."""

    values: list[Tensor]
    tiles: list[int]
    outs: list[Tensor]


class ProductsBatch(NamedTuple):
    """For `sum_products`: `out[i]` is the fp64 inner product of a pair's i-th `tile` values."""

    lefts: list[Tensor]
    rights: list[Tensor]
    tiles: list[int]
    outs: list[Tensor]


class FixedTensors(tuple[Tensor, ...]):
    """Tensors that keep their memory and are passed in every step, so their facts can be cached."""

    @cached_property
    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self]

    @cached_property
    def numels(self) -> list[int]:
        return [tensor.numel() for tensor in self]

    @cached_property
    def dtypes(self) -> list[torch.dtype]:
        return [tensor.dtype for tensor in self]
