"""What a framework has to know of an optimizer before it can drive it."""

from typing import Any

from shardwise.optim.base import Optimizer
from shardwise.optim.sam import SAM, settings_of
from shardwise.optim.zeroflow import ZeroFlow


def ours_inside(optimizer: Any) -> Optimizer | SAM | None:
    """Accelerate and Lightning each wrap an optimizer, and keep it as `optimizer`."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        optimizer = inner
    return optimizer if isinstance(optimizer, Optimizer | SAM) else None


def needs_closure(optimizer: Optimizer | SAM) -> bool:
    return isinstance(optimizer, SAM | ZeroFlow)


def refuse_loss_scaling(optimizer: Optimizer | SAM) -> None:
    settings = settings_of(optimizer)
    if needs_closure(optimizer) or settings.needs_model:
        what = settings.mode if settings.needs_model else type(optimizer).__name__
        raise ValueError(
            f"fp16 loss scaling does not go with {what}: it must see all the gradients, once, "
            "before any update; train in bf16"
        )
