"""Build a run's model and optimizer, sharded and offloaded as its placement says."""

import ctypes
import re
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

import shardwise as sw
from shardwise.checkpoint.loading import load_contents
from shardwise.finetune.config import RunConfig
from shardwise.finetune.loss_scaling import choose_loss_scaling
from shardwise.finetune.progress import Reporter
from shardwise.formats.errors import some
from shardwise.formats.opening import open_checkpoint
from shardwise.optim.base import Optimizer
from shardwise.parallel.fsdp import kept_whole
from shardwise.parallel.ranks import together
from shardwise.parallel.structure import choose_blocks
from shardwise.plan.freezing import freeze
from shardwise.plan.optimizers import build_named
from shardwise.plan.request import Dtype, Overlap, Tier
from shardwise.storage.host import require_host_memory
from shardwise.streaming.attention import attend_by_segment
from shardwise.streaming.loss import tile_loss

_OVERLAP_KEYWORD: dict[Overlap, Literal["forward", "backward"] | None] = {
    Overlap.NONE: None,
    Overlap.FORWARD: "forward",
    Overlap.BACKWARD: "backward",
}
# For glibc's `mallopt`: M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 32 << 20, -3: 1 << 20}


def build_model(config: RunConfig, reporter: Reporter) -> nn.Module:
    """Load the starting weights, streaming them if possible, and return the model to train."""
    if config.placement.stage in (2, 3) and not config.machine.has_gpu:
        _allocate_tensors_with_mmap()
    folder = together(config.pretrained.safetensors_folder, ValueError)
    cause = "they are not in safetensors files of the usual names"
    if folder is not None:
        try:
            return _stream_weights(config, folder, reporter)
        except sw.CheckpointError as error:
            cause = str(error)
    reporter.note("weights", f"cannot be streamed, so each rank loads the full model: {cause}")
    needed = config.footprint.weights * config.machine.ranks_on_host
    together(lambda: require_host_memory(needed, "loading the full model"), MemoryError)
    return _shard_or_move(config, _prepare(config, config.pretrained.load(config.dtype)))


def build_optimizer(model: nn.Module, config: RunConfig) -> Optimizer:
    """Build the optimizer that `--optimizer` names, with its state on the planned tiers."""
    options, placement = config.options, config.placement
    storage = sw.Storage(
        placement.tier.value,
        path=options.offload_dir if placement.tier is Tier.DISK else None,
        precision=placement.precision.value,
        device_budget=placement.device_budget if placement.params is Tier.DEVICE else 0,
        host_budget=placement.host_budget,
    )
    return build_named(
        options.optimizer,
        options.optimizer_args,
        model,
        decay_vectors=options.decay_vectors,
        lr=options.peak_lr,
        weight_decay=options.weight_decay,
        max_grad_norm=options.max_grad_norm or None,
        storage=storage,
        overlap=_OVERLAP_KEYWORD[placement.overlap],
        offload_grads=placement.offload_grads,
        loss_scaling=choose_loss_scaling(config),
    )


def _allocate_tensors_with_mmap() -> None:
    """Make malloc return large blocks to the system as soon as they are freed.

    FSDP2's all-gather buffers otherwise fragment the heap, which costs more than sharding saves.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for setting, value in _MALLOC_SETTINGS.items():
            mallopt(setting, value)


def _stream_weights(config: RunConfig, folder: Path, reporter: Reporter) -> nn.Module:
    """Build the model on the meta device, and load each weight straight to its final place."""
    meta_model = _prepare(config, config.pretrained.meta_model(config.dtype))
    config.pretrained.load_generation_config(meta_model)
    load = partial(load_contents, partial(open_checkpoint, folder), ignore_unexpected=True)
    _keep_in_fp32(meta_model, config.dtype)
    if config.placement.stage not in (2, 3):
        _allocate_parameters(meta_model, config.machine.device)
        load(meta_model, None)
        return _shard_or_move(config, meta_model)
    rounded = _round_for_sharding(meta_model, config.dtype)
    model = _shard_or_move(config, meta_model)
    load(model, None)
    if rounded:
        reporter.note(
            "warning",
            f"transformers keeps {some(rounded)} in float32, but at stages 2 and 3 weights of "
            f"that size are rounded to {config.dtype}. To keep them in float32, freeze them, or "
            "use --dtype float32 or a lower --stage",
        )
    return model


def _keep_in_fp32(meta_model: PreTrainedModel, dtype: Dtype) -> None:
    """Widen the tensors that `from_pretrained` keeps in fp32, such as a router's."""
    patterns = meta_model._get_dtype_plan(getattr(torch, dtype))
    for name, tensor in (*meta_model.named_buffers(), *meta_model.named_parameters()):
        is_kept = any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)
        if is_kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()


def _round_for_sharding(meta_model: nn.Module, dtype: Dtype) -> list[str]:
    """Give `dtype` to the trained weights that FSDP2 would shard in another, and name them."""
    whole, rounded = kept_whole(meta_model, choose_blocks(meta_model, None)), []
    for name, param in meta_model.named_parameters():
        if param.requires_grad and param.dtype != getattr(torch, dtype) and param not in whole:
            param.data = param.data.to(getattr(torch, dtype))
            rounded.append(name)
    return rounded


def _allocate_parameters(meta_model: nn.Module, device: torch.device) -> None:
    """Allocate meta parameters on `device`, where `load` would allocate them on the host.

    Unlike `to_empty`, this keeps tied weights tied.
    """
    for parameter in meta_model.parameters():
        empty = torch.empty_like(parameter, device=device)
        torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))


def _prepare(config: RunConfig, model: PreTrainedModel) -> PreTrainedModel:
    placement = config.placement
    freeze(model, config.options)
    _keep_experts_grouped(model)
    if placement.activation_checkpointing:
        size, offload = placement.micro_batch_size, placement.offload_activations
        sw.recompute(model, micro_batch_size=size, offload=offload)
    else:
        tile_loss(model)
        attend_by_segment(model)
    model.eval()  # as `from_pretrained` leaves it
    return model


def _keep_experts_grouped(model: nn.Module) -> None:
    """Stop a pass without gradients from copying an expert for each token, which no plan counts."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.config._experts_implementation == "auto":
            module.set_experts_implementation({"": "grouped_mm"})


def _shard_or_move(config: RunConfig, model: nn.Module) -> nn.Module:
    placement = config.placement
    if placement.stage is None:
        return model.to(config.machine.device)
    path = config.options.offload_dir if placement.params is Tier.DISK else None
    budget = 0 if placement.params is Tier.DEVICE else placement.device_budget
    return sw.shard(
        model, placement.stage, params=placement.params.value, path=path, device_budget=budget
    )
