"""Set up a model, an optimizer and a scheduler from a config, like `deepspeed.initialize`."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from shardwise.integrations.deepspeed_config import DeepSpeedConfig, read_config
from shardwise.optim.adamw import AdamW
from shardwise.optim.base import Optimizer
from shardwise.optim.lion import Lion
from shardwise.optim.muon import Muon
from shardwise.optim.registry import adamw_group_for_muon, named_for_muon
from shardwise.optim.zenflow import ZenFlow
from shardwise.parallel.collectives import world_size
from shardwise.parallel.engines import shard
from shardwise.storage.policy import Storage

# The values that "auto" defaults to: those of TrainingArguments, which usually fills it in.
_AUTO: dict[str, Any] = {
    "lr": 5e-5,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "micro_batch_size": 8,
    "accumulation_steps": 1,
    "warmup_steps": 0,
    "steps": None,
    "steps_per_epoch": None,
    "dtype": None,
}


@dataclass(frozen=True)
class DeepSpeedSetup:
    """What `from_deepspeed_config` returns. It also unpacks as `model, optimizer, scheduler`.

    Args:
        model: The model to train: cast and sharded, and wrapped in DDP at stages 0 and 1.
        optimizer: The one that the config names, or a `ZenFlow` if it has a `zenflow` section.
        scheduler: The learning rate scheduler, to step after each optimizer step. It keeps the rate
            constant if the config has no `scheduler`.
        micro_batch_size: The number of samples per forward pass on each rank.
        accumulation_steps: The number of micro-batches per optimizer step.
        ignored: The dotted paths of the config's keys that have no effect.

    Example:
        >>> setup = sw.from_deepspeed_config(model, "ds_config.json")
        >>> model, optimizer, scheduler = setup
        >>> loader = DataLoader(dataset, batch_size=setup.micro_batch_size)
    """

    model: nn.Module
    optimizer: Optimizer
    scheduler: LambdaLR
    micro_batch_size: int
    accumulation_steps: int
    ignored: list[str]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.model, self.optimizer, self.scheduler))


def from_deepspeed_config(
    model: nn.Module,
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    params: ParamsT | None = None,
    **auto: Any,
) -> DeepSpeedSetup:
    """Cast and shard `model`, and build the optimizer and scheduler that `config` describes.

    Call on every rank. One warning lists the ignored keys, and the values that had to be assumed.

    Args:
        model: The unwrapped model. Its parameters are cast in place.
        config: The path of a `ds_config.json`, or its contents as a dict.
        params: The parameters or parameter groups to optimize. By default, all parameters that
            require gradients form one group.
        **auto: Values for what the config omits or sets to "auto": `lr`, `betas`, `eps`,
            `weight_decay`, `max_grad_norm`, `micro_batch_size`, `accumulation_steps`,
            `warmup_steps`, `steps`, `dtype`, and for ZenFlow `steps_per_epoch`.

    Returns:
        A `DeepSpeedSetup`, which unpacks as `model, optimizer, scheduler`, and has the attributes
            `micro_batch_size`, `accumulation_steps` and `ignored`. Train the model that it holds.

    Raises:
        ValueError: The config has an unsupported or misspelt key, or a keyword contradicts it.

    Example:
        >>> setup = sw.from_deepspeed_config(model, "ds_config.json", lr=1e-5)
        >>> model, optimizer, scheduler = setup
        >>> for index, batch in enumerate(micro_batches, start=1):
        ...     loss = model(**batch).loss / setup.accumulation_steps
        ...     optimizer.scale_loss(loss).backward()  # which scales only in fp16
        ...     if index % setup.accumulation_steps == 0:
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        ...         scheduler.step()
    """
    if unknown := auto.keys() - _AUTO.keys():
        raise TypeError(f"from_deepspeed_config has no keyword {min(unknown)!r}")
    parsed, assumed = read_config(config), []

    def resolve(name: str, value: Any) -> Any:
        given = tuple(auto[name]) if isinstance(auto.get(name), list) else auto.get(name)
        if None not in (value, given) and value != given:
            raise ValueError(f"{name} is {given}, but the DeepSpeed config has {value}")
        if value is None and given is None and _AUTO[name] is not None:
            assumed.append(f"{name}={_AUTO[name]}")
        return next((choice for choice in (value, given, _AUTO[name]) if choice is not None), None)

    ranks = int(os.environ.get("WORLD_SIZE", 1)) if world_size() == 1 else world_size()
    sizes: dict[str, Any] = {
        key: getattr(parsed, key) or auto.get(key)
        for key in ("micro_batch_size", "accumulation_steps")
    }
    micro, count = replace(parsed, **sizes).batch_sizes(ranks)
    if parsed.batch_size and micro is None:
        micro = math.gcd(parsed.batch_size // ranks, _AUTO["micro_batch_size"])
        micro, count = replace(parsed, micro_batch_size=micro).batch_sizes(ranks)
    micro, count = resolve("micro_batch_size", micro), resolve("accumulation_steps", count)
    names = ["betas", "weight_decay"] + ["eps"] * (parsed.optimizer != "lion")
    options = {name: resolve(name, getattr(parsed, name)) for name in sorted(names)}
    options["lr"] = resolve("lr", parsed.peak_lr)
    options["max_grad_norm"] = resolve("max_grad_norm", parsed.max_grad_norm) or None
    if curve := parsed.curve:
        warmup, steps = resolve("warmup_steps", curve.warmup_steps), resolve("steps", curve.steps)
        if steps is None and curve.decay != "none":
            raise ValueError("the scheduler's total_num_steps is not a number: pass steps=")
    dtype = resolve("dtype", parsed.dtype and getattr(torch, parsed.dtype))
    present = {param.dtype for param in model.parameters() if param.is_floating_point()}
    for each in {dtype} if dtype else present:
        parsed.check_grad_dtype(str(each).removeprefix("torch."))
    if dtype == torch.float32 and present - {dtype} and "dtype" not in auto:
        parsed.notes.append("the parameters are cast to fp32, as the config does not enable bf16")
    if dtype:
        _cast_parameters(model, dtype)
    if torch.float16 in ({dtype} if dtype else present):
        options["loss_scaling"] = parsed.loss_scaling

    trained = [param for param in model.parameters() if param.requires_grad]
    groups = trained if params is None else list(params)
    model = shard(
        model,
        parsed.stage,
        params=parsed.params,
        path=parsed.params_path,
        reduce_dtype=getattr(torch, parsed.reduce_dtype) if parsed.reduce_dtype else None,
    )
    optimizer = _build_optimizer(model, groups, parsed, options, auto.get("steps_per_epoch"))

    def lr_lambda(peak: float) -> Any:
        return lambda step: (
            curve.rate(step, peak, warmup, steps or 0) / peak if curve and peak else 1
        )

    scheduler = LambdaLR(optimizer, [lr_lambda(group["lr"]) for group in optimizer.param_groups])
    remarks = [*parsed.notes, *_listed("ignored", parsed.ignored), *_listed("assumed", assumed)]
    if remarks:
        warnings.warn(f"DeepSpeed config: {'; '.join(remarks)}", stacklevel=2)
    return DeepSpeedSetup(model, optimizer, scheduler, micro, count, parsed.ignored)


def _build_optimizer(
    model: nn.Module,
    groups: Any,
    parsed: DeepSpeedConfig,
    options: dict[str, Any],
    epoch: int | None,
) -> Optimizer:
    usual: Any = {"lion": Lion, "muon": Muon}.get(parsed.optimizer, AdamW)
    kind: Callable[..., Optimizer] = usual if parsed.zenflow is None else ZenFlow
    options = options | parsed.zenflow_options(epoch) | {"model": model}
    options |= {"overlap": "forward" if parsed.overlaps else None}
    if parsed.offloads_gradients:
        options |= {
            "offload_grads": True,
            "grad_dtype": parsed.grad_dtype and getattr(torch, parsed.grad_dtype),
        }
    if parsed.muon:
        options = named_for_muon(options) | parsed.muon
        # As in DeepSpeed, any group's `lr`, `betas` and `eps` are Adam's too.
        groups = [adamw_group_for_muon(g) if isinstance(g, dict) else g for g in groups]
    storage = Storage(parsed.tier, path=parsed.path)
    if parsed.offloaded_share < 1 and parsed.tier != "device" and parsed.params == "device":
        whole = sum(usual(model.parameters(), model=model).memory().values())
        storage = replace(storage, device_budget=int((1 - parsed.offloaded_share) * whole))
    return kind(groups, storage=storage, **options)


def _cast_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters but not the buffers, as DeepSpeed does: rotary frequencies need fp32."""
    for param in model.parameters():
        if param.is_floating_point():
            param.data = param.data.to(dtype)


def _listed(what: str, items: list[str]) -> list[str]:
    return [f"{what} {', '.join(items)}"] if items else []
