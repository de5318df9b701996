"""`--deepspeed`: the flags that a `ds_config.json` stands for."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardwise.integrations.deepspeed_config import Config, read_config
from shardwise.plan.optimizers import parse_arguments
from shardwise.plan.request import Dtype, Overlap, Precision, Tier, flag_of


def with_deepspeed_config(given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has the options that the user set. They overrule the file, and fill in "auto"."""
    config = read_config(given["deepspeed"])
    own = {name: value for name, value in _options(config, given).items() if value is not None}
    overruled = [flag_of(name) for name in own if given.get(name, own[name]) != own[name]]
    arguments = _optimizer_arguments(config, given) | parse_arguments(given.get("optimizer_args"))
    remarks = [
        *config.notes,
        *([f"ignored {', '.join(config.ignored)}"] if config.ignored else []),
        *([f"overruled by {', '.join(overruled)}"] if overruled else []),
    ]
    return {
        **own,
        **given,
        "optimizer_args": ",".join(f"{name}={value!r}" for name, value in arguments.items())
        or None,
        "deepspeed_config": config,
        "deepspeed_remarks": "; ".join(remarks),
    }


def _options(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    if len(paths := {config.path, config.params_path} - {None}) > 1:
        raise ValueError("the DeepSpeed config has two nvme_path values, and finetune takes one")
    if config.reduce_dtype not in (
        None,
        given.get("dtype", config.dtype),
    ) or config.grad_dtype not in (
        None,
        given.get("dtype", config.dtype),
    ):
        raise ValueError(
            "finetune adds and averages gradients in the weights' type: remove "
            "communication_data_type and grad_accum_dtype, or use from_deepspeed_config"
        )
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    micro, count = config.batch_sizes(ranks)
    asked = given.get("micro_batch_size", micro)
    curve, is_moved = config.curve, bool({"stage", "tier", "params"} & given.keys())
    path: Path | None = paths.pop() if paths else None
    return {
        "stage": config.stage,
        "params": Tier(config.params),
        "tier": Tier(config.tier),
        "offload_dir": path,
        "offload_grads": None if is_moved else config.offloads_gradients,
        "overlap": Overlap.FORWARD if config.overlaps else None,
        "precision": Precision.EXACT,
        "dtype": config.dtype and Dtype(config.dtype),
        "micro_batch_size": micro,
        "batch_size": config.batch_size or (asked * (count or 1) * ranks if asked else None),
        "max_grad_norm": config.max_grad_norm,
        "optimizer": None if config.zenflow is None else "zenflow",
        "lr": config.peak_lr,
        "weight_decay": config.weight_decay,
        "decay_vectors": config.has_optimizer or None,  # DeepSpeed builds it with one group.
        "steps": curve and curve.steps,
        "warmup_steps": curve.warmup_steps if curve else 0 if config.has_optimizer else None,
    }


def _optimizer_arguments(config: Config, given: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: getattr(config, name) for name in ("betas", "eps") if getattr(config, name)}
    is_zenflow = given.get("optimizer", "zenflow") == "zenflow"
    return arguments | ((config.zenflow or {}) if is_zenflow else {})
