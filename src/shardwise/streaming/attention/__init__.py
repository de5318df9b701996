"""Attention over packed or padded rows that builds no mask of seq_len x seq_len."""

import sys
from typing import Any

from torch import nn


def attend_by_segment(model: nn.Module) -> None:
    """Make a transformers model on "sdpa" attend within each example by its boundaries.

    The model computes what it did before. Any other kind of model is left as it is.
    """
    if parts := _transformers_models(model):
        from shardwise.streaming.attention import interface

        interface.keep_fp32_fused(model)
        for part in parts:
            if _takes_segments(part):
                interface.mask_by_segment(part)


def needs_dense_mask(model: nn.Module) -> bool:
    """Return whether packed rows cost a seq_len x seq_len mask even after `attend_by_segment`.

    This reads only the model's class and config, so the model may be on the meta device.
    """
    if not (parts := _transformers_models(model)):
        return True
    decoder = parts[0].get_decoder()
    decoder = decoder if decoder in parts else parts[0]
    return "flash" not in decoder.config._attn_implementation and not _takes_segments(decoder)


def _transformers_models(model: nn.Module) -> list[Any]:
    library = sys.modules.get("transformers.modeling_utils")
    return [
        each for each in model.modules() if library and isinstance(each, library.PreTrainedModel)
    ]


def _takes_segments(model: Any) -> bool:
    """Return whether the model hands a causal mask, unread, to the function named "sdpa"."""
    config = model.config
    return bool(
        config._attn_implementation == "sdpa"
        and model._can_set_attn_implementation()
        # Flash attention is given no such mask, so a model that supports it does not read one.
        # Chunks rule flash attention out, but they are segments like any other.
        and (model._supports_flash_attn or getattr(config, "attention_chunk_size", None))
        and getattr(config, "is_causal", True)
        and not getattr(config, "attn_logit_softcapping", None)
    )
