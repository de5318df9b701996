"""Estimate a step's time from its FLOPs and its traffic, at assumed hardware speeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardwise.plan import traffic
from shardwise.plan.machine import Machine
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Dtype, Overlap, Tier
from shardwise.plan.tiers import (
    copy_bytes,
    moved_state_bytes,
    resident_share,
    state_bytes,
    streamed_share,
    trained_shard_bytes,
    update_disk_writes,
    weight_bytes,
)
from shardwise.plan.transient import sharing_ranks


@dataclass(frozen=True)
class Rates:
    """Hardware speeds, in FLOP/s or bytes per second. docs/planner.md lists the defaults."""

    flops: float  # what one rank achieves in practice
    link: float  # PCIe, in each direction at once; also used between ranks
    device_memory: float
    host_memory: float = 40e9
    disk: float = 1.7e9  # reading or writing, not both at once


_LARGE_GPU_BYTES = 64 << 30
_LARGE_GPU = Rates(flops=440e12, link=29e9, device_memory=2e12)
_SMALL_GPU = Rates(flops=100e12, link=15e9, device_memory=0.7e12)
_GPU_WITHOUT_BFLOAT16 = Rates(flops=25e12, link=12e9, device_memory=0.25e12)  # a T4 in fp16
_GPU_FLOAT32_SLOWDOWN = 8
_CPU_THREAD_FLOPS = {"float32": 30e9, "native": 100e9, "emulated": 1.5e9}
_CPU_INTERCONNECT = 2e9
FSDP_SLOWDOWN = 1.05  # for its hooks and copies
# A micro-batch's fixed cost, in tokens, with a GPU (True) and without. It makes small ones slow.
OVERHEAD_TOKENS = {True: 256, False: 32}
# A larger micro-batch costs memory and gains little speed.
_MICRO_BATCH_TOKENS = {True: 8192, False: 1024}


@dataclass(frozen=True)
class StepTime:
    """The estimated seconds of a step, and the FLOPs of one rank that they come from."""

    flops: int
    compute: float  # forward and backward
    transfer_wait: float  # for the transfers that no compute hides
    update: float  # the whole of it
    update_wait: float  # for the part of it that no compute hides

    @property
    def total(self) -> float:
        return self.compute + self.transfer_wait + self.update_wait


def assumed_rates(machine: Machine, dtype: Dtype) -> Rates:
    is_fast = {Dtype.BFLOAT16: machine.fast_bfloat16, Dtype.FLOAT16: machine.fast_float16}
    is_native = is_fast.get(dtype, False)
    if machine.has_gpu:
        rates = _LARGE_GPU if machine.gpu_bytes >= _LARGE_GPU_BYTES else _SMALL_GPU
        rates = rates if machine.fast_bfloat16 else _GPU_WITHOUT_BFLOAT16
        return rates if is_native else replace(rates, flops=rates.flops / _GPU_FLOAT32_SLOWDOWN)
    kind = "float32" if dtype is Dtype.FLOAT32 else "native" if is_native else "emulated"
    return Rates(_CPU_THREAD_FLOPS[kind] * machine.threads, _CPU_INTERCONNECT, Rates.host_memory)


def largest_micro_batch(work: Workload) -> int:
    """Return the most sequences that are worth running at one time."""
    tokens = _MICRO_BATCH_TOKENS[work.machine.has_gpu]
    return min(max(tokens // work.seq_len, 1), work.rank_batch_size)


def floor_seconds(work: Workload, rates: Rates) -> float:
    """Return the seconds of forward and backward with checkpointing and everything resident."""
    return traffic.floor_flops(work) * _tokens(work, largest_micro_batch(work)) / rates.flops


def least_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    """Return a quick lower bound on a step's seconds, for any size of call and any budgets."""
    flops = traffic.step_flops(work, placement) * _slowdown(placement)
    return flops * _tokens(work, placement.micro_batch_size) / rates.flops


def step_time(work: Workload, placement: Placement, rates: Rates) -> StepTime:
    forward = traffic.forward_phases(work, placement)
    backward = traffic.backward_phases(work, placement)
    calls, rows = traffic.model_calls(work, placement), placement.forward_batch_size
    calls_in_pass = work.accumulation_steps(rows)
    tokens = _tokens(work, placement.micro_batch_size, rows) / calls_in_pass
    seconds_per_flop = tokens / rates.flops * _slowdown(placement)
    flops = traffic.step_flops(work, placement)
    compute = calls_in_pass * flops * seconds_per_flop
    forward_seconds, backward_seconds = (
        _pass_seconds(work, placement, rates, phases, seconds_per_flop)
        for phases in (forward, backward)
    )
    passes = calls * (forward_seconds + backward_seconds)
    passes += traffic.earlier_gradients(work, placement) / rates.link
    # Half of the collectives and of the offloaded gradients is taken to overlap with compute.
    others: float = traffic.between_ranks(work, placement)
    others += calls * trained_shard_bytes(work, placement) if placement.offload_grads else 0
    passes = max(passes + others / rates.link / 2, others / rates.link)

    beside, hidden, first = [], 0.0, 0.0
    if placement.overlap is Overlap.BACKWARD:
        beside, hidden = [*forward, *backward], forward_seconds + backward_seconds
    elif placement.overlap is Overlap.FORWARD:
        beside, hidden, first = forward, forward_seconds, _share_before_forward(work, placement)
    update, crowded = _update_seconds(work, placement, rates, beside)
    transforms = _transform_seconds(work, placement, rates)
    # Training waits for whole matrices, whose state travels during their products.
    matrices = work.footprint.state[placement.precision].matrices
    waited = max(transforms, update * matrices.numel / max(work.footprint.trained_count, 1))
    return StepTime(
        flops=flops * work.rank_batch_size * work.seq_len,
        compute=compute,
        transfer_wait=max(passes - compute, 0) + _copy_seconds(work, placement, rates),
        update=max(update, transforms),
        update_wait=max(min(max(crowded - hidden, first * update), update), waited),
    )


