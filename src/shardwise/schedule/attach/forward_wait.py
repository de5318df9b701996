"""Hooks that make the forward pass wait for weights that are still being updated.

A module waits for every parameter below it, because it may read any of them directly, except those
of blocks, which wait for their own. A block, or the model itself, is relied on to wait only if its
hook fired in a training forward of the last step. Any other use of a parameter waits by itself.
"""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.kernels.streams import Runtime
from shardwise.kernels.threads import is_worker_thread
from shardwise.parallel.internals import is_replica
from shardwise.parallel.internals.fsdp import register_all_gather_pre_hook
from shardwise.parallel.param_guards import guard_weights, release_weights
from shardwise.parallel.state import embedding_and_head
from shardwise.parallel.structure import blocks_of, own_parameters
from shardwise.schedule.failure import Failure
from shardwise.schedule.hooks import EagerHook, WeakHook
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.state.pending import PendingUpdate


class ForwardWaitHooks:
    def __init__(
        self, model: nn.Module, param_states: Mapping[int, ParamState], failure: Failure
    ) -> None:
        self._model = model
        self._param_states = param_states
        self._failure = failure
        self._own = {
            module: [param_states[id(param)] for param in params if id(param) in param_states]
            for module, params in own_parameters(model).items()
        }
        inside = {state for own in self._own.values() for state in own}
        self._outside = [state for state in param_states.values() if state not in inside]
        self._blocks = {*blocks_of(model), *embedding_and_head(model)}
        self._is_training = self._trains_without_grad = self._was_replicated = False
        self._called: set[nn.Module] = set()
        self._trusted: set[nn.Module] = set()
        self._needs: dict[nn.Module, list[ParamState]] = {}
        # By device, the stream that was current in the last `step()`.
        self._step_streams: dict[Runtime, object] = dict.fromkeys(
            state.pipeline.runtime for state in param_states.values()
        )
        self._survey(model)

        self.handles: list[RemovableHandle] = [
            model.register_forward_hook(WeakHook(self._after_forward)),
            *register_all_gather_pre_hook(model, WeakHook(self._before_all_gather)),
        ]
        for module, own in self._own.items():
            if own:
                self.handles += (
                    module.register_state_dict_pre_hook(WeakHook(self._before_reading)),
                    module.register_load_state_dict_pre_hook(WeakHook(self._before_writing)),
                )
            # Inner modules wait too, in case they are called on their own.
            if module is not model and self._needs[module]:
                kind = WeakHook if module in self._blocks else EagerHook
                hook = kind(self._before_module, module)
                self.handles.append(module.register_forward_pre_hook(hook, prepend=True))

    def enter(self, module: nn.Module) -> None:
        """Make the current stream wait for the weights that a forward of `module` may read."""
        if module is self._model:
            # An evaluation says nothing about how training calls the model.
            self._is_training = torch.is_grad_enabled() or self._trains_without_grad
        if self._is_training and (module in self._blocks or module is self._model):
            self._called.add(module)
        self._wait_for(self._needs.get(module, ()))

    def enter_replica(self, module: nn.Module) -> None:
        """`nn.DataParallel` has already copied the weights of `module`, so it is too late to wait.

        The module does not count as called, and so `end_step` waits for its weights.
        """
        self._was_replicated = True
        if pending := [state for state in self._needs[module] if state.pending.is_pending]:
            raise RuntimeError(
                f"nn.DataParallel copied {pending[0].spec.name} before its overlapped update had "
                "ended; call optimizer.synchronize() first, or give the wrapper as model="
            )

    @contextmanager
    def training(self) -> Iterator[None]:
        self._trains_without_grad = True
        try:
            yield
        finally:
            self._trains_without_grad = False

    def end_step(self) -> None:
        """Wait now for the weights that no hook is sure to wait for, and guard the rest."""
        self._step_streams = {runtime: runtime.current_stream() for runtime in self._step_streams}
        called, self._called, self._is_training = self._called, set(), False
        if called != self._trusted:
            self._trusted = called
            self._survey(self._model)
        self._wait_for(self._outside if self._model in called else self._param_states.values())
        for state in self._param_states.values():
            if state.pending.is_pending:
                guard_weights(state.param, partial(_wait_for_reader, state.pending, self._failure))
                state.pending.on_done = partial(release_weights, state.param)
        if self._was_replicated:
            self._was_replicated = False
            warnings.warn(
                "nn.DataParallel copies every weight before the forward, so overlap hides no "
                "update; use shardwise.shard with one process for each GPU",
                RuntimeWarning,
                stacklevel=2,
            )

    def _survey(self, module: nn.Module) -> list[ParamState]:
        """Work out what `module`, and each module below it, must wait for."""
        needs = self._needs[module] = list(self._own.get(module, ()))
        for child in module.children():
            below = self._survey(child)
            needs += () if child in self._trusted else below
        return needs

    def _wait_for(self, param_states: Iterable[ParamState]) -> None:
        if pending := [state.pending for state in param_states if state.pending.is_pending]:
            # An update is waited for only once, so a side stream's wait must hold for every stream.
            is_side = any(r.current_stream() != s for r, s in self._step_streams.items())
            for update in pending:
                (update.wait_for_weights if is_side else update.wait_on_stream)()
        self._failure.check_model()

    def _before_module(self, module: nn.Module, called: nn.Module, *_: Any) -> None:
        (self.enter_replica if is_replica(called) else self.enter)(module)

    def _after_forward(self, *_: Any) -> None:
        # The loss may read weights, and backward may reuse the memory of the last gradients.
        self._wait_for(self._param_states.values())

    def _before_writing(self, module: nn.Module, *_: Any) -> None:
        for state in self._own.get(module, ()):
            state.pending.wait_for_weights()

    def _before_reading(self, module: nn.Module, *_: Any) -> None:
        self._before_writing(module)
        self._failure.check_model()

    def _before_all_gather(self, params: Collection[Tensor]) -> None:
        # FSDP2 gathers on streams of its own, which do not wait for the current one.
        states = list(filter(None, map(self._param_states.get, map(id, params))))
        if is_worker_thread():  # which prefetches; the training thread will come here too
            for task in (task for state in states for task in state.pending.tasks()):
                task.wait_for_weights()
            return
        for state in states:
            state.pending.wait_for_weights()
        self._failure.check_model()


def _wait_for_reader(pending: PendingUpdate, failure: Failure) -> None:
    pending.wait_for_weights()
    failure.check_model()
