"""Element-wise maths on flat tensors: Numba on the CPU, Triton on a GPU, one signature."""

import warnings
from functools import cache
from typing import Protocol

import torch

from shardwise.kernels import reference
from shardwise.kernels.arguments import (
    AdamWBatch,
    AdamWCoefficients,
    CompactAdamWBatch,
    SquaresBatch,
)

__all__ = [
    "AdamWBatch",
    "AdamWCoefficients",
    "CompactAdamWBatch",
    "SquaresBatch",
    "adamw",
    "backend_for",
    "compact_adamw",
    "sum_squares",
]


class Backend(Protocol):
    def adamw(self, batch: AdamWBatch) -> None: ...

    def compact_adamw(self, batch: CompactAdamWBatch) -> None: ...

    def sum_squares(self, batch: SquaresBatch) -> None: ...


@cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        from shardwise.kernels import cpu

        return cpu
    try:
        from shardwise.kernels import gpu

        with torch.cuda.device(device):
            gpu.try_launch(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"Triton cannot run on {device} ({error!r}), so shardwise uses its slower plain torch "
            "kernels. Triton needs a C compiler and the Python headers.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference
    return gpu


def adamw(batch: AdamWBatch) -> None:
    """The batch's device must be the current one."""
    backend_for(batch.weights[0].device).adamw(batch)


def compact_adamw(batch: CompactAdamWBatch) -> None:
    """The batch's device must be the current one."""
    backend_for(batch.weights[0].device).compact_adamw(batch)


def sum_squares(batch: SquaresBatch) -> None:
    """The batch's device must be the current one."""
    backend_for(batch.values[0].device).sum_squares(batch)
