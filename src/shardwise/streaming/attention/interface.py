"""The mask and attention functions that stand in for transformers' own under the name "sdpa".

Models check for that name, so it cannot change. Both functions pass every call from a model that
has not opted in straight on to transformers' own.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, Cache
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.utils.import_utils import is_tracing

from shardwise.streaming.attention.kernels import attend
from shardwise.streaming.attention.mask import SegmentMask
from shardwise.streaming.attention.segments import Segment, find_segments

_KEEPS_FP32_FUSED = "_shardwise_keeps_fp32_fused"
_MASKS_BY_SEGMENT = "_shardwise_masks_by_segment"
# Arguments of an attention function that change the scores, and so need the plain path.
_CHANGE_SCORES = ("position_bias", "softcap", "s_aux")

# A mask function is given only the config, which other models may share.
_wants_segments = ContextVar("wants_segments", default=False)


def mask_by_segment(model: nn.Module) -> None:
    """Make the masks that `model` creates `SegmentMask`s, except in a call with a cache."""
    if not getattr(model, _MASKS_BY_SEGMENT, False):
        setattr(model, _MASKS_BY_SEGMENT, True)
        model.register_forward_pre_hook(_enter, with_kwargs=True)
        model.register_forward_hook(_leave, always_call=True)


def keep_fp32_fused(model: nn.Module) -> None:
    """Keep the model's grouped-query attention on a fused kernel where flash attention cannot run.

    Without a mask, transformers passes `enable_gqa=True`. Flash attention and cuDNN accept that,
    but only in 16 bits and from Ampere on. The memory-efficient kernel, which takes the rest, needs
    as many key heads as query heads. Torch would then store every attention score.
    """
    _register()
    for module in model.modules():
        if getattr(module, "num_key_value_groups", 1) > 1:
            setattr(module, _KEEPS_FP32_FUSED, True)


def _register() -> None:
    if AttentionInterface()["sdpa"] is sdpa_attention_forward:
        AttentionInterface.register("sdpa", _attention_forward)
    if AttentionMaskInterface()["sdpa"] is sdpa_mask:
        AttentionMaskInterface.register("sdpa", _create_mask)


def _enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling():
        _register()  # The model may have been unpickled in a new process.
        has_cache = any(isinstance(each, Cache) for each in (*args, *kwargs.values()))
        _wants_segments.set(not has_cache and AttentionInterface()["sdpa"] is _attention_forward)


def _leave(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _wants_segments.set(False)


def _create_mask(*args: Any, **kwargs: Any) -> Tensor | None:
    if args or torch.compiler.is_compiling() or not _wants_segments.get():
        return sdpa_mask(*args, **kwargs)
    return _create_segment_mask(**kwargs)


def _create_segment_mask(**kwargs: Any) -> Tensor | None:
    rows, length = kwargs["batch_size"], kwargs["q_length"]
    padding, window = kwargs.get("attention_mask"), kwargs.get("local_size")
    device = torch.device(kwargs.get("device", "cpu"))
    window = window if window is not None and window <= length else None
    # Where transformers would return None, so must this: the module then decides on causality.
    may_skip = kwargs.get("allow_is_causal_skip", True) and window is None
    if (
        (may_skip and padding is None)
        or length < 2
        or kwargs["kv_length"] != length
        or (padding is not None and padding.shape != (rows, length))
        or kwargs.get("use_vmap")  # The model has overlaid a pattern of its own.
        or kwargs.get("allow_is_bidirectional_skip")
        or device.type == "meta"
        or is_tracing(torch.empty(0))
        or any(kwargs.get(offset, 0) != 0 for offset in ("q_offset", "kv_offset"))
    ):
        return sdpa_mask(**kwargs)
    allows = kwargs.get("mask_function", causal_mask_function)
    segments = find_segments(allows, padding, window, (rows, length), device)
    if segments is None:
        return sdpa_mask(**kwargs)
    if may_skip and all(row == (Segment(length),) for row in segments):
        return None
    return SegmentMask(segments, window, device)


class _Ungrouped:
    """A view of an attention module that stops transformers from repeating its keys again."""

    num_key_value_groups = 1

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if isinstance(attention_mask, SegmentMask):
        changes_scores = args or any(kwargs.get(name) is not None for name in _CHANGE_SCORES)
        if not changes_scores and attention_mask.stands_in_for(query, key):
            return attend(query, key, value, attention_mask, dropout, scaling), None
        attention_mask = attention_mask.materialize()
    if getattr(module, _KEEPS_FP32_FUSED, False) and query.is_cuda and _rules_out_flash(query):
        groups = query.shape[1] // key.shape[1]
        module, key, value = _Ungrouped(module), repeat_kv(key, groups), repeat_kv(value, groups)
    return sdpa_attention_forward(
        module, query, key, value, attention_mask, dropout, scaling, *args, **kwargs
    )


def _rules_out_flash(query: Tensor) -> bool:
    return query.dtype == torch.float32 or torch.cuda.get_device_capability(query.device)[0] < 8
