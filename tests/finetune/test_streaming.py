"""The command with several micro-batches in one call of the model."""

import gc
import json
import os
import shutil
import warnings
import weakref
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from shardwise.cli import main
from shardwise.finetune.building import build_model
from shardwise.finetune.loop import TrainingLoop
from shardwise.finetune.objective import CrossEntropy

STREAMED = {"micro_batch_size": 1, "forward_batch_size": 4}
WIDTH = 128


@pytest.fixture
def model_of(model_dir, tmp_path):
    """Saves a random model beside the usual tokenizer."""

    def save(model_type, **sizes):
        folder = shutil.copytree(model_dir, tmp_path / f"model-{len(list(tmp_path.iterdir()))}")
        vocabulary = len(AutoTokenizer.from_pretrained(folder))
        config = AutoConfig.for_model(model_type, vocab_size=vocabulary, **sizes)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def calls(monkeypatch):
    """Collects the rows of each call of the model, by whether it is trained on."""
    rows, call = {True: [], False: []}, CrossEntropy.__call__

    def counting(self, batch, log_probs):
        rows[torch.is_grad_enabled()].append(len(batch.inputs))
        return call(self, batch, log_probs)

    monkeypatch.setattr(CrossEntropy, "__call__", counting)
    return rows


def assert_same_losses(summary, expected):
    for key in ("train_losses", "held_out_loss_before", "held_out_loss_after"):
        assert summary[key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.parametrize("packing", ["isolated", "none"])
def test_a_step_and_an_evaluation_call_the_model_once_for_many_rows(finetune, calls, packing):
    streamed = finetune(packing=packing, held_out=0.2, **STREAMED)
    assert len(calls[True]) <= (4 if packing == "isolated" else 8)
    assert max(calls[False]) >= 4
    assert "each runs 4 sequences, 1 at a time" in streamed.stdout
    assert streamed.stderr == ""
    plain = finetune("--no-activation-checkpointing", held_out=0.2)
    assert_same_losses(streamed.summary, plain.summary)


@pytest.mark.filterwarnings("error:shardwise.recompute")
def test_blocks_that_cannot_be_sliced_get_one_micro_batch(finetune, model_of, calls, monkeypatch):
    """BLOOM's position biases have a row for each head of each sequence."""
    flags = {"model": model_of("bloom", hidden_size=32, n_layer=2, n_head=2), "steps": 2}
    weights = []

    def build_once_the_last_is_freed(*arguments):
        assert all(weight() is None for weight in weights)
        model = build_model(*arguments)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    with monkeypatch.context() as watching:
        watching.setattr("shardwise.finetune.loop.build_model", build_once_the_last_is_freed)
        streamed = finetune(params="cpu", **STREAMED, **flags)
    assert streamed.status == 0, streamed.stderr
    assert set(calls[True]) == {1}
    assert "cannot run in micro-batches in this model" in streamed.stdout
    assert streamed.summary["options"]["forward_batch_size"] == 1
    assert_same_losses(streamed.summary, finetune(**flags).summary)


def test_ranks_with_unequal_shares_train_as_one(ranks, finetune, command_line):
    flags = {"batch_size": 5, "steps": 2}
    arguments, out = command_line(stage=3, micro_batch_size=1, forward_batch_size=2, **flags)
    assert ranks(2, command_on_a_rank, arguments) == [0, 0]
    assert_same_losses(json.loads((out / "finetune.json").read_text()), finetune(**flags).summary)


def command_on_a_rank(arguments):
    with patch.dict(os.environ, SHARDWISE_TRACEBACK="1"), warnings.catch_warnings():
        return main(arguments)


@pytest.fixture
def steady_step(finetune, model_of, machine, monkeypatch):
    """Returns the counters and peak of a second step of 8 micro-batches, and the model's size."""
    train = TrainingLoop.train

    def run(layers, **flags):
        found = []

        def measuring(loop, first_step):
            for report in train(loop, first_step):
                loop.optimizer.synchronize()
                found[:] = Counter(machine.counters), machine.peak[0] - before, loop.model
                machine.counters.clear()
                torch.cuda.reset_peak_memory_stats()
                yield report

        monkeypatch.setattr(TrainingLoop, "train", measuring)
        sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 2}
        flags = {
            "device_budget": 0,
            "model": model_of("llama", num_hidden_layers=layers, **sizes),
        } | flags
        flags |= {"batch_size": 8, "forward_batch_size": 8, "micro_batch_size": 1, "held_out": 0}
        gc.collect()
        before = torch.cuda.memory_allocated()
        outcome = finetune(
            "--offload-activations", params="cpu", dtype="bfloat16", steps=2, **flags
        )
        assert outcome.status == 0, outcome.stderr
        counters, peak, model = found
        found.clear()
        return counters, peak, model.num_parameters()

    return run


@pytest.mark.gpu
def test_weights_go_up_twice_and_gradients_come_down_once_in_constant_memory(steady_step):
    (_, shallow_peak, _), (counters, peak, count) = steady_step(3), steady_step(6)
    inputs = 6 * 8 * 16 * WIDTH * 2
    assert counters["up pinned"] - inputs == pytest.approx(4 * count, rel=0.05)
    assert counters["down pinned"] - inputs == pytest.approx(2 * count, rel=0.01)
    assert counters["up pageable"] == counters["down pageable"] == 0
    assert peak < 1.05 * shallow_peak


@pytest.mark.gpu
def test_a_device_budget_keeps_blocks_on_the_gpu(steady_step):
    counters, _, count = steady_step(1, device_budget="2MiB", tier="device")
    block = 16 * WIDTH**2
    assert counters["down pinned"] - 8 * 16 * WIDTH * 2 == pytest.approx(
        2 * (count - block), rel=0.02
    )
