"""What an algorithm tells the scheduler, and what it is given in return.

An update has three phases. The rule *measures* partial sums on the rows that this process has; the
scheduler *reduces* them over all rows, batched over the parameters; the rule *applies* the update.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

Options = Mapping[str, Any]


def coded_names(name: str) -> tuple[str, str]:
    """What compact state has in the place of `name`: see `kernels.codes`."""
    return f"{name}_codes", f"{name}_scales"


@dataclass(frozen=True, slots=True)
class Update:
    """What all the rows of a parameter have in common during a step. Parameters may share one."""

    options: Options  # the group's hyperparameters
    step: int  # counted from 1, for this parameter
    sums: Tensor | None = None  # what `measure` returned, summed over the logical tensor
    guard: Tensor | None = None  # one fp64 value; `apply` must write nothing unless it is finite


@dataclass(frozen=True, slots=True)
class Chunk:
    """Runs of whole rows, of one or more parameters, as parallel lists on one device.

    The tensors at one index are contiguous and have the same rows: each is a matrix, or for a 1-D
    parameter a vector. State is either exact or, under `coded_names`, compact.
    """

    weights: Sequence[Tensor]
    extensions: Sequence[Tensor | None]  # with the weights, the fp32 masters: see `kernels.master`
    grads: Sequence[Tensor]
    state: Mapping[str, Sequence[Tensor]]
    origins: Sequence[int]  # the index of each first weight in its flattened logical tensor
    updates: Sequence[Update]
    grad_scale: float  # from clipping; neither gradients nor sums have been multiplied by it


class Rule(ABC):
    """An algorithm, written on plain tensors."""

    #: State with one value for each weight, which starts at zero.
    state: Mapping[str, torch.dtype]

    #: The state that `apply` can also take in 8 bits, with the type of its codes.
    codes: Mapping[str, torch.dtype] = MappingProxyType({})

    #: Options of torch's own version of the algorithm, with the values that this one stands for.
    #: Checkpoints hold them, so that torch's optimizer can resume from ours.
    torch_options: Options = MappingProxyType({})

    @abstractmethod
    def check(self, options: Options) -> None:
        """Raise `ValueError` for hyperparameters that make no sense."""

    def measure(self, grad: Tensor, update: Update) -> Tensor | None:
        """Sums over the rows of `grad`, which may be none. Their shape must not depend on that."""
        return None

    @abstractmethod
    def apply(self, chunk: Chunk) -> None:
        """Update weights and state in place. No row may depend on which others come with it."""
