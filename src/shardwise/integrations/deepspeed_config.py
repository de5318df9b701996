"""Parse a `ds_config.json` into shardwise's settings, without importing DeepSpeed or torch."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardwise.formats.io.json_objects import without_repeats
from shardwise.integrations.config_limits import TOO_DEEP, check_limits, read_limited
from shardwise.integrations.deepspeed_keys import Section
from shardwise.integrations.deepspeed_schedule import WarmupSchedule
from shardwise.schedule.loss_scaling import LossScaling
from shardwise.storage.policy import Tier

_TIERS = {"none": "device", "cpu": "cpu", "nvme": "disk"}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "bfp16": "bfloat16", "fp16": "float16"}
_ADAMS = dict.fromkeys(("Adam", "AdamW", "FusedAdam", "CPUAdam"), "adam") | {"AdamW": "adamw"}
_OPTIMIZERS = _ADAMS | {"Lion": "lion", "Muon": "muon"}
_DECAYS = {"WarmupLR": "none", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ZENFLOW_AUTO_RATIO = 0.99
_NEVER = 2**31
# DeepSpeed would skip steps without end in these two cases, where we raise an error.
_OVERFLOWS_IN_A_ROW_AT_A_FIXED_SCALE = 16
_LEAST_SCALE = 2.0**-24  # for a `min_loss_scale` of 0


@dataclass
class DeepSpeedConfig:
    """A parsed `ds_config.json`. None means "auto", or a value that the file leaves open."""

    stage: int = 0
    tier: Tier = "device"
    params: Tier = "device"
    path: Path | None = None
    params_path: Path | None = None
    offloaded_share: float = 1.0
    overlaps: bool = False
    # Which of `stage`, `tier` and `params` are "auto". They then hold DeepSpeed's defaults.
    auto_places: set[str] = field(default_factory=set)

    dtype: str | None = None
    reduce_dtype: str | None = None
    grad_dtype: str | None = None
    loss_scaling: LossScaling | None = None  # for fp16 weights, if fp16 is on or "auto"

    batch_size: int | None = None
    micro_batch_size: int | None = None
    accumulation_steps: int | None = None
    # Whether the two sizes above are both "auto". If both were absent, there is no accumulation.
    is_open: bool = False

    has_optimizer: bool = False
    optimizer: str = "adamw"  # its name in the registry, unless there is a `zenflow` section
    lr: float | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float | None = None
    curve: WarmupSchedule | None = None
    muon: dict[str, Any] = field(default_factory=dict)  # its keywords beyond those above
    zenflow: dict[str, Any] | None = None
    epochs_between_selections: int | None = None

    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def peak_lr(self) -> float | None:
        return self.curve.peak if self.curve and self.curve.peak is not None else self.lr

    @property
    def offloads_gradients(self) -> bool:
        return self.stage >= 2 and self.tier != "device" and self.params == "device"

    def check_grad_dtype(self, dtype: str | None) -> None:
        """Raise an error if weights of `dtype` cannot have the `grad_accum_dtype` of the config."""
        is_wider = self.grad_dtype == "float32" and dtype in ("bfloat16", "float16")
        if is_wider and not self.offloads_gradients:
            raise ValueError(
                f"data_types.grad_accum_dtype fp32 changes the result with {dtype} weights, and is "
                "supported only with offload_optimizer at stage 2 or 3"
            )

    def zenflow_options(self, steps_per_epoch: int | None) -> dict[str, Any]:
        """Return ZenFlow's keyword arguments, with an interval in epochs converted to steps.

        If the length of an epoch is unknown, the hot columns are selected only once, as in
        DeepSpeed.
        """
        options = dict(self.zenflow or {})
        if epochs := self.epochs_between_selections:
            options["select_interval"] = epochs * steps_per_epoch if steps_per_epoch else _NEVER
        return options

    def batch_sizes(self, ranks: int) -> tuple[int | None, int | None]:
        """Return the micro-batch size and the accumulation steps; None for one that is open."""
        total, micro, count = self.batch_size, self.micro_batch_size, self.accumulation_steps
        if total and not (micro or count) and self.is_open:
            return None, None
        if total and not micro:
            micro = total // (ranks * (count or 1))
        if total and micro and not count:
            count = total // (ranks * micro)
        if total and total != (micro or 0) * (count or 0) * ranks:
            raise ValueError(
                f"train_batch_size {total} is not train_micro_batch_size_per_gpu {micro} x "
                f"gradient_accumulation_steps {count} x {ranks} ranks"
            )
        return micro, count


def read_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> DeepSpeedConfig:
    """Parse a DeepSpeed config from a path or a dict. What is unsupported raises `ValueError`."""
    name = "the DeepSpeed config" if isinstance(source, Mapping) else os.fspath(source)
    try:
        if not isinstance(source, Mapping):
            source = json.loads(read_limited(Path(source)), object_pairs_hook=without_repeats)
        check_limits(source, _inside)
        return _read(Section("", source))
    except json.JSONDecodeError as error:
        raise ValueError(f"{name}, line {error.lineno}: malformed JSON ({error.msg})") from None
    except RecursionError:
        raise ValueError(f"{name}: {TOO_DEEP}") from None
    except (OverflowError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from None


def _inside(value: Any) -> str | Iterable[Any]:
    if isinstance(value, Mapping):
        return (*value, *value.values())
    return value if isinstance(value, str | list | tuple) else ()


def _read(top: Section) -> DeepSpeedConfig:
    both = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    is_open = all(map(top.is_auto, both))
    config = DeepSpeedConfig(
        is_open=is_open,
        batch_size=top.take("train_batch_size", int),
        micro_batch_size=top.take("train_micro_batch_size_per_gpu", int),
        accumulation_steps=top.take("gradient_accumulation_steps", int),
    )
    if not top.has("gradient_clipping"):
        config.notes.append(
            "gradient_clipping defaults to 1.0, as in DeepSpeed 0.20; older releases did not clip"
        )
    config.max_grad_norm = top.take("gradient_clipping", float, 1.0)
    _read_precision(top, config)
    _read_zero(top, config)
    top.choose("gradient_allreduce_op", {"mean": "mean"})
    has_optimizer, optimizer = top.has("optimizer"), top.section("optimizer")
    if has_optimizer:
        _read_optimizer(optimizer, config)
    has_scheduler, scheduler = top.has("scheduler"), top.section("scheduler")
    if scheduler.is_auto("type"):
        scheduler.ignore("params")
    elif has_scheduler:
        config.curve = _read_scheduler(scheduler)
        if config.lr is not None and config.peak_lr != config.lr:
            config.notes.append(
                f"the learning rate peaks at warmup_max_lr {config.peak_lr}, not at lr"
            )
    if config.muon and config.curve and config.curve.peak is not None:
        config.muon["adamw_lr_ratio"] = 1.0  # DeepSpeed gives every group that one rate.
    config.check_grad_dtype(config.dtype)
    config.ignored = list(top.ignored_keys())
    return config


def _read_precision(top: Section, config: DeepSpeedConfig) -> None:
    section = top.section("fp16")
    fp16 = section.take("enabled", bool, False)
    # If fp16 is "auto" and bf16 is absent, the file leaves the dtype open.
    old_spelling = top.section("bfloat16").take("enabled", bool, None if fp16 is None else False)
    bf16 = top.section("bf16").take("enabled", bool, old_spelling)
    if fp16 and bf16:
        raise ValueError("fp16 and bf16 are both enabled: choose one")
    if fp16 and section.take(key := "fp16_master_weights_and_grads", bool):
        raise ValueError(f"{section.path(key)} changes the result, and is not supported")
    config.dtype = (
        "float16" if fp16 else "bfloat16" if bf16 else None if bf16 is None else "float32"
    )
    if fp16 is not False and config.dtype in ("float16", None):
        config.loss_scaling = _read_loss_scaling(section)
    config.reduce_dtype = top.choose("communication_data_type", _DTYPES)
    config.grad_dtype = top.section("data_types").choose("grad_accum_dtype", _DTYPES)


def _read_loss_scaling(section: Section) -> LossScaling:
    def take(key: str, default: float, least: float = 0, most: float = 2**64) -> Any:
        value = section.take(key, type(default))
        if value is not None and not least <= value <= most:
            raise ValueError(f"{section.path(key)} must be from {least} to {most}, not {value}")
        return default if value is None else value

    if fixed := take("loss_scale", 0.0):
        return LossScaling(
            init_scale=fixed,
            growth_interval=None,
            min_scale=fixed,
            hysteresis=_OVERFLOWS_IN_A_ROW_AT_A_FIXED_SCALE,
            consecutive_hysteresis=True,
        )
    first = 2.0 ** take("initial_scale_power", 16, most=64)
    return LossScaling(
        init_scale=first,
        growth_interval=take("loss_scale_window", 1000, least=1),
        min_scale=take("min_loss_scale", 1.0, most=first) or _LEAST_SCALE,
        hysteresis=max(take("hysteresis", 2), 1),
        consecutive_hysteresis=bool(section.take("consecutive_hysteresis", bool)),
    )


def _read_zero(top: Section, config: DeepSpeedConfig) -> None:
    keys = "auto" if top.is_auto("zero_optimization") else top.take("zero_optimization", object)
    zero = top.child("zero_optimization", {"stage": int(keys)} if isinstance(keys, bool) else keys)
    stage = zero.take("stage", int, 0)
    config.stage = 3 if stage is None else stage  # so that "auto" rules out no offload
    if config.stage > 3:
        raise ValueError(f"zero_optimization.stage must be 0 to 3, not {config.stage}")
    for key in ("offload_optimizer", "cpu_offload") if config.stage == 0 else ():
        zero.ignore(key)
    for key in ("offload_param", "cpu_offload_param", "cpu_offload_params"):
        if config.stage < 3:
            zero.ignore(key)
    state, params = zero.section("offload_optimizer"), zero.section("offload_param")
    is_auto = {
        "stage": stage is None,
        "tier": state.is_auto("device"),
        "params": config.stage == 3 and params.is_auto("device"),
    }
    config.auto_places = {name for name in is_auto if is_auto[name]}
    config.tier, config.path = _read_offload(state, zero.take("cpu_offload", bool))
    is_old = [zero.take(key, bool) for key in ("cpu_offload_param", "cpu_offload_params")]
    config.params, config.params_path = _read_offload(params, any(is_old))
    if stage is None and config.params == "device":
        config.stage = 0
    config.offloaded_share = (
        1.0 if (ratio := state.take("ratio", float)) is None else min(1.0, ratio)
    )
    has_reflow = zero.take("reflow", dict) is not None
    config.overlaps = bool(state.take("super_offload", bool)) or has_reflow
    if zero.has("zenflow"):
        _read_zenflow(zero.section("zenflow"), config)


def _read_offload(section: Section, is_old_cpu: bool) -> tuple[Tier, Path | None]:
    tier: Tier = section.choose("device", _TIERS, "cpu" if is_old_cpu else "none") or "device"
    if tier != "disk":
        return tier, None
    if not (path := section.take("nvme_path", str)):
        raise ValueError(f"{section.path('device')} is nvme, so it needs an nvme_path")
    return tier, Path(path)


def _read_zenflow(section: Section, config: DeepSpeedConfig) -> None:
    ratio = section.take("topk_ratio", float)
    config.zenflow = {
        "topk_ratio": 0.1 if ratio is None else ratio,
        "update_interval": section.take("update_interval", int) or "auto",
        "full_warm_up_rounds": section.take("full_warm_up_rounds", int) or 0,
        "cold_lr": "mean",
        "stagger": False,
    }
    strategy = section.choose("select_strategy", {"step": "step", "epoch": "epoch"})
    interval, epoch = section.take("select_interval", int), section.take("steps_per_epoch", int)
    if strategy and not interval:
        raise ValueError(f"{section.path('select_interval')} must be set with select_strategy")
    interval = interval if strategy else 1
    if strategy == "step" or epoch:
        config.zenflow["select_interval"] = interval * (1 if strategy == "step" else epoch)
    else:
        config.epochs_between_selections = interval
    if section.take("auto_ratio", float) not in (None, _ZENFLOW_AUTO_RATIO):
        raise ValueError(f"{section.path('auto_ratio')} changes the result, and is not supported")
    config.overlaps |= bool(section.take("overlap_step", bool))
    config.notes.append(
        "zenflow's intervals count optimizer steps here; DeepSpeed counts micro-batches, and "
        "overrules gradient_accumulation_steps"
    )


def _read_optimizer(section: Section, config: DeepSpeedConfig) -> None:
    kind, options = section.choose("type", _OPTIMIZERS, "AdamW"), section.section("params")
    config.has_optimizer = True
    is_muon = kind == "muon"
    if is_muon:
        _read_muon(options, config)
    else:
        config.lr = options.take("lr", float, 1e-3)
    if (betas := options.take("betas", list, [0.9, 0.95 if is_muon else 0.999])) is not None:
        if len(betas) != 2 or not all(type(beta) in (int, float) for beta in betas):
            raise ValueError(f"optimizer.params.betas must be two numbers, not {betas}")
        config.betas = tuple(betas)
    if kind == "lion":
        if config.zenflow is not None:
            raise ValueError("zenflow is a variant of Adam, and cannot run optimizer.type Lion")
        config.optimizer, config.weight_decay = kind, options.take("weight_decay", float, 0.0)
        return
    is_decoupled = options.take("adam_w_mode", bool) is not False or kind == "adamw"
    is_torchs_adamw = options.take("torch_adam", bool) and is_decoupled and not is_muon
    config.eps = options.take("eps", float, 1e-10 if is_muon else 1e-8)
    config.weight_decay = options.take("weight_decay", float, 0.01 if is_torchs_adamw else 0.0)
    if not is_decoupled and config.weight_decay != 0:
        raise ValueError(
            "optimizer.params.adam_w_mode false means an L2 penalty, which is not supported"
        )
    if options.take("bias_correction", bool) is False:
        raise ValueError("optimizer.params.bias_correction false is not supported by shardwise")


def _read_muon(options: Section, config: DeepSpeedConfig) -> None:
    if config.zenflow is not None:
        raise ValueError("zenflow is a variant of Adam, and cannot run optimizer.type Muon")
    is_auto, shared = options.is_auto("lr"), options.take("lr", float)
    config.lr, adam_lr = (
        options.take(key, float, default if shared is None and not is_auto else shared)
        for key, default in (("muon_lr", 0.02), ("adam_lr", 3e-4))
    )
    if config.lr != adam_lr and not (config.lr and adam_lr is not None):
        raise ValueError(
            "optimizer.params.muon_lr and adam_lr must be equal, or both be numbers with muon_lr "
            "above 0"
        )
    momentum = options.take("momentum", float)
    config.optimizer = "muon"
    config.muon = {
        "momentum": 0.95 if momentum is None else momentum,
        "adjust_lr_fn": "original",
        "adamw_lr_ratio": adam_lr / config.lr if config.lr else 1.0,
    }
    if options.choose("ns_method", {"standard": False, "gram": True}, "gram"):
        config.notes.append("Muon runs the standard iteration; ns_method gram differs by rounding")


def _read_scheduler(section: Section) -> WarmupSchedule:
    decay, options = section.choose("type", _DECAYS, "WarmupLR"), section.section("params")
    common = {
        "decay": decay,
        "is_logarithmic": options.choose("warmup_type", {"log": True, "linear": False})
        is not False,
        "warmup_steps": options.take("warmup_num_steps", int, 1000),
        "steps": options.take("total_num_steps", int) if decay != "none" else None,
    }
    if decay == "cosine":
        floor = options.take("cos_min_ratio", float)
        lowest = options.take("warmup_min_ratio", float) or 0.0
        return WarmupSchedule(
            lowest=lowest, cosine_floor=1e-4 if floor is None else floor, **common
        )
    peak = options.take("warmup_max_lr", float, 1e-3 if decay == "linear" else None)
    return WarmupSchedule(lowest=options.take("warmup_min_lr", float) or 0.0, peak=peak, **common)
