"""Log a run's metrics to JSON Lines and TensorBoard, and plot them at the end."""

import importlib
import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from shardwise.errors import explain
from shardwise.extras import install_hint
from shardwise.finetune.progress import StepReport

LINES, PLOT, TENSORBOARD = "metrics.jsonl", "metrics.png", "tensorboard"

_DAMAGED = "metrics.damaged.jsonl"
_DRAFT = ".unfinished-metrics"
_LINE_START = b'{"step": '
_EVENTS = re.compile(r"(events\.out\.tfevents\.\d+)\..*")  # the time, and the host's name
_GIB = 2**30
_CHART_MODULES = {PLOT: "matplotlib.backends.backend_agg", TENSORBOARD: "tensorboardX"}


def choose_charts(wanted: bool | None) -> tuple[set[str], str | None]:
    """Return which of `PLOT` and `TENSORBOARD` to write, and a message about any left out.

    The libraries are imported now, so that a broken one cannot fail the run after training.

    Args:
        wanted: True requires both, and raises `ImportError` if a library is missing. False writes
            neither. None writes each one whose library can be imported.
    """
    if wanted is False:
        return set(), None
    tried = {name: import_failure(module) for name, module in _CHART_MODULES.items()}
    failures = {name: cause for name, cause in tried.items() if cause}
    if not failures:
        return set(tried), None
    cause = f"{' and '.join(failures.values())}: {install_hint('finetune')}"
    if wanted:
        raise ImportError(f"--charts cannot be written, as {cause}")
    return tried.keys() - failures, f"no {' or '.join(failures)} will be written, as {cause}"


def import_failure(module: str) -> str | None:
    """Import a module, and return why that failed, or None if it did not."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        importlib.import_module(module)
    except Exception as error:  # A clash with protobuf or NumPy raises other types too.
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed"
        return f"{package} fails to import ({explain(error)})"
    return None


def own_metrics_files(out: Path) -> set[str]:
    """Return the names in `out` that hold an earlier run's metrics, such as a failed run leaves."""
    if not (out / LINES).is_file():
        return set()
    with (out / LINES).open("rb") as file:
        # A power cut leaves zeros where the file was not yet on the disk.
        is_ours = _LINE_START.startswith(file.read(len(_LINE_START)).partition(b"\0")[0])
    return {LINES, _DAMAGED, TENSORBOARD} if is_ours else set()


class Metrics:
    """Writes the metrics files. It drops earlier entries after `first_step`, which are rerun.

    Args:
        on_add: Is given the step and the values of each new entry.
    """

    def __init__(
        self,
        out: Path,
        first_step: int,
        charts: Collection[str],
        on_add: Callable[[int, Mapping[str, float]], None] = lambda step, values: None,
    ) -> None:
        self._out, self._charts, self._board, self._on_add = out, charts, None, on_add
        self.damage: str | None = None  # what was wrong with the earlier log
        out.mkdir(parents=True, exist_ok=True)
        lines, damaged = _read(out / LINES) if first_step else ([], 0)
        if damaged:
            shutil.copyfile(out / LINES, out / _DAMAGED)
            self.damage = (
                f"{out / LINES} had damaged lines ({damaged:,}), which are left out; "
                f"{_DAMAGED} is the file as it was"
            )
        with (out / _DRAFT).open("w") as draft:
            draft.writelines(json.dumps(own) + "\n" for own in lines if own["step"] <= first_step)
        self._file = (out / _DRAFT).replace(out / LINES).open("a", buffering=1)
        if TENSORBOARD in charts:
            from tensorboardX import SummaryWriter

            purged = first_step + 1 if first_step else 0
            self._board = SummaryWriter(str(out / TENSORBOARD), purge_step=purged)
            _number_event_files(out / TENSORBOARD)

    def add_step(self, report: StepReport) -> None:
        names = ("loss", "lr", "grad_norm", "tokens", "seconds", "tokens_per_second")
        values = {name: getattr(report, name) for name in names} | report.metrics
        values |= {f"peak_{place}_bytes": size for place, size in report.peak_bytes.items()}
        self.add(report.step, {name: value for name, value in values.items() if value is not None})

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        self._on_add(step, values)
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def plot(self, folder: Path) -> None:
        if PLOT in self._charts:
            _plot(_read(self._out / LINES)[0], folder / PLOT)

    def flush(self) -> None:
        if self._board:
            self._board.flush()

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.close()


def _number_event_files(folder: Path) -> None:
    """Replace the host's name, which tensorboardX puts in each file's name, by a number."""
    for number, file in enumerate(sorted(folder.iterdir(), key=_order_of_event_files)):
        if match := _EVENTS.fullmatch(file.name):
            file.rename(folder / f"{match[1]}.run-{number:04}")


def _order_of_event_files(file: Path) -> tuple[bool, str]:
    return not re.search(r"\.run-\d+$", file.name), file.name  # Numbered files keep their number.


def _read(path: Path) -> tuple[list[dict[str, Any]], int]:
    """Return the sound entries of a log, and the number of its damaged lines."""
    if not path.exists():
        return [], 0
    with path.open("rb") as file:
        # A run that was killed may have left half a line, which is no damage.
        entries = [_entry(line) for line in file if line.endswith(b"\n")]
    return [entry for entry in entries if entry], entries.count(None)


def _entry(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line.decode())
    except (RecursionError, ValueError):
        return None
    is_sound = (
        isinstance(entry, dict)
        and isinstance(entry.get("step"), int)
        and all(isinstance(value, int | float) for value in entry.values())
    )
    return entry if is_sound else None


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
