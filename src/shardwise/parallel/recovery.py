"""Leaves DDP and FSDP2 ready for the next step after a pass that raised or had no backward.

Both engines keep state from the start of a forward to the end of its backward, and neither notices
an exception. A forward that raises is cleaned up at once. Nothing runs when a backward raises, so
that is cleaned up by whatever comes first: a listing of the model's parameters, as in
`model.zero_grad()`; a shardwise optimizer's `zero_grad()`; or the next forward.

Pickled models name the hooks in this file, so keep their names and this module path.
"""

import threading
from collections.abc import Container, Iterator
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.parallel import internals
from shardwise.parallel.ddp import wrappers_of
from shardwise.parallel.internals import ddp, fsdp
from shardwise.parallel.state import guarded_models, parallel_state
from shardwise.parallel.structure import unwrap


def guard_passes(model: nn.Module) -> None:
    """Hook a model that is under DDP or FSDP2, or may come to be. A second call does nothing."""
    state = parallel_state(model)
    if not state.is_guarded:
        # An optimizer calls this inside the first forward, which the pre-hook then misses.
        state.is_guarded, state.thread = True, threading.get_ident()
        model.register_forward_pre_hook(_before_forward, prepend=True)
        model.register_forward_hook(_after_forward, always_call=True)


def recover_all() -> None:
    """Clean up after every interrupted pass that this thread ran."""
    for model in guarded_models():
        _recover_backward(model)
        _recover_forward(model, own_calls=0)


def drop_unreduced_gradients(param_ids: Container[int]) -> None:
    """Clear what FSDP2 keeps of these parameters under `set_requires_gradient_sync(False)`."""
    for unit in (unit for model in guarded_models() for unit in fsdp.units_of(model)):
        for shard in unit.shards:
            if id(shard.param) in param_ids:
                shard.drop_gathered_gradient()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_forward(model: nn.Module, _: object) -> None:
    if internals.is_replica(model):
        return
    _recover_backward(model)
    units = fsdp.units_of(model)
    if _recover_forward(model, own_calls=1) and units:
        raise RuntimeError(
            "the last forward was interrupted while FSDP2 showed gathered copies of the "
            "parameters, so a zero_grad() may have missed their gradients; call it again"
        )
    state = parallel_state(model)
    state.is_in_forward, state.thread = True, threading.get_ident()
    if isinstance(model, DistributedDataParallel):
        _before_ddp_forward(model)
    # FSDP2 keeps gathered weights after a forward with no backward, and would go on using them
    # after the shards have changed. A write through `.data` is not counted, so hidden ones go too.
    writes = sum(internals.write_count(shard.param) for unit in units for shard in unit.shards)
    for unit in units:
        if writes != state.shard_writes or unit.is_hidden:
            unit.reshard()
    state.shard_writes = writes


def _before_ddp_forward(wrapper: DistributedDataParallel) -> None:
    ddp.forget_cleared_gradients(wrapper)
    if not torch.is_grad_enabled() or wrapper.static_graph:
        return
    state = parallel_state(wrapper)
    if state.awaits_reduction and not wrapper.require_backward_grad_sync:
        # An earlier forward had no backward, so DDP would reduce this micro-batch, under no_sync().
        ddp.cancel_reduction(wrapper)
        state.cancellations += 1
    state.awaits_reduction = wrapper.require_backward_grad_sync


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _after_forward(model: nn.Module, _: object, output: Any) -> None:
    if internals.is_replica(model):
        return
    state = parallel_state(model)
    state.is_in_forward = False
    if internals.is_in_backward():  # activation checkpointing around the whole model
        return
    units = fsdp.units_of(model)
    if output is None and units:  # as it is if the forward has raised
        fsdp.reset_after_error(model)
    elif not torch.is_grad_enabled():
        for unit in units:
            unit.reshard()
    else:
        for unit in units:
            unit.hide_gathered()
        cancellations = state.cancellations if state.awaits_reduction else None
        for tensor in internals.tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(_begin_backward, ref(model), cancellations))


def _begin_backward(weak_model: ref[nn.Module], cancellations: int | None, _: Tensor) -> None:
    if (model := weak_model()) is None:
        return
    state = parallel_state(model)
    if cancellations not in (None, state.cancellations):
        raise RuntimeError(
            "a forward under no_sync() came between this forward and its backward, so DDP would "
            "not average these gradients; run the forwards under no_sync() first"
        )
    if state.is_in_backward:
        return
    state.is_in_backward = True
    # Every way to list parameters calls this method, through any wrapper too.
    inner = unwrap(model)
    vars(inner)["named_modules"] = partial(_recover_and_list, inner)
    internals.after_backward(partial(_end_backward, model))


def _end_backward(model: nn.Module) -> None:
    state = parallel_state(model)
    state.is_in_backward = state.awaits_reduction = False
    vars(unwrap(model)).pop("named_modules", None)


def _recover_and_list(inner: nn.Module, *args: Any, **kwargs: Any) -> Iterator[Any]:
    for model in guarded_models():
        _recover_backward(model)
    modules: Iterator[Any] = type(inner).named_modules(inner, *args, **kwargs)
    return modules


def _recover_forward(model: nn.Module, own_calls: int) -> bool:
    """Clean up after a KeyboardInterrupt, for which torch calls no hook. True if there was one."""
    state = parallel_state(model)
    is_own = state.is_in_forward and state.thread == threading.get_ident()
    if not is_own or internals.running_calls(model) > own_calls:
        return False
    state.is_in_forward = False
    fsdp.reset_after_error(model)
    return True


def _recover_backward(model: nn.Module) -> None:
    state = parallel_state(model)
    # Another thread could not tell an interrupted backward from one that is still running.
    is_own = state.is_in_backward and state.thread == threading.get_ident()
    if not is_own or internals.is_in_backward():
        return
    _end_backward(model)
    fsdp.reset_after_error(model)
    fsdp.drop_gathered_gradients(model)
    for wrapper in wrappers_of(model):
        if relay := parallel_state(wrapper).relay:
            relay.wait_for_reductions()
        ddp.reset_reducer(wrapper)
