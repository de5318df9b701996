"""Element-wise maths on flat tensors: Numba on the CPU, Triton on a GPU, one signature."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch

from shardwise.kernels import reference
from shardwise.kernels.tasks import AdamWCoefficients, AdamWTask, SquaresTask

__all__ = ["AdamWCoefficients", "AdamWTask", "SquaresTask", "adamw", "backend_for", "sum_squares"]


class Backend(Protocol):
    def adamw(self, tasks: Sequence[AdamWTask]) -> None: ...

    def sum_squares(self, tasks: Sequence[SquaresTask]) -> None: ...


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


def adamw(tasks: Sequence[AdamWTask]) -> None:
    """Run tasks that are all on one device, which must be the current one."""
    if tasks:
        backend_for(tasks[0].weight.device).adamw(tasks)


def sum_squares(tasks: Sequence[SquaresTask]) -> None:
    """Run tasks that are all on one device, which must be the current one."""
    if tasks:
        backend_for(tasks[0].values.device).sum_squares(tasks)
