"""Ways to call `shard` that would train the wrong thing, or hang, if nothing noticed them."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardwise as sw
from shardwise.parallel.internals import timeout_of
from shardwise.parallel.ranks import host_group
from support.models import awkward, tokens, two_groups
from support.training import assert_close, assert_identical, build, train


def thaw_after_wrapping(path):
    model = sw.shard(awkward(), 1)
    model(tokens(0)).backward()
    model.module.frozen.requires_grad_()
    with pytest.raises(RuntimeError, match=r"frozen\.weight was frozen when shard"):
        model(tokens(1))


def discard_the_wrapper(path):
    sw.shard(model := awkward(), 1)
    with pytest.warns(RuntimeWarning, match="only through the wrapper"):
        model(tokens(0))


def build_the_optimizer_first(path):
    """That is no mistake: its groups follow the parameters."""
    model = awkward()
    groups = two_groups(model)
    early = sw.Apollo(groups, lr=1e-3, rank=4, model=model)
    train(sw.shard(model, 3), early, range(2))
    expected = build(stage=3, optimizer_class=sw.Apollo, rank=4)
    train(*expected, range(2))
    assert_identical(sw.full_state_dict(model, early), sw.full_state_dict(*expected))


def have_values_on_one_rank(path):
    with pytest.raises(ValueError, match=r"rank 1's has .* with no values"):
        sw.shard(awkward(device="meta" if dist.get_rank() else "cpu"), 3)


def mix_types_in_a_block(path):
    model = awkward()
    model.blocks[1].norm.bfloat16()
    with pytest.raises(ValueError, match=r"blocks\.1\.norm\.bias is torch\.bfloat16"):
        sw.shard(model, 3)


def put_a_dtensor_in_extra(path):
    average = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
    with pytest.raises(TypeError, match=r"extra\.ema has a DTensor"):
        sw.save(path, nn.Linear(1, 1), extra={"ema": {"weights": [average]}})


@pytest.mark.parametrize(
    "mistake",
    [
        thaw_after_wrapping,
        discard_the_wrapper,
        build_the_optimizer_first,
        have_values_on_one_rank,
        mix_types_in_a_block,
        put_a_dtensor_in_extra,
    ],
)
def test_every_rank_is_told(ranks, tmp_path, mistake):
    ranks(2, mistake, tmp_path)


def clear_through_the_model_after_evaluating(stage):
    model, optimizer = build(stage=stage)
    for step in range(3):
        with torch.no_grad():
            model(tokens(9))
        model.zero_grad()
        model(tokens(step)).backward()
        optimizer.step()
    return sw.full_state_dict(model, optimizer)


@pytest.mark.parametrize("stage", [2, 3])
def test_an_evaluation_does_not_hide_the_shards_from_zero_grad(ranks, stage):
    sharded = ranks(2, clear_through_the_model_after_evaluating, stage)[0]
    assert_close(sharded, clear_through_the_model_after_evaluating(None), 1e-5)


def timeouts():
    return timeout_of(host_group()).total_seconds()


def test_our_own_groups_wait_as_long_as_the_users(ranks):
    assert ranks(2, timeouts) == [120, 120]
