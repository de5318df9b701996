"""A running model and optimizer, seen as named logical tensors of which this rank holds parts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.checkpoint.boxes import Box
from shardwise.kernels.master import join_master, split_master
from shardwise.optim.base import Optimizer
from shardwise.optim.state_dict import step_tensor
from shardwise.parallel.internals import reshard
from shardwise.parallel.layout import Layout
from shardwise.parallel.structure import parameter_names, plain_name
from shardwise.schedule.slots import Slot

#: Where something is in the nested dictionary of a checkpoint.
Path = tuple[str | int, ...]


@dataclass
class LiveTensor:
    shape: torch.Size
    box: Box  # the part that this rank holds
    values: Tensor
    extension: Tensor | None = None  # with it, `values` are weights and this stands for the master
    may_differ: bool = False  # between the ranks that hold it, so rank 0's is the one to keep

    @classmethod
    def of(cls, layout: Layout, local: Tensor, extension: Tensor | None = None) -> "LiveTensor":
        box = Box.whole(layout.local_shape)
        if layout.shape:
            box = box._replace(offsets=(layout.rows.start, *box.offsets[1:]))
        return cls(layout.shape, box, local.data, extension)

    @classmethod
    def whole(cls, tensor: Tensor, *, may_differ: bool = False) -> "LiveTensor":
        return cls(tensor.shape, Box.whole(tensor.shape), tensor.data, may_differ=may_differ)

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype if self.extension is None else torch.float32

    def read(self, box: Box) -> Tensor:
        """Part of this rank's part, on the host. It may alias the live memory."""
        index = box.index_in(self.box)
        values = self.values[index].cpu()
        if self.extension is not None:
            values = join_master(values, self.extension[index].cpu())
        return values.contiguous()

    def write(self, box: Box, values: Tensor) -> None:
        index = box.index_in(self.box)
        dtype = self.values.dtype
        if self.extension is not None or (values.dtype, dtype) == (torch.float32, torch.bfloat16):
            # With or without a place for the remainder, a master rounds to the same weight.
            values, extension = split_master(values.float(), dtype)
            if self.extension is not None and extension is not None:
                self.extension[index] = extension
        self.values[index].copy_(values)


@dataclass
class Picture:
    tensors: dict[Path, LiveTensor] = field(default_factory=dict)
    values: dict[Path, Any] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)  # from an alias to the first name
    slots: dict[str, Slot] = field(default_factory=dict)
    groups: list[dict[str, Any]] = field(default_factory=list)  # with names for parameters


def model_entries(model: nn.Module) -> dict[str, tuple[str, Any]]:
    """By plain name, the key and the value of each entry of the model's state dict."""
    reshard(model)
    entries = model.state_dict(keep_vars=True)
    return {plain_name(model, key): (key, value) for key, value in entries.items()}


def take_picture(model: nn.Module, optimizer: Optimizer | None) -> Picture:
    """Waits for pending updates. Trained weights stand for their fp32 masters."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    picture = Picture()
    if optimizer is not None:
        _add_optimizer(picture, model, optimizer)
    slots = {id(slot.param): slot for slot in picture.slots.values()}
    first_names: dict[int, str] = {}
    for name, (_, value) in model_entries(model).items():
        if not isinstance(value, Tensor):
            picture.values["model", name] = value
        elif (first := first_names.setdefault(id(value), name)) != name:
            picture.ties[name] = first
        elif slot := slots.get(id(value)):
            extension = slot.state()[slot.extension] if slot.extension else None
            picture.tensors["model", name] = LiveTensor.of(slot.layout, slot.weight, extension)
        else:
            layout = Layout.of(value, name)
            tensor = picture.tensors["model", name] = LiveTensor.of(layout, layout.local(value))
            tensor.may_differ = not isinstance(value, nn.Parameter)
    return picture


def _add_optimizer(picture: Picture, model: nn.Module, optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be one of shardwise's, not {type(optimizer).__module__}."
            f"{type(optimizer).__name__}"
        )
    names = parameter_names(model)
    for index, group in enumerate(optimizer.param_groups):
        if strangers := [param for param in group["params"] if id(param) not in names]:
            raise ValueError(
                f"group {index} of the optimizer has a parameter, of shape "
                f"{tuple(strangers[0].shape)}, that is not in the model and so has no name"
            )
        picture.groups.append({**group, "params": [names[id(p)] for p in group["params"]]})
    optimizer.bind()
    optimizer.scheduler.require_whole_step()
    for key, slot in optimizer.scheduler.slots.items():
        picture.slots[names[key]] = slot
        home = ("optimizer", "state", names[key])
        picture.tensors[*home, "step"] = LiveTensor.whole(step_tensor(slot))
        for name, tensor in slot.state().items():
            if name != slot.extension:
                picture.tensors[*home, name] = LiveTensor.of(slot.layout, tensor)
