"""Which tensors hold a parameter's state, and on which tiers. It allocates nothing."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from shardwise.kernels.codes import coded_names, groups_in
from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.parallel.layout import Layout
from shardwise.schedule.rule import Location, Needs, State
from shardwise.schedule.settings import Settings
from shardwise.schedule.state.hot_columns import hot_name
from shardwise.storage.policy import Precision, Tier

#: The name and type of the state that completes a weight's fp32 master.
MASTER_EXTRAS = {
    torch.bfloat16: ("remainder", torch.int16),
    torch.float16: ("master", torch.float32),
}
MASTER_EXTRA_NAMES = {form for name, _ in MASTER_EXTRAS.values() for form in (name, hot_name(name))}
GRAD_SUM = "grad_sum"

# These say what a row is and which tensors are coded, and so are part of the checkpoint format.
WIDEST_ROW = 1 << 16
CODED_WIDTHS = range(32, (1 << 20) + 1)
_LEAST_CODED_ELEMENTS = 4096


class Field(NamedTuple):
    """One stored tensor. A declared `State` is one field, or in compact form codes and scales."""

    dtype: torch.dtype
    columns: int  # the values that it has for each row
    location: Location
    of: torch.Size  # the logical shape whose rows those are: the weight's, or a low-rank one
    is_low_rank: bool = False

    def shape(self, rows_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The field's shape for all or some of the rows of `of`, which have `rows_shape`."""
        if self.columns == row_width(self.of):
            return rows_shape
        return (*rows_shape[: _row_dims(self.of)], self.columns)


def _row_dims(shape: torch.Size) -> int:
    count = 1
    while count < len(shape) - 1 and math.prod(shape[count:]) > WIDEST_ROW:
        count += 1
    return count


def row_width(shape: torch.Size) -> int:
    """The values in a row: all after the first dimension, or after more for large stacked ones."""
    return max(1, math.prod(shape[_row_dims(shape) :]))


def _is_coded(needs: Needs, shape: torch.Size, precision: Precision) -> bool:
    """Small, narrow and 1-D tensors stay exact: they cost little, and are the most sensitive."""
    return (
        precision == "compact"
        and shape.numel() >= _LEAST_CODED_ELEMENTS
        and row_width(shape) in CODED_WIDTHS
        and needs.hot_columns < row_width(shape)
    )


def _state_fields(needs: Needs, shape: torch.Size, precision: Precision) -> dict[str, Field]:
    fields = {}
    for name, state in needs.state.items():
        of = state.low_rank_shape or shape
        width = row_width(of)
        field = Field(state.dtype, width, state.location, of, state.low_rank_shape is not None)
        if state.codes and _is_coded(needs, of, precision):
            codes, scales = coded_names(name)
            fields[codes] = field._replace(dtype=state.codes)
            fields[scales] = field._replace(dtype=torch.float32, columns=groups_in(width))
        else:
            fields[name] = field
        if state.location == "storage" and 0 < needs.hot_columns < width:
            fields[hot_name(name)] = field._replace(columns=needs.hot_columns, location="device")
    return fields


def fields_of(
    needs: Needs, shape: torch.Size, weight_dtype: torch.dtype, precision: Precision
) -> dict[str, Field]:
    """The fields of the state that the rule declares, and of the weight's master extra."""
    state = dict(needs.state)
    if weight_dtype in MASTER_EXTRAS and needs.keeps_master_extra:
        name, dtype = MASTER_EXTRAS[weight_dtype]
        state[name] = State(dtype)
    fields = _state_fields(needs._replace(state=state), shape, precision)
    if "remainder" in fields and _is_coded(needs, shape, precision):
        fields["remainder"] = fields["remainder"]._replace(dtype=torch.int8)
    if needs.hot_columns == row_width(shape):
        return {name: field._replace(location="device") for name, field in fields.items()}
    return fields


def saved_fields(needs: Needs, shape: torch.Size, found: Collection[str]) -> dict[str, Field]:
    """The fields of state that was saved under the names `found`, in either precision."""
    exact, compact = (_state_fields(needs, shape, each) for each in ("exact", "compact"))
    names = set(found) - MASTER_EXTRA_NAMES | (set() if needs.needs_step else {"step"})
    for fields in (exact, compact):
        if names == {"step", *needs.aux_state, *fields}:
            return fields
    raise ValueError(f"has {sorted(names)}, not {sorted({'step', *needs.aux_state, *exact})}")


@dataclass(frozen=True)
class StateSpec:
    """Describes one parameter's state on this rank."""

    name: str
    layout: Layout
    needs: Needs
    fields: Mapping[str, Field]
    grad_sum: Field | None  # if gradients are offloaded
    priority: int  # of its tasks; lower goes first
    is_plain_torch: bool  # see `Rule.is_plain_torch`
    tier: Tier = "device"  # of the fields whose location is "storage"

    @classmethod
    def of(
        cls,
        name: str,
        layout: Layout,
        dtype: torch.dtype,
        needs: Needs,
        settings: Settings,
        priority: int,
        is_plain_torch: bool,
    ) -> "StateSpec":
        """For a parameter of type `dtype`. Its `tier` is left for the budgets to decide."""
        if dtype not in WEIGHT_DTYPES:
            raise TypeError(f"{name} is {dtype}; shardwise trains fp32, bf16 and fp16 weights")
        shape, grad_sum = layout.shape, None
        if settings.offload_grads:
            grad_sum = Field(settings.grad_dtype or dtype, row_width(shape), "gradients", shape)
        fields = fields_of(needs, shape, dtype, settings.storage.precision)
        return cls(name, layout, needs, fields, grad_sum, priority, is_plain_torch)

    @cached_property
    def tiers(self) -> dict[str, Tier]:
        """The tier of each field."""
        return {name: self._tier_of(field) for name, field in self.fields.items()}

    @cached_property
    def master_extra_name(self) -> str | None:
        return next((name for name, _ in MASTER_EXTRAS.values() if name in self.fields), None)

    @cached_property
    def low_rank_shape(self) -> torch.Size | None:
        return next((field.of for field in self.fields.values() if field.is_low_rank), None)

    @property
    def stored_bytes(self) -> int:
        """The size of the fields that follow `tier`."""
        stored = (field for field in self.fields.values() if field.location == "storage")
        return sum(self._numel(field) * field.dtype.itemsize for field in stored)

    def initial(self, name: str) -> float:
        """The value of a field before the first step."""
        return self.needs.state[name].initial if name in self.needs.state else 0

    def layout_of(self, name: str) -> Layout:
        """How a field, or a sharded tensor of the aux state, is cut among the ranks."""
        return self.layout.like(self.fields[name].of) if name in self.fields else self.layout

    def sizes_on(self, tier: Tier) -> dict[str, tuple[int, torch.dtype]]:
        """The length and type of each tensor on `tier`, with the gradient's under `GRAD_SUM`."""
        held = {**self.fields, GRAD_SUM: self.grad_sum}
        return {
            name: (self._numel(field), field.dtype)
            for name, field in held.items()
            if field and self._tier_of(field) == tier
        }

    def bytes_on(self, tier: Tier) -> int:
        return sum(numel * dtype.itemsize for numel, dtype in self.sizes_on(tier).values())

    def _tier_of(self, field: Field) -> Tier:
        if field.location == "storage":
            return self.tier
        return "cpu" if field.location == "gradients" and self.grad_sum else "device"

    def _numel(self, field: Field) -> int:
        return self.layout.like(field.of).local_shape.numel() // row_width(field.of) * field.columns
