"""ZeroFlow, SAM and the other wrappers on several ranks, beyond the battery."""

import math
from collections import Counter

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from support.models import awkward, tokens
from support.training import assert_close, assert_identical, build, run, sam, train


def trained(method, stage, params="device"):
    options = {"optimizer_class": sw.ZeroFlow, "method": method, "zo_eps": 1e-2}
    return run(steps=3, stage=stage, params=params, **options).get("model")


@pytest.mark.parametrize(
    ("method", "stage", "params"),
    [
        ("zo_sgd", 2, "device"),
        ("zo_sgd_conserve", 3, "disk"),
        ("forward_grad", 3, "cpu"),
        ("forward_grad", 1, "device"),
    ],
)
def test_the_other_methods_follow_one_process(ranks, method, stage, params):
    assert_close(ranks(3, trained, method, stage, params)[0], trained(method, None), 1e-3)


def on_uneven_parts(cuts):
    """Plain replicas, of which one has no data."""
    model, optimizer = build(optimizer_class=sw.ZeroFlow, zo_eps=1e-2)
    batch = tokens(0).split(cuts)[dist.get_rank() if len(cuts) > 1 else 0]
    optimizer.step(lambda: (model(batch) if len(batch) else math.nan, len(batch)))
    return dict(model.named_parameters())


def test_losses_count_by_their_weights(ranks):
    first, *others = ranks(3, on_uneven_parts, [19, 0, 5])
    assert_close(first, on_uneven_parts([24]), 1e-3)
    for other in others:
        assert_identical(other, first)


def with_a_seed_for_each_rank():
    pair = build(stage=0, optimizer_class=sw.ZeroFlow, seed=0)
    pair[1].param_groups[0]["seed"] = dist.get_rank()
    with pytest.raises(ValueError, match="seed must be the same on every rank"):
        train(*pair, range(1))


def test_ranks_that_would_draw_other_directions_are_stopped(ranks):
    ranks(2, with_a_seed_for_each_rank)


def collectives_in_a_step(optimizer_class):
    model, optimizer = build(stage=0, optimizer_class=optimizer_class)
    train(model, optimizer, range(2))
    with torch.profiler.profile() as profile:
        train(model, optimizer, range(1), micro_batches=2, no_sync=model.no_sync)
    return Counter(event.name for event in profile.events() if event.name.startswith("c10d::"))


def test_under_ddp_zeroflow_sends_only_losses_and_sam_reduces_once_a_pass(ranks):
    adamw, zeroflow, twice = (
        ranks(2, collectives_in_a_step, c)[0] for c in (sw.AdamW, sw.ZeroFlow, sam)
    )
    assert zeroflow == {"c10d::allreduce_": 1}
    assert twice["c10d::allreduce_"] == 2 * adamw["c10d::allreduce_"]


def interrupted(optimizer_class, stage):
    broken, whole = (
        build(torch.bfloat16, stage=stage, optimizer_class=optimizer_class) for _ in range(2)
    )
    calls = iter([1, 0])
    with (
        broken[0].blocks[1].wide.register_forward_hook(lambda *_: 1 // next(calls) and None),
        pytest.raises(ZeroDivisionError),
    ):
        train(*broken, range(1))
    broken[0].calls -= 2
    assert train(*broken, range(2)) == train(*whole, range(2))
    assert_identical(sw.full_state_dict(*broken), sw.full_state_dict(*whole))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("optimizer_class", [sw.ZeroFlow, sam])
def test_training_goes_on_after_a_forward_that_raised(ranks, optimizer_class, stage):
    ranks(2, interrupted, optimizer_class, stage)


def around_torchs_sgd(stage):
    model = awkward() if stage is None else sw.shard(awkward(), stage)
    base = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    train(model, sw.SAM(base, model=model, rho=0.5), range(3))
    train(model, sw.GAM(base, model=model, rho=0.5), range(3, 4))
    train(model, sw.CAGrad(base, model=model), range(4, 5))
    return sw.full_state_dict(model)


@pytest.mark.parametrize("stage", [1, 3])
def test_wrappers_around_a_torch_optimizer(ranks, stage):
    assert_close(ranks(3, around_torchs_sgd, stage)[0], around_torchs_sgd(None), 1e-5)
