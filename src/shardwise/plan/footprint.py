"""Measure the sizes of a model and its optimizer on the meta device, without loading weights."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from shardwise.parallel.structure import find_blocks
from shardwise.plan.experts import idle_count, measure_mixture
from shardwise.plan.freezing import freeze
from shardwise.plan.request import Precision, Request
from shardwise.plan.state import StateBytes, measure_state
from shardwise.plan.towers import left_out
from shardwise.streaming.attention import needs_dense_mask
from shardwise.streaming.tiles import token_wise_modules

_FLOAT32 = 4
_EXPERTS_USED = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, in bytes except for the counts. Only the activations are estimates."""

    weights: int
    gradients: int  # of the weights that are not frozen
    root: int  # the weights outside the blocks
    blocks: tuple[int, ...]  # the weights of each block
    block_gradients: tuple[int, ...]
    block: int  # those of the largest
    mlp: int  # the weights of a block's MLP; 0 if it has none that can run in tiles
    embedding: int  # the input embedding's weights; the head is taken to be as large
    largest: int  # the largest single weight
    block_matrix: int  # the largest weight within a block
    trains_head: bool
    tied: bool  # the head is the input embedding
    state: dict[Precision, StateBytes]

    # Activation bytes per token.
    hidden: int  # the hidden state between two blocks
    queries: int  # attention's output takes as many
    keys: int  # the values take as many
    norm_activations: int  # what a norm layer saves for backward
    block_activations: int  # what a block saves for backward
    mlp_activations: int  # the MLP's part of `block_activations`, which backward frees first
    repeated_keys: int  # extra per block, if keys and values are repeated for each query head
    block_scratch: int  # the temporaries of a block's backward
    rotary_embeddings: int  # the cosines and sines of the token's position

    itemsize: int
    parameter_count: int
    trained_count: int
    active_count: int  # all the parameters but the experts that a token skips
    multiplied_count: int  # the parameters that a token is multiplied by
    tower_count: int  # the parameters for images and audio, which are in no other figure
    block_count: int
    vocabulary: int
    width: int
    can_checkpoint: bool
    normalizes_heads: bool  # the queries and keys have norms of their own
    needs_dense_mask: bool  # to keep packed examples apart


def measure_footprint(meta_model: PreTrainedModel, request: Request) -> Footprint:
    """Freeze `meta_model` as `request` says, and measure it."""
    freeze(meta_model, request)
    config = meta_model.config.get_text_config()
    embedding = meta_model.get_input_embeddings().get_parameter("weight")
    head = getattr(meta_model.get_output_embeddings(), "weight", None)
    tied = head is embedding
    width = _setting(config, "hidden_size") or embedding.shape[1]
    itemsize = meta_model.dtype.itemsize
    blocks = find_blocks(meta_model)
    block_sizes = [_weight_bytes(block) for block in blocks]
    weights = _weight_bytes(meta_model)

    # This assumes a Llama block. For backward, a norm saves its input in fp32, and its output
    # before and after the gain. Attention saves its queries, keys, values and output. The gated
    # MLP saves four vectors of the intermediate size.
    heads = _setting(config, "num_attention_heads") or 1
    head_width = _setting(config, "head_dim") or width // heads
    key_heads = _setting(config, "num_key_value_heads") or heads
    queries, keys = heads * head_width, key_heads * head_width
    experts_used = _setting(config, *_EXPERTS_USED) or 1
    mixtures = [measure_mixture(block, width, experts_used) for block in blocks]
    mlps = [(each.inner, each.routed) for each in mixtures if each]
    if not (mixtures and all(mixtures)):
        mlps.append((_setting(config, "intermediate_size", "ffn_dim") or 4 * width, 0))
    saved_by_mlp = max(4 * inner + routed for inner, routed in mlps)
    # Backward takes two inner vectors, or else the gradients of what the experts got and gave.
    scratch = max(max(2 * inner, routed) for inner, routed in mlps)
    of_hidden, of_heads = max(
        (_norm_values(b, width, queries, keys) for b in blocks), default=(0, 0)
    )
    norms = (of_hidden + of_heads) * (_FLOAT32 + itemsize) + 2 * width * itemsize

    count = sum(parameter.numel() for parameter in meta_model.parameters())
    active = count - idle_count(meta_model, experts_used)
    tables = {each.weight for each in meta_model.modules() if isinstance(each, nn.Embedding)}
    looked_up = sum(table.numel() for table in tables | {embedding} if table is not head)
    return Footprint(
        weights=weights,
        gradients=_gradient_bytes(meta_model),
        root=max(weights - sum(block_sizes), 0),
        blocks=tuple(block_sizes),
        block_gradients=tuple(map(_gradient_bytes, blocks)),
        block=max(block_sizes, default=0),
        mlp=max(map(_mlp_bytes, blocks), default=0),
        embedding=embedding.nbytes,
        largest=max(parameter.nbytes for parameter in meta_model.parameters()),
        block_matrix=max((p.nbytes for block in blocks for p in block.parameters()), default=0),
        trains_head=head is None or head.requires_grad,
        tied=tied,
        state={each: measure_state(meta_model, request, each) for each in request.precisions},
        hidden=width * itemsize,
        queries=queries * itemsize,
        keys=keys * itemsize,
        norm_activations=width * (_FLOAT32 + 2 * itemsize),
        block_activations=norms + (2 * (queries + keys) + saved_by_mlp) * itemsize,
        # A single head is repeated by a view.
        repeated_keys=2 * (queries - keys) * itemsize if key_heads > 1 else 0,
        mlp_activations=saved_by_mlp * itemsize,
        block_scratch=(scratch + width) * itemsize,
        rotary_embeddings=2 * head_width * itemsize,
        itemsize=itemsize,
        parameter_count=count,
        trained_count=sum(p.numel() for p in meta_model.parameters() if p.requires_grad),
        active_count=active,
        multiplied_count=active - looked_up,
        tower_count=sum(left_out(meta_model).values()),
        block_count=len(blocks),
        vocabulary=embedding.shape[0],
        width=width,
        can_checkpoint=bool(blocks),
        normalizes_heads=of_heads > 0,
        needs_dense_mask=needs_dense_mask(meta_model),
    )


def _mlp_bytes(block: nn.Module) -> int:
    """Return the weight bytes of the largest part of `block` that may run in tiles, but no norm."""
    parts = token_wise_modules(block, set())
    mlps = (part for part in parts if any(param.ndim > 1 for param in part.parameters()))
    return max(map(_weight_bytes, mlps), default=0)


def _norm_values(block: nn.Module, width: int, queries: int, keys: int) -> tuple[int, int]:
    """Count the values per token that a block normalizes: hidden states, then queries and keys."""
    norms = [name for name, part in block.named_modules() if type(part).__name__.endswith("Norm")]
    within = {"q_norm": queries, "k_norm": keys}
    sizes = [within.get(name.rpartition(".")[2], 0) for name in norms]
    return width * sizes.count(0), sum(sizes)


def _setting(config: Any, *names: str) -> int | None:
    """Return the first of these settings that is a size: the largest, if the layers differ."""
    layers = (
        list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]
    )
    for name in names:
        values = (getattr(layer, name, None) for layer in layers)
        listed = (each for v in values for each in (v if isinstance(v, list | tuple) else [v]))
        if sizes := [size for size in listed if isinstance(size, int) and size > 0]:
            return max(sizes)
    return None


def _weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def _gradient_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if parameter.requires_grad)
