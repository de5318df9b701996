"""What the user asked for. `None` leaves a choice to the run."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class DataFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


class OptimizerName(StrEnum):
    ADAMW = "adamw"


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


class Tier(StrEnum):
    DEVICE = "device"
    CPU = "cpu"


class Overlap(StrEnum):
    NONE = "none"
    FORWARD = "forward"
    BACKWARD = "backward"


# The least value of a field, and the first that is too large.
_RANGES = {
    "seq_len": (2, math.inf),
    "held_out": (0, 1),
    "steps": (1, math.inf),
    "batch_size": (1, math.inf),
    "warmup_steps": (0, math.inf),
    "weight_decay": (0, math.inf),
    "max_grad_norm": (0, math.inf),
    "seed": (0, 2**64),
    "micro_batch_size": (1, math.inf),
    "stage": (0, 4),
    "save_every": (1, math.inf),
    "keep": (1, math.inf),
}


@dataclass(frozen=True)
class Options:
    model: str
    data: Path
    out: Path
    overwrite: bool = False

    save_every: int | None = None
    keep: int | None = None
    resume: bool = False
    resume_from: Path | None = None

    data_format: DataFormat | None = None
    seq_len: int | None = None
    held_out: float | None = None

    optimizer: OptimizerName = OptimizerName.ADAMW
    steps: int | None = None
    batch_size: int = 8
    lr: float = 2e-5
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    seed: int = 0

    stage: int | None = None
    dtype: Dtype | None = None
    tier: Tier | None = None
    device_budget: str | None = None
    overlap: Overlap | None = None
    offload_grads: bool | None = None
    micro_batch_size: int | None = None
    activation_checkpointing: bool | None = None

    def __post_init__(self) -> None:
        self._check_ranges()
        self._check_combinations()

    def _check_ranges(self) -> None:
        if not 0 < self.lr < math.inf:
            raise ValueError(f"--lr must be a positive number, not {self.lr}")
        for name, (least, limit) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value < limit:
                upper = "finite" if limit == math.inf else f"below {limit}"
                flag = "--" + name.replace("_", "-")
                raise ValueError(f"{flag} must be at least {least} and {upper}, not {value}")

    def _check_combinations(self) -> None:
        if self.resume and self.resume_from is not None:
            raise ValueError("--resume and --resume-from each choose a checkpoint: pass only one")
        if self.micro_batch_size is not None and self.micro_batch_size > self.batch_size:
            raise ValueError(
                f"--micro-batch-size {self.micro_batch_size} exceeds --batch-size "
                f"{self.batch_size}, the sequences in a whole step"
            )
        if self.overlap is Overlap.BACKWARD and self.max_grad_norm:
            raise ValueError(
                "--overlap backward updates weights before the gradient norm is known, so it "
                "cannot clip: add --max-grad-norm 0, or use --overlap forward"
            )
        if self.tier is Tier.DEVICE and self.device_budget is not None:
            raise ValueError(
                "--device-budget needs --tier cpu: --tier device keeps all state on the device"
            )
