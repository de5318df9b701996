"""List the placements that the user's flags leave to the planner."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Dtype, Overlap, Precision, Tier
from shardwise.plan.timing import largest_micro_batch

T = TypeVar("T")


class Row(NamedTuple):
    """The choices that `plan` shows side by side."""

    params: Tier
    precision: Precision
    tier: Tier


def rows(work: Workload) -> Iterator[Row]:
    request, has_gpu = work.request, work.machine.has_gpu
    # Without a GPU, or with offloaded parameters, "device" and "cpu" are the same memory.
    all_tiers = list(Tier) if has_gpu else [Tier.DEVICE, Tier.DISK]
    # Without `--params`, a device budget is one for optimizer state.
    stays = request.needs_params_on_device or request.device_budget_bytes
    for params in _choices(request.params, [Tier.DEVICE] if stays else all_tiers):
        if request.host_budget is not None:
            tiers = [Tier.DISK]
        elif request.device_budget is not None or params is not Tier.DEVICE:
            tiers = [Tier.CPU, Tier.DISK]
        else:
            tiers = all_tiers
        for precision in _choices(request.precision, request.precisions):
            yield from (Row(params, precision, tier) for tier in _choices(request.tier, tiers))


def placements(work: Workload, row: Row) -> Iterator[Placement]:
    """Yield a row's placements, with batches of one sequence and only the given budgets."""
    request, machine = work.request, work.machine
    on_device = row.params is Tier.DEVICE
    # Stage 2 communicates more than stage 1, and saves less than stage 3.
    stages: list[int | None] = [0, 1, 3] if machine.ranks > 1 else [None]
    has_backward = request.algorithm.traits.uses_gradients
    needs_norm = request.max_grad_norm or request.dtype is Dtype.FLOAT16
    in_backward = request.algorithm.traits.can_update_in_backward and not needs_norm
    overlap = Overlap.BACKWARD if in_backward else Overlap.FORWARD
    if not machine.has_gpu or (on_device and row.tier is Tier.DEVICE and not in_backward):
        overlap = Overlap.NONE  # Overlap would not speed these up.
    may_checkpoint = work.footprint.can_checkpoint and has_backward
    for stage, offload_grads, checkpointing, offload_activations in itertools.product(
        _choices(request.stage, stages) if on_device else [3],
        _choices(request.offload_grads, {False, machine.has_gpu and on_device and has_backward}),
        _choices(
            True if request.needs_checkpointing else request.activation_checkpointing,
            {False, may_checkpoint},
        ),
        _choices(request.offload_activations, {False, may_checkpoint and machine.has_gpu}),
    ):
        if checkpointing or not offload_activations:
            yield Placement(
                stage=stage,
                **row._asdict(),
                device_budget=request.device_budget_bytes or 0,
                host_budget=request.host_budget_bytes or 0,
                overlap=request.overlap or overlap,
                offload_grads=offload_grads,
                micro_batch_size=1,
                forward_batch_size=1,
                activation_checkpointing=checkpointing,
                offload_activations=offload_activations,
            )


def micro_batch_sizes(work: Workload, placement: Placement) -> list[int]:
    """Return the smallest size for each possible number of micro-batches, largest first."""
    given = work.request.forward_batch_size
    whole = min(given or work.rank_batch_size, work.rank_batch_size)
    limits = range(1, min(largest_micro_batch(work), whole) + 1)
    sizes = {math.ceil(whole / math.ceil(whole / limit)) for limit in limits}
    if not placement.activation_checkpointing:  # A micro-batch is then a call of the model.
        sizes = {whole} if given else set(map(work.whole_examples, sizes))
    return _choices(work.request.micro_batch_size, sorted(sizes, reverse=True))


def forward_batch_sizes(work: Workload, placement: Placement, micro_batch_size: int) -> list[int]:
    """Return the sizes of a call, halving from a rank's whole batch down to one micro-batch."""
    if not placement.activation_checkpointing:
        return [micro_batch_size]
    whole = max(work.rank_batch_size, micro_batch_size)
    if given := work.request.forward_batch_size:
        return [min(given, whole)]
    count = work.accumulation_steps(micro_batch_size)
    counts = {math.ceil(count / 2**halvings) for halvings in range(count.bit_length() + 1)}
    sizes = {work.whole_examples(min(each * micro_batch_size, whole)) for each in counts}
    return sorted(sizes, reverse=True)


def _choices(given: T | None, choices: Iterable[T]) -> list[T]:
    return list(choices) if given is None else [given]
