"""Checkpoints and resuming, in one process."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import shardwise as sw


@pytest.fixture
def unfinished(finetune):
    """The folder of a run that saved steps 2 and 4, and never wrote its model."""
    out = finetune(steps=5, save_every=2).out
    for file in out.glob("*.*"):
        file.unlink()
    return out


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "flags",
    [
        {"dtype": "bfloat16", "tier": "cpu", "overlap": "forward"},
        {"stage": 0, "max_grad_norm": 0, "overlap": "backward"},
        {"stage": 2, "dtype": "bfloat16"},
        {"params": "cpu"},
        {"forward_batch_size": 4, "dtype": "bfloat16", "params": "cpu"},
        {"optimizer": "zenflow", "optimizer_args": "update_interval=3", "dtype": "bfloat16"},
        {"optimizer": "galore", "optimizer_args": "rank=4,update_proj_gap=3", "stage": 3},
        {"optimizer": "zeroflow", "lr": 1e-4, "params": "cpu"},
        {"optimizer": "sam", "optimizer_args": "rho=0.1,eps=1e-6", "stage": 0},
        {"optimizer": "looksam", "optimizer_args": "k=3,eps=1e-6", "dtype": "bfloat16"},
        pytest.param({"dtype": "bfloat16", "tier": "cpu"}, marks=pytest.mark.gpu),
        pytest.param({"forward_batch_size": 4, "params": "cpu"}, marks=pytest.mark.gpu),
        pytest.param({"optimizer": "zenflow", "tier": "cpu", "stage": 3}, marks=pytest.mark.gpu),
        pytest.param({"optimizer": "sam"}, marks=[pytest.mark.gpu, pytest.mark.exhaustive]),
    ],
)
def test_a_resumed_run_is_bit_identical(finetune, dropout_model, flags):
    flags = flags | {"model": dropout_model, "micro_batch_size": 3}
    whole = finetune(save_every=2, **flags)
    for step in (2, 4):
        resumed = finetune(resume_from=whole.out / "checkpoints" / f"step-{step}", **flags)
        for key in ("train_losses", "held_out_loss_before", "held_out_loss_after"):
            assert resumed.summary[key] == whole.summary[key]
        torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_a_resumed_run_keeps_the_size_of_its_calls(finetune, dropout_model):
    whole = finetune(model=dropout_model, save_every=2, micro_batch_size=1, forward_batch_size=3)
    resumed = finetune(model=dropout_model, resume_from=whole.out / "checkpoints/step-2")
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_resumes_a_run_that_recorded_fewer_choices(finetune, monkeypatch):
    with monkeypatch.context() as patch:
        older = "stage", "params", "offload_grads", "micro_batch_size"
        patch.setattr("shardwise.finetune.resume._ROUNDING", older)
        whole = finetune(save_every=2, micro_batch_size=3)
    resumed = finetune(resume_from=whole.out / "checkpoints/step-2")
    assert resumed.summary["options"]["micro_batch_size"] == 3
    torch.testing.assert_close(resumed.weights, whole.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("to", ["deepspeed", "torch", "safetensors"])
def test_resumes_its_own_run_from_any_format(finetune, tmp_path, to):
    whole = finetune(save_every=2)
    sw.checkpoint.convert(whole.out / "checkpoints/step-2", tmp_path / "moved", to)
    resumed = finetune("--resume", str(tmp_path / "moved"))
    assert resumed.summary["train_losses"] == whole.summary["train_losses"]
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


def test_takes_over_another_programs_run(finetune, model_dir, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    optimizer = torch.optim.AdamW(model.named_parameters(), betas=(0.8, 0.9))
    for _ in range(3):
        model(tokens := torch.arange(9)[None], labels=tokens).loss.backward()
        optimizer.step()
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, tmp_path / "run.pt")
    sw.checkpoint.convert(tmp_path / "run.pt", out := tmp_path / "out", "deepspeed", world_size=3)
    assert "is at step 3" in finetune("--resume", out=out, steps=3).error
    resumed = finetune("--resume", out=out, steps=4, save_every=1, lr=1e-30, max_grad_norm=1e-30)
    assert len(resumed.summary["train_losses"]) == 1
    sw.checkpoint.convert(out / "checkpoints/step-4", tmp_path / "after.pt", "torch")
    after = torch.load(tmp_path / "after.pt")
    for name, param in model.named_parameters():
        assert torch.equal(after["model"][name], param)
        moment = after["optimizer"]["state"][name]["exp_avg"]
        torch.testing.assert_close(moment, 0.8 * optimizer.state[param]["exp_avg"])


def test_dropout_is_on_and_new_at_every_step(finetune, dropout_model, tmp_path):
    (tmp_path / "one.txt").write_text("The lamp tide gull rope.")
    flags = {"data": tmp_path / "one.txt", "batch_size": 1, "held_out": 0, "lr": 1e-30}
    assert len(set(finetune(model=dropout_model, **flags).summary["train_losses"])) == 4
    assert len(set(finetune(**flags).summary["train_losses"])) == 1


def test_resumes_at_another_stage_tier_and_micro_batch_size(finetune, unfinished):
    (unfinished / "log.txt").write_text("mine")
    resumed = finetune("--resume", out=unfinished, steps=5, stage=3, tier="cpu", micro_batch_size=1)
    assert "step-4, after step 4\n" in resumed.stdout
    torch.testing.assert_close(resumed.weights, finetune(steps=5).weights, atol=1e-5, rtol=0)
    assert "holds a finished model" in finetune("--resume", out=unfinished, steps=5).error


def test_a_changed_schedule_is_followed_and_reported(finetune, unfinished):
    start = unfinished / "checkpoints" / "step-4"
    same, decayed = (finetune(resume_from=start, steps=6, weight_decay=x) for x in (0.01, 5))
    assert "--steps was 5 and is now 6" in same.stdout
    assert same.summary["train_losses"][-1] != decayed.summary["train_losses"][-1]
    assert "past the end of --steps 3" in finetune(resume_from=start, steps=3).error


def test_other_data_is_refused_by_name(finetune, unfinished, data_file, tmp_path):
    other = tmp_path / "other.jsonl"
    other.write_text(data_file.read_text().replace("fog", "oil", 1))
    changes = {"data": other, "batch_size": 2, "seq_len": 8, "held_out": 0.3, "seed": 1}
    changes |= {"optimizer": "zenflow", "optimizer_args": "eps=1e-6"}
    for name, value in changes.items():
        outcome = finetune("--resume", out=unfinished, **{name: value})
        assert f"step-4: --{name.replace('_', '-')} was" in outcome.error
        assert outcome.stdout == ""
    moved = shutil.copy(data_file, tmp_path / "moved.jsonl")
    assert finetune("--resume", out=unfinished, data=moved).status == 0


def test_nothing_to_resume_from(finetune, tmp_path):
    assert "no finished checkpoint" in finetune("--resume").error
    assert "only one" in finetune("--resume", resume_from=tmp_path).error
    sw.save(tmp_path / "foreign", torch.nn.Linear(1, 1))
    assert "has no optimizer state" in finetune(resume_from=tmp_path / "foreign").error


def test_an_unfinished_checkpoint_is_ignored_and_tidied(finetune, unfinished):
    for name in ("manifest.json", ".metadata"):
        file = unfinished / "checkpoints" / "step-4" / name
        file.rename(file.with_name(name + ".next"))
    resumed = finetune("--resume", out=unfinished)
    assert "after step 2" in resumed.stdout
    assert (resumed.status, resumed.checkpoints) == (0, [2])


@pytest.mark.parametrize("damage", ["flipped", "truncated", "no manifest"])
def test_a_damaged_checkpoint_is_an_error(finetune, unfinished, damage):
    folder = unfinished / "checkpoints" / "step-4"
    (file,) = folder.glob("*.distcp")
    data = bytearray(file.read_bytes())
    if damage == "no manifest":
        (folder / "manifest.json").unlink()
    else:
        data[len(data) // 2] ^= 1
        file.write_bytes(data[:100] if damage == "truncated" else data)
    before = contents(unfinished)
    assert str(folder) in finetune("--resume", out=unfinished).error
    assert contents(unfinished) == before


def test_two_runs_never_share_a_folder_of_checkpoints(finetune, unfinished):
    before = contents(unfinished)
    for switches in ([], ["--overwrite"], [f"--resume-from={unfinished}/checkpoints/step-2"]):
        assert "has checkpoints up to step-4" in finetune(*switches, out=unfinished).error
    assert contents(unfinished) == before


def test_keep_deletes_only_its_own_older_checkpoints(finetune, unfinished, tmp_path):
    home = unfinished / "checkpoints"
    shutil.copytree(home / "step-2", home / "step-2-best")
    (home / "step-1").symlink_to(shutil.copytree(home / "step-2", tmp_path / "linked"))
    (home / "step-3").mkdir()
    (home / "step-3" / "manifest.json").write_text("{}")
    mine = contents(home / "step-2-best") | contents(home / "step-3") | contents(home / "step-1")
    (home / "step-2" / "notes.txt").write_text("mine")

    assert finetune("--resume", out=unfinished, steps=11, save_every=1, keep=2).status == 0
    assert {path.name[5:] for path in home.iterdir()} == {"1", "2", "2-best", "3", "10", "11"}
    assert [path.name for path in (home / "step-2").iterdir()] == ["notes.txt"]
    assert all(path.read_bytes() == data for path, data in mine.items())


@pytest.mark.filterwarnings("ignore")
def test_a_failed_or_diverged_save_costs_no_older_checkpoint(finetune, unfinished):
    flags = {"out": unfinished, "steps": 6, "save_every": 1, "keep": 1}
    before = contents(unfinished)
    assert "a value of" in finetune("--resume", lr=1e30, weight_decay=1e30, **flags).error
    (unfinished / "checkpoints" / "step-5").write_text("in the way")
    assert "cannot save" in finetune("--resume", **flags).error
    assert before.items() <= contents(unfinished).items()
