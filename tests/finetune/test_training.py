"""What the command computes, against plain torch and against itself."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from shardwise.finetune.data.held_out import sample_examples
from shardwise.finetune.objective import CrossEntropy, LossAndMetrics


@pytest.fixture(autouse=True)
def loss_in_several_chunks(monkeypatch):
    monkeypatch.setattr("shardwise.streaming.loss.tiles.TILE_VOCABULARY", 64)


def token_stream(folder, documents):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [i for text in documents for i in [*tokenizer.encode(text), tokenizer.eos_token_id]]


def mean_loss(model, stream, seq_len, masked=0):
    """Unpadded windows, one at a time, through the model's own loss."""
    total, labels = 0, torch.tensor([stream])
    labels[0, [0, masked]] = -100
    for start in range(0, len(stream) - 1, seq_len):
        window = slice(start, start + seq_len + 1)
        loss = model(torch.tensor([stream[window]]), labels=labels[:, window]).loss
        total += loss * (labels[0, window][1:] >= 0).sum()
    return total / (labels >= 0).sum()


@pytest.mark.usefixtures("each_device")
def test_matches_a_plain_torch_loop(finetune, model_dir, documents):
    (index,) = sample_examples(len(documents), 0.01)
    head, held_out, tail = (
        token_stream(model_dir, part)
        for part in (documents[:index], [documents[index]], documents[index + 1 :])
    )
    train = head + tail
    assert (len(train) - 1) % 48, "the last sequence should need padding"
    # Every step takes all the data, so the reference need not know the order.
    sequences = math.ceil((len(train) - 1) / 48)
    outcome = finetune(
        steps=5,
        warmup_steps=2,
        seq_len=48,
        batch_size=sequences,
        micro_batch_size=4,
        held_out=0.01,
        weight_decay=0.5,
        max_grad_norm=0.5,
        packing="joined",
    )

    model = AutoModelForCausalLM.from_pretrained(model_dir)
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    others = [p for name, p in model.named_parameters() if "norm" not in name]
    optimizer = torch.optim.AdamW(
        [{"params": others, "weight_decay": 0.5}, {"params": norms, "weight_decay": 0}]
    )
    before = mean_loss(model, held_out, 48).item()
    losses = []
    for factor in (0.5, 1, 1, 0.75, 0.25):
        for group in optimizer.param_groups:
            group["lr"] = 1e-2 * factor
        loss = mean_loss(model, train, 48, masked=len(head))
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    summary = outcome.summary
    assert summary["train_losses"] == pytest.approx(losses, rel=1e-5)
    assert summary["held_out_loss_before"] == pytest.approx(before, rel=1e-5)
    after = mean_loss(model, held_out, 48).item()
    assert summary["held_out_loss_after"] == pytest.approx(after, rel=1e-5)
    saved = AutoModelForCausalLM.from_pretrained(outcome.out)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), atol=5e-4, rtol=0)


def test_zenflow_exports_what_was_waiting_for_its_window(finetune):
    """One step in a window that stays open is, once flushed, one step of AdamW."""
    waiting = "topk_ratio=0,update_interval=50,stagger=false"
    zenflow = finetune(steps=1, optimizer="zenflow", optimizer_args=waiting)
    torch.testing.assert_close(zenflow.weights, finetune(steps=1).weights, atol=1e-6, rtol=0)


@pytest.mark.usefixtures("each_device")
def test_zeroflow_measures_the_slopes_that_forward_mode_computes(finetune, model_dir):
    start = AutoModelForCausalLM.from_pretrained(model_dir).state_dict()
    common = {
        "optimizer": "zeroflow",
        "steps": 2,
        "lr": 1e-3,
        "weight_decay": 0,
        "micro_batch_size": 2,
    }
    runs = [
        finetune(optimizer_args=each, **common) for each in ("zo_eps=2e-4", "method=forward_grad")
    ]
    measured, exact = (
        torch.cat([(weight - start[name]).flatten() for name, weight in run.weights.items()])
        for run in runs
    )
    assert torch.dist(measured, exact) < 0.05 * exact.norm()
    assert runs[0].summary["train_losses"] == pytest.approx(
        runs[1].summary["train_losses"], rel=1e-3
    )


@pytest.mark.usefixtures("each_device")
def test_runs_with_no_options_and_says_what_it_chose(finetune, model_dir, documents):
    outcome = finetune(steps=None, seq_len=None, batch_size=None, lr=None, dtype=None)
    chosen = outcome.summary["options"]
    for name in ("dtype", "tier", "overlap"):
        assert f"{name} {chosen[name]}" in outcome.stdout
    for figure in ("loss", "tokens/s", "left", "state: device", "peak:"):
        assert figure in outcome.stdout
    assert "\x1b" not in outcome.stdout
    assert outcome.stderr == ""
    assert len({file.stat().st_mode for file in outcome.out.iterdir()}) == 1
    assert token_stream(outcome.out, documents) == token_stream(model_dir, documents)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_trains_every_weight_and_lowers_the_held_out_loss(finetune, model_dir, dtype):
    outcome = finetune(steps=12, dtype=dtype)
    assert outcome.summary["held_out_loss_after"] < outcome.summary["held_out_loss_before"] - 1
    start = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype).state_dict()
    for name, weight in outcome.weights.items():
        assert weight.dtype == getattr(torch, dtype)
        assert not torch.equal(weight, start[name]), name


