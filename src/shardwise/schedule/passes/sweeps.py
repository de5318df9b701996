"""Runs a function over row slices, and moves only the tensors that it reads or writes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from shardwise.schedule.rule import NO_AUX_STATE, Update
from shardwise.schedule.state.allocator import HOST_RING_CHUNKS, RING_CHUNKS
from shardwise.schedule.state.grad_sum import GradSum
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.state.slices import RowSlice, as_rows, chunk_bytes, staged_bytes
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.bucket import Bucket, Member, Staged
from shardwise.schedule.transfer.staging import Transfer
from shardwise.storage import paging
from shardwise.storage.arena import PAGE, aligned
from shardwise.storage.extents import Extent

#: The name of the latest pass's gradient, which is where backward left it.
LATEST = "latest"
#: Stands in for an update in a `Batch`, since a sweep has no hyperparameters.
NO_UPDATE = Update({}, 0, NO_AUX_STATE)
# The sweeps of a step recur, unless each step gives other parameters a gradient.
_MOST_PLANS = 64


class Rows(NamedTuple):
    """A row slice, and by name its tensors on the device."""

    state: ParamState
    row_slice: RowSlice
    tensors: dict[str, Tensor]

    def tiles_of(self, per_tile: Tensor) -> Tensor:
        """This slice's part of a tensor that has a value for each of the parameter's tiles."""
        tile = self.state.tile
        return per_tile[self.row_slice.start // tile : -(-self.row_slice.stop // tile)]


class Sweep(NamedTuple):
    """All that the buckets of a sweep depend on."""

    states: tuple[ParamState, ...]
    sums: tuple[GradSum | None, ...]  # of `LATEST`, if it is used and offloaded
    reads: frozenset[str]
    writes: frozenset[str]


class _Planned(NamedTuple):
    bucket: Bucket
    extents: list[dict[str, Extent]]  # for each slice, those that are not beside the parameter


class Sweeper:
    """Packs each kind of sweep into buckets once. They alias weights and state."""

    def __init__(self) -> None:
        self._plans: dict[Sweep, list[_Planned]] = {}
        self._first_slices: list[list[RowSlice]] = []

    def follow(self, states: Sequence[ParamState]) -> None:
        """Forget the buckets if a parameter or its state has moved."""
        if (first_slices := [state.slices[:1] for state in states]) != self._first_slices:
            self._plans, self._first_slices = {}, first_slices

    def start(
        self, sweep: Sweep, grads: Mapping[ParamState, Tensor], work: Callable[[list[Rows]], None]
    ) -> None:
        """Submit `work` for each bucket. No earlier task may be pending.

        Args:
            grads: The local `LATEST` gradients that are not offloaded.
        """
        if sweep not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[sweep] = list(_pack(sweep))
        batch = Batch()
        for state in sweep.states:
            batch.add(state, grads.get(state), NO_UPDATE)
        for bucket, extents in self._plans[sweep]:
            bucket.submit(partial(_run, work, extents), batch)


def _run(
    work: Callable[[list[Rows]], None],
    extents: Sequence[Mapping[str, Extent]],
    bucket: Bucket,
    grads: Sequence[Tensor | None],
    _: Sequence[Update],
    staged: Staged,
) -> None:
    found = []
    for state, row_slice, grad, away in zip(
        bucket.param_states, bucket.slices, grads, extents, strict=True
    ):
        tensors = dict(row_slice.resident)
        for name, extent in away.items():
            flat = staged[extent] if extent in staged else extent.tensor()
            tensors[name] = as_rows(flat, row_slice.shape)
        if grad is not None:
            tensors[LATEST] = row_slice.rows_of(grad)
            if state.is_mapped:
                paging.fault_in(tensors[LATEST])
        found.append(Rows(state, row_slice, tensors))
    work(found)


def _pack(sweep: Sweep) -> Iterator[_Planned]:
    used = sweep.reads | sweep.writes
    kinds: dict[object, list[tuple[Member, dict[str, Extent]]]] = {}
    for position, (state, grad_sum) in enumerate(zip(sweep.states, sweep.sums, strict=True)):
        for row_slice in state.slices:
            away = {name: extent for name, extent in row_slice.offloaded.items() if name in used}
            if grad_sum:
                away[LATEST] = grad_sum.extent.part(row_slice.start, row_slice.stop)
            kinds.setdefault(state.bucket_kind, []).append(
                (Member(position, state, row_slice), away)
            )

    for members in kinds.values():
        sizes = [sum(map(staged_bytes, away.values())) for _, away in members]
        extents = [extent for _, away in members for extent in away.values()]
        through_host = any(extent.backing.needs_host_buffer for extent in extents)
        limit, pipeline = (
            chunk_bytes("disk" if through_host else "cpu"),
            members[0][0].state.pipeline,
        )
        # The rings were sized without the offloaded gradients, which are the base optimizer's.
        on_device, on_host = (
            min(sum(sizes), max(chunks * limit, 2 * max(sizes)))
            for chunks in (RING_CHUNKS, HOST_RING_CHUNKS)
        )
        pipeline.reserve(
            on_device * pipeline.runtime.is_accelerator, aligned(on_host, PAGE) * through_host
        )
        start, filled = 0, 0
        for index, size in enumerate(sizes):
            if filled and filled + size > limit:
                yield _bucket(sweep, members[start:index])
                start, filled = index, 0
            filled += size
        yield _bucket(sweep, members[start:])


def _bucket(sweep: Sweep, members: Sequence[tuple[Member, dict[str, Extent]]]) -> _Planned:
    extents = [away for _, away in members]
    transfers = [
        Transfer(extent, upload=name in sweep.reads, download=name in sweep.writes)
        for away in extents
        for name, extent in away.items()
    ]
    return _Planned(Bucket([member for member, _ in members], transfers, True), extents)
