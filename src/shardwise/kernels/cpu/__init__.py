"""The CPU kernels, which Numba compiles on first use and which are then cached on disk."""

from shardwise.kernels.cpu.combination import combine
from shardwise.kernels.cpu.compact import compact_adamw
from shardwise.kernels.cpu.descent import descend
from shardwise.kernels.cpu.exact import adamw, columns_adamw
from shardwise.kernels.cpu.inner_products import sum_products, sum_squares
from shardwise.kernels.cpu.noise import gaussian
from shardwise.kernels.cpu.perturbation import perturb
from shardwise.kernels.cpu.totals import accumulate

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
]
