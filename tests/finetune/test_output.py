"""The output folder: what it tells of the machine, and what errors and kills leave of it."""

import errno
import fcntl
import json
import os
import socket
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from shardwise.finetune import metrics, run
from shardwise.finetune.options import Options
from shardwise.finetune.output import recover_output, staged_output
from shardwise.finetune.side_files import SideFiles
from support.libraries import needs


def save(out, then):
    with staged_output(Options("model", (out / "data",), out), {}) as folder:
        (folder / "config.json").write_text("ours")
        then(folder)


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(OSError, match="cannot write the model"):
        save(tmp_path, lambda folder: (folder / "absent" / "file").touch())
    assert list(tmp_path.iterdir()) == []


def test_a_folder_filled_during_the_run_loses_neither_model(tmp_path):
    def fill(folder):
        (folder / "model.safetensors").touch()
        (tmp_path / "config.json").write_text("theirs")

    with pytest.raises(OSError, match=r"the model is in .*gained files"):
        save(tmp_path, fill)
    assert not recover_output(tmp_path)
    assert (tmp_path / "config.json").read_text() == "theirs"
    assert [file.read_text() for file in tmp_path.glob("*/config.json")] == ["ours"]


def fail(*_, **__):
    raise OSError(errno.EIO, "Input/output error")


def test_a_late_error_deletes_no_weights(finetune, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SideFiles, "write", fail)
        failed = finetune()
    (file,) = failed.out.glob("*/model.safetensors")
    assert f"the model is in {file.parent}" in failed.error
    monkeypatch.setattr(metrics.Metrics, "plot", fail)
    again = finetune(out=failed.out)
    assert "the metrics are not plotted" in again.stdout
    torch.testing.assert_close(load_file(file), again.weights, atol=0, rtol=0)


def test_weights_that_export_cannot_commit_outlive_the_next_run(finetune, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("shardwise.formats.huggingface.publishing.sync_files", fail)
        failed = finetune(steps=1)
    again = finetune(steps=1, out=failed.out)
    (file,) = failed.out.glob("*/*/model.safetensors")
    assert f"are kept in {file.parent}" in failed.error
    torch.testing.assert_close(load_file(file), again.weights, atol=0, rtol=0)


class Killed(BaseException):
    pass


def write_model(out, version, shards):
    names = ["config.json", "tokenizer.json", *shards]
    options = Options("model", (out / "data",), out, overwrite=True)
    with staged_output(options, {"version": version}) as folder:
        for name in names:
            (folder / name).write_text(version)
    return visible(out)


def visible(out):
    return {file.name: file.read_text() for file in out.iterdir() if file.is_file()}


def test_a_kill_at_any_point_of_replacing_leaves_one_whole_model(tmp_path, monkeypatch):
    shards = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    new, found = write_model(tmp_path / "new", "new", shards), []
    calls_left = 0

    def mortal(function):
        def call(*args, **keywords):
            nonlocal calls_left
            if (calls_left := calls_left - 1) < 0:
                raise Killed
            return function(*args, **keywords)

        return call

    while "not killed" not in found:
        old = write_model(out := tmp_path / str(len(found)), "old", ["model.safetensors"])
        calls_left = len(found)
        with monkeypatch.context() as patch:
            for name in ("unlink", "replace", "rename", "rmdir", "fsync"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            try:
                write_model(out, "new", shards)
                found.append("not killed")
            except Killed:
                found.append("mixed" if visible(out) not in (old, new) else "whole")
        if "config.json" in (left := visible(out)):  # so that it loads
            assert left.keys() | {"finetune.json"} in (old.keys(), new.keys())
        recover_output(out)
        assert visible(out) in (old, new)
    assert "mixed" in found


def test_the_next_command_finishes_moving_a_model(finetune, monkeypatch):
    replace = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(
            Path,
            "replace",
            lambda file, to: fail() if to.name == "finetune.json" else replace(file, to),
        )
        failed = finetune()
    assert "the next finetune with this --out moves the rest" in failed.error
    assert "restored" in finetune(out=failed.out).stdout
    assert len(json.loads((failed.out / "finetune.json").read_text())["train_losses"]) == 4


def test_a_second_run_is_refused_while_the_first_writes_its_model(finetune, monkeypatch, tmp_path):
    export, out, second = run.Source.export, tmp_path / "runs" / "out", []

    def export_after_a_second_command(*arguments):
        monkeypatch.setattr(run.Source, "export", export)
        second.append(finetune("--overwrite", steps=1, out=out))
        export(*arguments)

    monkeypatch.setattr(run.Source, "export", export_after_a_second_command)
    assert finetune(steps=1, out=out).weights
    assert f"--out {out} is in use by another finetune" in second[0].error
    assert not list(out.glob(".*"))
    assert finetune("--overwrite", steps=1, out=out).status == 0


def test_a_file_system_without_locks_is_written_to(finetune, monkeypatch):
    def flock(file, how, real=fcntl.flock):
        is_folder = isinstance(file, int) and stat.S_ISDIR(os.fstat(file).st_mode)
        return fail() if is_folder else real(file, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert finetune(steps=1).weights


def test_a_run_that_fails_to_start_leaves_no_folder(finetune, monkeypatch, tmp_path):
    monkeypatch.setattr(run, "TrainingLoop", fail)
    assert "Input/output error" in finetune(out=tmp_path / "runs" / "out").error
    assert not (tmp_path / "runs").exists()


@needs("matplotlib", "tensorboard", "tensorboardX")
def test_the_folder_holds_no_absolute_path_or_host_name(
    finetune, tmp_path, tmp_path_factory, monkeypatch
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(socket, "gethostname", lambda: "alices-desk")
    state = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    (config := tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 1, "offload_optimizer": state}})
    )
    flags = {"deepspeed": config, "cache_dir": tmp_path / "cache", "save_every": 3}
    out = finetune("--charts", **flags).out
    start = out / "checkpoints" / "step-3"
    summary = finetune("--charts", "--overwrite", out=out, resume_from=start, **flags).summary
    assert summary["options"]["deepspeed"] == "ds.json"
    files = [path for path in out.rglob("*") if path.is_file()]
    assert sum("tfevents" in file.name for file in files) == 2
    for secret in (str(tmp_path_factory.getbasetemp()), "alices-desk"):
        assert [f for f in files if secret in f.name or secret.encode() in f.read_bytes()] == []
    logged = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(summary["train_losses"])


@pytest.mark.parametrize(
    "damage", [bytes(64), b"\xff\xfe}\n", b'{"step": "2"}\n', b"[" * 9999 + b"}\n"], ids=len
)
def test_a_damaged_log_loses_only_its_damaged_lines(tmp_path, damage):
    lines = [b'{"step": %d, "loss": 1.5}\n' % step for step in (1, 2, 3, 4)]
    (tmp_path / "metrics.jsonl").write_bytes(before := b"".join([damage + b"\n", *lines, b'{"st']))
    log = metrics.Metrics(tmp_path, 3, set())
    log.close()
    assert "metrics.jsonl had" in log.damage
    assert (tmp_path / "metrics.jsonl").read_bytes() == b"".join(lines[:3])
    assert (tmp_path / "metrics.damaged.jsonl").read_bytes() == before
