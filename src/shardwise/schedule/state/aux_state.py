"""Converts aux state to the tensors that state dicts and checkpoints hold, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.parallel.layout import Layout
from shardwise.schedule.rule import NO_AUX_STATE, AuxState, Needs


def aux_state_tensors(aux_state: AuxState) -> dict[str, Tensor]:
    """Copy each value to a tensor on the host."""
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if isinstance(value, Tensor)
        else torch.tensor(
            value, dtype=torch.int64 if type(value) is int else torch.float64, device="cpu"
        )
        for name, value in aux_state.items()
    }


def first_aux_state(needs: Needs, layout: Layout) -> AuxState:
    """This rank's aux state before any step."""
    return {
        name: layout.local(value) if name in needs.sharded_aux_state else value
        for name, value in needs.aux_state.items()
    }


def read_aux_state(needs: Needs, layout: Layout, read: Callable[[str], object]) -> AuxState:
    """This rank's aux state, checked, from the logical tensor that `read` gives for each name."""
    aux_state: dict[str, Any] = {}
    for name, first in needs.aux_state.items():
        value = read(name)
        if not isinstance(first, Tensor):  # Other libraries' optimizers save numbers in any form.
            if isinstance(value, Tensor) and value.shape == (1,):
                value = value[0]
            elif type(value) in (int, float):
                value = aux_state_tensors({name: value})[name]
        like = first if isinstance(first, Tensor) else aux_state_tensors({name: first})[name]
        if not (
            isinstance(value, Tensor)
            and value.shape == like.shape
            and (
                value.dtype == like.dtype
                or (value.is_floating_point() and like.is_floating_point())
            )
        ):
            raise ValueError(f"has a {name} that is not {like.dtype} {tuple(like.shape)}")
        own = layout.local(value) if name in needs.sharded_aux_state else value
        aux_state[name] = own.to(like.dtype, copy=True) if like is first else own.item()
    if needs.check_aux_state:
        needs.check_aux_state(aux_state)
    return aux_state


def aux_state_bytes(aux_state: AuxState) -> int:
    """The size of the floating-point tensors. The rest is next to nothing."""
    return sum(
        v.nbytes for v in aux_state.values() if isinstance(v, Tensor) and v.is_floating_point()
    )


def aux_state_on(device: torch.device, aux_state: AuxState) -> AuxState:
    """Move the tensors to `device`. Parameters with none all get one object, to share an update."""
    moved = {name: v.to(device) if isinstance(v, Tensor) else v for name, v in aux_state.items()}
    return moved or NO_AUX_STATE
