"""Count the bytes that a rank moves in a step: over PCIe, and to and from other ranks."""

from typing import NamedTuple

from shardwise.plan import activations
from shardwise.plan.placement import Placement, Workload
from shardwise.plan.request import Tier
from shardwise.plan.tiers import (
    copy_bytes,
    moved_state_bytes,
    resident_blocks,
    resident_share,
    streamed_share,
    trained_shard_bytes,
)


class Traffic(NamedTuple):
    """The bytes that one rank moves in a step."""

    up: int  # from the host to the device
    down: int
    between_ranks: int


class Phase(NamedTuple):
    """A part of a pass, such as one block, and the bytes that move while it runs."""

    flops: int  # for each token
    up: int
    down: int


def step_traffic(work: Workload, placement: Placement) -> Traffic:
    phases = [*forward_phases(work, placement), *backward_phases(work, placement)]
    calls = model_calls(work, placement)
    state = round(moved_state_bytes(work, placement) * streamed_share(work, placement))
    gradients = trained_shard_bytes(work, placement) if placement.offload_grads else 0
    up = calls * (sum(phase.up for phase in phases) + gradients)
    down = calls * (sum(phase.down for phase in phases) + gradients)
    up += earlier_gradients(work, placement)
    copies_up, copies_down = streamed_copies(work, placement)
    up, down = up + copies_up, down + copies_down
    return Traffic(round(up) + state, round(down) + state, between_ranks(work, placement))


def streamed_copies(work: Workload, placement: Placement) -> tuple[float, float]:
    """Return the bytes of a wrapper's saved weights and kept gradients that go up, and down."""
    read, written = copy_bytes(work, placement, Tier.CPU, Tier.DISK)
    share = streamed_share(work, placement)
    return share * read, share * written


def model_calls(work: Workload, placement: Placement) -> float:
    """Return how many times an average step calls the model."""
    passes = work.footprint.state[placement.precision].passes
    return passes * work.accumulation_steps(placement.forward_batch_size)


def forward_phases(work: Workload, placement: Placement) -> list[Phase]:
    """Return a forward in order. Each unit runs while the next one's weights are uploaded."""
    embedding, blocks, head = _offloaded_weights(work, placement)
    flops, hidden = _block_flops(work), _offloaded_input(work, placement)
    first, *later = *blocks, head
    # The tiled loss also computes its input's gradient in forward.
    loss_products = 2 if work.request.algorithm.traits.uses_gradients else 1
    return [
        Phase(0, embedding + first, 0),
        *(Phase(flops, weights, hidden) for weights in later),
        Phase(loss_products * _head_flops(work), 0, 0),
    ]


def backward_phases(work: Workload, placement: Placement) -> list[Phase]:
    """Return a backward in order. Each unit runs while the last one's gradients are downloaded."""
    if not work.request.algorithm.traits.uses_gradients:
        return []
    embedding, blocks, head = _offloaded_weights(work, placement)
    sizes, hidden = work.footprint, _offloaded_input(work, placement)
    flops = _backward_flops(work) + _block_flops(work) * placement.activation_checkpointing
    uploads = [*(weights + hidden for weights in blocks[-2::-1]), 0]
    trained = zip(blocks, sizes.block_gradients, sizes.blocks, strict=True)
    gradients = [head * sizes.trains_head, *[n * part // whole for n, part, whole in trained][::-1]]
    outside = (sizes.gradients - sum(sizes.block_gradients)) // work.machine.ranks
    # The last unit is still gathered from forward: the head, or with a tied head the last block.
    last_block = blocks[-1] if blocks and head else 0
    return [
        Phase(2 * _head_flops(work) * sizes.trains_head, last_block, 0),
        Phase(0, hidden, 0),  # The last block's input is not prefetched.
        *(Phase(flops, up, down) for up, down in zip(uploads, gradients[:-1], strict=False)),
        Phase(0, 0, gradients[-1] + min(embedding, outside - gradients[0])),
    ]


def step_flops(work: Workload, placement: Placement) -> int:
    """Return a step's FLOPs per token: those of all its passes' phases."""
    blocks, head = work.footprint.block_count * _block_flops(work), _head_flops(work)
    one_pass = blocks + head
    if work.request.algorithm.traits.uses_gradients:
        one_pass += work.footprint.block_count * _backward_flops(work)
        one_pass += blocks * placement.activation_checkpointing
        one_pass += head * (3 if work.footprint.trains_head else 1)
    return round(work.footprint.state[placement.precision].passes * one_pass)


def floor_flops(work: Workload) -> int:
    """Return the FLOPs per token of forward and backward, with only the blocks recomputed."""
    sizes, block = work.footprint, 2 * _block_flops(work) + _backward_flops(work)
    return sizes.block_count * block + (3 if sizes.trains_head else 2) * _head_flops(work)


def earlier_gradients(work: Workload, placement: Placement) -> int:
    """Return the bytes of offloaded parameters' gradients that go up again to be added to."""
    if not work.request.algorithm.traits.uses_gradients:
        return 0
    offloaded = trained_shard_bytes(work, placement) * (1 - resident_share(work, placement))
    later_calls = model_calls(work, placement) - work.footprint.state[placement.precision].passes
    return round(offloaded * later_calls)


def _offloaded_weights(work: Workload, placement: Placement) -> tuple[int, list[int], int]:
    """Return a rank's offloaded bytes before the blocks, of each block, and of an untied head."""
    sizes, ranks = work.footprint, work.machine.ranks
    if placement.params is Tier.DEVICE:
        return 0, [0] * sizes.block_count, 0
    head, resident = 0 if sizes.tied else sizes.embedding, resident_blocks(work, placement)
    blocks = [0] * resident + [nbytes // ranks for nbytes in sizes.blocks[resident:]]
    return (sizes.root - head) // ranks, blocks, head // ranks


def _offloaded_input(work: Workload, placement: Placement) -> int:
    return activations.offloaded(work, placement) // max(work.footprint.block_count, 1)


def _head_flops(work: Workload) -> int:
    return 2 * work.footprint.embedding // work.footprint.itemsize


def _block_flops(work: Workload) -> int:
    """Return the FLOPs per token of a block's forward, with causal attention over a whole row."""
    sizes = work.footprint
    products = (2 * sizes.multiplied_count - _head_flops(work)) // max(sizes.block_count, 1)
    return products + 2 * sizes.width * work.seq_len


def _backward_flops(work: Workload) -> int:
    """Return the FLOPs per token of an average block's backward. Frozen weights take half."""
    sizes, forward = work.footprint, _block_flops(work)
    frozen_share = 1 - sum(sizes.block_gradients) / sum(sizes.blocks) if sizes.blocks else 0
    return 2 * forward - round(frozen_share * (forward - 2 * sizes.width * work.seq_len))


def between_ranks(work: Workload, placement: Placement) -> int:
    """Return the bytes that a rank receives from the others in a step."""
    ranks, weights, trained = work.machine.ranks, work.footprint.weights, work.footprint.gradients
    if work.request.algorithm.traits.uses_gradients:
        in_call = {2: weights + trained, 3: 2 * weights + trained}
        in_step = {0: 2 * trained, 1: 3 * trained}
    else:
        in_call, in_step = {2: weights, 3: weights}, {1: trained}
    stage = placement.stage or 0
    nbytes = model_calls(work, placement) * in_call.get(stage, 0) + in_step.get(stage, 0)
    return round(nbytes) * (ranks - 1) // ranks
