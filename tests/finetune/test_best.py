"""`--keep-best`: the output is the model with the lowest held-out loss."""

import json
import os
import shlex
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import shardwise as sw
from shardwise.cli import main
from shardwise.finetune import run as run_module
from shardwise.finetune.loop import TrainingLoop
from shardwise.finetune.lr import Schedule

# At a constant rate, a shorter run takes the same steps as the start of a longer one.
FLAGS = {"steps": 8, "lr": 3e-2, "lr_schedule": "constant", "eval_every": 1}


@pytest.fixture
def flags(tmp_path):
    """Training on one answer first helps, and then harms, another that starts in the same way."""
    files = {"data": " tide lamp rope", "eval_data": " tide FOG"}
    for name, answer in files.items():
        line = json.dumps({"prompt": "The", "completion": answer}) + "\n"
        (tmp_path / f"{name}.jsonl").write_text(line * (16 if name == "data" else 2))
    return FLAGS | {name: tmp_path / f"{name}.jsonl" for name in files}


def losses(run):
    lines = map(json.loads, (run.out / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["held_out_loss"] for line in lines if "held_out_loss" in line}


def best_step(run):
    step = min((by_step := losses(run)), key=by_step.get)
    assert 1 < step < FLAGS["steps"] - 1, by_step
    return step


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)


class Killed(BaseException):
    pass


def kill_after(finetune, step, **flags):
    """Run until just after a step's evaluation and saves, and stop with no chance to save more."""

    def die(self, is_time_to_save=None):
        if is_time_to_save is not None and self._history.step == step:
            raise Killed

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):  # noqa: PT012
        patch.setattr(run_module._Run, "_stop_if_asked", die)
        finetune("--keep-best", **flags)


@pytest.mark.parametrize(
    "placement",
    [
        {},
        {"dtype": "bfloat16", "tier": "cpu", "overlap": "forward", "stage": 0},
        {"params": "cpu", "sample_tokens": 2},
        pytest.param({"params": "cpu", "dtype": "bfloat16"}, marks=pytest.mark.gpu),
    ],
)
def test_the_output_is_the_best_steps_model(finetune, flags, placement):
    run = finetune("--keep-best", **flags | placement)
    step = best_step(run)
    shorter = finetune(**flags | placement | {"steps": step})
    assert_same(run.weights, shorter.weights)
    assert run.summary["best_step"] == step
    for key in ("held_out_loss_after", "sample_after"):
        assert run.summary[key] == shorter.summary[key]
    assert not (run.out / "checkpoints").exists()


def test_zenflows_best_model_is_the_one_that_was_evaluated(finetune, flags):
    run = finetune("--keep-best", optimizer="zenflow", optimizer_args="update_interval=3", **flags)
    again = finetune(model=run.out, **flags | {"steps": 1})
    assert again.summary["held_out_loss_before"] == pytest.approx(losses(run)[best_step(run)])


@pytest.mark.exhaustive
def test_on_two_ranks(finetune, torchrun, flags):
    run = torchrun(2, "--keep-best", stage=3, **flags).finish()
    again = finetune(model=run.out, **flags | {"steps": 1})
    assert again.summary["held_out_loss_before"] == pytest.approx(losses(run)[best_step(run)], 1e-5)


def test_the_last_step_may_be_the_best(finetune):
    run = finetune("--keep-best")
    assert (run.summary["best_step"], list(losses(run))) == (4, [0, 1, 2, 3, 4])
    assert_same(run.weights, finetune().weights)


def test_it_survives_keep_a_kill_and_a_resume(finetune, flags, tmp_path):
    whole = finetune("--keep-best", **flags)
    flags |= {"out": (out := tmp_path / "killed"), "save_every": 1, "keep": 1}
    kill_after(finetune, 7, **flags)
    assert sorted(path.name for path in out.glob("checkpoints/*")) == ["best", "step-7"]
    sw.checkpoint.convert(out / "checkpoints/best", tmp_path / "converted", "hf")
    assert_same(load_file(tmp_path / "converted/model.safetensors"), whole.weights)

    elsewhere = {"out": tmp_path / "moved", "resume_from": out / "checkpoints/step-7"}
    assert_same(finetune("--keep-best", **flags | elsewhere).weights, whole.weights)
    assert_same(finetune("--keep-best", "--resume", **flags).weights, whole.weights)
    longer = finetune("--keep-best", "--resume", "--overwrite", **flags | {"steps": 9})
    assert_same(longer.weights, whole.weights)


def test_a_branch_does_not_take_a_later_model_of_its_origin(finetune, flags):
    origin = finetune("--keep-best", save_every=1, **flags)
    flags |= {"resume_from": origin.out / "checkpoints/step-1", "lr": 1e-6}
    branch = finetune("--keep-best", **flags)
    assert "step 1 was the best so far" in branch.stdout
    assert branch.summary["held_out_loss_after"] > losses(origin)[best_step(origin)]


def test_a_signal_during_the_best_evaluation_does_not_lose_it(finetune, flags, monkeypatch):
    whole = finetune("--keep-best", **flags)
    evaluate, calls = TrainingLoop.evaluate, iter(range(100))

    def interrupted(self, **keywords):
        if next(calls) == best_step(whole):
            os.kill(os.getpid(), signal.SIGTERM)
            while True:  # until the signal is noticed
                keywords["after_batch"]()
        return evaluate(self, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "evaluate", interrupted)
        stopped = finetune("--keep-best", **flags)
    assert stopped.checkpoints == [best_step(whole)]
    resumed = finetune("--keep-best", "--resume", out=stopped.out, **flags)
    assert_same(resumed.weights, whole.weights)
    assert losses(resumed) == losses(whole)


def test_a_new_run_neither_deletes_nor_takes_an_earlier_best(finetune, flags, tmp_path):
    flags["out"] = tmp_path / "killed"
    kill_after(finetune, 7, **flags)
    assert "is the best model of an earlier run" in finetune(**flags).error
    run = finetune("--keep-best", "--overwrite", **flags | {"steps": 1})
    assert run.summary["best_step"] == 1


def test_a_damaged_best_model_does_not_lose_the_last(finetune, flags, tmp_path):
    flags |= {"out": (out := tmp_path / "killed"), "save_every": 7}
    kill_after(finetune, 7, **flags)
    last = finetune("--resume", **flags | {"out": shutil.copytree(out, tmp_path / "copy")})
    assert "--keep-best was on and is now off" in last.stdout
    (file,) = out.glob("checkpoints/best/*.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    run = finetune("--keep-best", "--resume", **flags)
    assert "the last step's model is written" in run.stdout
    assert_same(run.weights, last.weights)


def test_a_run_that_diverges_says_how_to_get_the_best_model(finetune, flags, monkeypatch, tmp_path):
    expected = finetune(**flags | {"steps": 1}).weights
    monkeypatch.setattr(Schedule, "lr", lambda _, step: 1e38 if step else FLAGS["lr"])
    run = finetune("--keep-best", **flags)
    assert "no model was written" in run.error
    command = run.stdout.partition("run shardwise ")[2].splitlines()[0]
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(command)) == 0
    assert_same(load_file("MODEL/model.safetensors"), expected)


def test_needs_held_out_data(finetune):
    assert "--keep-best needs held-out data" in finetune("--keep-best", held_out=0).error
