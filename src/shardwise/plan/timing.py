"""Estimate a step's time from assumed hardware speeds. It only serves to rank placements."""

from dataclasses import dataclass, replace

from shardwise.plan.machine import Machine
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Dtype, Overlap, Tier
from shardwise.plan.tiers import disk_writes, shard_bytes, state_bytes, stored_bytes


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
_GPU_FLOAT32_SLOWDOWN = 8
_CPU_THREAD_FLOPS = {"float32": 30e9, "native": 100e9, "emulated": 1.5e9}
_CPU_INTERCONNECT = 2e9
_FSDP_SLOWDOWN = 1.05  # for its hooks and copies
# A micro-batch's fixed cost, in tokens, with a GPU (True) and without. It makes small ones slow.
_PASS_OVERHEAD_TOKENS = {True: 256, False: 32}


def assumed_rates(machine: Machine, dtype: Dtype) -> Rates:
    is_native = dtype is Dtype.BFLOAT16 and machine.fast_bfloat16
    if machine.has_gpu:
        rates = _LARGE_GPU if machine.gpu_bytes >= _LARGE_GPU_BYTES else _SMALL_GPU
        return rates if is_native else replace(rates, flops=rates.flops / _GPU_FLOAT32_SLOWDOWN)
    kind = "float32" if dtype is Dtype.FLOAT32 else "native" if is_native else "emulated"
    return Rates(_CPU_THREAD_FLOPS[kind] * machine.threads, _CPU_INTERCONNECT, Rates.host_memory)


def step_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    sizes, machine = work.footprint, work.machine
    passes = work.accumulation_steps(placement.micro_batch_size)
    tokens = work.rank_batch_size * work.seq_len / passes + _PASS_OVERHEAD_TOKENS[machine.has_gpu]
    attention = sizes.block_count * sizes.width * work.seq_len
    forward = 2 * (sizes.multiplied_count + attention) * tokens / rates.flops
    compute = forward
    if work.request.algorithm.traits.uses_gradients:
        compute *= 4 if placement.activation_checkpointing else 3
    compute *= _FSDP_SLOWDOWN if placement.stage in (2, 3) else 1

    # Bytes transferred per micro-batch, and once per step. Half of that overlaps with compute.
    from_others = sizes.weights * (machine.ranks - 1) / machine.ranks
    in_pass = from_others * {2: 2, 3: 3}.get(placement.stage or 0, 0)
    in_step = from_others * {0: 2, 1: 3}.get(placement.stage or 0, 0)
    shard = shard_bytes(work, placement)
    if placement.params is not Tier.DEVICE:
        in_pass += 3 * shard
    elif placement.offload_grads:
        in_pass += shard
    passes *= sizes.state[placement.precision].passes
    if not work.request.algorithm.traits.uses_gradients:
        in_pass, in_step = in_pass / 3, from_others if placement.stage == 1 else 0
    transfer = (passes * in_pass + in_step) / rates.link

    hidden = {Overlap.NONE: 0, Overlap.FORWARD: forward, Overlap.BACKWARD: compute}
    update = max(_update_seconds(work, placement, rates) - hidden[placement.overlap], 0)
    return max(passes * compute + transfer / 2, transfer) + update


def _update_seconds(work: Workload, placement: Placement, rates: Rates) -> float:
    """Return the update's seconds. Compute, PCIe and disk overlap, so the slowest decides."""
    state, shard = state_bytes(work, placement), shard_bytes(work, placement)
    stored = stored_bytes(work, placement)
    moved = state[Tier.CPU] + state[Tier.DISK]
    spared = 1 - work.footprint.state[placement.precision].moved_share
    moved -= round(spared * (stored[Tier.CPU] + stored[Tier.DISK]))
    # State and weights are read and written, and gradients read.
    touched = 2 * (state[Tier.DEVICE] + moved) + 3 * shard
    on_disk = 2 * disk_writes(work, placement) / rates.disk
    if not work.machine.has_gpu or placement.params is not Tier.DEVICE:
        return max(touched * work.machine.ranks_on_host / rates.host_memory, on_disk)
    streamed = moved + (shard if placement.offload_grads else 0)
    return max(touched / rates.device_memory, streamed / rates.link, on_disk)
