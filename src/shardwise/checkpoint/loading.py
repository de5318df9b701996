"""`load`: check all of a checkpoint, and then read each rank's rows of it."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint import matching
from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.extra import read_extra
from shardwise.checkpoint.live import Address, LiveTensor, check_types, take_picture
from shardwise.checkpoint.reads import Copy, Recode, copies, recodes
from shardwise.checkpoint.safetensors_reader import StoredWeights, open_stored
from shardwise.checkpoint.stored import Stored
from shardwise.kernels.threads import in_threads
from shardwise.optim.base import Optimizer
from shardwise.optim.sam import SAM, without_sam
from shardwise.optim.state_dict import read_step
from shardwise.parallel.collectives import world_size
from shardwise.parallel.meta import mark_loaded, materialize
from shardwise.parallel.ranks import rank, together
from shardwise.parallel.structure import parameter_names
from shardwise.schedule.fields import EXTENSION_NAMES, saved_fields
from shardwise.schedule.memos import read_memo
from shardwise.schedule.rule import Memo, coded_names


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | SAM | None = None
) -> dict[str, Any]:
    """Resume from the checkpoint at `path`, and return its `extra`. Every rank must call this.

    It may have been saved at any world size, stage or tier, or by torch's distributed checkpoint
    from `torch.optim.AdamW`; or it may be a folder of safetensors. One that is damaged, or of
    another model, raises `CheckpointError` on every rank before anything is overwritten.

    A model on the meta device gets its memory here, so that no rank ever holds more than its part.
    """
    base = without_sam(optimizer)

    def open_and_verify() -> Stored:
        check_types(model, base)
        stored = open_stored(Path(path))
        stored.verify(rank(), world_size())
        return stored

    stored = together(open_and_verify, CheckpointError)
    prepared = together(lambda: _Load(stored, model, base), CheckpointError)
    together(prepared.run, CheckpointError)
    mark_loaded(model)
    return prepared.extra


class _Load:
    """Everything that can be checked is checked in the constructor, which changes no value."""

    def __init__(self, stored: Stored, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._stored, self._model, self._optimizer = stored, model, optimizer
        self._reads: list[Copy | Recode] = []
        self._progress: dict[str, tuple[int, Memo]] = {}

        home = matching.optimizer_prefix(stored)
        if optimizer is not None and home is None:
            matching.refuse_missing_optimizer(stored)
        states = matching.saved_names(stored, (*home, "state")) if home is not None else {}
        with optimizer.update_scheduler.overlooking_failure() if optimizer else nullcontext():
            weights = take_picture(model, None)
            if isinstance(stored, StoredWeights):
                stored.follow_names(model, weights)
            prefix = matching.model_prefix(stored, weights)
            matching.check_model(stored, prefix, weights)
            del weights
            materialize(model)
            if optimizer is not None:
                # A parameter that is frozen just now keeps its state too.
                names = parameter_names(model)
                own = (param for group in optimizer.param_groups for param in group["params"])
                optimizer.bind([param for param in own if names.get(id(param)) in states])
            self._picture = take_picture(model, optimizer)

        if optimizer is not None and home is not None:
            self._plan_optimizer(optimizer, home, states)
        taken = self._plan_model(prefix)
        if home is not None:
            taken.update(stored.below((*home, "state")), stored.below((*home, "param_groups")))
        others = [address for address in stored.entries if address not in taken]
        self.extra = read_extra(stored, others, rank(), world_size())

    def run(self) -> None:
        optimizer = self._optimizer
        with optimizer.update_scheduler.replacing_state() if optimizer else nullcontext():
            in_threads(lambda read: read.run(), self._reads, lambda read: read.box.numel)
            torch.autograd.graph.increment_version(self._model.parameters())
            if self._computed:
                self._model.load_state_dict(self._computed, strict=False)
            for name, slot in self._picture.slots.items():
                slot.set_progress(*self._progress.get(name, (0, slot.first_memo)))
                if name not in self._progress:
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
                tensor.takes_masters = not isinstance(stored, StoredWeights)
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
            optimizer.update_scheduler.require_same_shapes(
                [own | other for own, other in zip(optimizer.param_groups, saved, strict=True)]
            )
            for name, addresses in states.items():
                found = {str(address[-1]) for address in addresses}
                self._plan_state(name, (*home, "state", name), found)
        except ValueError as error:
            raise CheckpointError(
                f"{stored.folder} does not suit {type(optimizer).__name__}: {error}"
            ) from None

    def _plan_state(self, name: str, home: Address, found: set[str]) -> None:
        stored, slot = self._stored, self._picture.slots[name]
        try:
            saved = saved_fields(slot.needs, slot.layout.shape, found)
            memo = read_memo(slot.needs, slot.layout, lambda key: stored.read((*home, key)))
        except ValueError as error:
            raise ValueError(f"{name} {error}") from None
        if foreign := found & (EXTENSION_NAMES - slot.fields.keys()):
            raise ValueError(f"{name} has a {min(foreign)}, which is for another type of weight")
        self._progress[name] = read_step(stored.read((*home, "step")), name), memo
        own = {
            key: LiveTensor.of(slot.layout_of(key), t) for key, t in slot.portable_state().items()
        }
        for key in sorted(own.keys() & found):
            self._plan_tensor((*home, key), own[key])
        for key in sorted(saved.keys() - own.keys()):
            field = saved[key]
            matching.check_tensor(stored, (*home, key), field.shape(field.of), field.dtype)
        for key in slot.needs.state:
            if (key in saved) != (key in own):
                coded = coded_names(key)
                there, here = ([key], coded) if key in saved else (coded, [key])
                scales = {**saved, **slot.fields}[coded[1]]
                addresses, targets = [(*home, k) for k in there], [own[k] for k in here]
                self._reads += recodes(stored, addresses, targets, scales.shape(scales.of))
        weight = self._picture.tensors["model", name]
        weight.hot = slot.hot_extension(memo)
        if slot.extension in found:  # torch saved our state dict, so the model's are not masters
            weight.extension = weight.hot = None

    def _plan_tensor(self, address: Address, target: LiveTensor) -> None:
        matching.check_tensor(self._stored, address, target.shape, target.dtype)
        self._reads += copies(self._stored, address, target)