@pytest.mark.parametrize("optimizer", ["adamw", "galore", "zenflow"])
def test_the_size_of_the_state_is_not_worked_out_at_each_step(finetune, monkeypatch, optimizer):
    """That walks every tensor."""
    answers, memory = [], sw.AdamW.memory

    def counted(self):
        answers.append(memory(self))
        return answers[-1]

    monkeypatch.setattr("shardwise.optim.base.Optimizer.memory", counted)
    arguments = "rank=4" if optimizer == "galore" else None
    outcome = finetune(steps=20, optimizer=optimizer, optimizer_args=arguments)
    assert len(answers) < 20
    assert answers[-2:] == [outcome.summary["state_bytes"]] * 2, "before and after training"


@pytest.mark.parametrize("optimizer", ["adamw", "sam"])
def test_an_objectives_metrics_are_averaged_like_its_loss(finetune, monkeypatch, optimizer):
    class WithBits(CrossEntropy):
        def __call__(self, batch, log_probs):
            loss = super().__call__(batch, log_probs).loss
            return LossAndMetrics(loss, {"bits": loss / math.log(2)})

    monkeypatch.setattr("shardwise.finetune.loop.CrossEntropy", WithBits)
    outcome = finetune(steps=2, micro_batch_size=3, held_out=0, optimizer=optimizer)
    lines = map(json.loads, (outcome.out / "metrics.jsonl").read_text().splitlines())
    expected = [loss / math.log(2) for loss in outcome.summary["train_losses"]]
    assert [line["bits"] for line in lines] == pytest.approx(expected, rel=1e-5)


def test_accumulation_equals_one_big_batch(finetune):
    whole, split = (finetune(steps=12, micro_batch_size=size).summary for size in (4, 3))
    assert split["train_losses"] == pytest.approx(whole["train_losses"], rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("max_grad_norm", "switches"),
    [
        (1, "--tier cpu"),
        (1, "--device-budget 64KiB --overlap forward"),
        (1, "--tier cpu --overlap forward --offload-grads --activation-checkpointing"),
        (0, "--tier cpu --overlap backward --activation-checkpointing"),
        (1, "--host-budget 64KiB --overlap forward"),
    ],
)
def test_placement_does_not_change_the_weights(finetune, dtype, max_grad_norm, switches, tmp_path):
    shared = {"dtype": dtype, "max_grad_norm": max_grad_norm}
    shared |= {"micro_batch_size": 2, "forward_batch_size": 2}
    plain = finetune("--tier=device", "--overlap=none", **shared)
    placed = finetune(*switches.split(), offload_dir=tmp_path, **shared)
    assert placed.summary["state_bytes"]["cpu"] > 0 == plain.summary["state_bytes"]["cpu"]
    torch.testing.assert_close(placed.weights, plain.weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    "switches",
    ["--params cpu --overlap backward", "--params disk --tier disk --activation-checkpointing"],
)
@pytest.mark.usefixtures("each_device")
def test_offloaded_parameters_train_alike(finetune, switches, tmp_path):
    shared = {"max_grad_norm": 0, "micro_batch_size": 3}
    placed = finetune(*switches.split(), offload_dir=tmp_path, **shared)
    torch.testing.assert_close(placed.weights, finetune(**shared).weights, atol=1e-5, rtol=0)


def test_the_seed_changes_the_order_but_not_the_held_out_text(finetune):
    first, second = finetune(seed=1).summary, finetune(seed=2).summary
    assert first["train_losses"] != second["train_losses"]
    assert first["held_out_loss_before"] == second["held_out_loss_before"]


def test_evaluation_can_be_turned_off(finetune):
    summary = finetune(held_out=0).summary
    assert summary["held_out_tokens"] == 0
    assert summary["held_out_loss_after"] is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "flags",
    [
        {"lr": 1e30},
        {"lr": 1e30, "max_grad_norm": 0, "overlap": "backward"},
        {"lr": 1e30, "weight_decay": 1e30, "steps": 1, "held_out": 0},
    ],
)
@pytest.mark.usefixtures("each_device")
def test_a_diverged_run_fails_and_writes_only_its_metrics(finetune, flags):
    outcome = finetune(**flags)
    assert "no model was written" in outcome.error
    assert [file.name for file in outcome.out.iterdir()] == ["metrics.jsonl"]
    assert finetune(out=outcome.out).status == 0
