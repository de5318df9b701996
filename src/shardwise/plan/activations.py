"""Estimate the bytes of a model call's activations, at each point where memory may peak.

Hidden states between blocks have the tokens of the whole call. Inside a block, activations have
those of one micro-batch, or in an MLP or a norm those of one tile.
"""

import math

from shardwise.plan.placement import Placement, Workload
from shardwise.streaming import tiles
from shardwise.streaming.loss import tiles as loss_tiles

_FLOAT32 = 4
# The backward of an RMS norm holds this many fp32 copies of its input.
_NORM_BACKWARD_COPIES = 6


def call_hidden(work: Workload, placement: Placement) -> int:
    """Return the bytes of one hidden state of a whole call of the model."""
    return placement.forward_batch_size * work.seq_len * work.footprint.hidden


def offloaded(work: Workload, placement: Placement) -> int:
    """Return the bytes of one call's block inputs that wait in host memory."""
    is_moved = placement.offload_activations and work.machine.has_gpu
    return work.footprint.block_count * call_hidden(work, placement) if is_moved else 0


def in_loss(work: Workload, placement: Placement) -> int:
    """Return the peak bytes of the tiled loss, with the head's gradient."""
    sizes, tokens = work.footprint, placement.forward_batch_size * work.seq_len
    hidden, rows = call_hidden(work, placement), min(tokens, loss_tiles.TILE_TOKENS)
    columns = min(sizes.vocabulary, loss_tiles.TILE_VOCABULARY)
    logits, sums = rows * columns * sizes.itemsize, columns * _in_fp32(work, sizes.hidden)
    softmax, wide = _in_fp32(work, logits), rows * _in_fp32(work, sizes.hidden)
    in_forward = logits + softmax + rows * sizes.hidden + wide
    # With several tiles of tokens, a part of the head's gradient is summed in fp32.
    for_head = (
        logits + rows * sizes.hidden + (sums + max(softmax, sums) if tokens > rows else softmax)
    )
    for_input = hidden + 2 * wide
    # The final norm's, and each token's gradient, which the loss computes in forward.
    saved = 2 * hidden if _tile(work, placement, tokens) else tokens * sizes.norm_activations
    saved += _kept(work, placement, None) + hidden
    return saved + max(in_forward, sizes.embedding + max(for_head, for_input))


def in_final_norm(work: Workload, placement: Placement) -> int:
    """Return the activation bytes during the backward of the norm before the head."""
    tokens = placement.forward_batch_size * work.seq_len
    tile = _tile(work, placement, tokens)
    # Its input, its output's gradient, and the gradients of the tiles so far.
    whole = 3 * call_hidden(work, placement) if tile else 0
    own = (tile or tokens) * _NORM_BACKWARD_COPIES * _FLOAT32 * work.footprint.width
    return _kept(work, placement, None) + whole + own


def in_block(work: Workload, placement: Placement, done: int, keeps_gradients: bool) -> int:
    """Return the bytes of activations and of the block's own gradients during its backward.

    Args:
        done: The number of blocks that have already finished their backward.
        keeps_gradients: False if each gradient leaves as soon as it is complete.
    """
    sizes, tokens = work.footprint, placement.micro_batch_size * work.seq_len
    hidden, is_sliced = tokens * sizes.hidden, _is_sliced(placement)
    held = _kept(work, placement, done)
    if is_sliced:
        # The other micro-batches' gradients of the output and the input, and the weights' sums.
        held += 2 * (call_hidden(work, placement) - hidden) + _in_fp32(work, sizes.block)
        # 16-bit gradients are added to those only when the micro-batch ends.
        keeps_gradients = sizes.itemsize < _FLOAT32
    if tile := _tile(work, placement, tokens):
        return held + _in_tiled_block(work, tokens, tile, keeps_gradients)
    if placement.activation_checkpointing:
        held += tokens * (sizes.block_activations + _attention_bytes(work)[0])
    # The backward starts with temporaries. Later, gradients replace the MLP's freed activations.
    at_start = tokens * sizes.block_scratch + sizes.block_matrix
    gradients = sizes.block if keeps_gradients else sizes.block_matrix
    return held + max(at_start, gradients - tokens * sizes.mlp_activations)


def attention_workspace(work: Workload) -> int:
    """Return the bytes per token that flash attention's backward allocates inside its operator.

    They are the queries' gradient in fp32 and, with grouped queries, the gradients of a key and a
    value for each query head (`mha_bwd` in torch's `flash_api.cpp`).
    """
    sizes = work.footprint
    if not work.machine.has_gpu or sizes.itemsize == _FLOAT32:
        return 0
    return _in_fp32(work, sizes.queries) + (2 * sizes.queries if sizes.keys < sizes.queries else 0)


