"""The command on a CUDA device. The tests that use `each_device` run there too."""

import json
import math
import os
import warnings
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import simulated_gpu
from shardwise.cli import main
from support.processes import finish, start_python
from support.training import assert_close, assert_identical

pytestmark = pytest.mark.gpu

OPTIMIZERS = {
    "adamw": {},
    "zenflow": {"optimizer_args": "update_interval=2"},
    "apollo": {"optimizer_args": "rank=4"},
    "galore": {"optimizer_args": "rank=4"},
    "zeroflow": {"optimizer_args": "zo_eps=1e-2", "lr": 1e-3},
    "sam": {},
    "muon": {"optimizer_args": "ns_steps=1"},
}
RESIDENT = {"tier": "device", "overlap": "none"}

WATCHED_COMMAND = """
    import json, sys, warnings
    import torch
    import simulated_gpu
    from shardwise.cli import main
    from shardwise.kernels.gpu.exact import adamw_kernel

    warnings.simplefilter("error", RuntimeWarning)  # which is how a fallback announces itself
    updated, launch = [], adamw_kernel.run

    def counting(weight, *arguments, **keywords):
        updated.append(weight.numel() if weight.is_cuda else 0)
        return launch(weight, *arguments, **keywords)

    adamw_kernel.run = counting
    assert main(sys.argv[1:]) == 0
    counters = simulated_gpu.machine.counters if simulated_gpu.is_installed else None
    print(json.dumps([sum(updated), counters]))
"""


@pytest.fixture
def after_each_step(monkeypatch):
    """Takes a function, which then gets each step's report in place of the display."""
    return lambda function: monkeypatch.setattr(
        "shardwise.cli.display._PlainLines.step", staticmethod(function)
    )


def movement(weights, model_dir):
    start = load_file(model_dir / "model.safetensors")
    return {"": torch.cat([(weights[name] - start[name]).flatten() for name in start])}


@pytest.mark.parametrize("kernels", ["interpret", "compile"])
def test_state_streams_from_pinned_memory_through_the_triton_kernel(
    request, finetune, command_line, kernels
):
    """Simulated, the resident run has the plain torch kernel's values, and this one Triton's."""
    if kernels == "compile":
        request.getfixturevalue("machine")  # A real GPU compiles in either case.
    steps = 3
    # The planner may split the batch another way for each tier, which rounds differently.
    flags = {"steps": steps, "dtype": "bfloat16", "micro_batch_size": 2, "forward_batch_size": 2}
    arguments, out = command_line(tier="cpu", **flags)
    settings = simulated_gpu.child_settings(kernels=kernels)
    status, output, errors = finish(start_python(WATCHED_COMMAND, *arguments, **settings), 280)
    assert status == 0, errors

    trained = AutoModelForCausalLM.from_pretrained(out)
    resident = finetune(**RESIDENT, **flags)
    assert_identical(
        trained.state_dict(), AutoModelForCausalLM.from_pretrained(resident.out).state_dict()
    )
    summary, count = json.loads((out / "finetune.json").read_text()), trained.num_parameters()
    assert summary["held_out_loss_after"] < summary["held_out_loss_before"]
    assert summary["state_bytes"] == {"device": 0, "cpu": 10 * count, "disk": 0}
    assert summary["options"]["overlap"] == "forward"

    updated, counters = json.loads(output.splitlines()[-1])
    assert updated == steps * count
    if counters is not None:
        assert counters["down pinned"] == pytest.approx(steps * 10 * count, rel=0.01)
        assert counters["up pinned"] == pytest.approx(steps * 10 * count, rel=0.05)  # and batches
        assert ("compilations" in counters) == (kernels == "compile")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_trains_as_on_the_cpu_wherever_its_state_is_stored(
    finetune, model_dir, tmp_path, optimizer
):
    flags = {"optimizer": optimizer, "steps": 3, **OPTIMIZERS[optimizer]}
    with patch("torch.cuda.is_available", lambda: False):
        on_cpu = finetune(**flags)
    resident = finetune(**RESIDENT, **flags)
    assert ["gpu" in run.summary["peak_bytes"] for run in (on_cpu, resident)] == [False, True]
    assert resident.summary["train_losses"] == pytest.approx(
        on_cpu.summary["train_losses"], rel=1e-4
    )
    assert_close(movement(resident.weights, model_dir), movement(on_cpu.weights, model_dir), 1e-2)
    placed = finetune(host_budget="8KiB", offload_dir=tmp_path, overlap="forward", **flags)
    if optimizer != "zeroflow":  # which has no state
        assert min(placed.summary["state_bytes"][tier] for tier in ("cpu", "disk")) > 0
    assert_identical(placed.weights, resident.weights)


