"""Hands each bucket of a batch to the rule, as a `Chunk`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from shardwise.schedule.rule import Chunk, Rule, Update
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.bucket import Bucket, Staged
from shardwise.schedule.step.plan import Phase, PlanCache, PlanKey
from shardwise.schedule.transfer.task import URGENT, Task
from shardwise.storage import paging


class ApplyPhase:
    """The tasks that call `apply` on a batch's weights and state.

    Uploads do not depend on the gradients' norm, so `prefetch` may begin them while the host is
    still waiting for it. `start` or `cancel` must follow.
    """

    def __init__(
        self,
        apply: Callable[[Chunk], None],
        plans: PlanCache,
        batch: Batch,
        *,
        with_gradients: bool = True,
        phase: Phase = "apply",
    ) -> None:
        self._batch = batch
        uses_storage = tuple([update.uses_storage for update in batch.updates])
        reads_sum = tuple([with_gradients and grad is None for grad in batch.grads])
        key = PlanKey(phase, tuple(batch.param_states), uses_storage, reads_sum)
        self._buckets = plans.buckets(key)
        self._grad_scale: Future[float | None] = Future()
        self._work = partial(_apply, apply, self._grad_scale, with_gradients)

    def prefetch(self) -> None:
        streamed = [bucket for bucket in self._buckets if bucket.streams_state]
        self._buckets = [bucket for bucket in self._buckets if not bucket.streams_state]
        for bucket in streamed:
            bucket.submit(self._work, self._batch)

    def start(self, grad_scale: float = 1.0, priority: int | None = None) -> list[Task]:
        """Start the updates. Returns the tasks that `prefetch` has not submitted."""
        self._grad_scale.set_result(grad_scale)
        # Kernels write by address; this lets autograd refuse a graph that saved the old weights.
        torch.autograd.graph.increment_version([state.param for state in self._batch.param_states])
        return [bucket.submit(self._work, self._batch, priority) for bucket in self._buckets]

    def cancel(self) -> None:
        """Unless the updates have started, make prefetched tasks put their state back unchanged."""
        if not self._grad_scale.done():
            self._grad_scale.set_result(None)


def _apply(
    apply: Callable[[Chunk], None],
    scale: Future[float | None],
    with_gradients: bool,
    bucket: Bucket,
    local_grads: Sequence[Tensor | None],
    updates: Sequence[Update],
    staged: Staged,
) -> None:
    if (grad_scale := scale.result()) is None:
        return
    state = bucket.state(staged)
    none: Sequence[Tensor | None] = [None] * len(updates)
    master_extras = state.get(bucket.param_states[0].spec.master_extra_name or "", none)
    weights: Sequence[Tensor] = bucket.weights
    if bucket.strided:
        pairs = zip(weights, bucket.slices, strict=True)
        weights = [weight.contiguous().view(row_slice.shape) for weight, row_slice in pairs]
    grads = bucket.gradients(local_grads, staged) if with_gradients else []
    for index in bucket.mapped:
        paging.fault_in(weights[index], writing=True)
        if grads:
            paging.fault_in(grads[index])
    apply(Chunk(weights, master_extras, grads, state, bucket.origins, updates, grad_scale))
    for index in bucket.strided:
        original = bucket.weights[index]
        original.copy_(weights[index].view(original.shape))


def update_low_rank_state(rule: Rule, plans: PlanCache, batch: Batch, grad_scale: float) -> None:
    """Call `rule.apply_low_rank` on a batch of projected gradients. The current stream waits."""

    def work(
        bucket: Bucket, grads: Sequence[Tensor | None], updates: Sequence[Update], staged: Staged
    ) -> None:
        values = bucket.gradients(grads, staged)
        tensors = values, [None] * len(values), values
        rule.apply_low_rank(
            Chunk(*tensors, bucket.state(staged), bucket.origins, updates, grad_scale)
        )

    count = len(batch.param_states)
    key = PlanKey("low_rank", tuple(batch.param_states), (True,) * count, (False,) * count)
    for task in [bucket.submit(work, batch, URGENT) for bucket in plans.buckets(key)]:
        task.wait_on_stream()