def _copy_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    """Return the seconds that a wrapper waits for its copies, mostly one way at a time."""
    ranks = work.machine.ranks_on_host
    return max(
        sum(traffic.streamed_copies(work, placement)) / rates.link,
        sum(copy_bytes(work, placement, Tier.CPU)) * ranks / rates.host_memory,
        sum(copy_bytes(work, placement, Tier.DISK)) * ranks / rates.disk,
    )


def _transform_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    """Return the seconds to orthogonalize a rank's share of the matrices, and to move them."""
    machine, ranks = work.machine, sharing_ranks(work, placement)
    matrices = work.footprint.state[placement.precision].matrices
    dtype = Dtype.BFLOAT16 if machine.fast_bfloat16 else Dtype.FLOAT32
    is_as_the_model = work.footprint.itemsize == (2 if machine.fast_bfloat16 else 4)
    flops = rates.flops if is_as_the_model else assumed_rates(machine, dtype).flops
    trips = (ranks > 1) + (machine.has_gpu and placement.params is not Tier.DEVICE)
    moving = 2 * trips * matrices.direction_bytes / rates.link
    return (matrices.flops / flops + moving) / ranks


def _pass_seconds(
    work: Workload,
    placement: Placement,
    rates: Rates,
    phases: Sequence[traffic.Phase],
    seconds_per_flop: float,
) -> float:
    """Return the seconds of a forward or a backward, with its waits for weights and inputs."""
    if work.machine.has_gpu and placement.params is not Tier.DISK:
        return sum(
            max(flops * seconds_per_flop, max(up, down) / rates.link) for flops, up, down in phases
        )
    # A CPU makes its own copies. Files are not pinned, so no overlap is counted on for them.
    in_turn = sum(flops * seconds_per_flop + (up + down) / rates.link for flops, up, down in phases)
    return max(in_turn, _reading_seconds(work, placement, rates) if phases else 0)


def _reading_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    """Return the seconds to read the weights that are in files, if none is in the page cache."""
    return weight_bytes(work, placement)[Tier.DISK] * work.machine.ranks_on_host / rates.disk


def _slowdown(placement: Placement) -> float:
    return FSDP_SLOWDOWN if placement.stage in (2, 3) else 1


def _tokens(work: Workload, micro_batch_size: int, forward_batch_size: int | None = None) -> int:
    """Return a rank's tokens in one pass over its batch, with each micro-batch's fixed cost."""
    size = forward_batch_size or micro_batch_size
    calls, rest = divmod(work.rank_batch_size, size)
    count = calls * math.ceil(size / micro_batch_size) + math.ceil(rest / micro_batch_size)
    return work.rank_batch_size * work.seq_len + count * OVERHEAD_TOKENS[work.machine.has_gpu]


def _share_before_forward(work: Workload, placement: Placement) -> float:
    """Return the share of the parameters whose update the first block must wait for."""
    sizes = work.footprint
    is_head_last = placement.params is not Tier.DEVICE and not sizes.tied
    return (sizes.root - sizes.embedding * is_head_last + sizes.block) / sizes.weights


def _update_seconds(
    work: Workload, placement: Placement, rates: Rates, beside: Sequence[traffic.Phase]
) -> tuple[float, float]:
    """Return the update's seconds alone, and if it shares the hardware with `beside`.

    The GPU, the CPU, PCIe and the disk work at the same time, so the slowest decides.
    """
    machine, shard = work.machine, trained_shard_bytes(work, placement)
    moved = moved_state_bytes(work, placement)
    # State and weights are read and written, and gradients read.
    touched = 2 * (state_bytes(work, placement)[Tier.DEVICE] + moved) + 3 * shard
    on_gpu = resident_share(work, placement) if machine.has_gpu else 0
    streamed = moved * streamed_share(work, placement) + shard * placement.offload_grads
    on_disk = 2 * update_disk_writes(work, placement) / rates.disk

    def seconds(up: float, down: float, reading: float) -> float:
        on_host = touched * (1 - on_gpu) + up + down if on_gpu < 1 else 0
        return max(
            touched * on_gpu / rates.device_memory,
            on_host * machine.ranks_on_host / rates.host_memory,
            max(up, down) / rates.link if streamed and machine.has_gpu else 0,
            on_disk + reading,
        )

    up, down = sum(phase.up for phase in beside), sum(phase.down for phase in beside)
    reading = _reading_seconds(work, placement, rates) if beside else 0
    return seconds(streamed, streamed, 0), seconds(streamed + up, streamed + down, reading)
