"""The callback's work, for both of Lightning's packages.

Every Lightning trainer on the machine loads this file, so it imports an optimizer only for a
trainer that has one.
"""

import sys
from contextlib import ExitStack
from typing import Any


class OptimizerHooks:
    """Marks accumulating batches, flushes at the end, and refuses settings that would be wrong.

    It does nothing to a trainer that has no shardwise optimizer.
    """

    def __init__(self) -> None:
        self._accumulating = ExitStack()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in self._optimizers(trainer):
            from shardwise.integrations.wrapped import refuse_loss_scaling

            if getattr(trainer.precision_plugin, "scaler", None) is not None:
                refuse_loss_scaling(optimizer)
            if module.automatic_optimization:
                _check_automatic(optimizer, trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        for optimizer in self._optimizers(trainer):
            is_last = (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
            # SAM around one of torch's optimizers has neither this method nor `flush`.
            if module.automatic_optimization and not is_last and hasattr(optimizer, "accumulate"):
                self._accumulating.enter_context(optimizer.accumulate())

    def on_train_batch_end(self, *_: Any) -> None:
        self._accumulating.close()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._accumulating.close()  # A module that ends the epoch early skips the batch's end.

    def on_exception(self, *_: Any) -> None:
        self._accumulating.close()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for optimizer in self._optimizers(trainer):
            if hasattr(optimizer, "flush"):
                optimizer.flush()

    def _optimizers(self, trainer: Any) -> list[Any]:
        if "shardwise.optim.base" not in sys.modules:
            return []
        # Lightning appends to the user's list of callbacks, so a reused list has several of these.
        if next(each for each in trainer.callbacks if isinstance(each, OptimizerHooks)) is not self:
            return []
        from shardwise.integrations.wrapped import find_optimizer

        return [ours for ours in map(find_optimizer, trainer.optimizers) if ours is not None]


def _check_automatic(optimizer: Any, trainer: Any) -> None:
    """Raise if Lightning's automatic optimization would run `optimizer` wrongly."""
    from shardwise.optim.wrapper import settings_of

    name = type(optimizer).__name__
    manual = "set automatic_optimization = False, and call step(closure) yourself"
    if not optimizer.traits.uses_gradients:
        raise ValueError(f"Lightning's closure runs backward, and {name}'s must not: {manual}")
    if optimizer.traits.needs_closure and trainer.accumulate_grad_batches > 1:
        raise ValueError(f"Lightning would replay only the last micro-batch for {name}: {manual}")
    settings = settings_of(optimizer)
    if trainer.gradient_clip_val and settings.takes_gradients_in_backward:
        raise ValueError(
            f"gradient_clip_val finds no gradients under {settings.mode}: remove it, and with "
            "offload_grads give the optimizer max_grad_norm"
        )
