"""A pass that raises, or has no backward, leaves nothing behind after `zero_grad()`."""

import random
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwise as sw
from shardwise.optim.wrapper import SeveralLossesWrapper
from shardwise.parallel.structure import unwrap
from support.battery import OPTIMIZERS, TIERS, sampled
from support.models import awkward, tokens, two_groups
from support.training import assert_close, assert_identical, build, train

EVENTS = ("forward raises", "backward raises", "no backward", "inference", "interrupt", "dropped")
STEPS = 6


def batch(step, device):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return tokens(step, device=device).chunk(ranks)[rank]


def go_wrong(model, optimizer, event, draw):
    """A step that ends early, perhaps after a micro-batch that went well."""
    net = unwrap(model)
    calls, place = net.calls.clone(), draw.choice([net.embed, *net.blocks, net.head])
    inputs, has_earlier = batch(99, calls.device), draw.random() < 0.6

    def fail(*_):
        raise KeyboardInterrupt if event == "interrupt" else torch.OutOfMemoryError

    def closure():
        if has_earlier and torch.is_grad_enabled():
            with getattr(model, "no_sync", nullcontext)():
                model(inputs).backward()
        with ExitStack() as stack:
            if event in ("forward raises", "interrupt"):
                stack.enter_context(place.register_forward_pre_hook(fail))
            if event == "backward raises" and torch.is_grad_enabled():
                hook = place.register_forward_hook(
                    lambda *call: call[2].register_hook(fail) and None
                )
                stack.enter_context(hook)
            stack.enter_context(torch.inference_mode(event == "inference"))
            torch.set_grad_enabled(takes_gradients and event != "inference")
            loss = model(inputs)
            if event in ("backward raises", "dropped") and loss.requires_grad:
                loss.backward()
        raise torch.OutOfMemoryError

    takes_gradients = optimizer.traits.uses_gradients
    with pytest.raises((torch.OutOfMemoryError, KeyboardInterrupt)):
        optimizer.step([closure] if isinstance(optimizer, SeveralLossesWrapper) else closure)
    (cleared := draw.choice([optimizer, model, net])).zero_grad()
    is_fsdp = isinstance(net, FSDPModule) and not optimizer.traits.needs_closure
    if event == "interrupt" and is_fsdp and cleared is not optimizer:
        with pytest.raises(RuntimeError, match="call it again"):
            model(inputs)
        cleared.zero_grad()
    net.calls.copy_(calls)


def run_with(events, seed, **keywords):
    model, optimizer = build(**keywords)
    draw, no_sync = random.Random(seed), getattr(model, "no_sync", nullcontext)
    for step, event in enumerate(draw.sample(events, STEPS)):
        if event:
            go_wrong(model, optimizer, event, draw)
        train(model, optimizer, range(step, step + 1), micro_batches=2, no_sync=no_sync)
        optimizer.zero_grad()
    return sw.full_state_dict(model, optimizer)


def compare_with_an_undisturbed_run(optimizer, stage, device="cpu"):
    entry, seed = OPTIMIZERS[optimizer], f"{optimizer} {stage}"
    draw = random.Random(seed)
    keywords = entry.keywords(draw.choice(list(TIERS))) | {"stage": stage, "device": device}
    keywords["overlap"] = draw.choice([None, "forward"])
    keywords["offload_grads"] = "offload_grads" not in entry.refuses and draw.random() < 0.6
    keywords["params"] = draw.choice(["device", "cpu"]) if stage in (2, 3) else "device"
    found = run_with(EVENTS, seed, **keywords)
    assert_identical(found, run_with([None] * STEPS, seed, **keywords))


@pytest.mark.parametrize(("optimizer", "stage"), sampled([(None,), (0,), (1,), (2,), (3,)], 5))
def test_the_run_is_the_undisturbed_one(ranks, optimizer, stage):
    ranks(1 if stage is None else 2, compare_with_an_undisturbed_run, optimizer, stage)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [1, 3])
def test_on_gpus_too(gpu_ranks, stage):
    gpu_ranks(2, compare_with_an_undisturbed_run, "adamw", stage, "cuda")


def wrapped_by_the_user(engine):
    model = awkward(exotic=False)
    if engine == "ddp":
        model = DistributedDataParallel(model, find_unused_parameters=True)
    else:
        for module in (*model.blocks, model):
            fully_shard(module)
    optimizer, draw = sw.AdamW(two_groups(model), eps=1e-4, model=model), random.Random(0)
    for step, event in enumerate(["backward raises", "forward raises", "backward raises"]):
        go_wrong(model, optimizer, event, draw)
        model(batch(step, "cpu")).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model).get("model")


@pytest.mark.parametrize("engine", ["ddp", "fully_shard"])
def test_a_model_that_the_user_wrapped_follows_plain_torch(ranks, engine):
    plain = awkward(exotic=False)
    optimizer = torch.optim.AdamW(two_groups(plain), eps=1e-4)
    for step in range(3):
        plain(tokens(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ranks(2, wrapped_by_the_user, engine)[0], plain.state_dict(), 1e-5)


def edit_after_a_lone_forward(stage):
    """Also with the very first forward in inference mode, and the optimizer built late."""
    net = awkward(exotic=False)
    model = net if stage is None else sw.shard(net, stage)
    with torch.inference_mode():
        model(tokens(9))
    kept = [model(tokens(9))]
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
    for step in range(3):
        model(batch(step, "cpu")).backward()
        kept.append(model(tokens(9)))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        kept.append(model(tokens(9)))
        model.zero_grad()
        net.embed.weight.data.mul_(0.5)
        net.blocks[step % 2].tall.weight.requires_grad = False
    return sw.full_state_dict(model).get("model")


@pytest.mark.parametrize("stage", [2, 3])
def test_after_a_forward_with_no_backward_the_model_shows_its_real_parameters(ranks, stage):
    found = ranks(2, edit_after_a_lone_forward, stage)[0]
    assert_close(found, edit_after_a_lone_forward(None), 1e-5)


def test_overlap_backward_refuses_to_go_on_from_updates_that_it_cannot_undo():
    model, optimizer = build(overlap="backward")
    with pytest.warns(RuntimeWarning, match="cannot undo"):
        go_wrong(model, optimizer, "dropped", random.Random(0))
    with pytest.raises(RuntimeError, match=r"Call step\(\) first"):
        train(model, optimizer, range(1))
    optimizer.step()
    model.zero_grad()
    train(model, optimizer, range(2))


def sync_and_then_no_sync():
    model, _optimizer = build(stage=0)
    first = model(tokens(0))
    with model.no_sync():
        second = model(tokens(1))
    with pytest.raises(RuntimeError, match=r"under no_sync\(\) first"):
        (first + second).backward()


def test_a_backward_whose_averaging_was_cancelled_is_an_error(ranks):
    ranks(2, sync_and_then_no_sync)


def drop_an_unreduced_micro_batch(drops):
    model, optimizer = build(stage=3)
    if drops:
        model.set_requires_gradient_sync(False)
        model(batch(99, "cpu")).backward()
        model.set_requires_gradient_sync(True)
        optimizer.zero_grad()
    train(model, optimizer, range(1))
    return sw.full_state_dict(model, optimizer).get("optimizer")


def test_the_optimizer_clears_gradients_that_fsdp_has_not_reduced(ranks):
    assert_identical(*(ranks(2, drop_an_unreduced_micro_batch, on)[0] for on in (True, False)))
