"""The tensors that hold one parameter's state. Each *field* has so many values for each row."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch

from shardwise.kernels.codes import groups_in
from shardwise.schedule.rule import Rule, coded_names
from shardwise.storage.policy import Precision

#: The name and type of the state that completes a weight's fp32 master.
EXTENSIONS = {torch.bfloat16: ("remainder", torch.int16), torch.float16: ("master", torch.float32)}

# These say what a row is and which tensors are coded, and so are part of the checkpoint format.
WIDEST_ROW = 1 << 16
CODED_WIDTHS = range(32, (1 << 20) + 1)
_LEAST_CODED_ELEMENTS = 4096


class Field(NamedTuple):
    dtype: torch.dtype
    columns: int

    def shape(self, weight_shape: tuple[int, ...], logical: torch.Size) -> tuple[int, ...]:
        """For some or all of the rows of a weight whose whole shape is `logical`."""
        if self.columns == row_width(logical):
            return weight_shape
        return (*weight_shape[: _row_dims(logical)], self.columns)


def _row_dims(shape: torch.Size) -> int:
    count = 1
    while count < len(shape) - 1 and math.prod(shape[count:]) > WIDEST_ROW:
        count += 1
    return count


def row_width(shape: torch.Size) -> int:
    """A row is everything after the first dimension, or after more of them for stacked matrices."""
    return max(1, math.prod(shape[_row_dims(shape) :]))


def is_coded(shape: torch.Size, precision: Precision) -> bool:
    """Small, narrow and 1-D tensors stay exact: they cost little, and are the most sensitive."""
    return (
        precision == "compact"
        and shape.numel() >= _LEAST_CODED_ELEMENTS
        and row_width(shape) in CODED_WIDTHS
    )


def rule_fields(rule: Rule, shape: torch.Size, precision: Precision) -> dict[str, Field]:
    width, fields = row_width(shape), {}
    for name, dtype in rule.state.items():
        if name in rule.codes and is_coded(shape, precision):
            codes, scales = coded_names(name)
            fields[codes] = Field(rule.codes[name], width)
            fields[scales] = Field(torch.float32, groups_in(width))
        else:
            fields[name] = Field(dtype, width)
    return fields


def extension_field(
    shape: torch.Size, weight_dtype: torch.dtype, precision: Precision
) -> dict[str, Field]:
    if weight_dtype not in EXTENSIONS:
        return {}
    name, dtype = EXTENSIONS[weight_dtype]
    if dtype == torch.int16 and is_coded(shape, precision):
        dtype = torch.int8
    return {name: Field(dtype, row_width(shape))}


def saved_fields(rule: Rule, shape: torch.Size, found: Collection[str]) -> dict[str, Field]:
    """The fields of state that was saved under the names `found`, in either precision."""
    exact, compact = (rule_fields(rule, shape, precision) for precision in ("exact", "compact"))
    for fields in (exact, compact):
        if set(found) == {"step", *fields}:
            return fields
    raise ValueError(f"has {sorted(found)}, not {sorted({'step', *exact})}")
