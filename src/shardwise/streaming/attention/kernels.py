"""Causal attention within segments: in one flash kernel, or else a segment at a time."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from shardwise.streaming.attention.mask import SegmentMask
from shardwise.streaming.attention.segments import Row, Segment

#: Without the flash kernel, a sliding window runs this many queries at a time.
WINDOW_TILE = 1024

_SINGLE = Segment(1)
_HEAD_DIM_MULTIPLE = 8  # SDPA pads other heads to this, but `varlen_attn` does not.
_MASK_ALIGNMENT = 16  # On a GPU, SDPA copies a mask whose rows are not aligned.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: SegmentMask,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """Compute what SDPA does with the dense mask, at padded positions too.

    The inputs are `[rows, heads, length, head_dim]`, and the result is
    `[rows, length, heads, head_dim]`, as in transformers.
    """
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    # Padding whose `position_ids` are 0 makes a segment of each token, and each segment costs a
    # call of SDPA, or 128 rows of fp32 in flash attention's backward. So they run as one.
    rows = mask.rows if dropout else [_join_single_tokens(row) for row in mask.rows]
    output = _attend(query, key, value, rows, mask.window, dropout, scale)
    if sum(map(len, rows)) == sum(map(len, mask.rows)):
        return output
    segments = [segment for row in mask.rows for segment in row]
    flags = np.repeat([each == _SINGLE for each in segments], [s.length for s in segments])
    is_single = _upload(torch.from_numpy(flags), query.device).view(len(rows), -1, 1, 1, 1)
    # A token that sees only itself gets its own value.
    grouped: Tensor = output.unflatten(2, (value.shape[1], -1))
    grouped = torch.where(is_single, value.transpose(1, 2).unsqueeze(3), grouped)
    return grouped.flatten(2, 3).contiguous()


def _join_single_tokens(row: Row) -> Row:
    joined: list[Segment] = []
    for segment, run in groupby(row):
        count = len(list(run))
        joined += [Segment(count)] if segment == _SINGLE else [segment] * count
    return tuple(joined)


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device` without waiting for queued GPU work."""
    is_gpu = device.type == "cuda"
    return (tensor.pin_memory() if is_gpu else tensor).to(device, non_blocking=is_gpu)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments_by_row: Sequence[Row],
    window: int | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    rows, heads, length, _ = query.shape
    segments = [segment for row in segments_by_row for segment in row]
    if window is not None and all(segment.length <= window for segment in segments):
        window = None
    is_padded = any(segment.tokens < segment.length for segment in segments)
    has_flash = _has_flash(query, key, value, dropout)
    is_whole_rows = len(segments) == rows and not is_padded and window is None
    uses_varlen = has_flash and not (is_padded or dropout or is_whole_rows)

    if uses_varlen:
        takes_groups = _varlen_takes_groups()
    else:  # A GPU's other fused kernel, which also takes masks, needs a key head for each query's.
        takes_groups = window is None and (has_flash or not query.is_cuda)
    if key.shape[1] != heads and not takes_groups:
        key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    options: dict[str, Any] = {"scale": scale}
    if key.shape[1] != heads:
        options["enable_gqa"] = True

    sdpa: Callable[..., Tensor] = partial(
        scaled_dot_product_attention, dropout_p=dropout, **options
    )
    if is_whole_rows:
        return sdpa(query, key, value, is_causal=True).transpose(1, 2).contiguous()
    tokens = [each.transpose(1, 2).flatten(0, 1) for each in (query, key, value)]
    if uses_varlen:
        output = _attend_varlen(tokens, segments, window, options)
    else:
        output = _attend_in_turn(tokens, segments, window, sdpa)
    # Flash attention gives its output the query's strides, and models may call `view` on it.
    return output.view(rows, length, heads, -1).contiguous()


def _has_flash(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    if not query.is_cuda or query.shape[-1] % _HEAD_DIM_MULTIPLE:
        return False
    is_grouped = query.shape[1] != key.shape[1]
    params = cuda.SDPAParams(query, key, value, None, dropout, True, is_grouped)
    return cuda.can_use_flash_attention(params)


@cache
def _varlen_takes_groups() -> bool:
    return "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in torch 2.11


def _attend_varlen(
    tokens: Sequence[Tensor],
    segments: Sequence[Segment],
    window: int | None,
    options: dict[str, Any],
) -> Tensor:
    query, key, value = tokens
    lengths = [segment.length for segment in segments]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cpu")
    bounds, longest = _upload(bounds, query.device), max(lengths)
    window_size = (-1 if window is None else window - 1, 0)
    output = varlen.varlen_attn(
        query, key, value, bounds, bounds, longest, longest, window_size=window_size, **options
    )
    assert isinstance(output, Tensor)
    return output


def _attend_in_turn(
    tokens: Sequence[Tensor],
    segments: Sequence[Segment],
    window: int | None,
    sdpa: Callable[..., Tensor],
) -> Tensor:
    query, _, value = tokens
    lengths = [segment.length for segment in segments]
    band = None if window is None else _band(window, min(WINDOW_TILE, max(lengths)), query)
    outputs = []
    # One `split` has one backward, where each slice's would fill a whole tensor with zeros.
    for segment, *parts in zip(segments, *(each.split(lengths) for each in tokens), strict=True):
        own_query, own_key, own_value = (part.transpose(0, 1)[None] for part in parts)
        for queries, keys, options in _calls(segment, window, band):
            if keys.start >= keys.stop:  # SDPA gives zeros to a query that sees no key.
                shape = queries.stop - queries.start, query.shape[1], value.shape[-1]
                outputs.append(query.new_zeros(shape))
                continue
            inputs = own_query[:, :, queries], own_key[:, :, keys], own_value[:, :, keys]
            outputs.append(sdpa(*inputs, **options).squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _band(window: int, queries: int, like: Tensor) -> Tensor:
    """Return the additive mask of a tile whose first query's own key is at `window - 1`."""
    keys = math.ceil((window - 1 + queries) / _MASK_ALIGNMENT) * _MASK_ALIGNMENT
    is_seen = like.new_ones((queries, keys), dtype=torch.bool).triu_().tril_(window - 1)
    return like.new_full((queries, keys), -torch.inf).masked_fill_(is_seen, 0)


def _calls(
    segment: Segment, window: int | None, band: Tensor | None
) -> Iterator[tuple[slice, slice, dict[str, Any]]]:
    """Yield the queries, keys and options of the SDPA calls that cover a segment, in order."""
    first, stop = segment.left_padding, segment.left_padding + segment.tokens
    # Queries before `sliding` see keys from the first on, and those from `blind` on see none.
    sliding = blind = segment.length
    if window is not None:
        sliding, blind = min(first + window, sliding), min(stop + window - 1, blind)
        sliding = min(sliding, blind)
    causal = slice(first, min(stop, sliding))
    calls: list[tuple[slice, slice, dict[str, Any]]] = [
        (slice(0, first), slice(0, 0), {}),
        (causal, causal, {"is_causal": True}),
        (slice(stop, sliding), slice(first, stop), {}),
    ]
    if window is not None and band is not None:
        for start in range(sliding, blind, len(band)):
            end = min(start + len(band), blind)
            keys = slice(start - window + 1, min(end, stop))
            mask = band[: end - start, : keys.stop - keys.start]
            calls.append((slice(start, end), keys, {"attn_mask": mask}))
    calls.append((slice(blind, segment.length), slice(0, 0), {}))
    yield from (call for call in calls if call[0].start < call[0].stop)
