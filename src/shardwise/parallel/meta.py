"""Giving memory to a model that was built on the meta device, before weights are loaded."""

import math

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import replace_tensor, units_of
from shardwise.parallel.residence import Residence


def lacks_values(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def materialize(model: nn.Module) -> None:
    """Zeros, where each tensor belongs. Ties hold, and so do an optimizer's references."""
    units = units_of(model)
    device = units[0].device if units else torch.device("cpu")
    _compute_buffers(model, device)
    for residence in Residence.all_in(model):
        residence.materialize()
    for unit in units:
        for shard in unit.shards:
            if shard.param.is_meta:
                size, dtype = shard.padded.numel(), shard.param.dtype
                shard.move_to(torch.zeros(size, dtype=dtype, device=unit.device))
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta:
            replace_tensor(tensor, torch.zeros_like(tensor, device=device))


def _compute_buffers(model: nn.Module, device: torch.device) -> None:
    """Those that no checkpoint holds, such as rotary frequencies. Only the model knows them."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))

    def visit(module: nn.Module, path: str, initialize: object) -> None:
        initialize = getattr(module, "_init_weights", initialize)  # as in Hugging Face's models
        unsaved = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if buffer.is_meta and id(buffer) not in saved
        }
        marks = {name: _unwritten(buffer, device) for name, buffer in unsaved.items()}
        for name, mark in marks.items():
            setattr(module, name, mark.clone())
        if unsaved and callable(initialize):
            with device:
                initialize(module)
        if left := [name for name, mark in marks.items() if _same(getattr(module, name), mark)]:
            for name, buffer in unsaved.items():
                setattr(module, name, buffer)
            raise ValueError(
                f"the buffer {path}{left[0]} is on the meta device and in no state dict, so "
                "nothing can load it; give it its values first"
            )
        for name, child in module.named_children():
            visit(child, f"{path}{name}.", initialize)

    visit(model, "", None)


def _unwritten(like: Tensor, device: torch.device) -> Tensor:
    """Values that no initializer would choose."""
    if like.is_floating_point() or like.is_complex():
        return torch.full_like(like, math.nan, device=device)
    bits = torch.randint(2, like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * 111).to(device, like.dtype)


def _same(tensor: Tensor, mark: Tensor) -> bool:
    return bool(mark.numel()) and bool(tensor.isnan().all() or torch.equal(tensor, mark))
