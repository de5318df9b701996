"""Packs a batch into buckets, once, and reuses them for as long as the same batch recurs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.state.spec import MASTER_EXTRA_NAMES
from shardwise.schedule.step.bucket import Bucket, Member
from shardwise.schedule.transfer.staging import Transfer
from shardwise.storage.extents import Extent

# Plans recur in a short cycle, such as ZenFlow's window, unless each step trains other parameters.
_MOST_PLANS_FOR_A_PARAMETER = 32

#: "direction" leaves the master weights on their tier, and "weights" all other state.
Phase = Literal["apply", "low_rank", "offload", "direction", "weights"]


class PlanKey(NamedTuple):
    """All that the buckets of a batch depend on. The tuples have an entry for each parameter."""

    phase: Phase
    param_states: tuple[ParamState, ...]
    uses_storage: tuple[bool, ...]
    reads_grad_sum: tuple[bool, ...]


class PlanCache:
    """The buckets of recent steps. They alias weights and state, so `clear` it when those move."""

    def __init__(self) -> None:
        self._plans: dict[PlanKey, list[Bucket]] = {}
        self._planned: set[ParamState] = set()
        self._entries = 0

    def buckets(self, key: PlanKey) -> Sequence[Bucket]:
        """The buckets for `key`, in the order in which to submit them."""
        if (plan := self._plans.get(key)) is None:
            if self._entries > _MOST_PLANS_FOR_A_PARAMETER * len(self._planned):
                self.clear()
            plan = self._plans[key] = _pack(key)
            self._planned.update(key.param_states)
            self._entries += len(key.param_states)
        return plan

    def clear(self) -> None:
        self._plans, self._planned, self._entries = {}, set(), 0


@dataclass
class _Filling:
    room: float  # in bytes
    members: list[Member] = field(default_factory=list)


def _pack(key: PlanKey) -> list[Bucket]:
    every: list[_Filling] = []
    open_by_kind: dict[object, _Filling] = {}
    for position, state in enumerate(key.param_states):
        kind = state.bucket_kind, key.uses_storage[position]
        for row_slice in state.low_rank_slices if key.phase == "low_rank" else state.slices:
            filling = open_by_kind.get(kind)
            if filling is None or row_slice.nbytes > filling.room:
                filling = _Filling(state.chunk_bytes if state.needs_buffers else math.inf)
                open_by_kind[kind] = filling
                every.append(filling)
            filling.members.append(Member(position, state, row_slice))
            filling.room -= row_slice.nbytes

    buckets = []
    for members in (filling.members for filling in every):
        first = members[0]
        streams_state = bool(_used_state(key, first)) and key.uses_storage[first.position]
        transfers = (transfer for member in members for transfer in _transfers(key, member))
        buckets.append(Bucket(members, transfers, streams_state))
    # Streamed buckets go first, so that PCIe is busy while the others are computed.
    return sorted(buckets, key=lambda bucket: (not bucket.streams_state, bucket.priority))


def _used_state(key: PlanKey, member: Member) -> dict[str, Extent]:
    """The offloaded state of a slice, less what the phase never needs."""
    offloaded = member.row_slice.offloaded
    if key.phase not in ("direction", "weights"):
        return offloaded
    takes_masters = key.phase == "weights"
    return {n: e for n, e in offloaded.items() if (n in MASTER_EXTRA_NAMES) == takes_masters}


def _transfers(key: PlanKey, member: Member) -> Iterator[Transfer]:
    position, state, row_slice = member
    offloads, reads_grad_sum = key.phase == "offload", key.reads_grad_sum[position]
    for name, extent in () if offloads else _used_state(key, member).items():
        if key.uses_storage[position] or state.spec.fields[name].location != "storage":
            yield Transfer(extent, upload=True, download=True)
    if row_slice.grad_sum and (offloads or reads_grad_sum):
        yield Transfer(row_slice.grad_sum, upload=reads_grad_sum, download=offloads)
