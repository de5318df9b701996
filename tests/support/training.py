import tempfile
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.optim.wrapper import OneLossWrapper, SeveralLossesWrapper
from support.models import awkward, tokens, two_groups

# Every optimizer makes, and removes, a folder of its own in here.
SWAP = tempfile.gettempdir()


def sam(params, *, model, rho=0.05, adaptive=False, **keywords):
    return sw.SAM(
        sw.AdamW(params, model=model, **keywords), model=model, rho=rho, adaptive=adaptive
    )


def around_adamw(kind, options, params, *, model, **keywords):
    return kind(sw.AdamW(params, model=model, **keywords), model=model, **options)


def build(
    dtype=torch.float32,
    device="cpu",
    *,
    optimizer_class=sw.AdamW,
    seed=0,
    stage=None,
    params="device",
    device_budget=0,
    recompute=None,
    **keywords,
):
    model = awkward(dtype, device, seed=seed)
    if stage is not None:
        path = SWAP if params == "disk" else None
        model = sw.shard(model, stage, params=params, path=path, device_budget=device_budget)
    if recompute is not None:
        sw.recompute(model, **recompute)
    optimizer = optimizer_class(two_groups(model), lr=1e-3, model=model, **keywords)
    return model, optimizer


def train(model, optimizer, steps, *, micro_batches=1, no_sync=nullcontext):
    """`steps` is a range. The learning rate decays at each, as under a scheduler."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = next(model.buffers(), next(model.parameters())).device  # parameters may be offloaded
    losses = []

    def sweep(step, task=0):
        parts = []
        for index in range(micro_batches):
            with ExitStack() as stack:
                if index < micro_batches - 1:
                    stack.enter_context(optimizer.accumulate())
                    stack.enter_context(no_sync())
                loss = model(tokens(step, index + 10 * task, device).chunk(ranks)[rank])
                if loss.requires_grad:
                    (loss / micro_batches).backward()
            parts.append(loss.detach() if loss.requires_grad else loss)
        return torch.stack(parts)

    for step in steps:
        if isinstance(optimizer, sw.ZeroFlow):
            losses.append(optimizer.step(lambda step=step: sweep(step).mean()))
        elif isinstance(optimizer, OneLossWrapper):
            losses += optimizer.step(partial(sweep, step))
        elif isinstance(optimizer, SeveralLossesWrapper):
            tasks = range(optimizer.most_losses or 3)
            losses += torch.cat(optimizer.step([partial(sweep, step, task) for task in tasks]))
        else:
            losses += sweep(step)
            optimizer.step()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
    return torch.stack(losses).tolist()


def run(dtype=torch.float32, device="cpu", *, steps=4, micro_batches=1, **keywords):
    model, optimizer = build(dtype, device, **keywords)
    no_sync = getattr(model, "no_sync", nullcontext)
    losses = train(model, optimizer, range(steps), micro_batches=micro_batches, no_sync=no_sync)
    return {"losses": losses, **sw.full_state_dict(model, optimizer)}


def leaves(tree, path=""):
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from leaves(value, f"{path}/{key}")
    else:
        yield path, tree


def assert_identical(actual, expected):
    actual, expected = dict(leaves(actual)), dict(leaves(expected))
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert actual[path].dtype == value.dtype, path
            assert torch.equal(actual[path], value), path
        else:
            assert actual[path] == value, path


def relative_error(actual, expected):
    expected = expected.detach().double().cpu()
    difference = (actual.detach().double().cpu() - expected).norm()
    return (difference / expected.norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance):
    actual, expected = dict(leaves(actual)), dict(leaves(expected))
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert relative_error(actual[path], value) <= tolerance, path
        elif path.endswith("/param_groups"):
            for got, wanted in zip(actual[path], value, strict=True):
                if "gradvac_target" in wanted:  # the one option that is measured
                    target = pytest.approx(wanted["gradvac_target"], abs=tolerance)
                    wanted = wanted | {"gradvac_target": target}
                assert got == wanted, path
        else:
            assert actual[path] == value, path
