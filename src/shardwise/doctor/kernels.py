"""Comparing a device's kernels with the torch reference, which runs on the CPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, dtype

from shardwise import kernels
from shardwise.doctor import kernel_inputs as make
from shardwise.doctor.comparing import count_differences
from shardwise.doctor.findings import REPORT_IT, Finding, Status
from shardwise.doctor.kernel_inputs import DescentDtypes, Inputs
from shardwise.kernels import reference
from shardwise.kernels.noise import key_of, stream_words

# Keep these lists short: every dtype and shape costs a compilation.
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp16": torch.float16}
_MASTER_EXTRA_DTYPES = {torch.bfloat16: torch.int16, torch.float16: torch.float32}
# A shape that allows vector loads and one that does not, each with a gradient's squared norm.
_CASES = [((24, 1152), None), ((7, 301), 2.0), ((7, 301), math.nan)]
_TILE = 2064
# The relative tolerance for sums of squares, which backends add in different orders.
_SUM_TOLERANCE = 1e-13


def backend(device: str) -> Finding:
    if kernels.backend_for(torch.device(device)) is reference:
        return Finding(
            Status.WARNING,
            "Triton cannot run, so its kernels were not checked, and training uses slower ones",
            "Install triton, a C compiler and the Python headers (on Debian: gcc, python3-dev).",
            {"backend": "reference"},
        )
    name = "Numba" if device == "cpu" else "Triton"
    return Finding(Status.OK, name, details={"backend": name.lower()})


def kernel(device: str, kernel_name: str) -> Finding:
    chosen = kernels.backend_for(torch.device(device))
    if chosen is reference:
        return backend(device)
    kind, make_inputs = _INPUT_MAKERS[kernel_name]
    differences = {}
    for name, weight_dtype in _DTYPES.items():
        if kernel_name == "gaussian" and name != "fp32":
            continue
        torch.manual_seed(0)
        expected = [make_inputs(shape, weight_dtype, guard) for shape, guard in _CASES]
        actual = [make.copy_to(inputs, device) for inputs in expected]
        getattr(reference, kernel_name)(make.batch_of(expected, kind))
        getattr(chosen, kernel_name)(make.batch_of(actual, kind))
        differences[name] = sum(map(_count_wrong, actual, expected))

    details = {"wrong_values": differences}
    if wrong := [f"{count} in {name}" for name, count in differences.items() if count]:
        packages = "numba and llvmlite" if device == "cpu" else "torch and triton"
        advice = f"Do not train on {device}. Try other versions of {packages}, and {REPORT_IT}."
        summary = f"values differ from the reference: {', '.join(wrong)}"
        return Finding(Status.WRONG, summary, advice, details)
    return Finding(Status.OK, f"equals the reference in {', '.join(differences)}", details=details)


def _count_wrong(actual: Inputs, expected: Inputs) -> int:
    """Count the differing values in all tensors, including those the kernel must not change."""
    count = 0
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, Tensor) and wanted.dtype == torch.float64:
            close = got.cpu().isclose(wanted, rtol=_SUM_TOLERANCE, atol=0, equal_nan=True)
            count += int((~close).sum())
        elif isinstance(wanted, Tensor):
            count += count_differences(got, wanted)
    return count


def _adamw(shape: make.Shape, weights: dtype, guard: float | None) -> Inputs:
    return make.random_adamw_inputs(math.prod(shape), weights, weights, 3, guard)


def _compact_adamw(shape: make.Shape, weights: dtype, guard: float | None) -> Inputs:
    return make.random_compact_inputs(shape, weights, weights, 3, guard)


def _columns_adamw(shape: make.Shape, weights: dtype, guard: float | None) -> Inputs:
    return make.random_columns_inputs(shape, 31, weights, weights, guard)


def _accumulate(shape: make.Shape, grads: dtype, guard: float | None) -> Inputs:
    totals = torch.float32 if grads == torch.float16 else grads
    return make.random_accumulate_inputs(math.prod(shape), totals, grads, 0.7, bool(guard), guard)


def _combine(shape: make.Shape, values: dtype, guard: float | None) -> Inputs:
    return make.random_combination(math.prod(shape), values, [values] * 3, 3 if guard else None)


def _descent_dtypes(weights: dtype) -> DescentDtypes:
    return weights, _MASTER_EXTRA_DTYPES.get(weights), weights


def _descend(shape: make.Shape, weights: dtype, guard: float | None) -> Inputs:
    scales = shape if guard else None
    return make.random_descent(shape, _descent_dtypes(weights), scales, 3, guard)


def _perturb(shape: make.Shape, weights: dtype, guard: float | None) -> Inputs:
    return make.random_perturbation(math.prod(shape), _descent_dtypes(weights), 0.3 if guard else 0)


def _gaussian(shape: make.Shape, *_: object) -> Inputs:
    size = math.prod(shape)
    return torch.zeros(size), stream_words(key_of(size), 2**32 - 5), 0.3


def _sum_squares(shape: make.Shape, values: dtype, _: object) -> Inputs:
    size = math.prod(shape)
    sums = torch.zeros(math.ceil(size / _TILE), dtype=torch.float64)
    return (torch.randn(size) * 1e3).to(values), _TILE, sums


def _sum_products(shape: make.Shape, values: dtype, _: object) -> Inputs:
    # Positive, since a sum that cancels has no relative accuracy.
    left, right = ((torch.rand(math.prod(shape)) * 1e3).to(values) for _ in range(2))
    return left, right, _TILE, torch.zeros(math.ceil(len(left) / _TILE), dtype=torch.float64)


_INPUT_MAKERS: dict[str, tuple[Any, Callable[[make.Shape, dtype, float | None], Inputs]]] = {
    "adamw": (kernels.AdamWBatch, _adamw),
    "compact_adamw": (kernels.CompactAdamWBatch, _compact_adamw),
    "columns_adamw": (kernels.ColumnsAdamWBatch, _columns_adamw),
    "accumulate": (kernels.AccumulateBatch, _accumulate),
    "combine": (kernels.Combination, _combine),
    "descend": (kernels.Descent, _descend),
    "perturb": (kernels.Perturbation, _perturb),
    "gaussian": (kernels.GaussianBatch, _gaussian),
    "sum_squares": (kernels.SquaresBatch, _sum_squares),
    "sum_products": (kernels.ProductsBatch, _sum_products),
}
