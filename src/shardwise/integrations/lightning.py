"""What Lightning needs beside an optimizer. An entry point adds this callback to its trainers."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback

from shardwise.integrations.abilities import ours_inside, refuse_loss_scaling
from shardwise.optim.base import Optimizer
from shardwise.optim.sam import SAM, settings_of, without_sam
from shardwise.optim.zeroflow import ZeroFlow


class OptimizerCallback(Callback):
    """Does nothing for other optimizers."""

    def __init__(self) -> None:
        self._accumulating = ExitStack()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        for optimizer in _ours(trainer):
            if getattr(trainer.precision_plugin, "scaler", None) is not None:
                refuse_loss_scaling(optimizer)
            if module.automatic_optimization:
                _check_automatic(optimizer, trainer)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        is_last = (index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch
        if module.automatic_optimization and not is_last:
            for optimizer in _bases(trainer):
                self._accumulating.enter_context(optimizer.accumulate())

    def on_train_batch_end(self, *_: Any) -> None:
        self._accumulating.close()

    def on_exception(self, *_: Any) -> None:
        self._accumulating.close()

    def on_train_end(self, trainer: Any, module: Any) -> None:
        for optimizer in _bases(trainer):
            optimizer.flush()


def callbacks() -> list[Callback]:
    return [OptimizerCallback()]


def _ours(trainer: Any) -> list[Optimizer | SAM]:
    return [ours for ours in map(ours_inside, trainer.optimizers) if ours is not None]


def _bases(trainer: Any) -> list[Optimizer]:
    return [base for base in map(without_sam, _ours(trainer)) if isinstance(base, Optimizer)]


def _check_automatic(optimizer: Optimizer | SAM, trainer: Any) -> None:
    manual = "set automatic_optimization = False, and call step(closure) yourself"
    if isinstance(optimizer, ZeroFlow):
        raise ValueError(f"Lightning's closure runs backward, and ZeroFlow's must not: {manual}")
    if isinstance(optimizer, SAM) and trainer.accumulate_grad_batches > 1:
        raise ValueError(f"Lightning would replay only the last micro-batch for SAM: {manual}")
    settings = settings_of(optimizer)
    if trainer.gradient_clip_val and settings.takes_gradients_in_backward:
        raise ValueError(
            f"gradient_clip_val finds no gradients under {settings.mode}: remove it, and with "
            "offload_grads give the optimizer max_grad_norm"
        )
