"""`--dtype float16`, and DeepSpeed's fp16 configs."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

GPU, EXHAUSTIVE = pytest.mark.gpu, pytest.mark.exhaustive


def logged(outcome, name):
    assert outcome.status == 0, outcome.stderr
    lines = map(json.loads, (outcome.out / "metrics.jsonl").read_text().splitlines())
    return [line.get(name) for line in lines if "loss" in line]


@pytest.fixture
def fp16_config(tmp_path):
    def write(**keys):
        (file := tmp_path / "ds.json").write_text(json.dumps({"fp16": {"enabled": True, **keys}}))
        return {"deepspeed": file, "dtype": None}

    return write


@pytest.mark.parametrize(
    "flags",
    [
        {"max_grad_norm": 0},
        {"forward_batch_size": 4, "micro_batch_size": 1, "params": "cpu"},
        pytest.param({"max_grad_norm": 0, "tier": "cpu"}, marks=GPU),
        pytest.param({"forward_batch_size": 4, "micro_batch_size": 1, "params": "cpu"}, marks=GPU),
    ],
    ids=str,
)
def test_the_run_is_float32s_to_rounding(finetune, flags):
    half, full = finetune(dtype="float16", lr=1e-3, **flags), finetune(lr=1e-3)
    assert logged(half, "loss_scale") == [2**16] * 4
    assert logged(half, "loss") == pytest.approx(logged(full, "loss"), rel=2e-3)
    assert logged(half, "grad_norm") == pytest.approx(logged(full, "grad_norm"), rel=2e-2)
    assert {weight.dtype for weight in half.weights.values()} == {torch.float16}


@pytest.mark.filterwarnings("error:the gradient norm")
@pytest.mark.parametrize(
    "flags",
    [
        {},
        pytest.param({"tier": "cpu", "overlap": "forward"}, marks=GPU),
        *(
            pytest.param(flags, marks=[EXHAUSTIVE, *more])
            for more in ([], [GPU])
            for flags in (
                {"optimizer": "zenflow", "stage": 2, "tier": "cpu"},
                {"optimizer": "apollo", "optimizer_args": "rank=4", "stage": 1},
                {"optimizer": "sam", "stage": 0},
                {"optimizer": "apollo-mini", "params": "cpu"},
                {"optimizer": "galore", "optimizer_args": "rank=4", "stage": 3},
                {"params": "disk", "tier": "disk", "precision": "compact", "forward_batch_size": 4},
            )
        ),
    ],
    ids=str,
)
def test_a_run_with_overflows_resumes_bit_identically(finetune, fp16_config, tmp_path, flags):
    config = fp16_config(initial_scale_power=19, loss_scale_window=1)
    flags = config | flags | {"steps": 9, "micro_batch_size": 2, "offload_dir": tmp_path / "swap"}
    whole = finetune(save_every=3, **flags)
    scales = logged(whole, "loss_scale")
    assert scales[0] < 2**19
    assert None not in logged(whole, "grad_norm")
    resumed = finetune(resume_from=whole.out / "checkpoints" / "step-6", **flags)
    assert logged(resumed, "loss_scale") == scales[6:]
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["adamw", "sam"])
def test_an_overflow_loses_no_batch(finetune, fp16_config, optimizer):
    flags = {"optimizer": optimizer, "lr": 1e-3}
    half, full = finetune(**fp16_config(initial_scale_power=24), **flags), finetune(**flags)
    assert logged(half, "loss_scale")[0] < 2**20
    assert logged(half, "loss") == pytest.approx(logged(full, "loss"), rel=1e-3)
    assert logged(half, "grad_norm") == pytest.approx(logged(full, "grad_norm"), rel=2e-2)


def test_a_fixed_scale_skips_the_steps_that_overflow(finetune, fp16_config):
    run = finetune(**fp16_config(loss_scale=2**17), steps=8)
    assert 0 < (skipped := logged(run, "grad_norm").count(None)) < 8
    assert f"skipped   {skipped} of 8 steps" in run.stdout


def test_zeroflow_has_no_gradients_to_scale(finetune):
    outcome = finetune(dtype="float16", optimizer="zeroflow", lr=1e-4, steps=1)
    assert logged(outcome, "loss_scale") == [None]


def test_a_run_that_cannot_learn_ends_with_the_cause(finetune, fp16_config, model_dir, tmp_path):
    least = finetune(**fp16_config(initial_scale_power=31, min_loss_scale=2**30))
    assert "overflow even at the least loss scale" in least.error
    short = finetune(**fp16_config(loss_scale=2**31), steps=2)
    assert "every step's float16 gradients overflowed" in short.error
    assert not list(short.out.glob("*.safetensors"))
    backward = finetune(dtype="float16", overlap="backward", max_grad_norm=0)
    assert "cannot take --dtype float16" in backward.error

    model = AutoModelForCausalLM.from_pretrained(model_dir)
    model.model.layers[0].mlp.down_proj.weight.data *= 1e9
    model.save_pretrained(large := shutil.copytree(model_dir, tmp_path / "large"))
    assert "pass another --dtype" in finetune(model=large, dtype="float16").error


@GPU
def test_a_gpu_without_bfloat16_defaults_to_float32(finetune, monkeypatch):
    monkeypatch.setattr("shardwise.plan.machine.multiplies_bfloat16", lambda _: False)
    outcome = finetune(dtype=None, steps=1)
    assert outcome.summary["options"]["dtype"] == "float32"
    assert "faster with --dtype float16" in outcome.stdout
