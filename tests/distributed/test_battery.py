"""The contract: every optimizer, stage, tier, overlap mode and world size computes the same run."""

import itertools
from functools import cache

import pytest
import torch

import shardwise as sw
from support.engines import slow_lanes
from support.rules import ColumnMomentum
from support.training import assert_close, assert_identical, build, run, train

# A new optimizer is one more line here.
OPTIMIZERS = {
    "adamw": sw.AdamW,
    "column momentum": ColumnMomentum,
}
STORAGES = [sw.Storage(), sw.Storage("cpu"), sw.Storage("cpu", device_budget="100KB")]
STAGES = [0, 1, 2, 3]
CLIPPED = {"max_grad_norm": 0.5}


def without_losses(result):
    return {key: value for key, value in result.items() if key != "losses"}


@cache
def one_plain_process(optimizer):
    return run(steps=10, micro_batches=2, optimizer_class=OPTIMIZERS[optimizer], **CLIPPED)


def ten_steps(optimizer, stage):
    return run(
        steps=10, micro_batches=2, optimizer_class=OPTIMIZERS[optimizer], stage=stage, **CLIPPED
    )


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_stage_and_world_size_follows_one_plain_process(ranks, optimizer, size, stage):
    results, expected = ranks(size, ten_steps, optimizer, stage), one_plain_process(optimizer)
    assert_close(without_losses(results[0]), without_losses(expected), 1e-5)
    losses = torch.tensor([result["losses"] for result in results]).mean(dim=0)
    assert losses.tolist() == pytest.approx(expected["losses"], rel=1e-5)
    assert all(result.keys() == {"losses"} for result in results[1:])


def every_placement(optimizer, stage):
    common = {
        "steps": 3,
        "micro_batches": 2,
        "stage": stage,
        "optimizer_class": OPTIMIZERS[optimizer],
    }
    for clipping, overlaps in ((CLIPPED, [None, "forward"]), ({}, ["backward"])):
        expected = run(torch.bfloat16, **common, **clipping)
        for storage, overlap, offload_grads in itertools.product(STORAGES, overlaps, [False, True]):
            if offload_grads and storage is STORAGES[1]:
                continue  # the budget has state on both tiers
            placement = {"storage": storage, "overlap": overlap, "offload_grads": offload_grads}
            with slow_lanes():
                actual = run(torch.bfloat16, **common, **clipping, **placement)
            try:
                assert_identical(actual, expected)
            except AssertionError as error:
                raise AssertionError(f"{error} differs with {placement}") from None


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_tier_and_overlap_mode_is_bit_identical(ranks, optimizer, size, stage):
    ranks(size, every_placement, optimizer, stage)


def resume_in_place(optimizer, stage, path):
    common = {"stage": stage, "optimizer_class": OPTIMIZERS[optimizer], **CLIPPED}
    with slow_lanes():
        first = build(torch.bfloat16, storage=STORAGES[2], overlap="forward", **common)
        train(*first, range(2))
        sw.save(path, *first)
        losses = train(*first, range(2, 4))
    second = build(torch.bfloat16, seed=1, **common)
    sw.load(path, *second)
    assert train(*second, range(2, 4)) == losses
    assert_identical(sw.full_state_dict(*second), sw.full_state_dict(*first))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resumed_run_is_bit_identical(ranks, tmp_path, optimizer, stage):
    ranks(3, resume_in_place, optimizer, stage, tmp_path)


def one_leg(optimizer, dtype, stage, leg, path):
    """Resume, train two steps and save. Returns the state as loaded, and as saved."""
    placement = {"storage": STORAGES[leg % 3], "overlap": [None, "forward"][leg % 2]}
    with slow_lanes():
        pair = build(
            dtype,
            seed=leg,
            stage=stage,
            optimizer_class=OPTIMIZERS[optimizer],
            **placement,
            **CLIPPED,
        )
        step = sw.load(path, *pair)["step"] if leg else 0
        loaded = sw.full_state_dict(*pair)
        train(*pair, range(step, step + 2), micro_batches=2)
        sw.save(path, *pair, extra={"step": step + 2})
        return loaded, sw.full_state_dict(*pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stages", [(3, 1, 0, 2, 1), (1, 2, 3, 1, 3)], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_moves_between_world_sizes_stages_and_tiers(
    ranks, tmp_path, optimizer, stages, dtype
):
    saved = None
    for leg, (size, stage) in enumerate(zip((3, 2, 1, 4, 8), stages, strict=True)):
        previous, (loaded, saved) = (
            saved,
            ranks(size, one_leg, optimizer, dtype, stage, leg, tmp_path)[0],
        )
        if leg:
            assert_identical(loaded, previous)
    if dtype == torch.float32:
        assert_close(saved, without_losses(one_plain_process(optimizer)), 1e-5)
