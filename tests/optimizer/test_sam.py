"""SAM against two plain passes."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import shardwise as sw
from support.models import awkward, tokens, two_groups
from support.training import SWAP, assert_identical, build, relative_error, sam


def backward(model, step=0, micro_batches=1):
    for index in range(micro_batches):
        (loss := model(tokens(step, index, model.calls.device))).backward()
    return loss.detach()


@torch.no_grad()
def plain_step(model, optimizer, closure, rho, adaptive):
    with torch.enable_grad():
        loss = closure()
    saved = {p: p.clone() for p in model.parameters() if p.grad is not None}
    sizes = {p: p.abs() if adaptive else 1 for p in saved}
    norm = math.sqrt(sum((sizes[p] * p.grad).double().square().sum() for p in saved))
    for param in saved:
        param += rho / norm * sizes[param] ** 2 * param.grad
    optimizer.zero_grad()
    with torch.enable_grad():
        closure()
    for param, weight in saved.items():
        param.copy_(weight)
    optimizer.step()
    optimizer.zero_grad()
    return loss


HOST = {"storage": sw.Storage("cpu"), "overlap": "forward", "offload_grads": True}
SGD = partial(torch.optim.SGD, momentum=0.9)


@pytest.mark.parametrize(("rho", "adaptive"), [(0.05, False), (1.0, True)])
@pytest.mark.parametrize("is_ours", [False, True])
def test_it_matches_two_plain_passes(is_ours, rho, adaptive, device):
    model, plain, unsharpened = (awkward(device=device) for _ in range(3))
    make = partial(torch.optim.AdamW, eps=1e-4) if is_ours else SGD
    base = partial(sw.AdamW, eps=1e-4, model=model, **HOST) if is_ours else SGD
    ours = sw.SAM(base(two_groups(model), lr=1e-3), model=model, rho=rho, adaptive=adaptive)
    references = [(each, make(two_groups(each), lr=1e-3)) for each in (plain, unsharpened)]
    for step in range(5):
        loss = ours.step(partial(backward, model, step, 2))
        expected, _ = (
            plain_step(*pair, partial(backward, pair[0], step, 2), radius, adaptive)
            for pair, radius in zip(references, (rho, 0), strict=True)
        )
        assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    actual, expected, other = (
        nn.utils.parameters_to_vector(t.contiguous() for t in each.state_dict().values() if t.ndim)
        for each in (model, plain, unsharpened)
    )
    assert relative_error(actual, expected) < 1e-6 < 1e-4 < relative_error(other, expected)


def test_a_thousand_steps_at_lr_zero_change_no_bit():
    model, x = nn.Linear(8, 8).bfloat16(), torch.randn(8).bfloat16()
    before, seen = copy.deepcopy(model.state_dict()), []
    optimizer = sam(model.parameters(), model=model, lr=0.0)
    for _ in range(1000):
        optimizer.step(lambda: seen.append(model.weight.clone()) or model(x).sum().backward())
    assert not torch.equal(*seen[-2:])
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_a_closure_that_raises_changes_nothing(failing_pass, device):
    storage = sw.Storage("disk", path=SWAP)
    model, optimizer = build(torch.bfloat16, device, optimizer_class=sam, storage=storage)
    optimizer.step(partial(backward, model))
    before, calls = sw.full_state_dict(model, optimizer), []

    def closure():
        calls.append(backward(model))
        return 1 / (len(calls) - failing_pass)

    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure)
    model.calls -= failing_pass
    assert_identical(sw.full_state_dict(model, optimizer), before)


def test_a_gradient_that_is_not_finite_skips_the_step():
    model = nn.Linear(2, 1)
    before, optimizer = (
        copy.deepcopy(model.state_dict()),
        sw.SAM(SGD(model.parameters()), model=model),
    )
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step(lambda: model(torch.full((2,), math.nan)).backward())
    assert optimizer.grad_norm.isnan()
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("base", [SGD, sw.AdamW, lambda p: sw.AdamW(p, max_grad_norm=1.0)])
def test_so_does_one_at_the_perturbed_weights(base):
    model, inputs = nn.Linear(2, 1), iter([1.0, math.nan])
    before = copy.deepcopy(model.state_dict())
    optimizer = sw.SAM(base(model.parameters()), model=model)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step(lambda: model(torch.full((2,), next(inputs))).backward())
    assert_identical(model.state_dict(), before)


def test_the_second_pass_sees_the_shift_under_autocast():
    model, losses = nn.Linear(4, 1), []
    optimizer = sw.SAM(SGD(model.parameters()), model=model, rho=0.5)
    with torch.autocast("cpu"):
        optimizer.step(lambda: losses.append(model(torch.ones(4))) or losses[-1].backward())
    assert (losses[1] - losses[0]).item() == pytest.approx(0.5 * math.sqrt(5), rel=0.05)


def test_small_fp16_gradients_keep_to_the_adaptive_radius():
    model, seen = nn.Linear(100, 1, bias=False).half(), []
    nn.init.constant_(model.weight, 0.02)
    optimizer = sw.SAM(SGD(model.parameters()), model=model, rho=1.0, adaptive=True)
    x = torch.full((100,), 1e-6).half()
    optimizer.step(lambda: seen.append(model.weight.mean().item()) or model(x).backward())
    assert seen[1] == pytest.approx(0.022, rel=1e-2)


def test_statistics_move_once_and_both_passes_drop_the_same():
    model, masks = nn.Sequential(nn.Linear(4, 30), nn.BatchNorm1d(30), nn.Dropout()), []
    once, x = copy.deepcopy(model), torch.randn(9, 4)
    once(x)
    model.register_forward_hook(lambda _, __, output: masks.append(output == 0))
    optimizer = sw.SAM(SGD(model.parameters()), model=model, rho=1.0)
    optimizer.step(lambda: model(x).sin().sum().backward())
    assert_identical(dict(model.named_buffers()), dict(once.named_buffers()))
    optimizer.step(lambda: model(x).sin().sum().backward())
    assert [torch.equal(masks[0], mask) for mask in masks] == [True, True, False, False]


@pytest.mark.parametrize("base_class", [sw.AdamW, torch.optim.AdamW])
def test_groups_and_state_stay_the_base_optimizers(base_class):
    model = awkward()
    base = base_class(model.blocks.parameters(), lr=1.0)
    optimizer = sw.SAM(base, model=model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    optimizer.step(partial(backward, model))
    assert_identical(optimizer.state_dict(), base.state_dict())
    optimizer.load_state_dict(copy.deepcopy(base.state_dict()))
    scheduler.step()
    assert base.param_groups[0]["lr"] == 0.5
    optimizer.add_param_group({"params": model.embed.parameters()})
    assert optimizer.param_groups is base.param_groups
    assert optimizer.state is base.state
    assert len(base.param_groups) == 2


def test_the_copy_follows_storage():
    model = awkward(torch.bfloat16)
    weights = sum(param.nbytes for param in model.parameters() if param.requires_grad)
    base = sw.AdamW(model.parameters(), storage=sw.Storage("cpu"))
    assert sw.SAM(base, model=model).memory() == {"device": 0, "cpu": 6 * weights, "disk": 0}
    on_disk = sw.SAM(SGD(model.parameters()), model=model, storage=sw.Storage("disk", path=SWAP))
    assert on_disk.memory() == {"device": 0, "cpu": 0, "disk": weights}


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="would update the perturbed weights"):
        build(optimizer_class=sam, overlap="backward")
    with pytest.raises(ValueError, match="rho must be"):
        build(optimizer_class=sam, rho=-1)
    model, zeroflow = build(optimizer_class=sw.ZeroFlow)
    with pytest.raises(TypeError, match="steps on gradients"):
        sw.SAM(zeroflow, model=model)
    with pytest.raises(TypeError, match="needs a closure"):
        build(optimizer_class=sam)[1].step()
