"""The length of a run and its learning rate."""

import math
from dataclasses import dataclass

from shardwise.finetune.options import Options


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `peak_lr`, then half a cosine towards zero."""

    steps: int
    warmup_steps: int
    peak_lr: float

    def lr(self, step: int) -> float:
        """The rate for a step counted from 0. No step is wasted on a rate of zero."""
        if step < self.warmup_steps:
            return self.peak_lr * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.peak_lr * (1 + math.cos(math.pi * progress)) / 2


def choose_schedule(options: Options, train_sequences: int) -> Schedule:
    steps = options.steps or math.ceil(train_sequences / options.batch_size)
    warmup_steps = steps // 10 if options.warmup_steps is None else options.warmup_steps
    if warmup_steps > steps:
        raise ValueError(f"--warmup-steps {warmup_steps} exceeds the run's {steps} steps")
    return Schedule(steps, warmup_steps, options.peak_lr)
