"""Shards and offloads the reference model of a TRL trainer, as its policy is."""

from contextlib import ExitStack
from typing import Any

from torch import nn

from shardwise.integrations.trainer_trl_head import gather_head_for_trl
from shardwise.parallel.engines import shard
from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.state import parallel_state
from shardwise.streaming.loss import causal_model_in


def shard_reference(trainer: Any) -> None:
    """Shard the trainer's `ref_model` in place, if it has a whole one and its model is sharded."""
    policy, reference = trainer.model, getattr(trainer, "ref_model", None)
    if not isinstance(reference, nn.Module) or getattr(reference, "is_quantized", False):
        return
    if sharded_parameters(policy) and not sharded_parameters(reference):
        # Stage 2 would keep weights gathered for a backward, and the device budget is the policy's.
        keywords, blocks = parallel_state(policy).shard_keywords, _same_blocks(policy, reference)
        shard(reference.requires_grad_(False), stage=3, blocks=blocks, **keywords)
    if sharded_parameters(reference):
        gather_head_for_trl(reference)


def keep_reference_off_device(trainer: Any, undo: ExitStack) -> None:
    """Have a trainer that is being built shard its reference where it would move it to the GPU.

    Args:
        trainer: A trainer that has its `accelerator`, and has not yet made its reference.
        undo: Gets what restores the trainer's arguments and accelerator.
    """
    args, prepare = trainer.args, trainer.accelerator.prepare_model
    policy = getattr(trainer, "model", None)
    is_sharded = isinstance(policy, nn.Module) and sharded_parameters(policy)
    if is_sharded and hasattr(args, "model_init_kwargs"):  # TRL would load it whole on the GPU.
        undo.callback(setattr, args, "model_init_kwargs", args.model_init_kwargs)
        args.model_init_kwargs = {**(args.model_init_kwargs or {}), "device_map": None}

    def prepare_model(
        model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if model is getattr(trainer, "ref_model", None):
            shard_reference(trainer)
            device_placement = False if sharded_parameters(model) else device_placement
        return prepare(model, device_placement, evaluation_mode)

    trainer.accelerator.prepare_model = prepare_model
    undo.callback(vars(trainer.accelerator).pop, "prepare_model")


def _same_blocks(policy: nn.Module, reference: nn.Module) -> list[nn.Module] | None:
    """Return the reference's modules that are named as the policy's `blocks=`, if it has any."""
    blocks = {block() for block in parallel_state(policy).blocks or ()}
    inner = causal_model_in(policy) or policy  # PEFT puts a prefix before the names.
    names = {name for name, module in inner.named_modules() if module in blocks}
    return [module for name, module in reference.named_modules() if name in names] or None
