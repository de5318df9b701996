"""Runs a call on some rows at a time, and recomputes each slice in backward.

Each slice runs under torch's non-reentrant checkpoint. The autograd graph is therefore the real
one, and gradients also reach a module through tensors that leave it by a side door.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from shardwise.parallel.internals.modules import parameters_replaced
from shardwise.streaming import host_rng, nested
from shardwise.streaming.calls import Call, Effects
from shardwise.streaming.gradient_sums import GradientSums
from shardwise.streaming.module_state import ModuleState


@dataclass(frozen=True)
class Slicing:
    """How a call's tensors are cut along their first dimension, and its effects joined."""

    size: int
    #: For each input, whether it is cut. Every slice gets the others whole.
    inputs: Sequence[bool]
    #: For each tensor of the effects, whether the slices' are concatenated. If not, they are equal.
    outputs: Sequence[bool]


def split(tensors: Sequence[Tensor], size: int, is_cut: Sequence[bool]) -> list[Sequence[Tensor]]:
    """Return the tensors of each slice. The first tensor is always cut."""
    count = -(-len(tensors[0]) // size)
    pairs = zip(tensors, is_cut, strict=True)
    return list(zip(*(t.split(size) if cut else [t] * count for t, cut in pairs), strict=True))


def _join(
    parts: Sequence[Effects],
    is_cut: Sequence[bool],
    tensors: Sequence[Tensor],
    slices: Sequence[Sequence[Tensor]],
) -> Effects:
    """Concatenate the effects of a call on `slices`, which were split from `tensors`."""
    # An input that is only handed on, like T5's position bias, must not be copied by each block.
    inputs = {
        tuple(map(id, pieces)): whole for whole, *pieces in zip(tensors, *slices, strict=True)
    }

    def concatenate(pieces: list[Tensor]) -> Tensor:
        whole = inputs.get(tuple(map(id, pieces)))
        return torch.cat(pieces) if whole is None else whole

    columns = zip(is_cut, *map(nested.tensors, parts), strict=True)
    joined = iter([concatenate(pieces) if cut else pieces[0] for cut, *pieces in columns])
    effects: Effects = nested.map_leaves(
        lambda leaf: next(joined) if isinstance(leaf, Tensor) else leaf, parts[0]
    )
    return effects


def run_in_slices(call: Call, tensors: Sequence[Tensor], slicing: Slicing) -> Effects:
    """Run `call` slice by slice, where no backward will follow."""
    slices = _slices(tensors, slicing)
    return _join(list(map(call.run, slices)), slicing.outputs, tensors, slices)


def checkpoint_in_slices(
    modules: Sequence[nn.Module],
    call: Call,
    tensors: Sequence[Tensor],
    slicing: Slicing | None,
    load: Callable[[], Sequence[Tensor]],
) -> Effects:
    """Run `call` slice by slice, and keep none of its activations.

    Args:
        modules: The module that is called, and all that are inside it.
        slicing: None runs the whole batch as one slice.
        load: Returns the values of `tensors` in backward.
    """
    inputs = _Inputs(tensors, slicing, load)
    state = ModuleState(modules)
    sums = GradientSums(modules[0].parameters() if slicing else ())
    # `checkpoint` learns from its arguments which device's random state to replay.
    device = tensors[0].new_empty(0)
    slices, parts = _slices(tensors, slicing), []
    # Autocast would keep a 16-bit copy of every block's weights until the forward ends.
    with without_autocast_cache():
        for index, own in enumerate(slices):
            forward = _SliceForward(call, own, partial(inputs.take, index), state)
            # These hooks keep `device` from an enclosing checkpoint, which would otherwise have
            # to recompute up to here.
            with (
                parameters_replaced(modules, sums.aliases()),
                saved_tensors_hooks(_unchanged, _unchanged),
            ):
                parts.append(checkpoint(forward, device, use_reentrant=False))
    state.release_unneeded()
    return _join(parts, slicing.outputs, tensors, slices) if slicing else parts[0]


def save_for_backward(tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Save tensors as an operator would, and return a function that reads them in backward.

    An enclosing checkpoint thus drops them, and later recomputes only as far as this call.
    """
    anchor = torch.empty(0, device="cpu", requires_grad=True)
    output = _Save.apply(anchor, *(tensor.detach() for tensor in tensors))
    return lambda: output.grad_fn.saved_tensors


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _slices(tensors: Sequence[Tensor], slicing: Slicing | None) -> list[Sequence[Tensor]]:
    return split(tensors, slicing.size, slicing.inputs) if slicing else [tensors]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


class _Inputs:
    """A call's inputs in backward. The first slice to run loads them, and each takes its own."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        slicing: Slicing | None,
        load: Callable[[], Sequence[Tensor]],
    ) -> None:
        self._requires_grad = [tensor.requires_grad for tensor in tensors]
        self._slicing = slicing
        self._load = load
        self._loaded: dict[int, Sequence[Tensor]] = {}

    def take(self, index: int) -> Sequence[Tensor]:
        if index not in self._loaded:
            # What an operator saves depends on which of its inputs need a gradient.
            pairs = zip(self._load(), self._requires_grad, strict=True)
            tensors = [tensor.detach().requires_grad_(needs) for tensor, needs in pairs]
            self._loaded = dict(enumerate(_slices(tensors, self._slicing)))
        return self._loaded.pop(index)


class _SliceForward:
    """The function that `checkpoint` calls: first in forward, and again in each backward."""

    def __init__(
        self,
        call: Call,
        tensors: Sequence[Tensor],
        reload: Callable[[], Sequence[Tensor]],
        state: ModuleState,
    ) -> None:
        self._call = call
        self._tensors: Sequence[Tensor] | None = tensors
        self._reload = reload
        self._state = state
        self._rng: host_rng.State | None = None  # unless the forward drew from it

    def __call__(self, _: Tensor) -> Effects:
        tensors, self._tensors = self._tensors, None
        if tensors is not None:
            rng = host_rng.get_state()
            effects = self._call.run(tensors)
            self._rng = None if rng == host_rng.get_state() else rng
            return effects
        tensors = self._reload()
        with self._state.restored(), host_rng.forked(self._rng) if self._rng else nullcontext():
            return self._call.run(tensors)
