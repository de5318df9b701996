"""Read the boundaries of a batch's examples from a mask function, without building its mask."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shardwise.kernels.streams import runtime_for

#: Takes indexes of rows, heads, queries and keys, and returns whether each query sees its key.
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Segment(NamedTuple):
    """Consecutive positions of a row, which attend causally to the real tokens among them."""

    tokens: int
    left_padding: int = 0
    right_padding: int = 0

    @property
    def length(self) -> int:
        return self.left_padding + self.tokens + self.right_padding


Row = tuple[Segment, ...]


def find_segments(
    allows: MaskFunction,
    is_token: Tensor | None,
    window: int | None,
    shape: tuple[int, int],
    device: torch.device,
) -> list[Row] | None:
    """Return each row's segments, or None if they cannot describe the mask. Waits for the device.

    A segment starts wherever a query does not see the key just before it. That finds packed
    examples and the chunks of chunked attention alike.

    Args:
        is_token: False for padding, which no query sees.
        window: How many keys a query sees at most, with its own.
    """
    rows, length = shape
    row, query = torch.arange(rows, device=device)[:, None], torch.arange(length, device=device)

    def sees(key: Tensor) -> Tensor:
        is_allowed = allows(row, row.new_zeros(()), query, key.clamp(0, length - 1))
        return (is_allowed & (key >= 0) & (key < length)).expand(shape)

    is_start = ~sees(query - 1)
    first = (query * is_start).cummax(1).values
    if window is not None:
        first = first.clamp(min=query - window + 1)
    is_causal = sees(first) & sees(query) & ~sees(first - 1) & ~sees(query + 1)
    is_token = torch.ones_like(is_start) if is_token is None else is_token.bool()
    flags = torch.stack([is_causal, is_start, is_token])
    on_host = flags.to("cpu", non_blocking=flags.is_cuda)
    runtime_for(device).record_event().synchronize()

    causal, starts, tokens = on_host.numpy()
    if not causal.all():
        return None
    found = [_split(*each) for each in zip(starts, tokens, strict=True)]
    return None if None in found else [each for each in found if each]


def _split(is_start: npt.NDArray[np.bool_], is_token: npt.NDArray[np.bool_]) -> Row | None:
    """Return one row's segments, or None if there is padding between the tokens of one."""
    segments = []
    for start, stop in pairwise([*np.flatnonzero(is_start).tolist(), len(is_start)]):
        own = is_token[start:stop]
        left, tokens = int(own.argmax()), int(own.sum())
        if not own[left : left + tokens].all():
            return None
        segments.append(Segment(tokens, left, len(own) - left - tokens))
    return tuple(segments)
