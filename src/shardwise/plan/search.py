"""Estimate every placement that the user's flags allow, and choose the best that fits."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from shardwise.plan.machine import Machine
from shardwise.plan.memory import Memory, peak_memory
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Dtype, Overlap, Precision, Request, Tier
from shardwise.plan.reserve import usable_gpu_bytes
from shardwise.plan.tiers import disk_writes, stored_bytes
from shardwise.plan.timing import Rates, step_seconds

T = TypeVar("T")

# The share of host memory that a plan may use. The rest covers fragmentation and estimation error.
HOST_SHARE = 0.95
# A host budget is optional, so it leaves more memory to the page cache and other programs.
_HOST_BUDGET_SHARE = 0.8
_BUDGET_UNIT = 1 << 28
# A larger forward pass costs memory and gains little speed.
_GPU_MICRO_BATCH_TOKENS = 8192
_CPU_MICRO_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Plan:
    """A placement, with its estimated memory and step time."""

    optimizer: str
    placement: Placement
    memory: Memory
    disk_writes: int  # bytes per step
    step_seconds: float
    usable: dict[str, int]  # the bytes that it may take of "GPU", "host" and, if known, "disk"

    @property
    def needed(self) -> dict[str, int]:
        """The bytes that it takes of each place that it uses, and whose size is known."""
        taken = {"GPU": self.memory.gpu, "host": self.memory.host, "disk": self.memory.disk}
        return {place: taken[place] for place in self.usable if taken[place]}

    @property
    def margins(self) -> dict[str, int]:
        """The usable bytes that are left over in each place, negative where it is short."""
        return {place: self.usable[place] - nbytes for place, nbytes in self.needed.items()}

    @property
    def load(self) -> dict[str, float]:
        """The share of each place's usable bytes that it takes."""
        return {place: n / max(self.usable[place], 1) for place, n in self.needed.items()}

    @property
    def short_of(self) -> list[str]:
        return [place for place, margin in self.margins.items() if margin < 0]

    @property
    def fits(self) -> bool:
        return not self.short_of


def choose_dtype(machine: Machine, request: Request) -> Dtype:
    return request.dtype or (Dtype.BFLOAT16 if machine.fast_bfloat16 else Dtype.FLOAT32)


def candidate_plans(work: Workload, rates: Rates) -> list[Plan]:
    """Return the fastest plan that fits for each combination of params, precision and tier.

    Where none fits, the plan that comes closest takes its place.
    """
    rows = []
    for params, precision, tier in _rows(work):
        placements = _placements(work, params, precision, tier)
        plans = (_estimate(work, _with_budgets(work, each), rates) for each in placements)
        rows.append(min(plans, key=lambda plan: (_excess(plan), plan.step_seconds)))
    return rows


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


def _excess(plan: Plan) -> float:
    return sum(max(share - 1, 0) for share in plan.load.values())


def _estimate(work: Workload, placement: Placement, rates: Rates) -> Plan:
    machine = work.machine
    usable = {
        "GPU": usable_gpu_bytes(machine, placement),
        "host": int(machine.host_bytes * HOST_SHARE),
        "disk": machine.disk_bytes,
    }
    return Plan(
        optimizer=work.request.optimizer,
        placement=placement,
        memory=peak_memory(work, placement),
        disk_writes=0 if machine.disk_is_in_memory else disk_writes(work, placement),
        step_seconds=step_seconds(work, placement, rates),
        usable={place: nbytes for place, nbytes in usable.items() if nbytes is not None},
    )


def _choices(given: T | None, choices: Iterable[T]) -> list[T]:
    return list(choices) if given is None else [given]


def _rows(work: Workload) -> Iterator[tuple[Tier, Precision, Tier]]:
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
        for precision in _choices(request.precision, Precision):
            yield from ((params, precision, tier) for tier in _choices(request.tier, tiers))


def _placements(
    work: Workload, params: Tier, precision: Precision, tier: Tier
) -> Iterator[Placement]:
    request, machine = work.request, work.machine
    on_device = params is Tier.DEVICE
    # Stage 2 communicates more than stage 1, and saves less than stage 3.
    stages: list[int | None] = [0, 1, 3] if machine.ranks > 1 else [None]
    has_backward = request.algorithm.traits.uses_gradients
    in_backward = request.algorithm.traits.can_update_in_backward and not request.max_grad_norm
    overlap = Overlap.BACKWARD if in_backward else Overlap.FORWARD
    if not machine.has_gpu or (on_device and tier is Tier.DEVICE and not in_backward):
        overlap = Overlap.NONE  # Overlap would not speed these up.
    for stage, offload_grads, checkpointing, micro_batch_size in itertools.product(
        _choices(request.stage, stages) if on_device else [3],
        _choices(request.offload_grads, {False, machine.has_gpu and on_device and has_backward}),
        _choices(
            True if request.needs_checkpointing else request.activation_checkpointing,
            {False, work.footprint.can_checkpoint and has_backward},
        ),
        _choices(request.micro_batch_size, _micro_batch_sizes(work)),
    ):
        if not checkpointing or micro_batch_size > (request.forward_batch_size or math.inf):
            micro_batch_size = request.forward_batch_size or micro_batch_size
        yield Placement(
            stage=stage,
            precision=precision,
            params=params,
            tier=tier,
            device_budget=request.device_budget_bytes or 0,
            host_budget=request.host_budget_bytes or 0,
            overlap=request.overlap or overlap,
            offload_grads=offload_grads,
            micro_batch_size=micro_batch_size,
            forward_batch_size=(
                request.forward_batch_size or max(work.rank_batch_size, micro_batch_size)
                if checkpointing
                else micro_batch_size
            ),
            activation_checkpointing=checkpointing,
            offload_activations=bool(request.offload_activations),
        )


def _micro_batch_sizes(work: Workload) -> list[int]:
    """Return the smallest micro-batch size for each possible number of accumulation steps."""
    tokens = _GPU_MICRO_BATCH_TOKENS if work.machine.has_gpu else _CPU_MICRO_BATCH_TOKENS
    limits = range(1, min(max(tokens // work.seq_len, 1), work.rank_batch_size) + 1)
    return sorted(
        {math.ceil(work.rank_batch_size / work.accumulation_steps(limit)) for limit in limits}
    )


def _with_budgets(work: Workload, placement: Placement) -> Placement:
    """Fill the free memory of faster tiers with optimizer state, unless `--tier` was given."""
    request, machine = work.request, work.machine
    if request.tier is not None or placement.tier is Tier.DEVICE:
        return placement

    def budget(room: float, placement: Placement) -> int:
        # If all the state fits on the faster tier, the plan for that tier covers the case.
        whole = room >= stored_bytes(work, placement)[placement.tier]
        return 0 if whole else max(int(room // _BUDGET_UNIT), 0) * _BUDGET_UNIT

    if request.host_budget is None and placement.tier is Tier.DISK:
        room = machine.host_bytes * _HOST_BUDGET_SHARE - peak_memory(work, placement).host
        placement = replace(placement, host_budget=budget(room / machine.ranks_on_host, placement))
    # The device budget comes second, because state in host memory enlarges the GPU's ring buffer.
    if request.device_budget is None and machine.has_gpu and placement.params is Tier.DEVICE:
        room = usable_gpu_bytes(machine, placement) - peak_memory(work, placement).gpu
        placement = replace(placement, device_budget=budget(room, placement))
    return placement
