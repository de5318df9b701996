"""The keywords that every optimizer takes, and copies of its groups' hyperparameters."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import torch

from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.schedule.loss_scaling import LossScaling
from shardwise.schedule.rule import Options
from shardwise.storage.policy import Storage

Groups = Sequence[dict[str, Any]]
Overlap = Literal["forward", "backward"] | None


@dataclass(frozen=True)
class Settings:
    """The checked keywords of an `Optimizer`, whose docstring describes them."""

    storage: Storage = field(default_factory=Storage)
    max_grad_norm: float | None = None
    overlap: Overlap = None
    offload_grads: bool = False
    grad_dtype: torch.dtype | None = None
    loss_scaling: LossScaling | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.storage, Storage):
            raise TypeError(
                f"storage must be a Storage, such as Storage('cpu'), not {self.storage!r}"
            )
        if self.overlap not in (None, "forward", "backward"):
            raise ValueError(f"overlap must be None, 'forward' or 'backward', not {self.overlap!r}")
        if not isinstance(self.offload_grads, bool):
            raise TypeError(f"offload_grads must be True or False, not {self.offload_grads!r}")
        if self.max_grad_norm is not None:
            if not (isinstance(self.max_grad_norm, Real) and self.max_grad_norm > 0):
                raise ValueError(
                    f"max_grad_norm must be a positive number or None, not {self.max_grad_norm!r}"
                )
            if self.overlap == "backward":
                raise ValueError(
                    "max_grad_norm cannot be combined with overlap='backward', whose updates start "
                    "before the norm is known; use overlap='forward'"
                )
        if self.grad_dtype is not None:
            if not self.offload_grads:
                raise ValueError("grad_dtype is the type of offloaded gradients: set offload_grads")
            if self.grad_dtype not in WEIGHT_DTYPES:
                raise ValueError(
                    "grad_dtype must be torch.float32, torch.bfloat16 or torch.float16, "
                    f"not {self.grad_dtype!r}"
                )
        if self.loss_scaling is not None:
            if not isinstance(self.loss_scaling, LossScaling):
                raise TypeError(
                    f"loss_scaling must be a LossScaling or None, not {self.loss_scaling!r}"
                )
            if self.overlap == "backward":
                raise ValueError(
                    "loss_scaling cannot be combined with overlap='backward', whose updates start "
                    "before an overflow is known; use overlap='forward'"
                )

    @property
    def takes_gradients_in_backward(self) -> bool:
        return self.overlap == "backward" or self.offload_grads

    @property
    def needs_norms(self) -> bool:
        is_global = self.max_grad_norm is not None or self.loss_scaling is not None
        return is_global or self.overlap == "backward"

    @property
    def needs_model(self) -> bool:
        return self.overlap is not None or self.offload_grads

    @property
    def mode(self) -> str:
        """The keyword to blame when a model is needed, or gradients are taken in backward."""
        if self.offload_grads and self.overlap != "backward":
            return "offload_grads=True"
        return f"overlap={self.overlap!r}"


def read_options(groups: Groups, names: Collection[str] | None) -> list[Options]:
    """Copy the `names` of each group, or with None all its options.

    They are copies because the user may change a group while its update is still running.
    """
    return [
        {name: _plain(group[name]) for name in (_option_names(group) if names is None else names)}
        for group in groups
    ]


def first_change(before: Sequence[Options], now: Sequence[Options]) -> str | None:
    """Name the first option that differs, as in `param_groups[0]['lr']`."""
    for index, (old, new) in enumerate(zip(before, now, strict=False)):
        for name, value in old.items():
            if value is not new.get(name) and value != new.get(name):
                return f"param_groups[{index}][{name!r}]"
    return None


def _option_names(group: dict[str, Any]) -> list[str]:
    return [name for name in group if name not in ("params", "param_names")]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    is_scalar = hasattr(value, "item") and math.prod(value.shape) == 1
    return value.item() if is_scalar else value
