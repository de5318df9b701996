"""The defaults, for machines described by their numbers."""

from pathlib import Path

import pytest

from shardwise.finetune.machine import Machine
from shardwise.finetune.options import Dtype, Options, Overlap, Tier
from shardwise.finetune.placement import (
    Footprint,
    Placement,
    choose_dtype,
    choose_placement,
    choose_stage,
    require_gpu_memory,
    resident_bytes,
)

GB = 10**9
THREE_BILLION = Footprint(
    weights=6 * GB,
    gradients=6 * GB,
    state=30 * GB,
    activations=6_000_000,
    checkpointed_activations=800_000,
    gathered=GB,
)


def options(**flags):
    return Options("model", Path("data"), Path("out"), **flags)


def machine(gigabytes, has_gpu=True, fast_bfloat16=True, ranks=1):
    return Machine("test", has_gpu, gigabytes * GB, fast_bfloat16, ranks)


def place(gigabytes, has_gpu=True, **flags):
    return choose_placement(machine(gigabytes, has_gpu), THREE_BILLION, 1024, options(**flags))


def test_bfloat16_only_where_it_is_fast_or_asked_for():
    slow = machine(8, has_gpu=False, fast_bfloat16=False)
    assert choose_dtype(machine(8), options()) is Dtype.BFLOAT16
    assert choose_dtype(slow, options()) is Dtype.FLOAT32
    assert choose_dtype(slow, options(dtype=Dtype.BFLOAT16)) is Dtype.BFLOAT16


def test_a_large_gpu_keeps_everything():
    assert place(140) == Placement(Tier.DEVICE, 0, Overlap.NONE, False, 8, False)


def test_activations_go_before_state():
    assert place(80) == Placement(Tier.DEVICE, 0, Overlap.NONE, False, 8, True)


def test_state_that_partly_fits_gets_a_budget_and_overlap():
    placement = place(40)
    assert (placement.tier, placement.overlap) == (Tier.CPU, Overlap.FORWARD)
    assert 10 * GB < placement.device_budget < 20 * GB
    assert place(40, max_grad_norm=0).overlap is Overlap.BACKWARD


def test_the_micro_batch_shrinks_before_gradients_leave():
    assert (place(17).micro_batch_size, place(17).offload_grads) == (2, False)
    assert place(12).offload_grads


@pytest.mark.parametrize("gigabytes", range(9, 150, 10))
def test_the_defaults_fit_the_gpu(gigabytes):
    placement = place(gigabytes)
    on_device, on_host = resident_bytes(THREE_BILLION, placement)
    per_token = 800_000 if placement.activation_checkpointing else 6_000_000
    assert on_device + placement.micro_batch_size * 1024 * per_token < gigabytes * GB
    assert on_device + on_host == 42 * GB


def test_a_cpu_has_nowhere_to_offload_to():
    assert place(100, has_gpu=False) == Placement(Tier.DEVICE, 0, Overlap.NONE, False, 1, False)
    assert place(45, has_gpu=False) == Placement(Tier.DEVICE, 0, Overlap.NONE, False, 1, True)


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "given", "stage"),
    [(24, 1, None, None), (24, 1, 2, 2), (80, 8, None, 0), (40, 8, None, 1), (24, 8, None, 3)],
)
def test_the_stage_rises_as_memory_shrinks(gigabytes, ranks, given, stage):
    gpus = machine(gigabytes, ranks=ranks)
    assert choose_stage(gpus, THREE_BILLION, 1024, options(stage=given)) == stage


def test_a_rank_is_sized_for_its_share_of_the_model_and_the_batch():
    shares = [THREE_BILLION.on_one_rank(stage, ranks=3) for stage in range(4)]
    sizes = [(own.weights / GB, own.gradients / GB, own.state / GB) for own in shares]
    assert sizes == [(6, 6, 30), (6, 6, 10), (8, 2, 10), (2, 2, 10)]
    placement = choose_placement(machine(24, ranks=3), shares[3], 1024, options())
    assert placement == Placement(Tier.DEVICE, 0, Overlap.NONE, False, 3, True)


def test_given_options_win():
    given = {
        "overlap": Overlap.NONE,
        "offload_grads": True,
        "micro_batch_size": 3,
        "activation_checkpointing": True,
    }
    assert place(140, device_budget="1KiB", **given) == Placement(Tier.CPU, 1024, **given)
    assert place(140, tier=Tier.CPU).device_budget == 0


@pytest.mark.parametrize(("gigabytes", "cause"), [(5, "weights alone"), (24, "--tier cpu")])
def test_what_cannot_fit_the_gpu_is_refused(gigabytes, cause):
    with pytest.raises(MemoryError, match=cause):
        require_gpu_memory(machine(gigabytes), THREE_BILLION, place(gigabytes, tier=Tier.DEVICE))
