"""Trainer's saving and resuming, through `save` and `load`, which leave state on its tier."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardwise.checkpoint.exporting import export, export_weights
from shardwise.checkpoint.gather import full_state_dict
from shardwise.checkpoint.loading import load
from shardwise.checkpoint.saving import save
from shardwise.formats.deepspeed.files import latest_tag
from shardwise.formats.huggingface.conversions import has_conversions
from shardwise.formats.huggingface.folders import OURS_IN_TRAINER, SCHEDULER, has_optimizer
from shardwise.formats.huggingface.pretrained_models import is_pretrained
from shardwise.integrations.wrapped import find_optimizer
from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.structure import is_peft

if TYPE_CHECKING:
    Base = Any
else:
    Base = object


class CheckpointMethods(Base):  # type: ignore[misc]
    """Overrides Trainer's methods for saving and resuming, which every rank calls.

    All but `save_model` are private methods of Trainer.
    """

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not sharded_parameters(self.model):
            super().save_model(output_dir, _internal_call)
            return
        folder = Path(output_dir or self.args.output_dir)
        if is_peft(self.model):
            with _without_frozen(self.model):
                weights = full_state_dict(self.model).get("model", {})
            self._save(str(folder), state_dict=weights)
        else:
            (export_weights if _internal_call else export)(folder, self.model)
            if self.args.should_save:
                if self.processing_class is not None:
                    self.processing_class.save_pretrained(folder)
                torch.save(self.args, folder / "training_args.bin")
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with _without_frozen(self.model):
            save(Path(output_dir, OURS_IN_TRAINER), self.model, find_optimizer(self.optimizer))
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER))

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        if has_state(checkpoint):
            return  # The weights are loaded later, together with the optimizer's state.
        if _needs_our_load(self.model) and not self.is_fsdp_enabled:
            load(checkpoint, self.model)
        else:
            super()._load_from_checkpoint(checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not has_state(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        load(checkpoint, self.model, find_optimizer(self.optimizer))
        if (file := Path(checkpoint, SCHEDULER)).is_file():
            self.lr_scheduler.load_state_dict(torch.load(file, weights_only=True))
        else:  # DeepSpeed ran a scheduler of its own.
            for _ in range(self.state.global_step):
                self.lr_scheduler.step()

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if _needs_our_load(self.model):
            load(best, self.model)
        else:
            super()._load_best_model()


def _needs_our_load(model: nn.Module) -> bool:
    """Trainer's own loading fills no shards, and skips weights that `save_pretrained` converted."""
    return bool(sharded_parameters(model)) or (is_pretrained(model) and has_conversions(model))


def has_state(checkpoint: str) -> bool:
    """Whether the checkpoint holds optimizer state, from shardwise, DeepSpeed or Trainer."""
    folder = Path(checkpoint)
    return (folder / OURS_IN_TRAINER).is_dir() or bool(latest_tag(folder)) or has_optimizer(folder)


@contextmanager
def _without_frozen(model: nn.Module) -> Iterator[None]:
    """Under PEFT, leave the frozen base model out of `model.state_dict()` in this context."""
    if not is_peft(model):
        yield
        return

    def drop(_: nn.Module, entries: dict[str, Any], *__: object) -> None:
        for name, value in list(entries.items()):
            if isinstance(value, nn.Parameter) and not value.requires_grad:
                del entries[name]

    with model.register_state_dict_post_hook(drop):
        yield
