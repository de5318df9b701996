"""Updates the parameters that a rule takes as whole matrices, a batch of bounded size at a time.

For each batch, tasks make `Rule.direction` of this rank's rows, one rank runs
`Rule.transform_matrix` on each whole matrix, and tasks move the weights along the result. The
collectives run on the calling thread, so they have one order on all ranks.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

from shardwise import kernels
from shardwise.kernels import Descent
from shardwise.kernels.codes import coded_names
from shardwise.kernels.fp32_update import StoredRows, update_in_fp32
from shardwise.kernels.noise import noise_seed
from shardwise.parallel.matrices import Matrices, share_out, transform_on_owners
from shardwise.schedule.rule import Chunk, Rule, Update
from shardwise.schedule.state import slices
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step.apply import ApplyPhase
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.bucket import Bucket, Staged
from shardwise.schedule.step.plan import PlanCache, PlanKey
from shardwise.schedule.transfer.task import URGENT, Task
from shardwise.storage import paging

#: One batch's directions are being made, one's are transformed, and one's are applied.
BATCHES_AT_ONCE = 3


def batch_bytes() -> int:
    """The most bytes of directions that a rank transforms in a batch, unless one is larger."""
    return slices.CHUNK_BYTES // 2


def stack_bytes() -> int:
    """The most bytes of a stack's matrices in one call, if the rule takes several."""
    return batch_bytes() // 4


def update_matrices(rule: Rule, plans: PlanCache, batch: Batch, grad_scale: float) -> None:
    """Update a batch of matrices. It waits for all but the last few, which bounds its memory."""
    shares = share_out(
        list(map(_matrices_of, batch.param_states)), batch_bytes() // rule.matrix_dtype.itemsize
    )
    started = (
        _Directions(rule, plans, batch.only(list(owners)), list(owners.values()), grad_scale)
        for owners in shares
    )
    current = next(started, None)
    applying: Sequence[Task] = ()
    while current:
        following = next(started, None)  # whose state travels during the matrix products
        current.transform()
        _wait_for_memory(applying)
        applying, current = current.apply(), following


def _matrices_of(state: ParamState) -> Matrices:
    assert state.spec.needs.matrix_shape
    return Matrices(state.spec.needs.matrix_shape, state.spec.layout.sharding)


def _wait_for_memory(tasks: Sequence[Task]) -> None:
    for task in tasks:
        # A task on a GPU's current stream has already let go of its tensors.
        if task.staging.nbytes or not task.runtime.is_accelerator:
            task.wait_for_download()


class _Directions:
    """This rank's rows of the directions of one batch, which tasks begin to fill at once."""

    def __init__(
        self, rule: Rule, plans: PlanCache, batch: Batch, owners: list[int], grad_scale: float
    ) -> None:
        self._rule, self._plans, self._batch, self._owners = rule, plans, batch, owners
        self._rows = {
            state: torch.empty(state.shape, dtype=rule.matrix_dtype, device=state.device)
            for state in batch.param_states
        }
        reads_sum = tuple(grad is None for grad in batch.grads)
        key = PlanKey("direction", tuple(batch.param_states), (True,) * len(owners), reads_sum)
        work = partial(_fill_directions, rule, self._rows, grad_scale)
        self._tasks = [bucket.submit(work, batch, URGENT) for bucket in plans.buckets(key)]

    def transform(self) -> None:
        for task in self._tasks:
            task.wait_on_stream()
        transform_on_owners(
            list(map(_matrices_of, self._rows)),
            list(self._rows.values()),
            [partial(transformed, self._rule, update) for update in self._batch.updates],
            self._owners,
            stack_bytes() // self._rule.matrix_dtype.itemsize if self._rule.takes_stacks else 0,
        )

    def apply(self) -> list[Task]:
        rule, batch = self._rule, Batch()
        for state, _, update in self._batch:
            step_size = rule.matrix_lr(_matrices_of(state).shape[-2:], update.options)
            batch.add(state, self._rows[state], replace(update, context=step_size))
        if rule.calls_apply_direction:
            phase = ApplyPhase(partial(_apply_direction, rule), self._plans, batch)
        else:
            phase = ApplyPhase(_descend, self._plans, batch, phase="weights")
        return phase.start(priority=URGENT)


