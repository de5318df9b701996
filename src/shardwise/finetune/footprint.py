"""Size a job before any weight is loaded."""

from torch import nn
from transformers import PreTrainedModel

import shardwise as sw
from shardwise.finetune.placement import Footprint
from shardwise.parallel.structure import find_blocks

# Values that a transformer block keeps for backward, per token and hidden unit. Generous.
_BLOCK_ACTIVATIONS = 32
# A logit is held in fp32 three times: itself, its log-probability and its gradient.
_LOSS_BYTES_PER_LOGIT = 12


def measure_footprint(skeleton: PreTrainedModel) -> Footprint:
    """Weights and state are exact; activations are an estimate for Llama-like blocks."""
    vocabulary, hidden = embedding_shape(skeleton)
    blocks = getattr(skeleton.config.get_text_config(), "num_hidden_layers", 1)
    block_input = hidden * skeleton.dtype.itemsize
    loss = vocabulary * (skeleton.dtype.itemsize + _LOSS_BYTES_PER_LOGIT)
    weights = _weight_bytes(skeleton)
    block_sizes = sorted(map(_weight_bytes, find_blocks(skeleton)))
    return Footprint(
        weights=weights,
        gradients=weights,
        # What is outside the blocks, the block at work, and the next one.
        gathered=max(weights - sum(block_sizes), 0) + sum(block_sizes[-2:]),
        state=sum(sw.AdamW(skeleton.parameters()).memory().values()),
        activations=loss + blocks * _BLOCK_ACTIVATIONS * block_input,
        checkpointed_activations=loss + (blocks + _BLOCK_ACTIVATIONS) * block_input,
    )


def embedding_shape(model: PreTrainedModel) -> tuple[int, int]:
    vocabulary, hidden = model.get_input_embeddings().get_parameter("weight").shape
    return vocabulary, hidden


def _weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
