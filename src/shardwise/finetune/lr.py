"""The number of steps in a run, and the learning rate at each one."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import torch

from shardwise.finetune.options import LrSchedule, Options
from shardwise.integrations.deepspeed_schedule import WarmupSchedule


@dataclass(frozen=True)
class Schedule:
    """transformers' schedule `name`, DeepSpeed's `curve`, or else a warm-up and a cosine decay."""

    steps: int
    warmup_steps: int
    peak_lr: float
    curve: WarmupSchedule | None = None
    decays: bool = True
    name: LrSchedule | None = None

    def lr(self, step: int) -> float:
        """Return the learning rate of a 0-based step. The default schedule never returns zero."""
        if self.name:
            return self.peak_lr * self._named_factor(step)
        if self.curve:
            return self.curve.rate(
                step, self.peak_lr, self.warmup_steps, self.curve.steps or self.steps
            )
        if step < self.warmup_steps:
            return self.peak_lr * (step + 1) / self.warmup_steps
        progress = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.peak_lr * ((1 + math.cos(math.pi * progress)) / 2 if self.decays else 1)

    @cached_property
    def _named_factor(self) -> Callable[[int], float]:
        from transformers.optimization import get_scheduler

        # transformers offers its curves only inside a scheduler, which needs an optimizer.
        unused = torch.optim.SGD([torch.zeros(())], lr=self.peak_lr)
        scheduler = get_scheduler(str(self.name), unused, self.warmup_steps, self.steps)
        factor: Callable[[int], float] = scheduler.lr_lambdas[0]
        return factor


def choose_schedule(options: Options, train_sequences: int) -> Schedule:
    epochs = Fraction(str(options.epochs or 1))  # As floats, 0.28 x 25 would round up to 8.
    steps = options.steps or math.ceil(epochs * train_sequences / options.batch_size)
    name, config = options.lr_schedule, options.deepspeed_config
    warmup_steps = options.warmup_steps
    if warmup_steps is None:
        warmup_steps = 0 if name is LrSchedule.CONSTANT else steps // 10
    if config and config.curve and not name:
        return Schedule(steps, warmup_steps, options.peak_lr, config.curve)
    if warmup_steps > steps:
        raise ValueError(f"--warmup-steps {warmup_steps} exceeds the run's {steps} steps")
    if name:
        return Schedule(steps, warmup_steps, options.peak_lr, name=name)
    # A DeepSpeed config with an optimizer but no scheduler means a constant learning rate.
    return Schedule(
        steps, warmup_steps, options.peak_lr, decays=not (config and config.has_optimizer)
    )
