"""The sizes of a model and its optimizer, taken before any weight is loaded."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

import shardwise as sw
from shardwise.parallel.structure import find_blocks
from shardwise.plan.optimizers import build_named
from shardwise.plan.request import Precision, Request

_FLOAT32 = 4


class StateBytes(NamedTuple):
    stored: int  # on whichever tier is chosen
    resident: int  # always beside the parameters
    with_gradients: int  # there too, unless gradients are offloaded
    moved_share: float  # of what is stored: read, and written back, in an average step
    sweeps: int  # over the batch, in a step

    @property
    def total(self) -> int:
        return self.stored + self.resident + self.with_gradients


@dataclass(frozen=True)
class Footprint:
    """In bytes, but for the counts. Weights and state are exact; activations are an estimate."""

    weights: int
    root: int  # the weights outside the blocks
    block: int  # the weights of the largest block
    embedding: int  # the input embedding's weights, and as many for the head
    tied: bool  # the head is the input embedding
    state: dict[Precision, StateBytes]

    # For one token.
    hidden: int  # what one block hands to the next
    norm_activations: int  # what a normalisation keeps for backward
    block_activations: int  # what a block keeps for backward
    block_scratch: int  # what its backward needs beside that

    parameter_count: int
    multiplied_count: int  # the parameters that a token is multiplied by
    block_count: int
    vocabulary: int
    width: int
    can_checkpoint: bool


def measure_footprint(skeleton: PreTrainedModel, request: Request) -> Footprint:
    config = skeleton.config.get_text_config()
    embedding = skeleton.get_input_embeddings().get_parameter("weight")
    tied = getattr(skeleton.get_output_embeddings(), "weight", None) is embedding
    width = _setting(config, "hidden_size") or embedding.shape[1]
    itemsize = skeleton.dtype.itemsize
    blocks = find_blocks(skeleton)
    block_sizes = [_weight_bytes(block) for block in blocks]
    weights = _weight_bytes(skeleton)

    # A Llama block. A norm keeps its input in fp32, and its output before and after the gain;
    # attention its queries, keys, values and output; the gated MLP four inner vectors.
    heads = _setting(config, "num_attention_heads") or 1
    head_width = _setting(config, "head_dim") or width // heads
    attention = 2 * head_width * (heads + (_setting(config, "num_key_value_heads") or heads))
    experts_used = _setting(config, "num_experts_per_tok") or 1
    inner = _setting(config, "moe_intermediate_size", "intermediate_size", "ffn_dim") or 4 * width
    inner *= experts_used
    norm = width * (_FLOAT32 + 2 * itemsize)

    count = sum(parameter.numel() for parameter in skeleton.parameters())
    looked_up = 0 if tied else embedding.numel()
    return Footprint(
        weights=weights,
        root=max(weights - sum(block_sizes), 0),
        block=max(block_sizes, default=0),
        embedding=embedding.nbytes,
        tied=tied,
        state={precision: _state_bytes(skeleton, request, precision) for precision in Precision},
        hidden=width * itemsize,
        norm_activations=norm,
        block_activations=2 * norm + (attention + 4 * inner) * itemsize,
        block_scratch=(2 * inner + width) * itemsize,
        parameter_count=count,
        multiplied_count=count - looked_up - _idle_expert_count(skeleton, experts_used),
        block_count=len(blocks),
        vocabulary=embedding.shape[0],
        width=width,
        can_checkpoint=skeleton.supports_gradient_checkpointing,
    )


def _state_bytes(skeleton: nn.Module, request: Request, precision: Precision) -> StateBytes:
    storage = sw.Storage("cpu", precision=precision.value)
    try:
        usual, offloading = (
            build_named(
                request.optimizer,
                request.optimizer_args,
                skeleton,
                storage=storage,
                offload_grads=on,
            )
            for on in (False, request.algorithm.has_backward)
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"--optimizer {request.optimizer}: {error}") from error
    memory, resident = usual.memory(), offloading.memory()["device"]
    moved_share = request.algorithm.moved_share(usual.defaults)
    sweeps = request.algorithm.sweeps(usual)
    return StateBytes(memory["cpu"], resident, memory["device"] - resident, moved_share, sweeps)


def _idle_expert_count(skeleton: nn.Module, experts_used: int) -> int:
    """transformers stacks a block's experts in 3-D weights."""
    stacks = (p for name, p in skeleton.named_parameters() if "experts" in name and p.ndim == 3)
    return sum(stack[experts_used:].numel() for stack in stacks)


def _setting(config: Any, *names: str) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
