"""The command line: runs the stages in turn, each within its share of the time."""

import argparse
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.cli import positive
from benchmarks.gpu_check import doctor, finetune, speed, tests
from benchmarks.gpu_check.results import Entry, Results
from benchmarks.gpu_check.stage import Allowance, Outcome
from benchmarks.gpu_check.targets import REFERENCE_SIZE
from benchmarks.llama import JOBS
from benchmarks.options import Options
from benchmarks.report import progress
from benchmarks.rows.training_step import MAIN_ROWS, ROWS

Stage = Callable[[Allowance], Iterator[Outcome]]

TIME_LIMIT = 480
# The most seconds of `TIME_LIMIT` that a stage may take. Whichever runs last has all that is
# left. They allow for cold imports and for Triton's compiler, which later stages are spared.
STAGE_SECONDS = {
    "doctor": 120,
    "finetune": 90,
    "tests": 80,
    "speed": TIME_LIMIT,
    "streaming": TIME_LIMIT,  # needs most of that, and so runs only when it is named
}
ROW_SECONDS = 110
# For Python's own start and exit.
SPARE_SECONDS = 3


def main(argv: Sequence[str], started: float) -> int:
    """Return 1 if anything failed. `started` is when the time limit began, by `time.monotonic`."""
    parser = build_parser()
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA device")
    options = Options(args.size, steps=args.steps, time_limit=scaled(ROW_SECONDS, args.time_limit))
    stages: dict[str, Stage] = {
        "doctor": doctor.run,
        "finetune": partial(finetune.run, size=args.size),
        "tests": partial(tests.run, paths=args.tests),
        "speed": partial(speed.run, names=args.rows, options=options),
        "streaming": partial(speed.run_streaming, options=options),
    }
    stages = {name: stage for name, stage in stages.items() if name in args.stages}
    results = Results(args.out, machine.describe(), {name: Entry() for name in stages})
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        results.save()
    except OSError as error:
        parser.error(f"cannot write in {args.out}: {error.strerror}")
    try:
        run_stages(stages, results, started, args.time_limit)
    except KeyboardInterrupt:
        return 130
    finally:
        print(f"{results.summary()} Its results and logs are in {args.out}.")
    return int(not results.is_ok)


def scaled(seconds: int, time_limit: int) -> int:
    """A longer limit gives each part more time. A shorter one comes out of the last."""
    return seconds * max(time_limit, TIME_LIMIT) // TIME_LIMIT


def run_stages(stages: dict[str, Stage], results: Results, started: float, time_limit: int) -> None:
    for name, stage in stages.items():
        start, deadline = time.monotonic(), started + time_limit - SPARE_SECONDS
        if name != list(stages)[-1]:
            deadline = min(deadline, start + scaled(STAGE_SECONDS[name], time_limit))
        progress(f"{name}: at most {max(0, deadline - start):.0f} s ...")
        entry = results.stages[name]
        with (results.folder / f"{name}.log").open("w") as log:
            for entry.outcome in outcomes_of(stage, Allowance(deadline, log)):
                entry.seconds = time.monotonic() - start
                results.save()
        entry.is_finished = True
        results.save()
        progress(f"{name} {entry.status}: {entry.outcome.summary}")


def outcomes_of(stage: Stage, allowance: Allowance) -> Iterator[Outcome]:
    """A fault in one stage must not cost the others their turn, or this one what it has found."""
    last = Outcome("no result")
    if not allowance.seconds_left():
        yield replace(last, failures=["no time was left for it"])
        return
    try:
        for last in stage(allowance):
            yield last
    except Exception as error:
        traceback.print_exception(error, file=allowance.log)
        yield replace(last, failures=[*last.failures, f"{type(error).__name__}: {error}"])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check",
        description="Check and time shardwise on this machine's GPU, with no network and "
        "nothing installed. The exit status is 1 if anything failed.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for the results and the logs")
    stages = list(STAGE_SECONDS)
    add(
        "--stages",
        nargs="+",
        choices=stages,
        default=stages[:-1],
        help="default: all but streaming",
    )
    add(
        "--time-limit",
        type=positive,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help="for the whole check (default: %(default)s)",
    )
    add("--tests", nargs="+", default=[], metavar="PATH", help="take the sample from these files")
    add(
        "--rows",
        nargs="+",
        choices=list(ROWS),
        default=MAIN_ROWS,
        metavar="ROW",
        help="rows of the training step, in the order to run them (default: the main rows)",
    )
    add("--size", choices=list(JOBS), default=REFERENCE_SIZE, help="default: %(default)s")
    add("--steps", type=positive, default=Options.steps, help="timed steps (default: %(default)s)")
    return parser
