"""Count the bytes of weights, gradients and optimizer state that a rank keeps on each tier."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from operator import add

from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Overlap, Tier
from shardwise.schedule.state.allocator import RING_CHUNKS
from shardwise.schedule.state.slices import chunk_bytes


def shard_bytes(work: Workload, placement: Placement) -> int:
    """Return the bytes of one rank's share of the weights."""
    return work.footprint.weights // (work.machine.ranks if placement.stage in (2, 3) else 1)


def trained_shard_bytes(work: Workload, placement: Placement) -> int:
    """Return the part of `shard_bytes` that is not frozen. Its gradients take as many."""
    return work.footprint.gradients // (work.machine.ranks if placement.stage in (2, 3) else 1)


def resident_blocks(work: Workload, placement: Placement) -> int:
    """Return how many blocks of an offloaded model the device budget keeps on the device."""
    if placement.params is Tier.DEVICE or not placement.device_budget:
        return 0
    # `shard` counts each block's shard and its gradient.
    sizes = map(add, work.footprint.blocks, work.footprint.block_gradients)
    return bisect_right(list(accumulate(sizes)), placement.device_budget * work.machine.ranks)


def resident_share(work: Workload, placement: Placement) -> float:
    """Return the share of the trained parameters that stay on the device, and are updated there."""
    if placement.params is Tier.DEVICE:
        return 1.0
    sizes = work.footprint
    return sum(sizes.block_gradients[: resident_blocks(work, placement)]) / sizes.gradients


def weight_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    resident = sum(work.footprint.blocks[: resident_blocks(work, placement)]) // work.machine.ranks
    held = Counter({Tier.DEVICE: resident})
    held[placement.params] += shard_bytes(work, placement) - resident
    if placement.stage == 2:
        held[Tier.DEVICE] += work.footprint.weights
    return held


def gradient_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    held = trained_shard_bytes(work, placement) * work.request.algorithm.traits.uses_gradients
    if is_layerwise(work, placement):
        held = min(held, work.footprint.largest // work.machine.ranks)
    if not placement.offload_grads:
        return _split(work, placement, held, placement.params)
    return Counter({Tier.CPU: held})


def is_layerwise(work: Workload, placement: Placement) -> bool:
    """Return whether each gradient is applied and freed as soon as backward computes it."""
    return (
        placement.overlap is Overlap.BACKWARD
        and placement.params is placement.tier is Tier.DEVICE
        and not placement.offload_grads
        and placement.stage not in (0, 1)
        and work.accumulation_steps(placement.forward_batch_size) == 1
    )


def state_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """Return the bytes of one rank's optimizer state on each tier."""
    state, ranks = work.footprint.state[placement.precision], _state_ranks(work, placement)
    held = stored_bytes(work, placement)
    held.update(_split(work, placement, state.resident // ranks, Tier.CPU))
    if placement.offload_grads:
        held[Tier.CPU] += state.with_gradients // ranks
    else:
        held.update(_split(work, placement, state.with_gradients // ranks, Tier.CPU))
    return held


def stored_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """Return the part of `state_bytes` that `--tier` and the budgets place, on each tier."""
    left = work.footprint.state[placement.precision].stored // _state_ranks(work, placement)
    if placement.tier is Tier.DEVICE:
        return _split(work, placement, left, Tier.CPU)
    device_budget = placement.device_budget if placement.params is Tier.DEVICE else 0
    held: Counter[Tier] = Counter()
    for tier, budget in ((Tier.DEVICE, device_budget), (Tier.CPU, placement.host_budget)):
        held[tier] = min(budget, left)
        left -= held[tier]
    held[placement.tier] += left
    return held


def moved_state_bytes(work: Workload, placement: Placement) -> int:
    """Return the bytes of state off the device that an average step reads, and writes back."""
    state, stored = state_bytes(work, placement), stored_bytes(work, placement)
    spared = 1 - work.footprint.state[placement.precision].moved_share
    unmoved = round(spared * (stored[Tier.CPU] + stored[Tier.DISK]))
    return state[Tier.CPU] + state[Tier.DISK] - unmoved


def copy_bytes(work: Workload, placement: Placement, *tiers: Tier) -> tuple[int, int]:
    """Return the bytes on `tiers` that a wrapper reads, and writes, between a step's passes."""
    stored = stored_bytes(work, placement)
    nbytes = sum(stored[tier] for tier in tiers)
    read, written = work.footprint.state[placement.precision].copy_shares
    return round(read * nbytes), round(written * nbytes)


def streamed_share(work: Workload, placement: Placement) -> float:
    """Return the share of the state off the device that is streamed through a GPU's update."""
    is_streamed = work.machine.has_gpu and (
        placement.params is Tier.DEVICE or placement.tier is not Tier.DEVICE
    )
    return resident_share(work, placement) if is_streamed else 0.0


def _state_ranks(work: Workload, placement: Placement) -> int:
    return work.machine.ranks if placement.stage else 1


def _split(work: Workload, placement: Placement, nbytes: int, other: Tier) -> Counter[Tier]:
    """Put the resident parameters' share of `nbytes` on the device, and the rest on `other`."""
    held = Counter({Tier.DEVICE: round(nbytes * resident_share(work, placement))})
    held[other] += nbytes - held[Tier.DEVICE]
    return held


def ring_bytes(work: Workload, placement: Placement) -> int:
    """Return the GPU bytes of the ring buffers that offloaded state and gradients pass through."""
    if not (share := streamed_share(work, placement)):
        return 0
    stored, ranks = stored_bytes(work, placement), _state_ranks(work, placement)
    gradients = work.footprint.gradients // ranks if placement.offload_grads else 0
    if not (stored[Tier.CPU] or stored[Tier.DISK] or gradients):
        return 0
    is_in_memory = stored[Tier.CPU] or (
        gradients and (stored[Tier.DEVICE] or not stored[Tier.DISK])
    )
    most = RING_CHUNKS * chunk_bytes("cpu" if is_in_memory else "disk")
    staying = 0 if gradients else stored[Tier.DEVICE]
    on_disk = stored[Tier.DISK] / max(stored.total(), 1)
    return sum(
        min(
            round(share * (max(nbytes // ranks - staying, 0) + padding * on_disk)) + gradients, most
        )
        for nbytes, padding in work.footprint.state[placement.precision].streams
    )


def disk_writes(work: Workload, placement: Placement) -> int:
    """Return the bytes that all of a host's ranks write to disk in one step."""
    _, copies = copy_bytes(work, placement, Tier.DISK)
    return update_disk_writes(work, placement) + copies * work.machine.ranks_on_host


def update_disk_writes(work: Workload, placement: Placement) -> int:
    """Return `disk_writes` without a wrapper's copies."""
    moved_share = work.footprint.state[placement.precision].moved_share
    state = round(stored_bytes(work, placement)[Tier.DISK] * moved_share)
    updated = _split(work, placement, trained_shard_bytes(work, placement), placement.params)
    params = (updated + gradient_bytes(work, placement))[Tier.DISK]
    return (state + params) * work.machine.ranks_on_host
