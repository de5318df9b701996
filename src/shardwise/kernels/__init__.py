"""The optimizers' element-wise kernels: Numba on the CPU and Triton on a GPU, with one interface.

`reference` defines each kernel in plain torch, `arguments` describes its inputs, and `backend_for`
picks the implementation for a device. This package also has the threads and streams that kernels
run on, and the matrix products and SVD of the low-rank optimizers.
"""

import warnings
from functools import cache
from typing import Protocol

import torch

from shardwise.kernels import reference
from shardwise.kernels.arguments import (
    AccumulateBatch,
    AdamWBatch,
    AdamWCoefficients,
    ColumnsAdamWBatch,
    Combination,
    CompactAdamWBatch,
    Descent,
    GaussianBatch,
    Perturbation,
    ProductsBatch,
    SquaresBatch,
)

__all__ = [
    "AccumulateBatch",
    "AdamWBatch",
    "AdamWCoefficients",
    "ColumnsAdamWBatch",
    "Combination",
    "CompactAdamWBatch",
    "Descent",
    "GaussianBatch",
    "Perturbation",
    "ProductsBatch",
    "SquaresBatch",
    "backend_for",
]


class Backend(Protocol):
    """The kernels of one backend. On a GPU, each is queued on its device's current stream."""

    def accumulate(self, batch: AccumulateBatch) -> None: ...

    def adamw(self, batch: AdamWBatch) -> None: ...

    def columns_adamw(self, batch: ColumnsAdamWBatch) -> None: ...

    def compact_adamw(self, batch: CompactAdamWBatch) -> None: ...

    def combine(self, combinations: list[Combination]) -> None: ...

    def descend(self, descents: list[Descent]) -> None: ...

    def gaussian(self, batch: GaussianBatch) -> None: ...

    def perturb(self, perturbations: list[Perturbation]) -> None: ...

    def sum_products(self, batch: ProductsBatch) -> None: ...

    def sum_squares(self, batch: SquaresBatch) -> None: ...


@cache
def backend_for(device: torch.device) -> Backend:
    """The kernels for `device`. If Triton cannot run there, warn and use the torch reference."""
    if device.type == "cpu":
        from shardwise.kernels import cpu

        return cpu
    try:
        from shardwise.kernels import gpu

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
