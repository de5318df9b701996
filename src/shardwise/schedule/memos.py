"""Memos as the tensors that state dicts and checkpoints hold, and back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwise.schedule.hot import check_columns
from shardwise.schedule.rule import Memo


def memo_tensors(memo: Memo) -> dict[str, Tensor]:
    """Copies, on the host."""
    return {
        name: value.to("cpu", copy=True)
        if isinstance(value, Tensor)
        else torch.tensor(
            value, dtype=torch.int64 if type(value) is int else torch.float64, device="cpu"
        )
        for name, value in memo.items()
    }


def read_memo(like: Memo, width: int, read: Callable[[str], object]) -> Memo:
    """What `read` gives for each name of `like`, checked, and with the types of `like`."""
    memo: dict[str, Any] = {}
    for name, expected in memo_tensors(like).items():
        value = read(name)
        form = expected.dtype, expected.shape
        if not (isinstance(value, Tensor) and (value.dtype, value.shape) == form):
            raise ValueError(f"has a {name} that is not {expected.dtype} {tuple(expected.shape)}")
        memo[name] = value.clone() if isinstance(like[name], Tensor) else value.item()
    check_columns(memo, width)
    return memo


def memo_on(device: torch.device, memo: Memo) -> Memo:
    return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in memo.items()}
