"""What the user asked for. `None` leaves a choice to the run."""

import math
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from shardwise.plan.request import Request, check_ranges


class DataFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


_RANGES = {
    "held_out": (0, 1),
    "steps": (1, math.inf),
    "warmup_steps": (0, math.inf),
    "weight_decay": (0, math.inf),
    "seed": (0, 2**64),
    "save_every": (1, math.inf),
    "keep": (1, math.inf),
}


@dataclass(frozen=True)
class Options(Request):
    model: str
    data: Path
    out: Path
    overwrite: bool = False

    save_every: int | None = None
    keep: int | None = None
    resume: bool = False
    resume_from: Path | None = None

    data_format: DataFormat | None = None
    held_out: float | None = None

    steps: int | None = None
    lr: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    seed: int = 0

    @property
    def peak_lr(self) -> float:
        return self.algorithm.lr if self.lr is None else self.lr

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.peak_lr < math.inf:
            raise ValueError(f"--lr must be a positive number, not {self.lr}")
        check_ranges(vars(self), _RANGES)
        if self.resume and self.resume_from is not None:
            raise ValueError("--resume and --resume-from each choose a checkpoint: pass only one")
        if self.needs_disk and self.offload_dir is None:
            raise ValueError(f"{self.needs_disk} needs --offload-dir, a folder on a fast disk")
