"""The contract: every optimizer, stage, tier, overlap mode and world size computes the same run."""

import itertools
import random
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

import pytest
import torch

import shardwise as sw
from support.engines import slow_lanes
from support.training import SWAP, assert_close, assert_identical, build, run, sam, train


class Entry(NamedTuple):
    optimizer_class: Callable
    precision: str = "exact"
    tolerance: float = 1e-5  # between world sizes and stages
    refuses: Collection[str] = ()

    def keywords(self, tiers="device"):
        storage = sw.Storage(**TIERS[tiers], precision=self.precision)
        clipping = {} if "clipping" in self.refuses else {"max_grad_norm": 0.5}
        return {"optimizer_class": self.optimizer_class, "storage": storage, **clipping}


# A new optimizer is one more line here.
OPTIMIZERS = {
    "adamw": Entry(sw.AdamW),
    "compact adamw": Entry(sw.AdamW, "compact", 1e-2),
    # The checkpoints below fall in the middle of windows, and before and after selections.
    "zenflow": Entry(partial(sw.ZenFlow, update_interval=3, select_interval=5)),
    # And before and after new projections.
    "apollo": Entry(partial(sw.Apollo, rank=8, update_proj_gap=3, rounding="remainder")),
    "apollo mini": Entry(partial(sw.ApolloMini, update_proj_gap=3)),
    "galore": Entry(partial(sw.GaLore, rank=4, update_proj_gap=3)),
    # A slope is the difference of two fp32 losses, and so has fewer digits.
    "zeroflow": Entry(
        partial(sw.ZeroFlow, method="zo_adam", q=2, zo_eps=1e-2, gradient_sparsity=0.1),
        tolerance=1e-3,
        refuses={"clipping", "backward", "offload_grads"},
    ),
    "sam": Entry(partial(sam, adaptive=True, rho=0.5), refuses={"backward"}),
}
TIERS = {
    "device": {},
    "cpu": {"tier": "cpu"},
    "disk": {"tier": "disk", "path": SWAP},
    "all": {"tier": "disk", "path": SWAP, "device_budget": "60KB", "host_budget": "200KB"},
}
STAGES = [0, 1, 2, 3]
LAYOUTS = list(itertools.product([1, 2, 3], STAGES))


def sampled(cases, one_in):
    """Every optimizer with every case. Unless `--exhaustive`, the optimizers take turns."""
    return [
        pytest.param(name, *case, marks=[pytest.mark.exhaustive] if (row + column) % one_in else [])
        for row, name in enumerate(OPTIMIZERS)
        for column, case in enumerate(cases)
    ]


def without_losses(result):
    return {key: value for key, value in result.items() if key != "losses"}


def ten_steps(optimizer, stage):
    return run(steps=10, micro_batches=2, stage=stage, **OPTIMIZERS[optimizer].keywords())


@cache
def one_plain_process(optimizer):
    return ten_steps(optimizer, None)


@pytest.mark.parametrize(
    ("optimizer", "size", "stage"),
    [*sampled(LAYOUTS, 5), *sampled([(8, 3), (8, 1)], len(OPTIMIZERS))],
)
def test_every_stage_and_world_size_follows_one_plain_process(ranks, optimizer, size, stage):
    results, expected = ranks(size, ten_steps, optimizer, stage), one_plain_process(optimizer)
    tolerance = OPTIMIZERS[optimizer].tolerance
    assert_close(without_losses(results[0]), without_losses(expected), tolerance)
    losses = torch.tensor([result["losses"] for result in results]).mean(dim=0)
    assert losses.tolist() == pytest.approx(expected["losses"], rel=tolerance)
    assert all(result.keys() == {"losses"} for result in results[1:])


