"""Saving, loading and gathering a model with its optimizer, under any sharding.

`inspect`, `diff` and `convert` work on the files alone, as `shardwise checkpoint` does.
"""

from shardwise.formats.comparing import diff
from shardwise.formats.converting import convert
from shardwise.formats.inspecting import inspect

__all__ = ["convert", "diff", "inspect"]