@pytest.mark.parametrize(
    ("max_grad_norm", "switches"),
    [
        (1, "--tier cpu --overlap forward --offload-grads --offload-activations"),
        (0, "--device-budget 64KiB --overlap backward"),
    ],
)
def test_placement_does_not_change_the_weights(finetune, max_grad_norm, switches):
    flags = {"steps": 3, "dtype": "bfloat16", "max_grad_norm": max_grad_norm}
    flags |= {"micro_batch_size": 2, "forward_batch_size": 2}
    placed = finetune(*switches.split(), **flags)
    assert placed.summary["state_bytes"]["cpu"] > 0
    assert_identical(placed.weights, finetune(**RESIDENT, **flags).weights)


def test_compact_state_is_one_run_on_every_tier(finetune, model_dir, tmp_path):
    flags = {"steps": 3, "precision": "compact", "dtype": "bfloat16", "max_grad_norm": 0}
    resident = finetune(**RESIDENT, **flags)
    for tier, overlap in (("cpu", "backward"), ("disk", "none")):
        placed = finetune(tier=tier, overlap=overlap, offload_dir=tmp_path, **flags)
        assert placed.summary["state_bytes"][tier] > 0
        assert_identical(placed.weights, resident.weights)
    exact = finetune(**RESIDENT, **flags | {"precision": "exact"})
    assert resident.summary["train_losses"] == pytest.approx(
        exact.summary["train_losses"], rel=1e-2
    )


@pytest.mark.parametrize(
    "switches",
    [
        "--tier device --overlap none",
        "--tier device --overlap none --max-grad-norm 0",
        "--tier cpu --overlap forward",
        "--tier cpu --overlap backward --max-grad-norm 0",
    ],
)
def test_a_steady_step_waits_once_and_not_for_its_update(
    finetune, machine, after_each_step, monkeypatch, switches
):
    """That is for the gradient norm, or else the loss. Each forward also reads its packing."""
    monkeypatch.setattr(machine, "lag", math.inf)  # No work finishes unless it is waited for.
    steps = []

    def take_counts(_):
        is_updating = not torch.cuda.current_stream().record_event().query()
        steps.append((machine.counters.copy(), +machine.sync_places, is_updating))
        machine.counters.clear()
        machine.sync_places.clear()

    after_each_step(take_counts)
    assert finetune(*switches.split(), micro_batch_size=2, dtype="bfloat16").status == 0
    assert len(steps) == 4
    for counters, places, is_updating in steps[1:]:
        for_masks = ("transformers/", "attention/")
        own = [n for place, n in places.items() if not place.startswith(for_masks)]
        assert (own, counters["up pageable"]) == ([1], 0), places
        assert counters["syncs"] <= 1 + 2 * 2, places
        assert is_updating or "--tier cpu" in switches


def test_running_out_of_memory_is_one_line_with_remedies(
    finetune, machine, after_each_step, monkeypatch
):
    after_each_step(lambda _: monkeypatch.setattr(machine, "capacity", machine.allocated[0]))
    outcome = finetune(tier="cpu")
    assert "the GPU ran out of memory: lower --micro-batch-size" in outcome.error
    assert [file.name for file in outcome.out.iterdir()] == ["metrics.jsonl"]


def test_two_gpus_under_torchrun_train_as_one_and_resume_on_one(torchrun, finetune, model_dir):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    flags = {"batch_size": 3, "micro_batch_size": 1, "steps": 3, "sample_tokens": 2}
    launch = torchrun(2, stage=3, tier="cpu", overlap="forward", save_every=2, **flags)
    alone, both = finetune(**flags), launch.finish()
    assert both.summary["machine"]["ranks"] == 2
    assert "gpu" in both.summary["peak_bytes"]
    assert both.summary["sample_after"] == alone.summary["sample_after"]
    resumed = finetune(resume_from=both.out / "checkpoints/step-2", **flags)
    for outcome in (both, resumed):
        for key in ("train_losses", "held_out_loss_after"):
            assert outcome.summary[key] == pytest.approx(alone.summary[key], rel=1e-5)
        assert_close(movement(outcome.weights, model_dir), movement(alone.weights, model_dir), 1e-3)


def command_on_a_rank(arguments):
    with patch.dict(os.environ, SHARDWISE_TRACEBACK="1"), warnings.catch_warnings():
        return main(arguments)


@pytest.mark.parametrize(
    "switches",
    [
        "--stage 0 --tier cpu --overlap backward",
        "--stage 1 --tier cpu --overlap forward --offload-grads",
        pytest.param("--stage 2 --tier device", marks=pytest.mark.exhaustive),
        pytest.param("--params cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_each_stage_on_two_gpus_trains_as_one(
    gpu_ranks, finetune, command_line, model_dir, switches
):
    flags = {"steps": 2, "micro_batch_size": 1, "max_grad_norm": int("backward" not in switches)}
    arguments, out = command_line(*switches.split(), **flags)
    assert gpu_ranks(2, command_on_a_rank, arguments) == [0, 0]
    assert json.loads((out / "finetune.json").read_text())["machine"]["ranks"] == 2
    both, alone = load_file(out / "model.safetensors"), finetune(**flags).weights
    assert_close(movement(both, model_dir), movement(alone, model_dir), 1e-3)
