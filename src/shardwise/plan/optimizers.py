"""The optimizers that `plan` and `finetune` offer. A new one is one entry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import shardwise as sw

if TYPE_CHECKING:
    from torch import nn

    from shardwise.optim.base import Optimizer


@dataclass(frozen=True)
class Algorithm:
    """The size of its state is not here: the planner builds it on a meta model, and asks."""

    build: Callable[..., "Optimizer"]  # from a model, and the keywords that every optimizer takes
    moved_share: float  # of the offloaded state: read, and written back, in an average step


def _groups(model: "nn.Module") -> list[dict[str, Any]]:
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


OPTIMIZERS = {
    "adamw": Algorithm(
        build=lambda model, **keywords: sw.AdamW(_groups(model), model=model, **keywords),
        moved_share=1.0,
    ),
}
