"""A run's metrics: JSON Lines and TensorBoard as it goes, and a plot at the end."""

import importlib.util
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardwise.extras import install_hint
from shardwise.finetune.progress import Reporter, StepReport

LINES, PLOT, TENSORBOARD = "metrics.jsonl", "metrics.png", "tensorboard"

_LINE_START = b'{"step": '
_GIB = 2**30


def left_by_a_run(out: Path) -> set[str]:
    """The names of our own files in `out`, as a run that failed leaves them."""
    if not (out / LINES).is_file():
        return set()
    with (out / LINES).open("rb") as file:
        is_ours = file.read(len(_LINE_START)) in (b"", _LINE_START)
    return {LINES, TENSORBOARD} if is_ours else set()


class Metrics:
    """What an earlier run logged after `first_step` is dropped, since this one does it again."""

    def __init__(self, out: Path, first_step: int, reporter: Reporter, *, charts: bool) -> None:
        self._out, self._charts, self._board = out, charts, None
        kept = [line for line in self._read() if first_step and line["step"] <= first_step]
        out.mkdir(parents=True, exist_ok=True)
        self._file = (out / LINES).open("w", buffering=1)
        self._file.writelines(json.dumps(line) + "\n" for line in kept)
        absent = [
            name for name in ("matplotlib", "tensorboardX") if not importlib.util.find_spec(name)
        ]
        if charts and absent:
            reporter.note("charts", f"are off for want of {absent[0]}: {install_hint('finetune')}")
            self._charts = False
        elif charts:
            from tensorboardX import SummaryWriter

            purged = first_step + 1 if first_step else 0
            self._board = SummaryWriter(str(out / TENSORBOARD), purge_step=purged)

    def add_step(self, report: StepReport) -> None:
        names = ("loss", "lr", "grad_norm", "tokens", "seconds", "tokens_per_second")
        values = {name: getattr(report, name) for name in names}
        values |= {f"peak_{place}_bytes": size for place, size in report.peak_bytes.items()}
        self.add(report.step, {name: value for name, value in values.items() if value is not None})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def plot(self, folder: Path) -> None:
        if self._charts:
            _plot(list(self._read()), folder / PLOT)

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()

    def _read(self) -> Iterator[dict[str, Any]]:
        if left_by_a_run(self._out):
            with (self._out / LINES).open() as file:
                # A run that was killed may have left half a line.
                yield from (json.loads(line) for line in file if line.endswith("}\n"))


def _plot(lines: list[dict[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    def series(name: str, unit: float = 1) -> tuple[list[int], list[float]]:
        own = [line for line in lines if name in line]
        return [line["step"] for line in own], [line[name] / unit for line in own]

    figure = Figure(figsize=(10, 3.5), layout="constrained")
    losses, memory = figure.subplots(1, 2)
    losses.plot(*series("loss"), label="training")
    if (held_out := series("held_out_loss"))[0]:
        losses.plot(*held_out, "o--", label="held out")
    for name in sorted({name for line in lines for name in line if name.startswith("peak_")}):
        memory.plot(*series(name, _GIB), label=name.split("_")[1])
    losses.set(xlabel="Step", title="Loss")
    memory.set(xlabel="Step", title="Peak memory, GiB", ylim=(0, 1.1 * memory.get_ylim()[1]))
    for axes in (losses, memory):
        if axes.get_lines():
            axes.legend()
    figure.savefig(file, dpi=120)