def transformed(rule: Rule, update: Update, matrix: Tensor) -> Tensor:
    """The checked result of `rule.transform_matrix`."""
    # In backward, this may run inside the user's autocast.
    with torch.autocast(matrix.device.type, enabled=False):
        result = rule.transform_matrix(matrix, MappingProxyType(update.options), update.step)
    return _like(matrix, result, rule, "transform_matrix")


def _like(given: Tensor, result: object, rule: Rule, method: str) -> Tensor:
    if not (isinstance(result, Tensor) and result.shape == given.shape):
        found = tuple(result.shape) if isinstance(result, Tensor) else result
        raise TypeError(
            f"{type(rule).__name__}.{method} must return a tensor of the shape that it is given, "
            f"{tuple(given.shape)}, not {found}"
        )
    return result


def direction_of(rule: Rule, update: Update, grad: Tensor, state: dict[str, Tensor]) -> Tensor:
    """The checked result of `rule.direction`."""
    result = rule.direction(grad, state, MappingProxyType(update.options), update.step)
    return _like(grad, result, rule, "direction")


def _stored_names(rule: Rule) -> set[str]:
    return {key for name in rule.matrix_state for key in (name, *coded_names(name))}


def _fill_directions(
    rule: Rule,
    directions: dict[ParamState, Tensor],
    grad_scale: float,
    bucket: Bucket,
    local_grads: Sequence[Tensor | None],
    updates: Sequence[Update],
    staged: Staged,
) -> None:
    def fill(out: Tensor, update: Update, _: Tensor, grad: Tensor, own: dict[str, Tensor]) -> None:
        out.copy_(direction_of(rule, update, grad, own))
        if update.grad_sq_norm is not None:  # The update is discarded, but an SVD would raise.
            out.masked_fill_(~update.grad_sq_norm.isfinite(), 0)

    state, grads = bucket.state(staged), bucket.gradients(local_grads, staged)
    names = _stored_names(rule).intersection(state)
    for index, (row_slice, grad, update) in enumerate(
        zip(bucket.slices, grads, updates, strict=True)
    ):
        if index in bucket.mapped:
            paging.fault_in(grad)
        no_weight = torch.empty_like(grad, dtype=torch.float32)
        update_in_fp32(
            partial(fill, row_slice.rows_of(directions[bucket.param_states[index]]), update),
            StoredRows(no_weight, None, {name: state[name][index] for name in names}),
            grad,
            state_names=rule.matrix_state.keys(),
            grad_scale=grad_scale,
            step=update.step,
            origin=row_slice.origin,
            grad_sq_norm=update.grad_sq_norm,
        )


def _descend(chunk: Chunk) -> None:
    """The default `Rule.apply_direction`, in one kernel."""
    descents = [
        Descent(
            chunk.weights[index],
            chunk.master_extras[index],
            chunk.grads[index],
            decay=1 - update.options["lr"] * update.options.get("weight_decay", 0),
            step_size=update.context,
            seed=noise_seed(update.step, chunk.origins[index]),
            guard=update.grad_sq_norm,
        )
        for index, update in enumerate(chunk.updates)
    ]
    kernels.backend_for(chunk.weights[0].device).descend(descents)


def _apply_direction(rule: Rule, chunk: Chunk) -> None:
    names = _stored_names(rule).intersection(chunk.state)
    for index, update in enumerate(chunk.updates):
        group = MappingProxyType({**update.options, "matrix_lr": update.context})
        state = {name: chunk.state[name][index] for name in names}
        update_in_fp32(
            partial(rule.apply_direction, group=group, step=update.step),
            StoredRows(chunk.weights[index], chunk.master_extras[index], state),
            chunk.grads[index],
            state_names=rule.matrix_state.keys(),
            grad_scale=1.0,
            step=-update.step,  # Compact state has been rounded once with this step's noise.
            origin=chunk.origins[index],
            grad_sq_norm=update.grad_sq_norm,
        )
