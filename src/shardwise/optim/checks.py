"""Checks of hyperparameters."""

import math
from numbers import Real

from torch import Tensor


def require_number(name: str, value: object, *, below: float = math.inf) -> None:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not (isinstance(number, Real) and 0 <= float(number) < below):
        bound = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a finite number, at least 0{bound}, not {value!r}")
