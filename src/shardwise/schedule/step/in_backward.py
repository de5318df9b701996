"""The updates that `overlap="backward"` starts before `step()`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from shardwise.parallel.matrices import Matrices
from shardwise.schedule.rule import Options
from shardwise.schedule.state import slices
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step import norms
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.prepare import Preparation


class BackwardUpdates:
    """One step's updates in backward.

    The host never waits for a gradient's norm. The kernel skips an update whose norm is not finite,
    and `finish` finds out later which those were.
    """

    def __init__(self, prepare: Callable[[Batch], Preparation]) -> None:
        self.options: Sequence[Options] = ()  # each group's, when the first gradient came
        self.param_states: set[ParamState] = set()  # whose gradients for this step are final
        self.was_discarded = False  # by a `zero_grad()`, which came too late
        self._prepare = prepare
        self._started = Batch()
        self._waiting: deque[tuple[Batch, int]] = deque()
        self._waiting_bytes = 0
        self._held = Batch()  # matrices, until there are enough to keep every rank busy

    def offer(self, batch: Batch, lag_bytes: int = 0) -> None:
        """Start the batch once `lag_bytes` of later gradients have come.

        An offloaded gradient has no norm until it has left, and waiting for that would stall
        backward. The lag is in logical bytes, so that all ranks keep to one order of collectives.
        """
        self.param_states.update(batch.param_states)
        nbytes = sum(state.param.numel() * state.dtype.itemsize for state in batch.param_states)
        self._waiting.append((batch, nbytes))
        self._waiting_bytes += nbytes
        while self._waiting and self._waiting_bytes - self._waiting[0][1] >= lag_bytes:
            oldest, nbytes = self._waiting.popleft()
            self._waiting_bytes -= nbytes
            self._start_or_hold(oldest)

    def _start_or_hold(self, batch: Batch) -> None:
        others = Batch()
        for state, grad, update in batch:
            (self._held if _sharing_ranks(state) > 1 else others).add(state, grad, update)
        if others.param_states:
            self.start(others)
        if held := self._held.param_states:
            ranks = _sharing_ranks(held[0])
            nbytes = sum(state.spec.layout.shape.numel() * state.dtype.itemsize for state in held)
            if len(held) >= ranks and nbytes >= ranks * slices.CHUNK_BYTES:
                full, self._held = self._held, Batch()
                self.start(full)

    def start(self, batch: Batch) -> None:
        norms.measure_each(batch)
        self._prepare(batch).apply()
        for state, _, update in batch:
            if state.grad_sum:
                state.grad_sum.clear()
            self._started.add(state, None, replace(update, context=None))  # which may be large

    def finish(self) -> tuple[Tensor, Batch, list[ParamState]]:
        """The squared norm of all gradients, the updates that were made, and the skipped ones."""
        # `step()` has already collected those whose gradients are offloaded.
        left = [index for index, grad in enumerate(self._held.grads) if grad is not None]
        if left:
            self.start(self._held.only(left))
        self._held = Batch()
        on_device = [u.grad_sq_norm for u in self._started.updates if u.grad_sq_norm is not None]
        squares, updated, skipped = norms.to_host(on_device), Batch(), []
        are_finite = squares.isfinite().tolist()
        for (state, _, update), is_finite in zip(self._started, are_finite, strict=True):
            if is_finite:
                updated.add(state, None, update)
            else:
                skipped.append(state)
        return squares.sum(), updated, skipped


def _sharing_ranks(state: ParamState) -> int:
    """How many ranks would wait while one of them transformed this parameter's matrix."""
    shape = state.spec.needs.matrix_shape
    group = Matrices(shape, state.spec.layout.sharding).group if shape else None
    return group.size() if group else 1
