"""Between slots and the dictionaries of `torch.optim.Optimizer.state_dict`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.schedule.binding import Groups
from shardwise.schedule.rule import Rule
from shardwise.schedule.slots import EXTENSIONS, Slot

_EXTENSION_NAMES = {name for name, _ in EXTENSIONS.values()}


class Loaded(NamedTuple):
    """One slot's share of a state dict, checked and not yet copied."""

    slot: Slot
    step: int
    tensors: dict[str, Tensor]

    def copy_in(self) -> None:
        self.slot.step = self.step
        for name, own in self.slot.portable_state().items():
            if (given := self.tensors.get(name)) is None:
                own.zero_()
            elif given.data_ptr() != own.data_ptr():  # distributed checkpoints load in place
                own.copy_(given)


def step_tensor(slot: Slot) -> Tensor:
    return torch.tensor(float(slot.step), dtype=torch.float32, device="cpu")


def read_step(step: object, name: str) -> int:
    if isinstance(step, Tensor) and step.numel() == 1:
        step = step.item()
    if not (isinstance(step, int | float) and step >= 0 and step % 1 == 0):
        raise ValueError(f"the saved step of {name} is not a count: {step!r}")
    return int(step)


def export_slot(slot: Slot) -> dict[str, Tensor]:
    state = {name: slot.layout.logical(tensor) for name, tensor in slot.portable_state().items()}
    return {"step": step_tensor(slot), **state}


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
        rule.check(merged[-1])
    return merged


def check_state(
    rule: Rule, slots: Mapping[int, Slot], groups: Groups, state_dict: Mapping[str, Any]
) -> list[Loaded]:
    """What each slot would be given. One with no saved state starts afresh, as in torch."""
    entries = dict(state_dict["state"])
    loads = []
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        for param, key in zip(group["params"], saved["params"], strict=True):
            entry = entries.pop(key, None)
            if slot := slots.get(id(param)):
                loads.append(_check_entry(rule, slot, entry) if entry else Loaded(slot, 0, {}))
    if entries:
        raise ValueError(f"the saved state has an entry, {next(iter(entries))!r}, in no group")
    if dropped := [load.slot.name for load in loads if load.tensors.keys() - load.slot.extents]:
        warnings.warn(
            f"{dropped[0]} was saved with another dtype, so training goes on from the model's "
            "weights and not from the saved master weights",
            stacklevel=2,
        )
    return loads


def _check_entry(rule: Rule, slot: Slot, entry: Mapping[str, Any]) -> Loaded:
    expected = {"step", *rule.state}
    if (found := entry.keys() - _EXTENSION_NAMES) != expected:
        raise ValueError(
            f"the saved state of {slot.name} has {sorted(found)}, not {sorted(expected)}"
        )
    tensors, own_state = {}, slot.portable_state()
    for name in entry.keys() - {"step"}:
        value, what = entry[name], f"the saved {name} of {slot.name}"
        if not isinstance(value, Tensor) or value.is_meta or value.layout is not torch.strided:
            raise ValueError(f"{what} is not a dense tensor with values")
        if (own := own_state.get(name)) is not None:
            if not (
                own.dtype == value.dtype or (own.is_floating_point() and value.is_floating_point())
            ):
                raise ValueError(f"{what} is {value.dtype}, not {own.dtype}")
            if value.shape != (shape := slot.layout.logical_shape(own)):
                raise ValueError(f"{what} has shape {tuple(value.shape)}, not {tuple(shape)}")
        try:
            tensors[name] = slot.layout.local(value)
        except ValueError as error:
            raise ValueError(f"{what}: {error}") from None
    return Loaded(slot, read_step(entry["step"], slot.name), tensors)
