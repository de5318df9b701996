"""Runs shardwise's optimizers under transformers' `Trainer`, or any trainer built on it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.integrations.trainer_checkpoints import CheckpointMethods, has_state
from shardwise.integrations.trainer_optimizer import build_optimizer, check_choice
from shardwise.integrations.trainer_trl import adapt_callbacks, constructing_trainer
from shardwise.integrations.trainer_trl_reference import keep_reference_off_device, shard_reference
from shardwise.integrations.wrapped import find_optimizer, refuse_loss_scaling
from shardwise.optim.adamw import AdamW
from shardwise.optim.base import Optimizer
from shardwise.optim.wrapper import settings_of, unwrap_optimizer
from shardwise.parallel.ddp import forward_only, wrappers_of
from shardwise.parallel.engines import shard
from shardwise.parallel.internals.fsdp import (
    drop_gathered_gradients,
    reset_after_error,
    reshard,
    sharded_parameters,
)
from shardwise.parallel.layout import is_dtensor
from shardwise.parallel.recovery import guard_passes
from shardwise.parallel.state import parallel_state
from shardwise.streaming.loss import has_tiled_loss, needing_no_logits

Inputs = dict[str, Any]


class TrainerMixin(CheckpointMethods):
    """Makes a subclass of `transformers.Trainer` train with any shardwise optimizer.

    Put it first among the bases, as in `class Mine(sw.TrainerMixin, trl.SFTTrainer)`.

    Args:
        *args, **kwargs: The arguments of the trainer class.
        optimizer_cls_and_kwargs: An optimizer class and its keywords. The class is `SAM` or any
            subclass of `sw.Optimizer`, and `AdamW` by default. The learning rate, weight decay
            and `max_grad_norm` come from the `TrainingArguments`, and so do `betas` and `eps` for
            a class that takes both. For `SAM`, give the base optimizer's class as
            `base_optimizer`, and its keywords in the same dict.
    """

    optimizer: Any
    model_wrapped: Any
    _construction: ExitStack | None  # what is undone when the constructor ends

    def __init__(
        self,
        *args: Any,
        optimizer_cls_and_kwargs: tuple[type, dict[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._choice = optimizer_cls_and_kwargs or (AdamW, {})
        check_choice(*self._choice)
        self._micro_batches: list[tuple[Inputs, Any]] = []
        self._is_unfinished = False
        if isinstance(args[0] if args else kwargs.get("model"), DistributedDataParallel):
            raise ValueError(
                "Trainer adds DDP itself: give it a plain model, or one of stage 2 or 3"
            )
        with constructing_trainer((*args, *kwargs.values())), ExitStack() as self._construction:
            super().__init__(*args, **kwargs)
        self._construction = None
        if self.optimizer is not None and optimizer_cls_and_kwargs:
            raise ValueError("pass optimizers or optimizer_cls_and_kwargs, not both")
        if self.is_deepspeed_enabled:
            raise ValueError("this Trainer takes DeepSpeed's place: remove deepspeed from its args")
        if self.args.n_gpu > 1 and not self.is_model_parallel:
            raise ValueError(
                "with several GPUs Trainer would use DataParallel: start with torchrun, or choose "
                "one GPU with CUDA_VISIBLE_DEVICES"
            )
        adapt_callbacks(self.callback_handler.callbacks)
        self.add_callback(_FlushAtTheEnd())

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self._construction is not None:
            keep_reference_off_device(self, self._construction)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("FSDP1 flattens parameters: set version 2 in fsdp_config")
        # Without a GPU, Accelerate would run DDP in the place of the FSDP that was asked for.
        if self.args.fsdp and not (self.is_fsdp_enabled or sharded_parameters(self.model)):
            shard(self.model)
        shard_reference(self)
        if sharded_parameters(self.model) and not self.is_fsdp_enabled:
            self._require_all_sharded()
            self._prepare_without_wrapping()
        elif self.args.world_size > 1 and self.model_wrapped is self.model:
            # After an evaluation Accelerate treats the model as prepared, and would add no DDP.
            self.model._is_accelerate_prepared = False
        if self.optimizer is None:
            decayed = set(self.get_decay_parameter_names(self.model))
            self.optimizer = build_optimizer(*self._choice, self.model, self.args, decayed)
        self._check_optimizer()
        if settings_of(self._ours).loss_scaling:
            self._scale_losses()
        optimizer: torch.optim.Optimizer = self.optimizer
        return optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> Any:
        ours = find_optimizer(self.optimizer)
        if ours is not None and ours is not self.optimizer and ours.traits.needs_closure:
            # `training_step` makes the step, so Trainer's call of Accelerate's wrapper must not.
            self.optimizer.step = MethodType(lambda *_: None, self.optimizer)
        return super().create_scheduler(*args, **kwargs)

    def training_step(
        self, model: nn.Module, inputs: Inputs, num_items_in_batch: Any = None
    ) -> Tensor:
        ours, is_last = self._ours, self.accelerator.sync_gradients
        if model is self.model and self.args.world_size > 1 and not sharded_parameters(model):
            raise RuntimeError("Accelerate has neither wrapped nor sharded the model of this rank")
        if model is not self.model and self.args.world_size > 1:
            guard_passes(model)  # so that `zero_grad` can reset DDP after an error
        if not ours.traits.needs_closure:
            with nullcontext() if is_last else ours.accumulate():
                loss: Tensor = super().training_step(model, inputs, num_items_in_batch)
            return loss
        if not ours.traits.uses_gradients:
            model.train()
            inputs = self._prepare_inputs(inputs)
        self._micro_batches.append((inputs, num_items_in_batch))
        if not is_last:
            return torch.zeros((), device=self.args.device)
        batches, self._micro_batches = self._micro_batches, []
        run = self._forwards_and_backwards if ours.traits.uses_gradients else self._forwards
        total: Tensor = ours.step(partial(run, model, batches))
        return total.detach().to(self.args.device)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Inputs,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with needing_no_logits(self.model) if prediction_loss_only else nullcontext():
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def compute_loss_context_manager(self) -> ExitStack:
        stack: ExitStack = super().compute_loss_context_manager()
        if has_tiled_loss(self.model):
            stack.enter_context(_explaining_missing_logits())
        return stack

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._measures_norm and self._ours.grad_norm is not None:
            logs["grad_norm"] = float(self._ours.grad_norm)
        super().log(logs, *args, **kwargs)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_unfinished:
            self._discard_unfinished_step(kwargs.get("resume_from_checkpoint"))
        self._is_unfinished = True
        result = super()._inner_training_loop(*args, **kwargs)
        self._is_unfinished = False
        return result

    def _update_auto_batch_size(self, batch_size: int) -> None:
        wrapped = self.model_wrapped
        super()._update_auto_batch_size(batch_size)
        if wrappers_of(wrapped):  # The optimizer listens to this one, and not to a new one.
            self.model_wrapped = wrapped

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return None if self._measures_norm else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return None if self._measures_norm else super()._get_grad_norm(model, grad_norm)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        if not sharded_parameters(model):  # a sharded model may be offloaded on purpose
            super()._move_model_to_device(model, device)

    @property
    def _ours(self) -> Any:
        return find_optimizer(self.optimizer)

    @property
    def _measures_norm(self) -> bool:
        """Whether the optimizer measures and clips gradients itself, so that Trainer must not."""
        if (ours := self._ours) is None:
            return False
        settings = settings_of(ours)
        takes_gradients = ours.traits.needs_closure or settings.takes_gradients_in_backward
        return takes_gradients or settings.needs_norms

    def _check_optimizer(self) -> None:
        ours = self._ours
        if ours is None or not isinstance(unwrap_optimizer(ours), Optimizer):
            raise TypeError("this Trainer takes one of shardwise's optimizers, or SAM around one")
        if self.args.fp16:
            refuse_loss_scaling(ours)
        limit, wanted = settings_of(ours).max_grad_norm, self.args.max_grad_norm
        clips = limit not in (None, torch.inf)
        is_honoured = limit == wanted if clips else not wanted
        if self._measures_norm and ours.traits.uses_gradients and not is_honoured:
            raise ValueError(
                f"this optimizer does its own clipping, with max_grad_norm={limit}, but the "
                f"TrainingArguments have {wanted}: make them agree"
            )

    def _require_all_sharded(self) -> None:
        """Raise for what a trainer or its user put around or into the model after `shard`."""
        reshard(self.model)
        for name, param in self.model.named_parameters():
            is_whole = param.ndim and param.numel() and not is_dtensor(param)
            is_added = is_whole and name not in parallel_state(self.model).kept_whole
            if is_added and param.requires_grad and self.args.world_size > 1:
                raise ValueError(
                    f"{name} was added after shard(), as by peft_config=, so the ranks would not "
                    "average its gradient; add adapters and heads before shard(), or give the "
                    "trainer the unsharded model and set fsdp=True"
                )

    def _discard_unfinished_step(self, checkpoint: str | None) -> None:
        """Clear what an error, such as running out of memory, left of the last attempt's step."""
        self._micro_batches = []
        reset_after_error(self.model)
        drop_gathered_gradients(self.model)  # Accelerate has FSDP2 keep those of micro-batches.
        if (ours := self._ours) is None or not isinstance(unwrap_optimizer(ours), Optimizer):
            return
        if not (checkpoint and has_state(checkpoint)):
            try:
                unwrap_optimizer(ours).step_runner.require_whole_step()
            except RuntimeError as error:
                # Trainer would retry for ever smaller batches if this message named the memory.
                raise RuntimeError(
                    "training stopped after some weights had been updated, as overlap='backward' "
                    "does during backward, so Trainer cannot start again from these; lower the "
                    "batch size, and load the model again or pass resume_from_checkpoint"
                ) from error
        ours.zero_grad()

    def _prepare_without_wrapping(self) -> None:
        """Stop Accelerate from wrapping a sharded model in DDP, but let it add autocast."""
        prepare = partial(type(self.accelerator).prepare_model, self.accelerator)
        self.accelerator.prepare_model = lambda model, *_, **__: prepare(model, False, True)

    def _scale_losses(self) -> None:
        """Scale the loss only on its way into backward, so that Trainer logs the true one."""
        backward = partial(type(self.accelerator).backward, self.accelerator)
        self.accelerator.backward = lambda loss, **kwargs: backward(
            self._ours.scale_loss(loss), **kwargs
        )

    def _forwards(self, model: nn.Module, batches: list[tuple[Inputs, Any]]) -> Tensor:
        """Run each micro-batch's forward, and return the step's loss: ZeroFlow's closure."""
        # Trainers log metrics as "train" or "eval" by this flag. Submodules stay in eval mode.
        self.model.training = True
        total = torch.zeros((), device=self.args.device)
        for inputs, items in batches:
            with self.compute_loss_context_manager(), forward_only(model):
                loss = self.compute_loss(model, dict(inputs), num_items_in_batch=items)
            total = total + (loss if self._is_scaled(items) else loss / len(batches))
        return total

    def _is_scaled(self, items: Any) -> bool:
        """Whether a micro-batch's loss is already its share of the step's, as Trainer decides."""
        if (declared := getattr(self, "loss_is_scaled_for_ga", None)) is not None:
            return bool(declared)
        counts_items = self.model_accepts_loss_kwargs and items is not None
        return counts_items or self.compute_loss_func is not None

    def _forwards_and_backwards(
        self, model: nn.Module, batches: list[tuple[Inputs, Any]]
    ) -> Tensor:
        """Run each micro-batch's forward and backward, and return the loss: SAM's closure."""
        total = torch.zeros((), device=self.args.device)
        for index, (inputs, items) in enumerate(batches, start=1):
            with nullcontext() if index == len(batches) else self.accelerator.no_sync(model):
                total = total + super().training_step(model, dict(inputs), items)
        return total


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with shardwise's optimizers, sharding and checkpoints.

    Args:
        *args, **kwargs: The arguments of `transformers.Trainer`.
        optimizer_cls_and_kwargs: An optimizer class and its keywords, as for `TrainerMixin`. For
            example, `(sw.AdamW, {"storage": sw.Storage("cpu")})` offloads the state.
    """


@contextmanager
def _explaining_missing_logits() -> Iterator[None]:
    """Add the cause to the error of a `compute_loss` that reads the logits of a tiled loss."""
    try:
        yield
    except (AttributeError, KeyError, TypeError) as error:
        if "NoneType" in str(error) or error.args == ("logits",):
            error.add_note(
                "A model from shardwise.recompute returns no logits when it is given labels. If "
                "this trainer reads the logits, pass tiled_loss=False to recompute."
            )
        raise


class _FlushAtTheEnd(transformers.TrainerCallback):
    """Applies deferred updates after the last step, before the best model is loaded."""

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_training_stop and (ours := find_optimizer(kwargs["optimizer"])):
            ours.flush()
