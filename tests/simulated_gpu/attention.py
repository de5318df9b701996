"""Scaled dot-product attention, fused wherever an H100 would have a fused kernel for the call."""

import warnings

import torch
from torch import Tensor
from torch.backends import cuda

_aten = torch.library.Library("aten", "IMPL")


def _is_fused(query: Tensor, key: Tensor, mask: Tensor | None, dropout: float) -> bool:
    """After `sdp_utils.cpp` in torch. The CPU's fused kernel, which stands in, has no dropout."""
    if query.ndim != 4 or not query.numel() or dropout or (mask is not None and mask.requires_grad):
        return False
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    is_grouped = query.shape[1] != key.shape[1]
    return (
        (cuda.flash_sdp_enabled() and is_half and mask is None)
        or (cuda.cudnn_sdp_enabled() and is_half)
        or (cuda.mem_efficient_sdp_enabled() and query.dtype != torch.float64 and not is_grouped)
    )


def _can_use_flash(params: cuda.SDPAParams, debug: bool = False) -> bool:
    inputs = params.query, params.key, params.value
    return (
        cuda.flash_sdp_enabled()
        and params.attn_mask is None
        and {each.dtype for each in inputs} in ({torch.float16}, {torch.bfloat16})
        and all(each.is_cuda and each.stride(-1) == 1 for each in inputs)
        and params.query.shape[-1] == params.value.shape[-1] <= 256
        and (params.enable_gqa or params.query.shape[1] == params.key.shape[1])
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        zero = query.new_zeros(())
        attn_mask = torch.where(attn_mask, zero, -torch.inf)
    if _is_fused(query, key, attn_mask, dropout_p) and value.shape[-1] == query.shape[-1]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
        )[0]
    return torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def install() -> None:
    cuda.can_use_flash_attention = _can_use_flash
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for key in ("AutogradCUDA", "CUDA"):
            _aten.impl("scaled_dot_product_attention", _attention, key)
