"""`--report-to`, with wandb in its offline mode and MLflow on a local folder."""

import json
import shutil
import socket
import sys
import threading

import pytest

from shardwise.finetune import metrics
from shardwise.finetune.trackers import reporting
from support.libraries import needs


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}DIR": tmp_path for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
        "MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def logged(run, name):
    assert run.status == 0, run.stderr
    lines = map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


def all_bytes(paths):
    return b"".join(path.read_bytes() for path in paths if path.is_file())


def wandb_records(file):
    """Read a log of under 32 KiB: a header, and records that each have 7 bytes before them."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start = file.read_bytes(), 7
    assert len(data) < 2**15
    while start < len(data):
        end = start + 7 + int.from_bytes(data[start + 4 : start + 6], "little")
        yield Record.FromString(data[start + 7 : end])
        start = end


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@needs("wandb")
def test_wandb_gets_options_and_metrics_and_nothing_else(finetune, tmp_path, data_file):
    flags = {"report_to": "wandb", "sample_prompt": "zebra", "sample_tokens": 1}
    first = finetune(save_every=2, **flags)
    run_id = first.summary["tracker_runs"]["wandb"]
    (file,) = tmp_path.glob(f"wandb/offline-run-*/run-{run_id}.wandb")
    records = list(wandb_records(file))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for name in ("loss", "lr", "held_out_loss"):
        assert [(row["step"], row[name]) for row in rows if name in row] == logged(first, name)
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.display_name, run.host) == ("shardwise", first.out.name, "")
    assert as_dict(run.config.update)["lr"] == 1e-2
    sent = all_bytes([file, *file.parent.glob("files/**/*")])
    for private in ("zebra", tmp_path, data_file.parent, socket.gethostname(), sys.prefix):
        assert str(private).encode() not in sent

    resumed = finetune(resume_from=first.out / "checkpoints/step-2", **flags)
    assert resumed.summary["tracker_runs"] == {"wandb": run_id}
    assert f"continuing run {run_id}" in resumed.stdout


@needs("mlflow")
def test_mlflow_continues_its_run_on_resuming(finetune, tmp_path, data_file):
    from mlflow import MlflowClient

    (config := tmp_path / "job.yaml").write_text("report_to: [mlflow]\nsample_prompt: zebra\n")
    first = finetune(config=config, save_every=2, steps=2)
    resumed = finetune("--resume", "--overwrite", config=config, out=first.out, steps=4)
    client = MlflowClient()
    experiment = client.get_experiment_by_name("shardwise").experiment_id
    (run,) = client.search_runs([experiment])
    for name in ("loss", "lr", "held_out_loss"):
        history = client.get_metric_history(run.info.run_id, name)
        assert [(each.step, each.value) for each in history] == logged(resumed, name)
    assert (run.info.status, run.info.run_name) == ("FINISHED", first.out.name)
    assert (run.data.params["steps"], run.data.tags["resumed.steps"]) == ("2", "4")
    for private in ("zebra", tmp_path, data_file.parent):
        assert str(private) not in str([run.data.params, run.data.tags])

    checkpoint = first.out / "checkpoints/step-2"
    fork = finetune(config=config, resume_from=checkpoint, steps=3, lr=1e-3)
    assert fork.summary["tracker_runs"]["mlflow"] != run.info.run_id
    client.delete_run(run.info.run_id)
    assert "was not found" in finetune(config=config, resume_from=checkpoint, steps=2).stdout


@needs("mlflow")
def test_mlflow_is_told_of_a_failed_run(finetune):
    from mlflow import MlflowClient

    assert "no model was written" in finetune(report_to="mlflow", lr=1e38).error
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("shardwise").experiment_id])
    assert run.info.status == "FAILED"


@needs("mlflow")
def test_training_outlives_a_tracker_that_fails(finetune, tmp_path, monkeypatch):
    add_step = metrics.Metrics.add_step

    def lose_the_store(self, report):
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        add_step(self, report)

    monkeypatch.setattr(metrics.Metrics, "add_step", lose_the_store)
    run = finetune(report_to="mlflow", held_out=0)
    assert len(logged(run, "loss")) == 4
    assert run.stdout.count("mlflow may lack some metrics") == 1


@needs("mlflow")
def test_training_does_not_wait_for_a_tracker_that_hangs(finetune, monkeypatch):
    answer = threading.Event()
    client = reporting.CLIENTS["mlflow"]
    monkeypatch.setattr(client, "log", lambda *_: answer.wait())
    monkeypatch.setattr(client, "finish", lambda *_: None)
    monkeypatch.setattr(reporting, "_SECONDS_TO_FINISH", 0.01)
    run = finetune(report_to="mlflow")
    answer.set()
    assert len(logged(run, "loss")) == 4
    assert "has not finished within" in run.stdout


@needs("mlflow")
def test_a_tracker_that_cannot_start_is_an_error(finetune, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "12345")
    run = finetune(report_to="mlflow")
    assert "--report-to mlflow: " in run.error
    assert "12345" in run.error
    assert "step 1/" not in run.stdout


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_library_is_named_before_any_work(finetune, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, name, None)
        run = finetune(report_to=name, data="absent.txt")
    assert f"{name} is not installed: run pip install {name}" in run.error
    assert not run.out.exists()
