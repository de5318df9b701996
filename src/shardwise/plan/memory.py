"""Estimate the memory that a placement takes, from a model's footprint."""

from collections import Counter
from dataclasses import dataclass

from shardwise.plan import activations
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Tier
from shardwise.plan.tiers import (
    gradient_bytes,
    ring_bytes,
    state_bytes,
    weight_bytes,
)
from shardwise.plan.transient import step_scratch, transient_bytes
from shardwise.schedule.state.allocator import HOST_RING_CHUNKS
from shardwise.schedule.state.slices import chunk_bytes

_MIB = 1 << 20
# Python, torch, transformers, a tokenizer and the compiled kernels.
_LIBRARIES = 580 * _MIB
_CUDA_LIBRARIES = 1024 * _MIB
# On a CPU, the share of the freed gradients and activations that malloc does not give back.
_HEAP_SLACK = 1 / 3


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU, and bytes of host memory and disk for all of a host's ranks."""

    gpu: int
    host: int
    disk: int


def minimum_memory(work: Workload, placement: Placement) -> Memory:
    """Return the memory of weights, gradients and optimizer state, an exact lower bound."""
    held = (
        weight_bytes(work, placement)
        + gradient_bytes(work, placement)
        + state_bytes(work, placement)
    )
    return _on_machine(work, held)


def peak_memory(work: Workload, placement: Placement) -> Memory:
    """Estimate the peak: allocated tensors on a GPU, and resident memory on the host.

    The host figure leaves out the pages of offloaded files, which the kernel can reclaim.
    """
    held = held_bytes(work, placement)
    disk_ring = min(state_bytes(work, placement)[Tier.DISK], HOST_RING_CHUNKS * chunk_bytes("disk"))
    held[Tier.CPU] += _LIBRARIES + disk_ring
    if work.machine.has_gpu:
        held[Tier.CPU] += _CUDA_LIBRARIES
    elif placement.stage not in (2, 3):  # At those stages, `finetune` makes malloc use mmap.
        held[Tier.CPU] += round(transient_bytes(work, placement) * _HEAP_SLACK)
    return _on_machine(work, held)


def held_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """Return the peak bytes of one rank's tensors on each tier."""
    gradients = gradient_bytes(work, placement)
    held = weight_bytes(work, placement) + gradients + state_bytes(work, placement)
    # Gradients on the device come and go with the activations.
    held[Tier.DEVICE] += transient_bytes(work, placement) - gradients[Tier.DEVICE]
    held[Tier.DEVICE] += ring_bytes(work, placement)
    held[Tier.CPU] += activations.offloaded(work, placement)
    if placement.params is not Tier.DEVICE:
        held[Tier.CPU] += step_scratch(work, placement)
    return held


def _on_machine(work: Workload, held: Counter[Tier]) -> Memory:
    machine = work.machine
    gpu = held[Tier.DEVICE] if machine.has_gpu else 0
    host = held[Tier.DEVICE] + held[Tier.CPU] - gpu
    if machine.disk_is_in_memory:
        host += held[Tier.DISK]
    return Memory(gpu, host * machine.ranks_on_host, held[Tier.DISK] * machine.ranks_on_host)
