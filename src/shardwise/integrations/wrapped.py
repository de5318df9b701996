"""Finds shardwise's optimizer inside a framework's wrappers, and checks what it is asked to do."""

from typing import Any

import torch

from shardwise.optim.wrapper import AnyOptimizer, settings_of


def find_optimizer(optimizer: Any) -> AnyOptimizer | None:
    """Look through the wrappers of Accelerate and Lightning. None if it is another library's."""
    seen: list[Any] = []  # Some optimizers offer themselves under that name.
    while not any(optimizer is each for each in seen):
        seen.append(optimizer)
        inner = getattr(optimizer, "optimizer", None)
        optimizer = inner if isinstance(inner, torch.optim.Optimizer) else optimizer
    return optimizer if isinstance(optimizer, AnyOptimizer) else None


def refuse_loss_scaling(optimizer: AnyOptimizer) -> None:
    """Raise if a `GradScaler` could not unscale this optimizer's gradients before it uses them."""
    settings = settings_of(optimizer)
    if settings.loss_scaling:
        raise ValueError(
            "the optimizer's loss_scaling takes the place of the framework's fp16 loss scaling: "
            "load the model in float16, and turn fp16 mixed precision off"
        )
    if optimizer.traits.needs_closure or settings.needs_model:
        what = settings.mode if settings.needs_model else type(optimizer).__name__
        raise ValueError(
            f"fp16 loss scaling does not go with {what}: it must see all the gradients, once, "
            "before any update; train in bf16"
        )
