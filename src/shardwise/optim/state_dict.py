"""Converts between `ParamState`s and the dictionaries of `torch.optim.Optimizer.state_dict`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.kernels import codes
from shardwise.kernels.codes import coded_names
from shardwise.kernels.master import convert_remainder
from shardwise.schedule.rule import AuxState, Rule
from shardwise.schedule.settings import Groups
from shardwise.schedule.state.aux_state import aux_state_tensors, read_aux_state
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.state.spec import MASTER_EXTRA_NAMES, saved_fields
from shardwise.storage import paging

# Changing a moment's precision takes several temporaries.
_RECODED_AT_ONCE = 1 << 20


class Loaded(NamedTuple):
    """One parameter's part of a state dict, checked and not yet copied."""

    param_state: ParamState
    step: int
    aux_state: AuxState
    tensors: dict[str, Tensor]

    @property
    def drops_master(self) -> bool:
        return bool(
            self.tensors.keys() & (MASTER_EXTRA_NAMES - self.param_state.spec.fields.keys())
        )

    def copy_in(self) -> None:
        self.param_state.set_progress(self.step, self.aux_state)
        state, given = self.param_state.tensors(), self.tensors
        for name in self.param_state.spec.needs.state if given else ():
            if (name in state) != (name in given):
                _recode(name, given, state)
        for name, own in state.items():
            value = given.get(name)
            # Distributed checkpoints load in place.
            if value is not None and value.data_ptr() != own.data_ptr():
                with paging.visiting(own, writing=True), paging.visiting(value):
                    own.copy_(convert_remainder(value, own.dtype))
            elif value is None and (not given or name in MASTER_EXTRA_NAMES):
                with paging.visiting(own, writing=True):
                    own.fill_(self.param_state.spec.initial(name))


def _recode(name: str, given: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> None:
    """Copy a moment from one precision to the other."""
    exact, coded = (own, given) if name in own else (given, own)
    tensors = exact[name], *(coded[key] for key in coded_names(name))
    rows = max(1, _RECODED_AT_ONCE // math.prod(tensors[0].shape[1:]))
    for values, some_codes, scales in zip(*(t.split(rows) for t in tensors), strict=True):
        if exact is own:
            with paging.visiting(values, writing=True):
                values.copy_(codes.decode(some_codes, scales))
        else:
            with paging.visiting(some_codes, scales, writing=True):
                codes.encode(values, some_codes, scales)


def progress_tensors(param_state: ParamState) -> dict[str, Tensor]:
    """The step and this rank's aux state, as tensors on the host."""
    step = torch.tensor(float(param_state.step), dtype=torch.float32, device="cpu")
    return {"step": step, **aux_state_tensors(param_state.aux_state)}


def read_step(step: object, name: str) -> int:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and step >= 0 and step % 1 == 0):
        raise ValueError(f"the saved step of {name} is not a count: {step!r}")
    return int(step)


def export_param_state(param_state: ParamState) -> dict[str, Tensor]:
    return {
        name: param_state.spec.layout_of(name).logical(tensor)
        if name in param_state.spec.fields or name in param_state.spec.needs.sharded_aux_state
        else tensor
        for name, tensor in (progress_tensors(param_state) | param_state.portable_tensors()).items()
    }


def merge_groups(rule: Rule, groups: Groups, saved: Sequence[Mapping[str, Any]]) -> Groups:
    """The saved groups, once they are known to suit `groups`, with any option that they lack."""
    if len(saved) != len(groups):
        raise ValueError(
            f"the saved state has {len(saved)} parameter groups; the optimizer has {len(groups)}"
        )
    merged = []
    for index, (group, other) in enumerate(zip(groups, saved, strict=True)):
        if len(other["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} of the saved state has {len(other['params'])} parameters, "
                f"but the optimizer's has {len(group['params'])}"
            )
        names, saved_names = group.get("param_names", []), other.get("param_names", [])
        if list(names) != list(saved_names) and sorted(names) == sorted(saved_names):
            raise ValueError(
                f"group {index} of the saved state has its parameters in another order"
            )
        # Torch's own helpers turn tuples into lists.
        pairs = {k: tuple(v) for k, v in other.items() if isinstance(group.get(k), tuple)}
        merged.append({**group, **other, **pairs, **({"param_names": names} if names else {})})
        for name in rule.group_state:
            if other.get(name) is None:  # It was saved before the step that adds this.
                merged[-1].pop(name, None)
        rule.check(merged[-1])
    return merged


def check_state(
    param_states: Mapping[int, ParamState], groups: Groups, state_dict: Mapping[str, Any]
) -> list[Loaded]:
    """Check what each parameter would be given. One with no saved state starts afresh."""
    entries = dict(state_dict["state"])
    loads = []
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            entry = entries.pop(key, None)
            if param_state := param_states.get(id(param)):
                fresh = Loaded(param_state, 0, param_state.first_aux_state, {})
                loads.append(_check_entry(param_state, entry) if entry else fresh)
    if entries:
        raise ValueError(f"the saved state has an entry, {next(iter(entries))!r}, in no group")
    if dropped := [load.param_state.spec.name for load in loads if load.drops_master]:
        warnings.warn(
            f"{dropped[0]} was saved with another dtype or rounding, so training goes on from "
            "the model's weights and not from the saved master weights",
            stacklevel=2,
        )
    return loads


def _check_entry(param_state: ParamState, entry: Mapping[str, Any]) -> Loaded:
    try:
        fields = saved_fields(param_state.spec.needs, param_state.spec.layout.shape, entry)
        aux_state = read_aux_state(param_state.spec.needs, param_state.spec.layout, entry.get)
    except ValueError as error:
        raise ValueError(f"the saved state of {param_state.spec.name} {error}") from None
    tensors = {}
    for name in entry.keys() - {"step", *aux_state}:
        value, what = entry[name], f"the saved {name} of {param_state.spec.name}"
        if not isinstance(value, Tensor) or value.is_meta or value.layout is not torch.strided:
            raise ValueError(f"{what} is not a dense tensor with values")
        if (field := fields.get(name) or param_state.spec.fields.get(name)) is None:
            tensors[name] = value  # the master extra of another type of weight, which is dropped
            continue
        if in_pairs := name.endswith("remainder") and value.dtype != torch.int8:
            _check_tensor(what, value, torch.uint8, (*field.shape(field.of), 2))
        else:
            dtype = torch.int8 if name == "remainder" else field.dtype  # in either precision
            _check_tensor(what, value, dtype, field.shape(field.of))
        try:
            local = param_state.spec.layout.like(field.of).local(value)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
        tensors[name] = local.contiguous().view(torch.int16).squeeze(-1) if in_pairs else local
    return Loaded(
        param_state, read_step(entry.get("step", 1), param_state.spec.name), aux_state, tensors
    )


def _check_tensor(what: str, value: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if not (dtype == value.dtype or (dtype.is_floating_point and value.is_floating_point())):
        raise ValueError(f"{what} is {value.dtype}, not {dtype}")
    if value.shape != shape:
        raise ValueError(f"{what} has shape {tuple(value.shape)}, not {tuple(shape)}")
