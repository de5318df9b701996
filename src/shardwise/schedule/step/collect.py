"""Collects a step's gradients: from `.grad` in `step()`, and from hooks during backward."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shardwise.parallel.downloads import download_of
from shardwise.schedule.failure import Failure
from shardwise.schedule.rule import NO_AUX_STATE, Options, Update
from shardwise.schedule.settings import Groups, Settings
from shardwise.schedule.state import slices
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.grad_offload import offload_gradients
from shardwise.schedule.step.in_backward import BackwardUpdates
from shardwise.schedule.step.plan import PlanCache
from shardwise.schedule.step.prepare import Preparation
from shardwise.schedule.step.zero1 import Zero1Exchange
from shardwise.schedule.transfer.task import Task

# How many chunks of gradients may wait on the device to be offloaded before backward pauses.
_BACKLOG_CHUNKS = 4


class GradCollector:
    """Offloads gradients if `offload_grads` is set, and starts updates if overlap is "backward".

    Args:
        read_options: Returns a copy of each group's current hyperparameters.
        prepare: Begins the updates of a batch.
    """

    def __init__(
        self,
        settings: Settings,
        read_options: Callable[[], Sequence[Options]],
        prepare: Callable[[Batch], Preparation],
        plans: PlanCache,
        zero1: Zero1Exchange,
        failure: Failure,
    ) -> None:
        self.in_backward = BackwardUpdates(prepare)
        self._settings = settings
        self._read_options = read_options
        self._prepare = prepare
        self._plans = plans
        self._zero1 = zero1
        self._failure = failure
        self._is_accumulating = False
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._transfers: deque[Task] = deque()

    @property
    def is_mid_step(self) -> bool:
        """Whether backward has started updates that `step()` has not yet finished."""
        return bool(self.in_backward.param_states)

    def collect(
        self, groups: Groups, options: Sequence[Options], param_states: Mapping[int, ParamState]
    ) -> Batch:
        """The gradients that backward left in `.grad` or on the host. An error changes nothing."""
        # This runs for every tensor in every step, so it avoids calls where it can.
        batch, is_mid_step = Batch(), self.is_mid_step
        states, grads, updates = batch.param_states, batch.grads, batch.updates
        for group, group_options in zip(groups, options, strict=False):
            update = Update(group_options, 1, NO_AUX_STATE)
            for param in group["params"]:
                state, grad = param_states.get(id(param)), param.grad
                if state is None or (grad is None and not state.has_offloaded_grad):
                    continue
                if is_mid_step and grad is not None:
                    self._refuse_second_gradient(state)
                if update.step != state.step + 1 or state.aux_state is not update.aux_state:
                    update = Update(group_options, state.step + 1, state.aux_state)
                states.append(state)
                grads.append(None if grad is None else state.local_gradient(grad))
                updates.append(update)
        if self._settings.offload_grads:
            self._offload(batch)
        return batch

    def take(self, offered: Sequence[tuple[ParamState, Tensor]]) -> bool:
        """Called during backward with final gradients. False leaves them to add up in `.grad`."""
        updates_now = self._settings.overlap == "backward" and not self._is_accumulating
        offloads, in_backward = self._settings.offload_grads, self.in_backward
        with self._lock, torch.no_grad():
            self._zero1.wait()
            self._failure.check()
            if updates_now and not in_backward.options:
                in_backward.options = self._read_options()
            batch = Batch()
            for state, grad in offered:
                # FSDP2 may move its shards during the first forward, just after they were bound.
                if not state.follow_parameter():
                    raise RuntimeError(
                        f"{state.spec.name} was converted between forward and backward"
                    )
                self._refuse_second_gradient(state)
                local = state.local_gradient(grad)
                options = in_backward.options[state.group] if updates_now else {}
                batch.add(state, local, Update(options, state.step + 1, state.aux_state))
            if offloads:
                self._offload(batch)
            if updates_now:
                first = batch.param_states[0]
                is_on_gpu = first.pipeline.runtime.is_accelerator or download_of(first.param)
                lags = offloads and is_on_gpu
                with self._failure.recording():
                    in_backward.offer(batch, _backlog_bytes() if lags else 0)
        return updates_now or offloads

    def end_backward(self) -> BackwardUpdates:
        """Return the updates that backward has started, and begin with none for the next step."""
        ended, self.in_backward = self.in_backward, BackwardUpdates(self._prepare)
        return ended

    def taken_from(self, param_states: Iterable[ParamState]) -> set[ParamState]:
        """The parameters whose gradients have left `.grad` since the last step."""
        offloaded = {state for state in param_states if state.has_offloaded_grad}
        return offloaded | self.in_backward.param_states

    def drop_sums(self, param_states: Iterable[ParamState]) -> None:
        """Clear the offloaded gradients, except those whose update backward has already begun."""
        for state in param_states if self._settings.offload_grads else ():
            if state.grad_sum and state not in self.in_backward.param_states:
                state.grad_sum.clear()

    def discard(self, param_states: Iterable[ParamState]) -> None:
        """Clear these parameters' gradients for the user, as far as that is still possible."""
        param_states = list(param_states)
        self.drop_sums(param_states)
        in_backward = self.in_backward
        if not (in_backward.was_discarded or in_backward.param_states.isdisjoint(param_states)):
            in_backward.was_discarded = True
            message = "zero_grad() cannot undo the updates that overlap='backward' has started"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def refuse_discarded_step(self) -> None:
        """Raise if training goes on as though `zero_grad()` had undone updates."""
        if self.in_backward.was_discarded:
            raise RuntimeError(
                "overlap='backward' had already updated some weights from the batch that "
                "zero_grad() dropped. Call step() first to keep those updates, or load a "
                "checkpoint; to be able to retry a failed backward, use overlap='forward'"
            )

    def forget_transfers(self) -> None:
        """Call this once all tasks are known to have finished."""
        self._transfers.clear()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A backward in here starts no update."""
        outer, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = outer

    def _refuse_second_gradient(self, state: ParamState) -> None:
        if state in self.in_backward.param_states:
            raise RuntimeError(
                f"{state.spec.name} got a second gradient after overlap='backward' had updated it; "
                "run every micro-batch but the last under `with optimizer.accumulate():`, and use "
                "use_reentrant=False for activation checkpointing"
            )

    def _offload(self, batch: Batch) -> None:
        with self._failure.recording():
            tasks = offload_gradients(self._plans, batch)
        # A gradient that has already come down from the GPU takes no memory there.
        if not all(download_of(state.param) for state in batch.param_states):
            self._transfers += tasks
        # A task that moves nothing is on the CPU, where backward gains nothing by running ahead.
        while self._transfers and not 0 < self._bytes_in_flight() <= _backlog_bytes():
            self._transfers.popleft().wait_for_state()

    def _bytes_in_flight(self) -> int:
        return sum(task.staging.nbytes for task in self._transfers)


def _backlog_bytes() -> int:
    return _BACKLOG_CHUNKS * slices.CHUNK_BYTES
