"""Translate the `ds_config.json` of `--deepspeed` into the flags of `finetune`."""

import os
from collections.abc import Mapping
from typing import Any

from shardwise.finetune.options import LrSchedule
from shardwise.integrations.deepspeed_config import DeepSpeedConfig, read_config
from shardwise.optim.registry import TORCH_OPTIMIZERS, named_for_muon
from shardwise.plan.optimizers import parse_arguments
from shardwise.plan.request import Dtype, Overlap, Precision, Request, Tier, flag_of


def with_deepspeed_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Options` that the DeepSpeed config and the user's flags add up to.

    Args:
        given: The options that the user set. They override the file, and fill in its "auto" values.
    """
    config = read_config(given["deepspeed"])
    own = {name: value for name, value in _options(config, given).items() if value is not None}
    overruled = [flag_of(name) for name in own if given.get(name, own[name]) != own[name]]
    if "epochs" in given and own.pop("steps", None):
        overruled.append("--epochs")
    if "lr_schedule" in given and config.curve:
        overruled.append("--lr-schedule")
        if given["lr_schedule"] == LrSchedule.CONSTANT:
            own.pop("warmup_steps", None)
    arguments = _optimizer_arguments(config, given) | parse_arguments(given.get("optimizer_args"))
    remarks = [
        *config.notes,
        *([f"ignored {', '.join(config.ignored)}"] if config.ignored else []),
        *([f"overruled by {', '.join(overruled)}"] if overruled else []),
    ]
    return {
        "precision": Precision.EXACT,
        "decay_vectors": config.has_optimizer,  # DeepSpeed decays every parameter.
        **own,
        **given,
        "optimizer_args": ",".join(f"{name}={value!r}" for name, value in arguments.items())
        or None,
        "deepspeed_config": config,
        "deepspeed_remarks": "; ".join(remarks),
    }


def check_gradient_dtypes(config: DeepSpeedConfig, dtype: Dtype, ranks: int) -> None:
    """Raise an error if the config accumulates or reduces gradients in another dtype."""
    asked = {
        "data_types.grad_accum_dtype": config.grad_dtype,
        "communication_data_type": config.reduce_dtype if ranks > 1 else None,
    }
    for key, value in asked.items():
        if value not in (None, dtype):
            raise ValueError(
                f"--deepspeed: {key} is {value}, but finetune accumulates and reduces gradients in "
                f"the weights' dtype, {dtype}: remove the key, or use from_deepspeed_config"
            )


def _options(config: DeepSpeedConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags that the config implies, with None where it implies nothing."""
    if len(paths := {config.path, config.params_path} - {None}) > 1:
        raise ValueError("the DeepSpeed config has two different nvme_path values: use just one")
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    micro, count = config.batch_sizes(ranks)
    batch_size = config.batch_size
    if not batch_size and (micro or count):
        rows = micro or given.get("micro_batch_size", Request.batch_size)
        batch_size = rows * (count or 1) * ranks
    curve, path = config.curve, paths.pop() if paths else None
    # If a flag changes the placement, leave to the planner the settings that could contradict it.
    is_moved = bool({"stage", "tier", "params", "optimizer"} & {*given, *config.auto_places})
    offloads_params = given.get("params", Tier.DEVICE) is not Tier.DEVICE
    named = None if config.optimizer == "adamw" else config.optimizer
    return {
        "stage": None if offloads_params else config.stage,
        "params": Tier(config.params) if given.get("stage", 3) == 3 else None,
        "tier": Tier(config.tier),
        "offload_dir": path,
        "offload_grads": None if is_moved else config.offloads_gradients,
        "overlap": Overlap.FORWARD if config.overlaps else None,
        "dtype": config.dtype and Dtype(config.dtype),
        "micro_batch_size": micro and min(micro, given.get("batch_size", micro)),
        "batch_size": batch_size,
        "max_grad_norm": config.max_grad_norm,
        "optimizer": named if config.zenflow is None else "zenflow",
        "lr": config.peak_lr,
        "weight_decay": config.weight_decay,
        "steps": curve and curve.steps,
        "warmup_steps": curve.warmup_steps if curve else 0 if config.has_optimizer else None,
    } | dict.fromkeys(config.auto_places)


def _optimizer_arguments(config: DeepSpeedConfig, given: Mapping[str, Any]) -> dict[str, Any]:
    chosen = given.get("optimizer", config.optimizer)
    if chosen != config.optimizer and {chosen, config.optimizer} & {"lion", *TORCH_OPTIMIZERS}:
        return {}  # The config's betas and eps are another algorithm's.
    arguments = {name: getattr(config, name) for name in ("betas", "eps") if getattr(config, name)}
    if chosen == "muon":
        return named_for_muon(arguments) | config.muon
    is_zenflow = given.get("optimizer", "zenflow") == "zenflow"
    return arguments | ((config.zenflow or {}) if is_zenflow else {})
