"""Estimate the peak of the device memory that comes and goes within a step."""

from typing import NamedTuple

from shardwise.kernels.reference import temporary_bytes
from shardwise.plan import activations
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Overlap, Tier
from shardwise.plan.tiers import (
    gradient_bytes,
    is_layerwise,
    resident_blocks,
    resident_share,
    ring_bytes,
    trained_shard_bytes,
)
from shardwise.schedule.state.allocator import RING_CHUNKS
from shardwise.schedule.state.slices import chunk_bytes


def transient_bytes(work: Workload, placement: Placement) -> int:
    has_backward = work.request.algorithm.traits.uses_gradients
    return (_backward_peak if has_backward else _forward_peak)(work, placement)


def _kernel_temporaries(work: Workload) -> int:
    sizes, machine = work.footprint, work.machine
    is_plain = machine.has_gpu and not machine.has_triton
    return temporary_bytes(sizes.largest // sizes.itemsize) if is_plain else 0


def step_scratch(work: Workload, placement: Placement) -> int:
    """Return the temporary bytes of an update, besides parameters, gradients and state."""
    sizes, state = work.footprint, work.footprint.state[placement.precision]
    scratch, ranks = state.scratch, sharing_ranks(work, placement)
    on_gpu = work.machine.has_gpu and placement.params is Tier.DEVICE
    is_streamed = bool(ring_bytes(work, placement))
    scratch += state.matrices.beside_parameters(ranks, is_streamed=is_streamed, on_gpu=on_gpu)
    scratch += state.matrices.slice_scratch(ranks, on_gpu=on_gpu)
    if placement.offload_grads and state.reads_whole_gradients:
        scratch += sizes.block_matrix if state.projections else sizes.largest
    return scratch + (0 if placement.overlap is Overlap.BACKWARD else state.projections)


def sharing_ranks(work: Workload, placement: Placement) -> int:
    """Return the number of ranks that share the work of an update."""
    return work.machine.ranks if placement.stage else 1


def _transform_scratch(work: Workload, placement: Placement) -> int:
    """Return the bytes that whole matrices take on the device, wherever the parameters are."""
    matrices, is_fast = (
        work.footprint.state[placement.precision].matrices,
        work.machine.fast_bfloat16,
    )
    return matrices.transform_scratch(sharing_ranks(work, placement), fast_bfloat16=is_fast)


def _prefetched_bytes(work: Workload, placement: Placement) -> int:
    """Return the bytes of the next block's weights, prefetched while the current block runs."""
    if placement.stage != 3:
        return 0
    is_uploaded = work.machine.has_gpu and placement.params is not Tier.DEVICE
    return work.footprint.block if work.machine.ranks > 1 or is_uploaded else 0


def _forward_peak(work: Workload, placement: Placement) -> int:
    """Return the device's peak bytes besides weights and state, in ZeroFlow's forward pass."""
    # ZeroFlow perturbs the embedding and the head together, and so holds them as the root's.
    sizes, root = work.footprint, work.footprint.root
    copies = 2 if placement.stage == 3 else 1  # the all-gathered weights, and a perturbed copy
    buckets = sizes.gradients if placement.stage in (0, 1) else 0
    in_block = copies * sizes.block + activations.in_block_forward(work, placement)
    in_loss = activations.in_loss_forward(work, placement)
    # The root's all-gather buffer lasts until the first block has been gathered.
    gathering = root + sizes.block if placement.stage == 3 and work.machine.ranks > 1 else 0
    throughout = copies * root + _prefetched_bytes(work, placement)
    throughout += activations.call_hidden(work, placement)
    peak = throughout + max(in_block, in_loss, gathering) + _kernel_temporaries(work)
    return buckets + _with_zero1_all_gather(work, placement, peak)


class _Gradients(NamedTuple):
    """Bytes of gradients on the device, during the last backward pass of a step."""

    at_start: int
    added: int  # the most that this backward pass adds
    at_step: int


def _device_gradients(work: Workload, placement: Placement) -> _Gradients:
    accumulates = work.accumulation_steps(placement.forward_batch_size) > 1
    if placement.stage in (0, 1):
        # DDP's buckets are the gradients, but for those that are still accumulating.
        return _Gradients(work.footprint.gradients * accumulates, 0, 0)
    if placement.offload_grads and work.machine.has_gpu:
        # Backward may run ahead of the PCIe copies by as many bytes as the ring buffer holds.
        return _Gradients(
            0, min(trained_shard_bytes(work, placement), RING_CHUNKS * chunk_bytes("cpu")), 0
        )
    held = 0 if is_layerwise(work, placement) else gradient_bytes(work, placement)[Tier.DEVICE]
    return _Gradients(held, 0, held) if accumulates else _Gradients(0, held, held)


def _backward_peak(work: Workload, placement: Placement) -> int:
    """Return the device's peak bytes besides weights and state, in backward or the update."""
    sizes, ranks = work.footprint, work.machine.ranks
    buffers = sizes.gradients if placement.stage in (0, 1) else 0
    gradients = _device_gradients(work, placement)
    peaks = _sharded_peaks if placement.stage in (2, 3) else _unsharded_peaks
    in_loss, *later = peaks(work, placement, gradients.added)
    is_on_device = placement.params is Tier.DEVICE
    is_streamed = is_on_device and ring_bytes(work, placement) and not placement.offload_grads
    if is_streamed and placement.overlap is not Overlap.NONE and gradients.added and not sizes.tied:
        in_loss += sizes.embedding // ranks  # The head's last update may still hold its gradient.
    updating = _transform_scratch(work, placement)
    if share := resident_share(work, placement):
        updating += round(share * step_scratch(work, placement)) + _kernel_temporaries(work)
    meanwhile = updating if placement.overlap is Overlap.BACKWARD else 0
    in_backward = gradients.at_start + max(in_loss, max(later) + meanwhile)
    dropped = sizes.weights if placement.stage == 2 else 0
    in_step = gradients.at_step + updating - dropped
    return buffers + _with_zero1_all_gather(work, placement, max(in_backward, in_step))


def _with_zero1_all_gather(work: Workload, placement: Placement, peak: int) -> int:
    """Add the buffers with which stage 1 all-gathers the updated weights to `peak`.

    On a GPU they exist only during the update. On a CPU they overlap with other work.
    """
    sizes, ranks = work.footprint, work.machine.ranks
    if placement.stage != 1 or ranks == 1:
        return peak
    batch = max(min(max(sizes.block, sizes.root), chunk_bytes("cpu")), sizes.largest)
    all_gather = batch // ranks + 2 * batch  # sent, received, and the backend's flat copy
    return max(peak, all_gather) if work.machine.has_gpu else peak + all_gather


def _unsharded_peaks(work: Workload, placement: Placement, added: int) -> tuple[int, ...]:
    """Return the bytes of activations and new gradients at each point where they may peak.

    The first point is the loss's backward. `added` is `_Gradients.added`.
    """
    sizes = work.footprint
    head, block = sizes.embedding * sizes.trains_head, max(sizes.block, 1)
    waiting = head if sizes.tied else 0  # A tied head's gradient waits for the embedding's.
    keeps_all = added >= sizes.gradients
    leaving = 0
    if added and not keeps_all and not sizes.tied:
        # The head's gradient stays allocated until its last chunk has been copied to the host.
        leaving = max(head - chunk_bytes("cpu"), 0)
    accumulated = min(
        added + leaving, sizes.gradients - head - max(sizes.block_gradients, default=0)
    )
    blocks_done = min(max(accumulated - head + waiting, 0) // block, sizes.block_count - 1)
    return (
        activations.in_loss(work, placement),
        (head if added else waiting) + activations.in_final_norm(work, placement),
        (head if added else waiting) + activations.in_block(work, placement, 0, keeps_all),
        waiting + accumulated + activations.in_block(work, placement, blocks_done, keeps_all),
        waiting + min(added, sizes.gradients - head) + head,
    )


def _sharded_peaks(work: Workload, placement: Placement, added: int) -> tuple[int, ...]:
    """Return the points of `_unsharded_peaks` under FSDP2, with its all-gathered weights."""
    sizes, ranks = work.footprint, work.machine.ranks
    head, block, last = sizes.embedding, sizes.block, sizes.block_count - 1
    blocks, ahead = sizes.weights - sizes.root, _prefetched_bytes(work, placement)
    is_offloaded = placement.params is not Tier.DEVICE
    # An untied embedding and head are then units of their own, gathered only while they run.
    own_head = head if is_offloaded and not sizes.tied else 0
    # Stage 2 starts with all weights gathered, and drops each block's after its backward.
    root, own, dropped = sizes.root - 2 * own_head, block, 0
    if placement.stage == 2:
        root, own, dropped = 0, 0, blocks
    accumulated = min(added, blocks // ranks)
    # The root's gradients stay unsharded until backward ends.
    throughout = root + head - own_head
    # Resident blocks are the last to run, and are not uploaded.
    streamed = last + 1 - resident_blocks(work, placement) if is_offloaded else 0

    def in_block(done: int) -> int:
        change = min(max(done - streamed, 0) * block // ranks, accumulated)
        change -= min(done * block, dropped)
        fetching = ahead * (done < (last if ranks > 1 else streamed - 1))
        # Each reduce-scatter keeps a copy of its unit's gradients until the next one starts.
        reducing = block if done else own_head
        if placement.params is Tier.DISK and work.machine.has_gpu and done <= streamed:
            reducing += reducing // ranks  # Its result waits for a thread to write it to a file.
        gathered = throughout + own + fetching
        return gathered + change + reducing + activations.in_block(work, placement, done, True)

    hidden = activations.call_hidden(work, placement)
    # Reducing the embedding's gradient takes a copy, and adding it to a tied head's takes another.
    in_embedding = throughout + accumulated - dropped + head + max(block + hidden, own_head)
    # So does that of any other table, such as Gemma 4's embeddings for each layer.
    in_embedding += 2 * max(sizes.root - head * (1 if sizes.tied else 2), 0)
    return (
        root + own_head + ahead + activations.in_loss(work, placement),
        root + head + ahead + activations.in_final_norm(work, placement),
        *(in_block(done) for done in {0, 1, last - 1, last} if 0 <= done <= last),
        in_embedding,
        2 * (root + own) if ranks > 1 else 0,  # in forward, each with its all-gather buffer
    )
