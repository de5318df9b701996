"""All the hooks of one optimizer, and which optimizer owns each parameter."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.collectives import world_size
from shardwise.parallel.ddp import wrappers_of
from shardwise.parallel.downloads import downloaders_of
from shardwise.parallel.internals import is_in_backward
from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.recovery import guard_passes
from shardwise.parallel.structure import unwrap
from shardwise.schedule.attach.forward_wait import ForwardWaitHooks
from shardwise.schedule.attach.grads import GradHooks, Taker
from shardwise.schedule.attach.taken_grads import TakenGradients
from shardwise.schedule.failure import Failure
from shardwise.schedule.hooks import WeakHook
from shardwise.schedule.settings import Settings
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step.collect import GradCollector

# By the `id` of each parameter, the hooks of the optimizer that bound it last.
_owners: weakref.WeakValueDictionary[int, "HookSet"] = weakref.WeakValueDictionary()


def take_over(param_ids: Iterable[int]) -> None:
    """Keep older optimizers from taking these parameters' gradients, or from stopping the model."""
    for owner in _owners_of(param_ids):
        owner.detach()
        owner.failure.release_model()


def _owners_of(param_ids: Iterable[int]) -> set["HookSet"]:
    return set(filter(None, map(_owners.get, param_ids)))


class HookSet:
    """Installs the hooks that an optimizer's settings call for, each time it binds parameters.

    Args:
        is_secondary: If True, the parameters keep their present owner.
    """

    def __init__(
        self,
        model: nn.Module | None,
        settings: Settings,
        failure: Failure,
        collector: GradCollector,
        is_secondary: bool,
    ) -> None:
        self.failure = failure
        self._model = model
        self._settings = settings
        # Weak, since the collector leads back to the optimizer, which must be free to die.
        self._take: weakref.WeakMethod[Taker] = weakref.WeakMethod(collector.take)
        self.taken = TakenGradients(settings, collector)
        self._is_secondary = is_secondary
        self._forward_wait: ForwardWaitHooks | None = None
        self._grads: GradHooks | None = None
        self._handles: list[RemovableHandle] = []
        self._is_installing = False

    def install(self, param_states: Mapping[int, ParamState]) -> None:
        """Replace all hooks with those for these parameters."""
        self._is_installing = True
        self.remove()
        if not self._is_secondary:
            for owner in _owners_of(param_states):
                owner.detach()
            _owners.update(dict.fromkeys(param_states, self))
        if self._settings.needs_norms and not self._settings.offload_grads:
            for downloader in downloaders_of(param_states):
                downloader.start_measuring()
        if self._model is not None:
            self._hook(self._model, param_states)
        self._is_installing = False

    def _hook(self, model: nn.Module, param_states: Mapping[int, ParamState]) -> None:
        # With several ranks, a framework may yet wrap it in DDP.
        if world_size() > 1 or sharded_parameters(model) or wrappers_of(model):
            guard_passes(model)
        if self._settings.takes_gradients_in_backward:
            self._grads = GradHooks(
                model, param_states, self._take, self.taken, self._settings.mode
            )
            self._handles += self._grads.handles
        if self._settings.needs_model:
            self._forward_wait = ForwardWaitHooks(model, param_states, self.failure)
            self._handles += self._forward_wait.handles
        else:
            refuse = WeakHook(self.failure.check_model)
            self._handles.append(unwrap(model).register_state_dict_pre_hook(refuse))

    def remove(self) -> None:
        self._forward_wait = self._grads = None
        while self._handles:
            self._handles.pop().remove()

    def are_incomplete(self) -> bool:
        """Whether the last `install` raised, or the model has since come to need more hooks."""
        return self._is_installing or bool(self._grads and self._grads.misses_parameters())

    def owns(self, param_id: int) -> bool:
        """Whether no other optimizer has bound this parameter since this one did."""
        return _owners.get(param_id) is self

    def detach(self) -> None:
        """Leave gradients in `.grad` until the next `install`."""
        if self._grads:
            self._grads.close()
        self.taken.clear()

    @property
    def are_detached(self) -> bool:
        return bool(self._grads and self._grads.is_closed)

    def before_forward(self) -> None:
        if self._forward_wait and self._model is not None:
            self._forward_wait.enter(self._model)
        if self._grads and torch.is_grad_enabled():
            if not is_in_backward():
                self._grads.forget_last_backward()
            self._grads.require_reduction()
        self.failure.check_model()

    def before_replica_forward(self) -> None:
        """Like `before_forward`, for a copy of the model that `nn.DataParallel` has made."""
        if self._forward_wait and self._model is not None:
            self._forward_wait.enter_replica(self._model)
        self.failure.check_model()

    @contextmanager
    def training_without_grad(self) -> Iterator[None]:
        """Count a forward in here as a training pass, although gradients are disabled."""
        with self._forward_wait.training() if self._forward_wait else nullcontext():
            yield

    def end_step(self, param_states: Iterable[ParamState]) -> None:
        """Make the current stream wait for every update that no forward hook will wait for."""
        if self._settings.overlap and self._forward_wait:
            self._forward_wait.end_step()
        else:
            for state in param_states:
                state.pending.wait_on_stream()
