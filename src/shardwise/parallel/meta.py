"""Giving memory to a model that was built on the meta device, before weights are loaded."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import replace_tensor
from shardwise.parallel.internals.fsdp import units_of
from shardwise.parallel.offload import ParamOffload

_UNSET = "_shardwise_unset_buffers"
_GUARD = "_shardwise_awaits_weights"
_INITIALIZED = "_is_hf_initialized"


def note_unset_buffers(model: nn.Module) -> None:
    """Remember the buffers on the meta device, which `to_empty` would fill with garbage."""
    for module in model.modules():
        if names := {name for name, b in module.named_buffers(recurse=False) if b.is_meta}:
            setattr(module, _UNSET, names)


def mark_loaded(model: nn.Module) -> None:
    """Allow forwards again after `materialize`, now that the weights are loaded."""
    if guard := vars(model).pop(_GUARD, None):
        guard.remove()


def _refuse_forward(*_: object) -> None:
    raise RuntimeError("this model has no weights, since loading them failed; load others first")


@torch.no_grad()
def materialize(model: nn.Module) -> None:
    """Allocate zeros for every tensor on the meta device. A forward raises until `mark_loaded`.

    Tied weights stay tied, and an optimizer's references stay valid.
    """
    lacks_values = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    if not (lacks_values or any(_UNSET in vars(module) for module in model.modules())):
        return
    units = units_of(model)
    device = units[0].device if units else torch.device("cpu")
    _compute_buffers(model, device)
    if _GUARD not in vars(model):
        setattr(model, _GUARD, model.register_forward_pre_hook(_refuse_forward, prepend=True))
    for offload in ParamOffload.all_in(model):
        offload.materialize()
    for unit in units:
        for shard in unit.shards:
            if shard.param.is_meta:
                size, dtype = shard.padded.numel(), shard.param.dtype
                shard.move_to(torch.zeros(size, dtype=dtype, device=unit.device))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta:
            replace_tensor(tensor, torch.zeros_like(tensor, device=device))


def _compute_buffers(model: nn.Module, device: torch.device) -> None:
    """Have the model initialize buffers that no checkpoint holds, such as rotary frequencies."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))

    def visit(module: nn.Module, path: str, outer: list[tuple[nn.Module, Any]]) -> None:
        # As in Hugging Face's models, where a module's buffer may also be set by one around it.
        initialize = getattr(module, "_init_weights", outer[0][1] if outer else None)
        owners = [(module, initialize), *outer]
        unset = vars(module).pop(_UNSET, ())
        unsaved = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if id(buffer) not in saved and (buffer.is_meta or (initialize and name in unset))
        }
        marks = {name: _unwritten(buffer, device) for name, buffer in unsaved.items()}
        for name, mark in marks.items():
            setattr(module, name, mark.clone())
        left = list(marks)
        for owner, initializer in owners:
            if left and callable(initializer):
                with device, _skipping_parameters(owner):
                    initializer(owner)
            left = [name for name in left if _same(getattr(module, name), marks[name])]
        if left:
            for name, buffer in unsaved.items():
                setattr(module, name, buffer)
            raise ValueError(
                f"the buffer {path}{left[0]} is on the meta device and in no state dict, so "
                "nothing can load it; give it its values first"
            )
        for name, child in module.named_children():
            visit(child, f"{path}{name}.", owners)

    visit(model, "", [])


@contextmanager
def _skipping_parameters(module: nn.Module) -> Iterator[None]:
    """Keep transformers from drawing random values for weights that are about to be loaded."""
    unmarked = [each for each in module.parameters() if not hasattr(each, _INITIALIZED)]
    for parameter in unmarked:
        setattr(parameter, _INITIALIZED, True)
    try:
        yield
    finally:
        for parameter in unmarked:
            delattr(parameter, _INITIALIZED)


def _unwritten(like: Tensor, device: torch.device) -> Tensor:
    """Return values that no initializer would choose, to detect a buffer that none has written."""
    if like.is_floating_point() or like.is_complex():
        return torch.full_like(like, math.nan, device=device)
    bits = torch.randint(2, like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * 111).to(device, like.dtype)


def _same(tensor: Tensor, mark: Tensor) -> bool:
    return bool(mark.numel()) and bool(tensor.isnan().all() or torch.equal(tensor, mark))
