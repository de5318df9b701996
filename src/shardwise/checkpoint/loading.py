"""`load`: check all of a checkpoint, and then read each rank's rows of it."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwise.checkpoint import matching, plan
from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.errors import CheckpointError, blaming
from shardwise.checkpoint.extra import read_extra
from shardwise.checkpoint.live import Address, LiveTensor, check_types, require_values, take_picture
from shardwise.checkpoint.records import TensorRecord
from shardwise.checkpoint.stored import Stored
from shardwise.kernels.threads import in_threads
from shardwise.optim.base import Optimizer
from shardwise.optim.state_dict import read_step
from shardwise.parallel.collectives import world_size
from shardwise.parallel.ranks import rank, together
from shardwise.parallel.structure import parameter_names


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Resume from the checkpoint at `path`, and return its `extra`. Every rank must call this.

    It may have been saved at any world size, stage or tier, or by torch's distributed checkpoint
    from `torch.optim.AdamW`. One that is damaged, or of another model, raises `CheckpointError` on
    every rank before anything is overwritten.
    """

    def open_and_verify() -> Stored:
        check_types(model, optimizer)
        stored = Stored(Path(path))
        stored.verify(rank(), world_size())
        return stored

    stored = together(open_and_verify, CheckpointError)
    prepared = together(lambda: _Load(stored, model, optimizer), CheckpointError)
    together(prepared.run, CheckpointError)
    return prepared.extra


class _Read(NamedTuple):
    record: TensorRecord
    box: Box
    target: LiveTensor

    def run(self) -> None:
        with blaming(self.record.storage.file):
            place = self.target.place_for(self.box, self.record.dtype)
            values = self.record.read(self.box, place)
        if place is None:
            self.target.write(self.box, values)


class _Load:
    """Everything that can be checked is checked in the constructor, which changes nothing."""

    def __init__(self, stored: Stored, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._stored, self._model, self._optimizer = stored, model, optimizer
        self._reads: list[_Read] = []
        self._steps: dict[str, int] = {}

        home = matching.optimizer_prefix(stored)
        states = matching.saved_names(stored, (*home, "state")) if home is not None else {}
        with optimizer.update_scheduler.overlooking_failure() if optimizer else nullcontext():
            if optimizer is not None:
                # A parameter that is frozen just now keeps its state too.
                names = parameter_names(model)
                own = (param for group in optimizer.param_groups for param in group["params"])
                optimizer.bind([param for param in own if names.get(id(param)) in states])
            self._picture = take_picture(model, optimizer)
        require_values(self._picture)

        prefix = matching.model_prefix(stored, self._picture)
        matching.check_model(stored, prefix, self._picture)
        if optimizer is not None:
            if home is None:
                raise CheckpointError(
                    f"{stored.folder} has no optimizer state; to load only the weights, leave the "
                    "optimizer out"
                )
            self._plan_optimizer(optimizer, home, states)
        taken = self._plan_model(prefix)
        if home is not None:
            taken.update(stored.below((*home, "state")), stored.below((*home, "param_groups")))
        others = [address for address in stored.entries if address not in taken]
        self.extra = read_extra(stored, others, rank(), world_size())

    def run(self) -> None:
        optimizer = self._optimizer
        with optimizer.update_scheduler.replacing_state() if optimizer else nullcontext():
            in_threads(_Read.run, self._reads, lambda read: read.box.numel)
            torch.autograd.graph.increment_version(self._model.parameters())
            if self._computed:
                self._model.load_state_dict(self._computed, strict=False)
            for name, slot in self._picture.slots.items():
                if name in self._steps:
                    slot.step = self._steps[name]
                else:
                    slot.reset()
        if optimizer is not None:
            # The state is in place already; this takes the groups, and runs the user's hooks.
            state_dict = optimizer.state_dict()
            for group, saved in zip(state_dict["param_groups"], self._groups, strict=True):
                group.update(saved)
            optimizer.load_state_dict(state_dict)

    def _plan_model(self, prefix: Address) -> set[Address]:
        """Returns the addresses of the model's entries."""
        stored, picture = self._stored, self._picture
        saved = matching.saved_names(stored, prefix)
        self._computed = {
            key: stored.read_tree(saved[name], len(prefix) + 1)
            for name, key in picture.computed.items()
            if name in saved
        }
        for address, tensor in (*picture.tensors.items(), *picture.replicas.items()):
            if address[0] == "model" and address[1] not in picture.computed:
                self._plan_tensor((*prefix, address[1]), tensor)
        own = (*picture.model_names, *picture.ties)
        return {address for name in own for address in saved.get(name, ())}

    def _plan_optimizer(
        self, optimizer: Optimizer, home: Address, states: dict[str, list[Address]]
    ) -> None:
        stored, picture, rule = self._stored, self._picture, optimizer.update_scheduler.rule
        saved = stored.read_tree(stored.below((*home, "param_groups")), len(home) + 1)
        matching.check_groups(stored, saved, states, picture)
        try:
            self._groups = []
            for group, options in zip(optimizer.param_groups, saved, strict=True):
                rule.check({**group, **options})
                unwanted = {"params", "param_names", *(rule.torch_options.keys() - group.keys())}
                self._groups.append({k: v for k, v in options.items() if k not in unwanted})
            for name, addresses in states.items():
                self._plan_state(name, (*home, "state", name), {str(a[-1]) for a in addresses})
        except ValueError as error:
            raise CheckpointError(
                f"{stored.folder} does not suit {type(optimizer).__name__}: {error}"
            ) from None

    def _plan_state(self, name: str, home: Address, found: set[str]) -> None:
        slot = self._picture.slots[name]
        expected = {"step", *slot.extents.keys() - {slot.extension}}
        if found - {slot.extension} != expected:
            raise ValueError(f"{name} has {sorted(found)}, not {sorted(expected)}")
        self._steps[name] = read_step(self._stored.read((*home, "step")), name)
        for key, tensor in slot.portable_state().items():
            if key in found:
                self._plan_tensor((*home, key), LiveTensor.of(slot.layout, tensor))
        if slot.extension in found:  # torch saved our state dict, so the model's are not masters
            self._picture.tensors["model", name].extension = None

    def _plan_tensor(self, address: Address, target: LiveTensor) -> None:
        matching.check_tensor(self._stored, address, target)
        for record, overlap in self._stored.records(address, target.box):
            parts = overlap.cut(plan.RECORD_BYTES // record.dtype.itemsize)
            self._reads += (_Read(record, part, target) for part in parts)