def placements(optimizer, size, stage):
    """The whole product would take an hour. At each stage, every tier meets every overlap mode at
    some world size, and the other choices are drawn."""
    overlap = [None, "forward", "backward"][(size + stage) % 3]
    draw = random.Random(f"{optimizer} {size} {stage}")
    homes = draw.sample(["device", "device", "cpu", "disk"], 4) if stage >= 2 else ["device"] * 4
    offloads = draw.sample([False, False, True, True], 4)
    refuses = OPTIMIZERS[optimizer].refuses
    offloads = [False] * 4 if "offload_grads" in refuses else offloads
    return "forward" if overlap in refuses else overlap, list(
        zip(TIERS, homes, offloads, strict=True)
    )


def compare_placements(optimizer, stage, overlap, placed):
    entry = OPTIMIZERS[optimizer]
    common = {"steps": 3, "micro_batches": 2, "stage": stage}
    common |= {"max_grad_norm": None} if overlap == "backward" else {}
    expected = run(torch.bfloat16, **entry.keywords() | common)
    for tiers, params, offload_grads in placed:
        placement = {"params": params, "overlap": overlap, "offload_grads": offload_grads}
        with slow_lanes():
            actual = run(torch.bfloat16, **entry.keywords(tiers) | common, **placement)
        try:
            assert_identical(actual, expected)
        except AssertionError as error:
            raise AssertionError(f"{error} differs on {tiers} with {placement}") from None


@pytest.mark.parametrize(("optimizer", "size", "stage"), sampled(LAYOUTS, 5))
def test_every_tier_and_overlap_mode_is_bit_identical(ranks, optimizer, size, stage):
    ranks(size, compare_placements, optimizer, stage, *placements(optimizer, size, stage))


def resume_in_place(optimizer, stage, path):
    entry, common = OPTIMIZERS[optimizer], {"stage": stage}
    with slow_lanes():
        first = build(torch.bfloat16, overlap="forward", **entry.keywords("all"), **common)
        train(*first, range(2))
        sw.save(path, *first)
        losses = train(*first, range(2, 6))
    params = "disk" if stage == 3 else "device"
    second = build(torch.bfloat16, seed=1, params=params, **entry.keywords("disk"), **common)
    sw.load(path, *second)
    assert train(*second, range(2, 6)) == losses
    assert_identical(sw.full_state_dict(*second), sw.full_state_dict(*first))


@pytest.mark.parametrize(("optimizer", "stage"), sampled([(stage,) for stage in STAGES], 4))
def test_a_resumed_run_is_bit_identical(ranks, tmp_path, optimizer, stage):
    ranks(3, resume_in_place, optimizer, stage, tmp_path)


def one_leg(optimizer, dtype, stage, leg, path):
    """Resume, train two steps and save. Returns the state as loaded, and as saved."""
    placement = OPTIMIZERS[optimizer].keywords(list(TIERS)[leg % 4])
    placement["overlap"] = [None, "forward"][leg % 2]
    placement["params"] = ["disk", "cpu", "device"][leg % 3] if stage >= 2 else "device"
    with slow_lanes():
        pair = build(dtype, seed=leg, stage=stage, **placement)
        step = sw.load(path, *pair)["step"] if leg else 0
        loaded = sw.full_state_dict(*pair)
        train(*pair, range(step, step + 2), micro_batches=2)
        sw.save(path, *pair, extra={"step": step + 2})
        return loaded, sw.full_state_dict(*pair)


@pytest.mark.parametrize(
    ("optimizer", "stages", "dtype"),
    sampled([((3, 1, 0, 2, 1), torch.float32), ((1, 2, 3, 1, 3), torch.bfloat16)], 2),
    ids=str,
)
def test_a_run_moves_between_world_sizes_stages_and_tiers(
    ranks, tmp_path, optimizer, stages, dtype
):
    saved = None
    sizes = (3, 2, 1, 4, 8 if optimizer == "adamw" else 2)
    for leg, (size, stage) in enumerate(zip(sizes, stages, strict=True)):
        previous, (loaded, saved) = (
            saved,
            ranks(size, one_leg, optimizer, dtype, stage, leg, tmp_path)[0],
        )
        if leg:
            assert_identical(loaded, previous)
    if dtype == torch.float32:
        expected = without_losses(one_plain_process(optimizer))
        assert_close(saved, expected, OPTIMIZERS[optimizer].tolerance)
