"""Open a run's trackers, and feed them so that a slow or failing one cannot hold up training."""

import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

from shardwise.errors import explain
from shardwise.finetune.config import RunConfig
from shardwise.finetune.metrics import LINES, import_failure
from shardwise.finetune.options import TrackerName
from shardwise.finetune.output import resumes_in_place
from shardwise.finetune.progress import Reporter
from shardwise.finetune.resume import changes_since, history_from, saved_by_finetune
from shardwise.finetune.signals import Stopped
from shardwise.finetune.summary import summarize
from shardwise.finetune.trackers.clients import CLIENTS, Client, Entry, Status
from shardwise.parallel.ranks import on_first_rank

_SECONDS_TO_FINISH = 60.0
# The libraries would also report to their makers, whichever server the user has chosen.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
# These hold the user's own text, or a whole file of theirs.
_PRIVATE_OPTIONS = ("sample_prompt", "deepspeed_config", "deepspeed_remarks")


def require_trackers(names: Collection[TrackerName]) -> None:
    """Import the trackers' libraries, or raise `ImportError` with the command to install one."""
    for name in names:
        for variable, value in _NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        if cause := import_failure(name.value):
            raise ImportError(f"--report-to {name}: {cause}: run pip install {name}")


class Trackers:
    """The open trackers of a run. Only rank 0 has any."""

    def __init__(self, config: RunConfig, reporter: Reporter) -> None:
        self._config, self._reporter = config, reporter
        self._senders: list[_Sender] = []
        #: The run's ID in each tracker, including one that only an earlier command reported to.
        self.run_ids = _runs_to_continue(config)

    def open(self) -> None:
        for name in dict.fromkeys(self._config.options.report_to):
            earlier, out = self.run_ids.get(name), self._config.options.out
            try:
                client = CLIENTS[name](out.resolve().name, _public_options(self._config), earlier)
            except Exception as error:  # Each library has its own types.
                raise RuntimeError(f"--report-to {name}: {explain(error)}") from error
            self._senders.append(_Sender(name, client, self._reporter))
            self.run_ids[name.value] = client.run_id
            text = f"{'continuing' if client.run_id == earlier else 'new'} run {client.run_id}"
            lost = f", as {earlier} was not found" if earlier not in (None, client.run_id) else ""
            self._reporter.note(name, text + lost)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        for sender in self._senders:
            sender.send(Entry(step, values, time.time_ns() // 1_000_000))

    def close(self, status: Status) -> None:
        for sender in self._senders:
            sender.close(status)


@contextmanager
def tracking(config: RunConfig, reporter: Reporter) -> Iterator[Trackers]:
    """Open the trackers of `--report-to`, and tell them how the run ended. Call on every rank."""
    trackers, status = Trackers(config, reporter), Status.FAILED
    try:
        on_first_rank(trackers.open)
        yield trackers
        status = Status.FINISHED
    except (KeyboardInterrupt, Stopped):
        status = Status.KILLED
        raise
    finally:
        trackers.close(status)


class _Sender:
    """Calls a client from a thread, because a library may retry a dead server for minutes."""

    def __init__(self, name: TrackerName, client: Client, reporter: Reporter) -> None:
        self._name, self._client, self._reporter = name, client, reporter
        self._queue: SimpleQueue[Entry | Status] = SimpleQueue()
        self._has_warned = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def send(self, entry: Entry) -> None:
        self._queue.put(entry)

    def close(self, status: Status) -> None:
        self._queue.put(status)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            self._warn(f"it has not finished within {_SECONDS_TO_FINISH:g} seconds")

    def _work(self) -> None:
        while True:
            items = [self._queue.get(), *(self._queue.get() for _ in range(self._queue.qsize()))]
            if entries := [item for item in items if isinstance(item, Entry)]:
                self._attempt(partial(self._client.log, entries))
            if isinstance(status := items[-1], Status):
                self._attempt(partial(self._client.finish, status))
                return

    def _attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:  # No failure of a tracker is worth the training.
            self._warn(explain(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = f"{self._name} may lack some metrics, which are all in {LINES}: {cause}"
            self._reporter.note("warning", text)


def _runs_to_continue(config: RunConfig) -> dict[str, str]:
    checkpoint = config.checkpoint
    if not (checkpoint and saved_by_finetune(checkpoint)):
        return {}
    # Other settings in another folder are a new experiment, with curves of its own.
    if not resumes_in_place(config.options) and changes_since(checkpoint, config.hyperparameters):
        return {}
    return dict(history_from(checkpoint).tracker_runs)


def _public_options(config: RunConfig) -> dict[str, Any]:
    """Return the options as `finetune.json` has them, with no absolute paths."""
    options = json.loads(json.dumps(summarize(config)["options"], default=str))
    return {name: value for name, value in options.items() if name not in _PRIVATE_OPTIONS}
