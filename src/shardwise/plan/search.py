"""Search the placements that the user's flags allow, and choose the best that fits."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from shardwise.plan import choices
from shardwise.plan.fit import Fit, fits_with_budgets
from shardwise.plan.machine import Machine
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Dtype, Precision, Request, Tier
from shardwise.plan.tiers import disk_writes
from shardwise.plan.timing import Rates, StepTime, least_seconds, step_time

# The longest sequence that fits is found to this many tokens, and below this limit.
_LENGTH_UNIT = 128
_LENGTH_LIMIT = 1 << 24


@dataclass(frozen=True)
class Plan(Fit):
    """A placement, with its estimated memory and step time."""

    optimizer: str
    disk_writes: int  # bytes per step
    time: StepTime

    @property
    def step_seconds(self) -> float:
        return self.time.total


def choose_dtype(machine: Machine, request: Request) -> Dtype:
    """Return the dtype to train in. Only the user chooses float16: some models overflow in it."""
    return request.dtype or (Dtype.BFLOAT16 if machine.fast_bfloat16 else Dtype.FLOAT32)


def candidate_plans(work: Workload, rates: Rates) -> list[Plan]:
    """Return the fastest plan that fits for each combination of params, precision and tier.

    Where none fits, the plan that comes closest takes its place.
    """
    return [_best_in_row(work, rates, row) for row in choices.rows(work)]


def longest_sequence(work: Workload, limit: int | None, *, on_disk: bool) -> int:
    """Return the most tokens in a sequence, up to `limit`, for which a plan fits; or else 0.

    Args:
        on_disk: Whether plans that use a disk count.
    """
    rows = [row for row in choices.rows(work) if on_disk or Tier.DISK not in row]
    placements = [placement for row in rows for placement in choices.placements(work, row)]
    limit = limit or _LENGTH_LIMIT

    def is_too_long(units: int) -> bool:
        own = replace(work, seq_len=min(units * _LENGTH_UNIT, limit))
        return not any(each.fits for placement in placements for each in _leanest(own, placement))

    lengths = range(1, math.ceil(limit / _LENGTH_UNIT) + 1)
    if not is_too_long(lengths[-1]):
        return limit
    return bisect_left(lengths, True, key=is_too_long) * _LENGTH_UNIT


def recommend(plans: Iterable[Plan], request: Request) -> Plan:
    """Return the best plan that fits, or the one that comes closest if none does."""
    return min(plans, key=lambda plan: (_excess(plan), *preference(plan, request)))


def preference(plan: Plan, request: Request) -> tuple[bool, bool, float]:
    """Return a key that sorts the better plan first, whether or not it fits.

    Exact state in memory is best, then compact state in memory, then a disk. Among equals the
    fastest wins. A disk that the user asked for counts as memory, so it does not lead to compact
    state.
    """
    on_disk = plan.placement.uses_disk and not request.needs_disk
    rounds_in_memory = plan.placement.precision is Precision.COMPACT and not on_disk
    return on_disk, rounds_in_memory, plan.step_seconds


def _excess(plan: Fit) -> float:
    return sum(max(share - 1, 0) for share in plan.load.values())


def _best_in_row(work: Workload, rates: Rates, row: choices.Row) -> Plan:
    plans: list[Plan] = []
    misses: list[Fit] = []
    for placement in choices.placements(work, row):
        leanest = _leanest(work, placement)
        if not any(each.fits for each in leanest):
            misses += leanest
            continue
        plans += (_timed(work, each, rates) for each in leanest if each.fits)
        for size in choices.micro_batch_sizes(work, placement):
            sized = replace(placement, micro_batch_size=size, forward_batch_size=size)
            if least_seconds(work, sized, rates) > min(plan.step_seconds for plan in plans):
                break  # Smaller micro-batches are slower still.
            plans += _with_best_call(work, sized, rates)
    if not plans:
        least = min(map(_excess, misses))
        plans = [_timed(work, each, rates) for each in misses if _excess(each) == least]
    return min(plans, key=_speed_then_plainness)


def _leanest(work: Workload, placement: Placement) -> list[Fit]:
    """Try the batch sizes that may take the least memory."""
    sizes = choices.micro_batch_sizes(work, placement)
    # One call of the whole batch has no gradients from an earlier call, and so may take less.
    calls = choices.forward_batch_sizes(work, placement, sizes[-1])
    pairs = [(sizes[-1], calls[-1]), (sizes[-1], calls[0])]
    if not placement.activation_checkpointing and sizes[0] >= work.rank_batch_size:
        pairs.append((sizes[0], sizes[0]))
    sized = (
        replace(placement, micro_batch_size=micro, forward_batch_size=call)
        for micro, call in dict.fromkeys(pairs)
    )
    return [each for own in sized for each in fits_with_budgets(work, own)]


def _with_best_call(work: Workload, placement: Placement, rates: Rates) -> list[Plan]:
    """Return the fastest plan that fits with this micro-batch size, if there is one.

    The largest call moves the least, but a smaller one leaves more memory to the budgets.
    """

    @cache
    def fitting(size: int) -> list[Fit]:
        own = replace(placement, forward_batch_size=size)
        return [each for each in fits_with_budgets(work, own) if each.fits]

    sizes = choices.forward_batch_sizes(work, placement, placement.micro_batch_size)
    largest = 0
    if not fitting(sizes[0]):
        largest = bisect_left(sizes, True, lo=1, key=lambda size: bool(fitting(size)))
    best: list[Plan] = []
    for size in sizes[largest:]:
        plans = [*best, *(_timed(work, each, rates) for each in fitting(size))]
        best = sorted(plans, key=_speed_then_plainness)[:1]
        if best and best[0].placement.forward_batch_size > size:
            break
    return best


def _speed_then_plainness(plan: Plan) -> tuple[float, bool, int]:
    seconds = float(f"{plan.step_seconds:.9g}")  # so that rounding breaks no tie
    return seconds, plan.placement.offload_activations, plan.placement.forward_batch_size


def _timed(work: Workload, fit: Fit, rates: Rates) -> Plan:
    placement = fit.placement
    return Plan(
        placement=placement,
        memory=fit.memory,
        usable=fit.usable,
        optimizer=work.request.optimizer,
        disk_writes=0 if work.machine.disk_is_in_memory else disk_writes(work, placement),
        time=step_time(work, placement, rates),
    )
