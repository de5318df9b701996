"""Times a step and its baseline in turns, so that a noisy machine slows both alike."""

import statistics
import time
from collections.abc import Callable

import torch

from benchmarks.report import Column, Result

Step = Callable[[], object]

UNTIMED_ROUNDS = 2
COLUMNS = [
    Column("seconds", "Step, s", ".3f"),
    Column("baseline_seconds", "Baseline, s", ".3f"),
    Column("ratio", "Ratio"),
]


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_in_turns(step: Step, baseline: Step, rounds: int) -> Result:
    def timed(each: Step) -> float:
        start = clock()
        each()
        return clock() - start

    turns = [(timed(step), timed(baseline)) for _ in range(UNTIMED_ROUNDS + rounds)]
    own, other = map(statistics.median, zip(*turns[UNTIMED_ROUNDS:], strict=True))
    return {"seconds": own, "baseline_seconds": other, "ratio": own / other}
