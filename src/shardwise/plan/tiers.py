"""Count the bytes of weights, gradients and optimizer state that a rank keeps on each tier."""

from collections import Counter

from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Overlap, Tier
from shardwise.schedule.state.allocator import RING_CHUNKS
from shardwise.schedule.state.slices import chunk_bytes


def shard_bytes(work: Workload, placement: Placement) -> int:
    """Return the bytes of one rank's share of the weights. Its gradients take as many."""
    return work.footprint.weights // (work.machine.ranks if placement.stage in (2, 3) else 1)


def weight_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    held = Counter({placement.params: shard_bytes(work, placement)})
    if placement.stage == 2:
        held[Tier.DEVICE] += work.footprint.weights
    return held


def gradient_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    tier = Tier.CPU if placement.offload_grads else placement.params
    held = shard_bytes(work, placement) * work.request.algorithm.traits.uses_gradients
    if is_layerwise(work, placement):
        held = min(held, work.footprint.largest // work.machine.ranks)
    if placement.offload_grads and work.request.algorithm.traits.wraps_optimizer:
        held *= 2  # Each of SAM's passes accumulates its own gradients.
    return Counter({tier: held})


def is_layerwise(work: Workload, placement: Placement) -> bool:
    """Return whether each gradient is applied and freed as soon as backward computes it."""
    return (
        placement.overlap is Overlap.BACKWARD
        and placement.params is placement.tier is Tier.DEVICE
        and not placement.offload_grads
        and placement.stage not in (0, 1)
        and work.accumulation_steps(placement.micro_batch_size) == 1
    )


def state_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """Return the bytes of one rank's optimizer state on each tier."""
    state, ranks = work.footprint.state[placement.precision], _state_ranks(work, placement)
    held, param_tier = stored_bytes(work, placement), _tier_of_parameters(placement)
    held[param_tier] += state.resident // ranks
    held[Tier.CPU if placement.offload_grads else param_tier] += state.with_gradients // ranks
    return held


def stored_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """Return the part of `state_bytes` that `--tier` and the budgets place, on each tier."""
    left = work.footprint.state[placement.precision].stored // _state_ranks(work, placement)
    held: Counter[Tier] = Counter()
    for tier, budget in ((Tier.DEVICE, placement.device_budget), (Tier.CPU, placement.host_budget)):
        held[tier] = min(budget, left)
        left -= held[tier]
    held[_tier_of_parameters(placement) if placement.tier is Tier.DEVICE else placement.tier] += (
        left
    )
    return held


def _state_ranks(work: Workload, placement: Placement) -> int:
    return work.machine.ranks if placement.stage else 1


def _tier_of_parameters(placement: Placement) -> Tier:
    return Tier.DEVICE if placement.params is Tier.DEVICE else Tier.CPU


def ring_bytes(work: Workload, placement: Placement) -> int:
    """Return the GPU bytes of the ring buffers that offloaded state and gradients pass through."""
    if placement.params is not Tier.DEVICE or not work.machine.has_gpu:
        return 0
    stored, ranks = stored_bytes(work, placement), _state_ranks(work, placement)
    gradients = work.footprint.weights // ranks if placement.offload_grads else 0
    if not (stored[Tier.CPU] or stored[Tier.DISK] or gradients):
        return 0
    is_in_memory = stored[Tier.CPU] or (
        gradients and (stored[Tier.DEVICE] or not stored[Tier.DISK])
    )
    most = RING_CHUNKS * chunk_bytes("cpu" if is_in_memory else "disk")
    staying = 0 if gradients else stored[Tier.DEVICE]
    on_disk = stored[Tier.DISK] / max(stored.total(), 1)
    return sum(
        min(max(nbytes // ranks - staying, 0) + round(padding * on_disk) + gradients, most)
        for nbytes, padding in work.footprint.state[placement.precision].streams
    )


def disk_writes(work: Workload, placement: Placement) -> int:
    """Return the bytes that all of a host's ranks write to disk in one step."""
    moved_share = work.footprint.state[placement.precision].moved_share
    state = round(stored_bytes(work, placement)[Tier.DISK] * moved_share)
    params = (weight_bytes(work, placement) + gradient_bytes(work, placement))[Tier.DISK]
    return (state + params) * work.machine.ranks_on_host
