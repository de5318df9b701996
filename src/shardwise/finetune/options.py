"""The options of `shardwise finetune`, as the user gave them."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from shardwise.integrations.deepspeed_config import DeepSpeedConfig
from shardwise.plan.request import ObjectiveName, Request, check_ranges, flag_of


class DataFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"
    JSON = "json"
    CSV = "csv"
    PARQUET = "parquet"
    ARROW = "arrow"


class Packing(StrEnum):
    """Whether examples are packed into one row, and whether they then attend to each other."""

    ISOLATED = "isolated"
    JOINED = "joined"
    NONE = "none"


class LrSchedule(StrEnum):
    """The names that transformers' `get_scheduler` has for these schedules."""

    COSINE = "cosine"
    LINEAR = "linear"
    CONSTANT = "constant"
    CONSTANT_WITH_WARMUP = "constant_with_warmup"
    INVERSE_SQRT = "inverse_sqrt"


class TrackerName(StrEnum):
    """The experiment trackers, by the names of their libraries."""

    WANDB = "wandb"
    MLFLOW = "mlflow"


#: Pairs of options that choose the same thing in two ways.
ALTERNATIVES = (("steps", "epochs"), ("held_out", "eval_data"), ("held_out", "eval_split"))

_DEFAULT_BETA = 0.1
# DPO's rate is the optimizer's usual one divided by this, which gives AdamW TRL's default of 1e-6.
_DPO_LR_DIVISOR = 20
_RANGES = {
    "held_out": (0, 1),
    "steps": (1, math.inf),
    "warmup_steps": (0, math.inf),
    "weight_decay": (0, math.inf),
    "router_aux_loss": (0, math.inf),
    "seed": (0, 2**64),
    "save_every": (0, math.inf),
    "keep": (1, math.inf),
    "eval_every": (1, math.inf),
    "sample_tokens": (0, math.inf),
    "show": (0, math.inf),
}


@dataclass(frozen=True)
class Options(Request):
    """Each field holds the flag of the same name. None leaves the choice to `resolve_config`."""

    model: str
    data: tuple[Path, ...]
    out: Path
    overwrite: bool = False
    dry_run: bool = False
    show: int = 10

    deepspeed: Path | None = None
    deepspeed_config: DeepSpeedConfig | None = None
    deepspeed_remarks: str = ""

    save_every: int | None = None
    keep: int | None = None
    keep_best: bool = False
    resume: bool = False
    resume_from: Path | None = None

    data_format: DataFormat | None = None
    split: str | None = None
    columns: str | None = None
    chat_template: Path | None = None
    packing: Packing = Packing.ISOLATED
    cache_dir: Path | None = None
    held_out: float | None = None
    eval_data: tuple[Path, ...] | None = None
    eval_split: str | None = None

    eval_every: int | None = None
    charts: bool | None = None
    report_to: tuple[TrackerName, ...] = ()
    sample_tokens: int = 32
    sample_prompt: str | None = None

    beta: float | None = None
    router_aux_loss: float | None = None

    steps: int | None = None
    epochs: float | None = None
    lr: float | None = None
    lr_schedule: LrSchedule | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    decay_vectors: bool = False
    seed: int = 0

    @property
    def peak_lr(self) -> float:
        return self.lr_for_objective(self.algorithm.lr) if self.lr is None else self.lr

    def lr_for_objective(self, sft_lr: float) -> float:
        """Return this objective's counterpart of a rate that suits supervised fine-tuning."""
        return float(f"{sft_lr / (_DPO_LR_DIVISOR if self.has_pairs else 1):g}")

    @property
    def has_pairs(self) -> bool:
        """Whether the data is read as preference pairs."""
        return self.objective is ObjectiveName.DPO

    @property
    def dpo_beta(self) -> float:
        return _DEFAULT_BETA if self.beta is None else self.beta

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weight_decay and not self.algorithm.has_weight_decay:
            raise ValueError(
                f"--optimizer {self.optimizer} has no weight decay: pass --weight-decay 0"
            )
        if not 0 < self.peak_lr < math.inf:
            raise ValueError(f"--lr must be a positive number, not {self.lr}")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise ValueError(f"--epochs must be a positive number, not {self.epochs}")
        check_ranges(vars(self), _RANGES)
        for names in ALTERNATIVES:
            if all(getattr(self, name) is not None for name in names):
                raise ValueError(f"pass only one of {' and '.join(map(flag_of, names))}")
        if self.lr_schedule is LrSchedule.CONSTANT and self.warmup_steps:
            raise ValueError(
                "--lr-schedule constant has no warm-up: choose constant_with_warmup, "
                "or pass --warmup-steps 0"
            )
        if self.beta is not None and not self.has_pairs:
            raise ValueError("--beta needs --objective dpo")
        if not 0 < self.dpo_beta < math.inf:
            raise ValueError(f"--beta must be a positive number, not {self.beta}")
        if self.has_pairs and self.packing is Packing.ISOLATED:  # Pairs are never packed.
            object.__setattr__(self, "packing", Packing.NONE)
        if self.resume and self.resume_from is not None:
            raise ValueError("--resume and --resume-from each choose a checkpoint: pass only one")
        if self.eval_every and self.held_out == 0:
            raise ValueError("--eval-every has nothing to evaluate with --held-out 0")
        if self.needs_disk and self.offload_dir is None:
            raise ValueError(f"{self.needs_disk} needs --offload-dir, a folder on a fast disk")
