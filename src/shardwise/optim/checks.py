"""Checks of hyperparameters."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor


def require_number(
    name: str, value: object, *, below: float = math.inf, at_most: float = math.inf
) -> None:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(number, Real) and 0 <= float(number) < below and float(number) <= at_most):
        bound = f" and below {below}" if below < math.inf else ""
        bound += f" and at most {at_most}" if at_most < math.inf else ""
        raise ValueError(f"{name} must be a finite number, at least 0{bound}, not {value!r}")


def require_betas(betas: object) -> None:
    if not (isinstance(betas, tuple | list) and len(betas) == 2):
        raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
    for index, beta in enumerate(betas):
        require_number(f"betas[{index}]", beta, below=1)


def require_finite(name: str, value: object) -> None:
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def require_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) >= least):
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
