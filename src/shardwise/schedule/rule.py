"""What an algorithm tells the scheduler, and what it is given in return.

An update has three phases. The rule *measures* partial sums on the rows that this process has; the
scheduler *reduces* them over all rows, batched over the parameters; the rule *applies* the update.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Options = Mapping[str, Any]


@dataclass(slots=True)
class Update:
    """What all the rows of one parameter have in common during one step."""

    shape: torch.Size  # of the logical tensor
    options: Options  # the group's hyperparameters; one object for the whole group
    step: int  # counted from 1, for this parameter
    grad_scale: float = 1.0  # from clipping; gradients and sums have not been multiplied by it
    sums: Tensor | None = None  # what `measure` returned, summed over the logical tensor
    guard: Tensor | None = None  # one fp64 value; `apply` must write nothing unless it is finite


@dataclass(slots=True)
class Rows:
    """Consecutive rows of one parameter, as contiguous matrices of one shape on one device."""

    weight: Tensor
    extension: Tensor | None  # with `weight`, the fp32 master: see `kernels.master`
    grad: Tensor
    state: Mapping[str, Tensor]
    update: Update


class Rule(ABC):
    """An algorithm, written on plain tensors."""

    #: State with one value for each weight, which starts at zero.
    state: Mapping[str, torch.dtype]

    @abstractmethod
    def check(self, options: Options) -> None:
        """Raise `ValueError` for hyperparameters that make no sense."""

    def measure(self, grad: Tensor, update: Update) -> Tensor | None:
        """Sums over the rows of `grad`, which may be none. Their shape must not depend on that."""
        return None

    @abstractmethod
    def apply(self, chunk: Sequence[Rows]) -> None:
        """Update weights and state in place. No row may depend on which others come with it."""
