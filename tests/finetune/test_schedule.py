"""How long a run trains, at what learning rates, and the advice that it gives about them."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from shardwise.finetune.lr import choose_schedule
from shardwise.finetune.options import Options


def logged_rates(outcome):
    assert outcome.status == 0, outcome.stderr
    lines = map(json.loads, (outcome.out / "metrics.jsonl").read_text().splitlines())
    return [line["lr"] for line in lines if "lr" in line]


@pytest.mark.parametrize(
    ("epochs", "rows", "batch_size", "steps"),
    [(None, 17, 8, 3), (3, 17, 8, 7), (0.5, 64, 8, 4), (0.28, 25, 1, 7), (1e-9, 8, 8, 1)],
)
def test_epochs_round_up_to_whole_steps(epochs, rows, batch_size, steps):
    options = Options("model", (), Path(), epochs=epochs, batch_size=batch_size)
    assert choose_schedule(options, rows).steps == steps


def test_epochs_on_the_command_line_override_steps_in_a_file(finetune, tmp_path):
    (config := tmp_path / "job.yaml").write_text("steps: 1\nlr_schedule: constant\n")
    run = finetune(config=config, steps=None, epochs=1.5, batch_size=16)
    rows = -(-run.summary["train_tokens"] // 16)
    assert logged_rates(run) == [1e-2] * -(-3 * rows // 32)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"epochs": 2}, "only one of --steps and --epochs"),
        ({"steps": None, "epochs": 0}, "--epochs must be a positive number"),
        ({"steps": None, "epochs": "nan"}, "--epochs must be a positive number"),
        ({"lr_schedule": "constant", "warmup_steps": 2}, "constant_with_warmup"),
    ],
)
def test_refuses(finetune, flags, cause):
    assert cause in finetune(**flags).error


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cosine_schedule_with_warmup", (2, 6)),
        ("linear_schedule_with_warmup", (2, 6)),
        ("constant_schedule", ()),
        ("constant_schedule_with_warmup", (2,)),
        ("inverse_sqrt_schedule", (2,)),
    ],
)
def test_a_named_schedule_equals_transformers(finetune, name, arguments):
    optimizer = torch.optim.SGD([torch.zeros(())], lr=1e-2)
    scheduler, expected = getattr(transformers, f"get_{name}")(optimizer, *arguments), []
    for _ in range(6):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    flag = name.replace("_schedule", "") if "constant" in name else name.partition("_schedule")[0]
    run = finetune(lr_schedule=flag, steps=6, warmup_steps=2 if arguments else None, held_out=0)
    assert logged_rates(run) == expected


def test_flags_override_the_length_and_curve_of_a_deepspeed_config(finetune, tmp_path):
    curve = {"total_num_steps": 100, "warmup_num_steps": 2, "warmup_max_lr": 1e-2}
    config = tmp_path / "ds_config.json"
    config.write_text(json.dumps({"scheduler": {"type": "WarmupDecayLR", "params": curve}}))
    flags = {"steps": None, "epochs": 0.25, "lr_schedule": "constant_with_warmup"}
    run = finetune(deepspeed=config, **flags)
    assert "overruled by --epochs, --lr-schedule" in run.stdout
    steps = -(-run.summary["train_tokens"] // (16 * 4 * 4))
    assert logged_rates(run) == [0, 5e-3] + [1e-2] * (steps - 2)
    assert logged_rates(finetune(deepspeed=config, lr_schedule="constant")) == [1e-2] * 4


def test_a_resumed_run_names_a_changed_schedule(finetune):
    first = finetune(save_every=2, lr_schedule="linear")
    resumed = finetune(resume_from=first.out / "checkpoints/step-2")
    assert "--lr-schedule was linear and is now the default" in resumed.stdout


def warnings_of(outcome):
    assert outcome.status == 0, outcome.stderr
    return " ".join(line for line in outcome.stdout.splitlines() if line.startswith("warning"))


def test_a_default_run_of_few_steps_says_what_to_pass(finetune, tmp_path):
    records = (json.dumps({"prompt": f"{n}", "completion": " fog"}) for n in range(48))
    (data := tmp_path / "short.jsonl").write_text("\n".join(records))
    flags = {"data": data, "steps": None, "seq_len": 32, "held_out": 0}
    run = finetune(**flags)
    assert f"only {len(run.summary['train_losses'])} steps" in warnings_of(run)
    assert "--epochs 3" in warnings_of(run)
    assert "--packing none for up to 12 steps" in warnings_of(run)
    assert len(finetune(packing="none", **flags).summary["train_losses"]) == 12
    assert "too few to learn much: pass more --epochs" in warnings_of(finetune(epochs=3, **flags))
    assert not warnings_of(finetune(**flags | {"steps": 1}))


@pytest.mark.parametrize(
    ("optimizer", "lr", "advised"),
    [("apollo", None, True), ("galore", 1e-5, True), ("galore", 1e-4, False)],
)
def test_a_low_rank_optimizer_at_adamws_rate_is_told_its_own(finetune, optimizer, lr, advised):
    run = finetune(optimizer=optimizer, optimizer_args="rank=4", lr=lr, steps=1, held_out=0)
    assert ("try --lr 0.0003" in warnings_of(run)) == advised


def test_the_rate_is_advised_for_dpo_and_for_a_deepspeed_config(finetune, tmp_path):
    flags = {"optimizer": "apollo", "optimizer_args": "rank=4", "lr": None, "steps": 1}
    (pairs := tmp_path / "pairs.jsonl").write_text(
        (json.dumps({"prompt": "The", "chosen": " fog", "rejected": " oil"}) + "\n") * 4
    )
    dpo = finetune(objective="dpo", data=pairs, held_out=0, **flags)
    assert "1e-06: try --lr 1.5e-05" in warnings_of(dpo)
    config = tmp_path / "ds_config.json"
    config.write_text(json.dumps({"optimizer": {"type": "AdamW", "params": {"lr": 5e-5}}}))
    assert "5e-05: try --lr 0.0003" in warnings_of(finetune(deepspeed=config, **flags))
