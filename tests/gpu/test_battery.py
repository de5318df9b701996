"""The contract on a GPU: every optimizer, tier, precision, overlap mode and stage."""

import itertools
from functools import cache
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.schedule.state import slices
from support.battery import (
    OPTIMIZERS,
    STAGES,
    assert_follow_one_plain_process,
    placements,
    sampled,
    ten_steps,
)
from support.engines import SMALL_CHUNK_BYTES
from support.training import assert_identical, build, run, sam, train

pytestmark = pytest.mark.gpu

LAYOUTS = list(itertools.product([1, 2], STAGES))
HOMES = [(1, 0, "device"), (2, 1, "device"), (2, 2, "disk"), (1, 3, "cpu"), (2, 3, "device")]


@pytest.mark.parametrize(("optimizer", "size", "stage", "params"), sampled(HOMES, 5))
def test_gpus_follow_one_plain_process_on_the_cpu(gpu_ranks, optimizer, size, stage, params):
    results = gpu_ranks(size, ten_steps, optimizer, stage, params=params)
    assert_follow_one_plain_process(results, optimizer)


def compare_placements(optimizer, stage, overlap, placed):
    entry = OPTIMIZERS[optimizer]
    common = {"steps": 3, "micro_batches": 2, "stage": stage}
    common |= {"max_grad_norm": None} if overlap == "backward" else {}

    @cache
    def resident(params):
        return run(torch.bfloat16, "cuda", **entry.keywords() | common, params=params)

    for tiers, params, offload_grads in placed:
        placement = {"params": params, "overlap": overlap, "offload_grads": offload_grads}
        with patch.object(slices, "CHUNK_BYTES", SMALL_CHUNK_BYTES):
            actual = run(torch.bfloat16, "cuda", **entry.keywords(tiers) | common, **placement)
        try:
            # The CPU updates offloaded parameters, and its matrix products round otherwise.
            assert_identical(actual, resident("device" if params == "device" else "cpu"))
        except AssertionError as error:
            raise AssertionError(f"{error} differs on {tiers} with {placement}") from None


@pytest.mark.parametrize(("optimizer", "size", "stage"), sampled(LAYOUTS, 8))
def test_every_tier_and_overlap_mode_is_bit_identical(gpu_ranks, optimizer, size, stage):
    gpu_ranks(size, compare_placements, optimizer, stage, *placements(optimizer, size, stage))


@pytest.mark.parametrize(("optimizer",), sampled([()], 1))  # noqa: PT006
def test_a_checkpoint_passes_through_the_cpu_and_resumes_bit_for_bit(
    small_chunks, tmp_path, optimizer
):
    keywords = OPTIMIZERS[optimizer].keywords
    first = build(torch.bfloat16, "cuda", overlap="forward", **keywords("all"))
    train(*first, range(2))
    sw.save(tmp_path / "from the gpu", *first)
    losses = train(*first, range(2, 4))

    on_cpu = build(torch.bfloat16, seed=1, **keywords())
    sw.load(tmp_path / "from the gpu", *on_cpu)
    sw.save(tmp_path / "from the cpu", *on_cpu)

    second = build(torch.bfloat16, "cuda", seed=2, **keywords("cpu"))
    sw.load(tmp_path / "from the cpu", *second)
    assert train(*second, range(2, 4)) == losses
    assert_identical(sw.full_state_dict(*second), sw.full_state_dict(*first))


@pytest.mark.parametrize("optimizer_class", [sam, sw.ZeroFlow])
def test_every_pass_of_a_step_draws_the_same_numbers_from_the_gpu(optimizer_class):
    model, draws = nn.Linear(4, 4).cuda(), []
    optimizer = optimizer_class(model.parameters(), lr=1e-3, model=model)

    def closure():
        draws.append(torch.rand(4, device="cuda"))
        loss = model(draws[-1]).sum()
        if loss.requires_grad:
            loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert list(map(torch.equal, draws, draws[1:])) == [True, False, True]
