"""The kernels in Triton, launched on the current stream of their tensors' device.

Division and square roots are correctly rounded and no multiply-add is fused, so results equal the
reference's. In every kernel, `at` is the elements' indices and `inside` masks those in bounds.
"""

import torch

from shardwise.kernels.arguments import SquaresBatch
from shardwise.kernels.gpu.combination import combine
from shardwise.kernels.gpu.compact import compact_adamw
from shardwise.kernels.gpu.descent import descend
from shardwise.kernels.gpu.exact import adamw, columns_adamw
from shardwise.kernels.gpu.inner_products import sum_products
from shardwise.kernels.gpu.launch import BLOCK
from shardwise.kernels.gpu.noise import gaussian
from shardwise.kernels.gpu.perturbation import perturb
from shardwise.kernels.gpu.squares import sum_squares
from shardwise.kernels.gpu.totals import accumulate

__all__ = [
    "accumulate",
    "adamw",
    "columns_adamw",
    "combine",
    "compact_adamw",
    "descend",
    "gaussian",
    "perturb",
    "sum_products",
    "sum_squares",
    "try_launch",
]


def try_launch(device: torch.device) -> None:
    """Raise if Triton cannot build and launch a kernel on this machine."""
    values = torch.ones(BLOCK, dtype=torch.float32, device=device)
    sum_squares(SquaresBatch([values], [BLOCK], [values.new_empty(1, dtype=torch.float64)]))
