"""One small client for each tracker. Each sends only the options and metrics that it is given."""

import os
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

from shardwise.finetune.options import TrackerName

_DEFAULT_PROJECT = "shardwise"


class Entry(NamedTuple):
    step: int
    values: Mapping[str, float]
    milliseconds: int  # since the Unix epoch


class Status(Enum):
    """How a run ended, in MLflow's words."""

    FINISHED = "FINISHED"
    KILLED = "KILLED"
    FAILED = "FAILED"


class Client(Protocol):
    """An open run in a tracker."""

    run_id: str

    def log(self, entries: Sequence[Entry]) -> None: ...

    def finish(self, status: Status) -> None: ...


class _Wandb:
    def __init__(self, name: str, options: Mapping[str, Any], run_id: str | None) -> None:
        import wandb

        # By default it uploads the console, which shows samples of the data, and the command line,
        # the code, the state of git, the installed packages and a description of the machine.
        settings = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            disable_job_creation=True,
            host="",
            program="shardwise",
            quiet=True,
            save_code=False,
            x_disable_machine_info=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
            name=os.environ.get("WANDB_NAME") or (None if run_id else name),
            id=run_id,
            resume="allow" if run_id else None,
            config=dict(options),
            allow_val_change=True,
            settings=settings,
        )
        self.run_id: str = self._run.id
        # Its own step may never go back, so it would drop the steps that a resumed run repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._run.log({"step": entry.step, **entry.values})

    def finish(self, status: Status) -> None:
        self._run.finish(exit_code=0 if status is Status.FINISHED else 1)


class _Mlflow:
    """Uses `MlflowClient`, since `mlflow.start_run` adds the user's name, paths and git remote."""

    def __init__(self, name: str, options: Mapping[str, Any], run_id: str | None) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        self._client = MlflowClient()
        run = self._reopen(run_id) if run_id else None
        run = run or self._client.create_run(self._experiment_id(), run_name=name)
        self.run_id: str = run.info.run_id
        texts, logged = {key: str(value) for key, value in options.items()}, run.data.params
        self._client.log_batch(
            self.run_id,
            params=[Param(key, text) for key, text in texts.items() if key not in logged],
            # A parameter cannot be changed.
            tags=[
                RunTag(f"resumed.{key}", text)
                for key, text in texts.items()
                if logged.get(key, text) != text or f"resumed.{key}" in run.data.tags
            ],
            synchronous=True,
        )

    def log(self, entries: Sequence[Entry]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, entry.milliseconds, entry.step)
            for entry in entries
            for name, value in entry.values.items()
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)

    def finish(self, status: Status) -> None:
        self._client.set_terminated(self.run_id, status.value)

    def _reopen(self, run_id: str) -> Any:
        """Return the run, or None if it was deleted or is on another server."""
        from mlflow.exceptions import MlflowException

        try:
            run = self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        if run.info.lifecycle_stage != "active":
            return None
        self._client.update_run(run_id, status="RUNNING")
        return run

    def _experiment_id(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_PROJECT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


#: Each opens a run, from its name, its options, and the ID of the run to continue if there is one.
CLIENTS: dict[TrackerName, Callable[[str, Mapping[str, Any], str | None], Client]] = {
    TrackerName.WANDB: _Wandb,
    TrackerName.MLFLOW: _Mlflow,
}
