"""The interface through which a run reports its progress."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class StepReport:
    """The results of one optimizer step."""

    step: int  # Counted from 1.
    steps: int
    loss: float
    metrics: dict[str, float]  # what the objective reports besides the loss
    lr: float
    grad_norm: float | None
    tokens: int
    seconds: float
    tokens_per_second: float  # over the last few steps
    seconds_left: float
    state_bytes: dict[str, int]
    peak_bytes: dict[str, int]


def format_metrics(metrics: Mapping[str, float], separator: str) -> str:
    """Return the metrics that are worth a place beside the loss, each after `separator`."""
    shown = [name for name in ("margin", "accuracy") if name in metrics]
    return "".join(f"{separator}{name} {metrics[name]:.3f}" for name in shown)


class Reporter(Protocol):
    """Shows a run's progress to the user."""

    def note(self, topic: str, text: str) -> None:
        """Show one line about something that the run found, chose or finished."""

    def step(self, report: StepReport) -> None:
        """Show the results of a finished optimizer step."""

    def close(self) -> None:
        """Stop showing progress, and restore the terminal."""
