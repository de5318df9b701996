"""Show a run's progress on rank 0: as a live bar on a terminal, and as plain lines elsewhere."""

import io
import math
import os
import sys
import warnings
from contextlib import closing
from datetime import timedelta

import transformers
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shardwise.finetune.progress import Reporter, StepReport, format_metrics
from shardwise.storage.sizes import format_bytes

_MAX_STEP_LINES = 100


def open_display() -> closing[Reporter]:
    """Return the reporter for this rank and this kind of output, as a context manager."""
    # transformers logs missing weights as long tables. We report them as one-line errors instead.
    transformers.logging.set_verbosity_error()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample may have any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if is_first_rank and sys.stdout.isatty():
        return closing(_LiveBar())
    transformers.logging.disable_progress_bar()
    if is_first_rank:
        return closing(_PlainLines())
    warnings.simplefilter("ignore")
    return closing(_Silence())


class _Silence:
    def note(self, topic: str, text: str) -> None:
        pass

    def step(self, report: StepReport) -> None:
        pass

    def close(self) -> None:
        pass


class _PlainLines(_Silence):
    def note(self, topic: str, text: str) -> None:
        _print_line(_note_line(topic, text))

    def step(self, report: StepReport) -> None:
        interval = math.ceil(report.steps / _MAX_STEP_LINES)
        if report.step in (1, report.steps) or report.step % interval == 0:
            _print_line(f"{_position(report)}  {_pace(report)}  {_memory(report)}")


class _LiveBar:
    def __init__(self) -> None:
        self._console = Console()
        self._live = Live(console=self._console, auto_refresh=False)

    def note(self, topic: str, text: str) -> None:
        self._console.print(Text(_note_line(topic, text)))

    def step(self, report: StepReport) -> None:
        row = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=report.steps, completed=report.step, width=20)
        row.add_row(_position(report), bar, _pace(report))
        self._live.start()
        self._live.update(Group(row, Text(_memory(report), style="dim")), refresh=True)
        if report.step == report.steps:
            self.close()

    def close(self) -> None:
        self._live.stop()


def _print_line(line: str) -> None:
    try:
        print(line + "\n", end="", flush=True)  # One write, because two threads print.
    except BrokenPipeError:
        # Ctrl-C also ends a `tee` that reads our output, and the run must still be saved.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _note_line(topic: str, text: str) -> str:
    return f"{topic:<9} {text}"


def _position(report: StepReport) -> str:
    return f"step {report.step:>{len(str(report.steps))}}/{report.steps}"


def _pace(report: StepReport) -> str:
    left = timedelta(seconds=round(report.seconds_left))
    loss = f"loss {report.loss:.4f}{format_metrics(report.metrics, '  ')}"
    return f"{loss}  {report.tokens_per_second:,.0f} tokens/s  {left} left"


def _memory(report: StepReport) -> str:
    state, peak = (
        ", ".join(f"{place} {format_bytes(nbytes)}" for place, nbytes in sizes.items())
        for sizes in (report.state_bytes, report.peak_bytes)
    )
    return f"state: {state}  peak: {peak}"
