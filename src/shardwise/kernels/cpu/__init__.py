"""The kernels in Numba."""

from shardwise.kernels.cpu.compact import compact_adamw
from shardwise.kernels.cpu.exact import adamw
from shardwise.kernels.cpu.squares import sum_squares

__all__ = ["adamw", "compact_adamw", "sum_squares"]
