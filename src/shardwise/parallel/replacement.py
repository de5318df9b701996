"""Points optimizers that were built before `shard` at the model's new, sharded parameters."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from shardwise.parallel.internals.fsdp import shards_behind_gathered

_REPLACED = "_shardwise_replaced"

#: `shard` updates these optimizers' groups after each block, so none keeps unsharded weights alive.
live_optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()


def mark_replaced(param: Tensor, shard: Tensor) -> None:
    """Record that `shard` has replaced `param` in the model, so no forward uses `param` now."""
    setattr(param, _REPLACED, shard)


def is_replaced(param: Tensor) -> bool:
    return hasattr(param, _REPLACED)


def follow_replacements(groups: Iterable[dict[str, Any]]) -> None:
    """In each parameter group, put every replaced parameter's shard in its place."""
    for group in groups:
        group["params"][:] = [getattr(param, _REPLACED, param) for param in group["params"]]


def replace_gathered(model: nn.Module, groups: Iterable[dict[str, Any]]) -> None:
    """Put shards in the place of the copies that `fully_shard` shows after a lone forward."""
    shards = shards_behind_gathered(model)
    for group in groups if shards else ():
        group["params"][:] = [shards.get(id(param), param) for param in group["params"]]
