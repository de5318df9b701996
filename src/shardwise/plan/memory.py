"""The memory that a placement takes, as arithmetic on a model's footprint."""

from collections import Counter
from dataclasses import dataclass

from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Overlap, Tier
from shardwise.schedule.homes import DISK_RING_CHUNKS, RING_CHUNKS
from shardwise.schedule.slots import CHUNK_BYTES, chunk_bytes

#: How many logits the loss holds at one time.
LOSS_CHUNK_LOGITS = 1 << 23

_MIB = 1 << 20
_DEVICE_RING = RING_CHUNKS * chunk_bytes("cpu")
_DISK_RING = DISK_RING_CHUNKS * chunk_bytes("disk")
# A logit in the model's type, in fp32, and its gradient in both.
_BYTES_PER_LOGIT = 12
# Python, torch, transformers, a tokenizer and the compiled kernels.
_LIBRARIES = 580 * _MIB
_CUDA_LIBRARIES = 1024 * _MIB
# What malloc keeps of the gradients and activations that are freed at every step, on a CPU.
_HEAP_SLACK = 1 / 3


@dataclass(frozen=True)
class Memory:
    """Bytes on each GPU, and of all the ranks of a host in its memory and on its disk."""

    gpu: int
    host: int
    disk: int


def resting_memory(work: Workload, placement: Placement) -> Memory:
    """Weights, gradients and state: a floor, with nothing estimated."""
    held = _weights(work, placement) + _gradients(work, placement) + state_bytes(work, placement)
    return _on_machine(work, held)


def peak_memory(work: Workload, placement: Placement) -> Memory:
    """Live tensors on a GPU; on the host, resident memory less the pages of offloaded files."""
    gradients, state = _gradients(work, placement), state_bytes(work, placement)
    held = _weights(work, placement) + gradients + state
    # Gradients on the device come and go with the activations.
    has_backward = work.request.algorithm.has_backward
    transient = (_backward_peak if has_backward else _forward_peak)(work, placement)
    held[Tier.DEVICE] += transient - gradients[Tier.DEVICE]
    held[Tier.CPU] += _LIBRARIES + min(state[Tier.DISK], _DISK_RING)
    if work.machine.has_gpu:
        held[Tier.CPU] += _CUDA_LIBRARIES
        held[Tier.DEVICE] += ring_bytes(work, placement)
    elif placement.stage not in (2, 3):  # There, `finetune` stops it from keeping any.
        held[Tier.CPU] += round(transient * _HEAP_SLACK)
    return _on_machine(work, held)


def ring_bytes(work: Workload, placement: Placement) -> int:
    """The GPU memory through which state and gradients are streamed, or parameters."""
    if placement.params is not Tier.DEVICE:
        return work.footprint.block
    held = stored_bytes(work, placement) + _gradients(work, placement)
    return min(held[Tier.CPU] + held[Tier.DISK], _DEVICE_RING)


def state_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """One rank's optimizer state on each tier."""
    state, ranks = work.footprint.state[placement.precision], _state_ranks(work, placement)
    held, near = stored_bytes(work, placement), _beside_parameters(placement)
    held[near] += state.resident // ranks
    held[Tier.CPU if placement.offload_grads else near] += state.with_gradients // ranks
    return held


def stored_bytes(work: Workload, placement: Placement) -> Counter[Tier]:
    """The part of it that follows the tier and the budgets."""
    left = work.footprint.state[placement.precision].stored // _state_ranks(work, placement)
    held: Counter[Tier] = Counter()
    for tier, budget in ((Tier.DEVICE, placement.device_budget), (Tier.CPU, placement.host_budget)):
        held[tier] = min(budget, left)
        left -= held[tier]
    held[_beside_parameters(placement) if placement.tier is Tier.DEVICE else placement.tier] += left
    return held


def _state_ranks(work: Workload, placement: Placement) -> int:
    return work.machine.ranks if placement.stage else 1


def _beside_parameters(placement: Placement) -> Tier:
    return Tier.DEVICE if placement.params is Tier.DEVICE else Tier.CPU


def disk_writes(work: Workload, placement: Placement) -> int:
    """Bytes that the ranks of a host write in a step."""
    moved_share = work.footprint.state[placement.precision].moved_share
    state = round(stored_bytes(work, placement)[Tier.DISK] * moved_share)
    params = (_weights(work, placement) + _gradients(work, placement))[Tier.DISK]
    return (state + params) * work.machine.ranks_on_host