def in_loss_forward(work: Workload, placement: Placement) -> int:
    """Return the loss's bytes under `no_grad`, beside its input."""
    sizes = work.footprint
    rows = min(placement.forward_batch_size * work.seq_len, loss_tiles.TILE_TOKENS)
    columns = min(sizes.vocabulary, loss_tiles.TILE_VOCABULARY)
    return rows * (columns * (sizes.itemsize + _FLOAT32) + sizes.hidden)


def in_block_forward(work: Workload, placement: Placement) -> int:
    """Return a block's bytes under `no_grad`, where attention's are freed before the MLP runs."""
    sizes, (mask_and_keys, shared) = work.footprint, _attention_bytes(work)
    tokens = placement.micro_batch_size * work.seq_len
    # Three of the MLP's four inner vectors exist at once.
    in_mlp = (_tile(work, placement, tokens) or tokens) * sizes.mlp_activations * 3 // 4
    in_attention = tokens * (mask_and_keys + 2 * sizes.hidden)  # with its queries and its output
    # The block's input, and the outputs of the micro-batches so far.
    whole = call_hidden(work, placement) * (2 if _is_sliced(placement) else 1)
    whole += placement.forward_batch_size * work.seq_len * shared
    # The residual, and what was normalised.
    return whole + 2 * tokens * sizes.hidden + max(in_mlp, in_attention)


def _in_tiled_block(work: Workload, tokens: int, tile: int, keeps_gradients: bool) -> int:
    """Return the bytes of a micro-batch of `tokens` whose MLP and norms save only their inputs."""
    sizes = work.footprint
    of_attention = 2 * (sizes.queries + sizes.keys) + _attention_bytes(work)[0]
    for nbytes in (sizes.queries, sizes.keys) if sizes.normalizes_heads else ():
        is_tiled = tokens * nbytes > tiles.TILE_ELEMENTS * sizes.itemsize
        of_attention += nbytes + (0 if is_tiled else _in_fp32(work, nbytes))
    # The output's gradient, the first norm's output, and what attention saves.
    saved = tokens * (2 * sizes.hidden + of_attention)
    # The inputs of the MLP and of the norm before it, and the gradients of the MLP's tiles.
    in_mlp = 3 * tokens * sizes.hidden + _in_fp32(work, sizes.mlp)
    at_start = tile * (sizes.mlp_activations + sizes.block_scratch) + sizes.block_matrix
    in_mlp += max(at_start, sizes.mlp)
    # The gradients of attention's output, queries, keys and values.
    in_attention = tokens * (2 * (sizes.queries + sizes.keys) + attention_workspace(work))
    return saved + max(in_mlp, in_attention + sizes.mlp * keeps_gradients)


def _kept(work: Workload, placement: Placement, done: int | None) -> int:
    """Return what blocks keep on the device when `done` have finished backward, or before it."""
    sizes, (per_block, shared) = work.footprint, _attention_bytes(work)
    tokens, blocks = placement.forward_batch_size * work.seq_len, sizes.block_count - (done or 0)
    if not placement.activation_checkpointing:
        return tokens * (blocks * (sizes.block_activations + per_block) + shared)
    if offloaded(work, placement):
        blocks = 0 if done is None else min(blocks, 2)  # its own input, and the prefetched one
    return tokens * (blocks * sizes.hidden + shared)


def _attention_bytes(work: Workload) -> tuple[int, int]:
    """Return attention's extra bytes per token: those of each block, and those that all share."""
    sizes = work.footprint
    shared = sizes.rotary_embeddings if work.is_packed else 0
    if work.is_packed and sizes.needs_dense_mask:
        # Each block converts the boolean mask to floats, and saves that.
        return sizes.repeated_keys + work.seq_len * sizes.itemsize, work.seq_len + shared
    # Flash attention and native bf16 both came with Ampere.
    is_flash = work.machine.has_gpu and work.machine.fast_bfloat16 and sizes.itemsize < _FLOAT32
    repeated = sizes.repeated_keys if work.machine.has_gpu and not is_flash else 0
    # Without the flash kernel, the outputs of packed examples are joined in a copy.
    return repeated + (sizes.queries if work.is_packed and not is_flash else 0), shared


def _is_sliced(placement: Placement) -> bool:
    return placement.forward_batch_size > placement.micro_batch_size


def _tile(work: Workload, placement: Placement, tokens: int) -> int | None:
    """Return how many of `tokens` an MLP or a norm runs at a time, or None if it runs all."""
    sizes = work.footprint
    count = math.ceil(tokens / max(tiles.TILE_ELEMENTS // sizes.width, 1))
    is_tiled = placement.activation_checkpointing and sizes.mlp and count > 1
    return math.ceil(tokens / count) if is_tiled else None


def _in_fp32(work: Workload, nbytes: int) -> int:
    return nbytes * _FLOAT32 // work.footprint.itemsize
