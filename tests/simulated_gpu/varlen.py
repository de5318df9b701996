"""The two flash attention operators beneath torch's `varlen_attn`, in plain maths."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_aten = torch.library.Library("aten", "IMPL")


def _check(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int) -> None:
    """After the checks of `mha_varlen_fwd` in flash attention."""
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert all(each.ndim == 3 and each.stride(-1) == 1 for each in (query, key, value))
    assert query.shape[-1] == value.shape[-1] <= 256
    assert query.shape[-1] % 8 == query.shape[1] % key.shape[1] == 0
    assert bounds.dtype == torch.int32
    assert (bounds[0], bounds[-1]) == (0, len(query))
    assert bounds.diff().max() <= longest


def _heads_first(tensor: Tensor, heads: int) -> Tensor:
    return tensor.float().repeat_interleave(heads // tensor.shape[1], 1).transpose(0, 1)


def _scores(
    query: Tensor, key: Tensor, bounds: Tensor, is_causal: bool, options: dict[str, Any]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each sequence's tokens and its masked scores. The inputs have their heads first."""
    left, right = (options.get(f"window_size_{side}", -1) for side in ("left", "right"))
    right = 0 if is_causal else right
    for start, stop in pairwise(bounds.tolist()):
        own = slice(start, stop)
        is_seen = torch.ones(stop - start, stop - start, dtype=torch.bool)
        is_seen = is_seen.triu(-left if left >= 0 else -stop).tril(right if right >= 0 else stop)
        scores = query[:, own] @ key[:, own].mT * _scale(query, options)
        yield own, scores.masked_fill(~is_seen, -torch.inf)


def _scale(query: Tensor, options: dict[str, Any]) -> float:
    return options.get("scale") or query.shape[-1] ** -0.5


def _forward(query, key, value, bounds, key_bounds, longest, _, dropout, is_causal, __, **options):
    _check(query, key, value, bounds, longest)
    assert torch.equal(bounds, key_bounds), "only self-attention is simulated"
    assert not dropout
    heads = query.shape[1]
    output, logsumexp = query.new_empty(query.shape), torch.empty(heads, len(query))
    q, k, v = (_heads_first(each, heads) for each in (query, key, value))
    for own, scores in _scores(q, k, bounds, is_causal, options):
        output[own] = (scores.softmax(-1) @ v[:, own]).transpose(0, 1)
        logsumexp[:, own] = scores.logsumexp(-1)
    return output, logsumexp, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _backward(grad, query, key, value, _, logsumexp, bounds, *rest, **options):
    heads, is_causal = query.shape[1], rest[4]
    g, q, k, v = (_heads_first(each, heads) for each in (grad, query, key, value))
    grads = grad_q, grad_k, grad_v = [torch.empty_like(each) for each in (q, k, v)]
    for own, scores in _scores(q, k, bounds, is_causal, options):
        weights = (scores - logsumexp[:, own, None]).exp()
        grad_weights = g[:, own] @ v[:, own].mT
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        grad_scores *= _scale(q, options)
        grad_q[:, own], grad_k[:, own] = grad_scores @ k[:, own], grad_scores.mT @ q[:, own]
        grad_v[:, own] = weights.mT @ g[:, own]
    return tuple(
        each.transpose(0, 1).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype).contiguous()
        for each, like in zip(grads, (query, key, value), strict=True)
    )


def install() -> None:
    _aten.impl("_flash_attention_forward", _forward, "CPU")
    _aten.impl("_flash_attention_backward", _backward, "CPU")