def shard_bytes(work: Workload, placement: Placement) -> int:
    """One rank's share of the weights, and so of the gradients."""
    return work.footprint.weights // (work.machine.ranks if placement.stage in (2, 3) else 1)


def _weights(work: Workload, placement: Placement) -> Counter[Tier]:
    held = Counter({placement.params: shard_bytes(work, placement)})
    if placement.stage == 2:
        held[Tier.DEVICE] += work.footprint.weights
    return held


def _gradients(work: Workload, placement: Placement) -> Counter[Tier]:
    home = Tier.CPU if placement.offload_grads else placement.params
    held = shard_bytes(work, placement) * work.request.algorithm.has_backward
    is_layerwise = placement.overlap is Overlap.BACKWARD and {home, placement.tier} == {Tier.DEVICE}
    if is_layerwise and placement.stage is None and work.passes(placement.micro_batch_size) == 1:
        held = min(held, work.footprint.block + work.footprint.embedding)
    return Counter({home: held})


def _forward_peak(work: Workload, placement: Placement) -> int:
    """The most that the device holds beside weights and state, in a perturbed forward."""
    sizes, tokens = work.footprint, placement.micro_batch_size * work.seq_len
    logits = min(tokens * sizes.vocabulary, LOSS_CHUNK_LOGITS) * _BYTES_PER_LOGIT
    copies = 2 if placement.stage == 3 else 1  # gathered, and perturbed
    buckets = sizes.weights if placement.stage in (0, 1) else 0
    in_block = copies * sizes.block + tokens * (sizes.block_scratch + sizes.norm_activations)
    return buckets + copies * sizes.root + 2 * tokens * sizes.hidden + max(in_block, logits)


def _backward_peak(work: Workload, placement: Placement) -> int:
    """The most that the device holds beside weights and state, at four moments of a backward."""
    sizes, tokens = work.footprint, placement.micro_batch_size * work.seq_len
    # The gradients that are there when the last backward of a step starts, and when it ends.
    at_end = _gradients(work, placement)[Tier.DEVICE]
    at_start = at_end if work.passes(placement.micro_batch_size) > 1 else 0
    buffers = 0
    if placement.stage in (0, 1):
        # DDP's buckets are the gradients, but for those that are still accumulating.
        buffers, at_end = sizes.weights, at_start
    if placement.stage == 1 and work.machine.ranks > 1:
        # Updated rows are exchanged in batches: sent, received, and the backend's flat copy.
        batch = max(min(max(sizes.block, sizes.root), CHUNK_BYTES), sizes.embedding)
        buffers += 2 * batch + batch // work.machine.ranks

    one_block = tokens * sizes.block_activations
    if placement.activation_checkpointing:
        kept, recomputed = sizes.block_count * tokens * sizes.hidden, one_block
    else:
        kept, recomputed = sizes.block_count * one_block, 0
    logits = min(tokens * sizes.vocabulary, LOSS_CHUNK_LOGITS) * _BYTES_PER_LOGIT
    in_loss = kept + logits + 2 * tokens * sizes.norm_activations
    in_block = tokens * sizes.block_scratch

    head = sizes.embedding
    if placement.stage in (2, 3):
        # The root's gradients stay whole to the end. Reducing takes a copy, as gathering does.
        ahead = 2 if work.machine.ranks > 1 else 0
        gathered = sizes.block * (1 + ahead) if placement.stage == 3 else 0
        buffers = sizes.root if placement.stage == 3 else 0
        # A block's gradients take the place of its activations, beside the last block's copy.
        in_block += gathered + sizes.block + max(sizes.block - one_block, 0)
        waiting = head
        in_embedding = sizes.block + max(2 * sizes.root, 3 * head if sizes.tied else 0)
    else:
        # A tied head's gradient waits for the embedding's, and only then joins the others.
        waiting = head if sizes.tied else 0
        in_embedding = head + 2 * waiting
        if at_end > at_start:
            at_end -= head
            waiting = waiting or head
    return buffers + max(
        at_start + head + in_loss,
        at_start + waiting + kept + recomputed + in_block,
        at_end + (waiting if sizes.tied or placement.stage in (2, 3) else 0) + one_block + in_block,
        at_end + in_embedding,
    )


def _on_machine(work: Workload, held: Counter[Tier]) -> Memory:
    machine = work.machine
    gpu = held[Tier.DEVICE] if machine.has_gpu else 0
    host = held[Tier.DEVICE] + held[Tier.CPU] - gpu
    return Memory(gpu, host * machine.ranks_on_host, held[Tier.DISK] * machine.ranks_on_host)
