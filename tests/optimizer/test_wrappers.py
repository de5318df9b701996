"""GSAM, LookSAM, C-Flat, GAM, PCGrad, GradVac and CAGrad, against their formulas and INFTY."""

import copy
import importlib
import io
import math
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import shardwise as sw
from shardwise.optim.registry import NAMED_OPTIMIZERS, SAM_VARIANTS
from shardwise.schedule.passes.sweeps import LATEST, Sweeper
from support import wrappers as formulas
from support.training import SWAP, assert_identical, relative_error

GAM = {"grad_beta_1": 0.8, "grad_beta_2": -0.5, "grad_beta_3": 0.3, "grad_gamma": 0.2}
# The class, its options, and its number of losses.
CASES = {
    "gsam": (sw.GSAM, {"rho": 0.3, "alpha": 0.4}, 1),
    "looksam": (sw.LookSAM, {"rho": 0.3, "k": 3, "alpha": 0.5}, 1),
    "cflat": (sw.CFlat, {"rho": 0.3, "lamb": 0.4}, 1),
    "gam": (sw.GAM, {"rho": 0.3, "norm_rho": 0.1, **GAM}, 1),
    "pcgrad": (sw.PCGrad, {"seed": 3}, 3),
    "gradvac": (sw.GradVac, {"S_T": 0.3, "beta": 0.4}, 2),
    "cagrad": (sw.CAGrad, {"calpha": 0.5, "rescale": 1}, 3),
}
each_wrapper = pytest.mark.parametrize("name", CASES)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.5)
HOST = {"storage": sw.Storage("cpu"), "overlap": "forward", "offload_grads": True}


class Tasks(nn.Module):
    """A trunk that the losses pull apart, and a bias for each that the others leave alone."""

    def __init__(self, device="cpu", dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Sequential(nn.Linear(6, 20), nn.Tanh(), nn.Linear(20, 3))
        self.biases = nn.ParameterList(torch.zeros(3) for _ in range(3))
        self.to(device, dtype)

    def forward(self, step, task):
        draw, like = torch.Generator().manual_seed(step), self.trunk[0].weight
        x = torch.randn(16, 6, generator=draw).to(like.device, like.dtype)
        target = (x[:, :3] * (1, -2, -0.3)[task] + x[:, 3:] * (0, 1, -1)[task]).float()
        return ((self.trunk(x) + self.biases[task]).float() - target).square().mean()


def backward(model, step, task, optimizer=None):
    loss = model(step, task)
    getattr(optimizer, "scale_loss", lambda loss: loss)(loss).backward()
    return loss.detach()


def build(name, model, base=sw.AdamW, **keywords):
    kind, options, _ = CASES[name]
    keywords |= {"model": model, "lr": 0.01} if base is sw.AdamW else {}
    return kind(base(model.parameters(), **keywords), model=model, **options)


def train(name, model, optimizer, steps, closure=backward):
    for step in steps:
        closures = [partial(closure, model, step, t, optimizer) for t in range(CASES[name][2])]
        optimizer.step(closures if closures[1:] else closures[0])


def weights(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def train_by_formula(name, model, base, steps):
    (_, options, losses), params, memory = CASES[name], list(model.parameters()), {}

    def gradient(at, task=0):
        vector_to_parameters(at.clone(), params)
        loss = model(memory["step"], task)
        return parameters_to_vector(torch.autograd.grad(loss, params, materialize_grads=True))

    for memory["step"] in steps:
        start = weights(model)
        given = ([gradient(start, t) for t in range(losses)],) if losses > 1 else (gradient, start)
        flat = getattr(formulas, name)(*given, memory, **options)
        vector_to_parameters(start, params)
        for param, grad in zip(params, flat.split([p.numel() for p in params]), strict=True):
            is_used = not any(param is bias for bias in model.biases[losses:])
            param.grad = grad.view_as(param) if is_used else None
        base.step()


@each_wrapper
@pytest.mark.parametrize("is_ours", [False, True])
def test_it_matches_its_formula(name, is_ours, device):
    model, plain = Tasks(device), Tasks()
    start = weights(plain)
    if is_ours:
        optimizer = build(name, model, eps=1.0, **HOST)
        base = torch.optim.AdamW(plain.parameters(), lr=0.01, eps=1.0)
    else:
        optimizer, base = build(name, model, SGD), SGD(plain.parameters())
    train(name, model, optimizer, range(7))
    train_by_formula(name, plain, base, range(7))
    assert relative_error(weights(model).cpu() - start, weights(plain) - start) < 2e-5


@pytest.fixture(scope="module")
def infty():
    """It and SciPy have a folder of their own, since transformers imports SciPy if it can."""
    if not (folder := Path(sys.prefix, "infty")).exists():
        pytest.skip("needs infty, which make test installs")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("infty.optim")
    for module in [each for each in sys.modules if each.split(".")[0] in ("infty", "scipy")]:
        del sys.modules[module]


@pytest.mark.parametrize(
    ("name", "peer", "options", "r", "tolerance"),
    [
        ("gsam", "GSAM", {}, None, 1e-5),
        ("looksam", "LookSAM", {"k": 1}, None, 1e-5),  # It never reuses its direction.
        ("cflat", "C_Flat", {}, 0.3, 1e-5),  # Its r is 1 unless an attribute is set.
        ("gam", "GAM", {}, 0.1, 1e-5),
        ("pcgrad", "PCGrad", {}, None, 1e-5),
        ("gradvac", "GradVac", {}, None, 1e-5),  # These cosines are all below the target.
        ("cagrad", "CAGrad", {}, None, 2e-3),  # SciPy stops early.
    ],
)
def test_it_matches_infty(infty, name, peer, options, r, tolerance):
    kind, options, losses = CASES[name][0], CASES[name][1] | options, min(CASES[name][2], 2)
    model, other = Tasks(), Tasks()
    start = weights(model)
    ours = kind(SGD(model.trunk.parameters()), model=model, **options)
    params = list(other.trunk.parameters())
    theirs = getattr(infty, peer)(
        params, SGD(params), other, options | {"task_id": 1, "S_T": [0.3]}
    )
    theirs.grad_norm_rho = r
    for step in range(2 if name == "gradvac" else 5):
        closures = [partial(backward, model, step, task) for task in range(losses)]
        ours.step(closures if losses > 1 else closures[0])
        theirs.set_closure(lambda step=step: (None, [other(step, t) for t in range(losses)]))
        theirs.step()
    assert relative_error(weights(model) - start, weights(other) - start) < tolerance


def direction(kind, gradients, **options):
    """The gradient that the base optimizer is given for these."""
    model = nn.Linear(len(gradients[0]), 1, bias=False)
    optimizer = kind(SGD(model.parameters()), model=model, **options)
    optimizer.step([lambda each=each: model(each).backward() for each in gradients])
    return model.weight.grad[0]


@pytest.mark.parametrize("seed", range(12))
def test_cagrad_finds_the_best_direction_for_gradients_of_any_lengths(seed):
    torch.manual_seed(seed)
    count, calpha = 2 + seed % 4, (0.1, 0.5, 1.5)[seed % 3]
    gradients = list(torch.randn(count, 8) * 10 ** (torch.rand(count, 1) * 4 - seed))
    expected = formulas.cagrad(gradients, {}, calpha, 0)
    assert relative_error(direction(sw.CAGrad, gradients, calpha=calpha), expected) < 1e-4


@pytest.mark.parametrize(
    ("kind", "options", "scales", "expected"),
    [
        (sw.CAGrad, {"calpha": 0.5}, (1, -1), 0),
        (sw.CAGrad, {"calpha": 0.5}, (3, -1), 0.5),
        (sw.CAGrad, {"calpha": 2.0}, (3, -1), 0),  # Any move harms one loss.
        (sw.CAGrad, {"calpha": 0.5}, (1, 1, 1), 1.5),
        (sw.CAGrad, {}, (0, 0), 0),
        (sw.PCGrad, {}, (2, 0), 2),
        (sw.PCGrad, {}, (2, -1), 0),
        (sw.PCGrad, {}, (2,), 2),
        (sw.GradVac, {"S_T": 0.5}, (2, 0), 2),
        (sw.GradVac, {"S_T": 0.5}, (2, 1), 3),
        (sw.GradVac, {}, (2,), 2),
    ],
)
def test_gradients_that_are_parallel_or_zero(kind, options, scales, expected):
    line = torch.tensor([1.0, -2.0, 0.5])
    actual = direction(kind, [scale * line for scale in scales], **options)
    torch.testing.assert_close(actual, expected * line, atol=5e-3, rtol=0)


@each_wrapper
@pytest.mark.parametrize("fault", ["raises", "is not finite"])
def test_a_pass_that_fails_changes_nothing(name, fault):
    model = Tasks(dtype=torch.bfloat16)
    optimizer = build(name, model, storage=sw.Storage("disk", path=SWAP))
    calls = []
    train(name, model, optimizer, range(3), lambda *given: calls.append(backward(*given)))
    before = sw.full_state_dict(model, optimizer)
    for failing in range(2 if name == "looksam" else len(calls) // 3):
        left = iter(range(failing, -1, -1))

        def closure(*given, left=left):
            backward(*given)
            if not next(left):
                model.trunk[0].bias.grad[0] = 1 / 0 if fault == "raises" else math.inf

        expected = pytest.warns(RuntimeWarning, match="skipped")
        with pytest.raises(ZeroDivisionError) if fault == "raises" else expected:
            train(name, model, optimizer, [3], closure)
        assert_identical(sw.full_state_dict(model, optimizer), before)


@each_wrapper
def test_loss_scaling_finds_a_scale_and_follows_fp32(name):
    model, plain = Tasks(dtype=torch.float16), Tasks().half().float()
    start, scaling = weights(plain), sw.LossScaling(init_scale=2.0**19)
    optimizer = build(name, model, eps=1.0, loss_scaling=scaling)
    for step in range(4):
        train(name, model, optimizer, [step])
        while not optimizer.grad_norm.isfinite():
            train(name, model, optimizer, [step])
    train(name, plain, build(name, plain, eps=1.0), range(4))
    masters = parameters_to_vector(sw.full_state_dict(model, optimizer)["model"].values())
    assert 1 < optimizer.loss_scale < 2**19
    assert relative_error(masters - start, weights(plain) - start) < 2e-2


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(value, tuple))


@pytest.mark.parametrize("name", ["looksam", "pcgrad", "gradvac"])
@pytest.mark.parametrize("base", [sw.AdamW, SGD, partial(SGD, momentum=0)])
def test_its_own_state_is_in_state_dicts_pickles_and_copies(name, base):
    model, loaded = Tasks(), Tasks()
    optimizer = build(name, model, base)
    train(name, model, optimizer, range(2))
    loaded.load_state_dict(model.state_dict())
    pairs = [(loaded, build(name, loaded, base))]
    pairs[0][1].load_state_dict(through_a_file(optimizer.state_dict()))
    pairs += through_a_file((model, optimizer)), copy.deepcopy((model, optimizer))
    for pair in (model, optimizer), *pairs:
        train(name, *pair, range(2, 5))
        assert torch.equal(weights(pair[0]), weights(model))


def test_looksam_can_be_added_to_a_run_and_taken_off_it(tmp_path):
    model, plain, calls = Tasks(), Tasks(), []
    optimizer, base = build("looksam", model), sw.AdamW(plain.parameters())
    train("looksam", model, optimizer, range(1))
    sw.save(tmp_path / "wrapped", model, optimizer)
    sw.load(tmp_path / "wrapped", plain, base)
    assert_identical(
        sw.full_state_dict(plain, base), sw.full_state_dict(model, optimizer.base_optimizer)
    )
    sw.save(tmp_path / "plain", plain, base)
    sw.load(tmp_path / "plain", model, optimizer)
    train("looksam", model, optimizer, [1, 2], lambda *given: calls.append(backward(*given)))
    assert len(calls) == 2 + 1  # With no direction to reuse, it begins with SAM's step.


@each_wrapper
def test_what_it_keeps_follows_storage(name):
    model = Tasks(dtype=torch.bfloat16)
    optimizer = build(name, model, storage=sw.Storage("cpu"))
    train(name, model, optimizer, range(1))
    copies = {"gsam": 2, "looksam": 3, "cflat": 3, "gam": 4}.get(name, CASES[name][2] - 1)
    on_host = (5 + copies) * weights(model).nbytes
    assert optimizer.memory() == {"device": 0, "cpu": on_host, "disk": 0}


@pytest.mark.parametrize("name", SAM_VARIANTS)
def test_it_moves_as_many_copies_as_the_planner_counts(name, monkeypatch):
    model, sweeps, start = Tasks(), [], Sweeper.start
    monkeypatch.setattr(Sweeper, "start", lambda *given: sweeps.append(given[1]) or start(*given))
    train(name, model, optimizer := build(name, model), range(3))
    reads = sum(len(sweep.reads - {LATEST}) for sweep in sweeps)
    writes = sum(len(sweep.writes - {LATEST}) for sweep in sweeps)
    assert NAMED_OPTIMIZERS[name].copy_transfers(optimizer) == pytest.approx(
        (reads / 3, writes / 3)
    )


def test_each_loss_has_its_own_random_numbers_and_statistics():
    model, draws = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), []

    def closure():
        draws.append(torch.randn(4, 2))
        model(draws[-1]).sin().sum().backward()
        return len(draws)

    assert sw.PCGrad(SGD(model.parameters()), model=model).step([closure, closure]) == [1, 2]
    assert not torch.equal(*draws)
    assert model[1].num_batches_tracked == 2


@each_wrapper
def test_options_that_make_no_sense_are_refused(name):
    model, (kind, options, _) = Tasks(), CASES[name]
    for option in options:
        for value in math.nan, "1":
            with pytest.raises(ValueError, match=f"{option} must be"):
                kind(SGD(model.parameters()), model=model, **{option: value})
    with pytest.raises(ValueError, match="use overlap='forward'"):
        build(name, model, overlap="backward")


def test_closures_of_the_wrong_kind_are_refused():
    model = Tasks()
    closure = partial(backward, model, 0, 0)
    for given in closure, [], [model(0, 0)], None:
        with pytest.raises(TypeError, match="a list of closures"):
            build("pcgrad", model).step(given)
    with pytest.raises(ValueError, match="at most 2 losses"):
        build("gradvac", model).step([closure] * 3)
    with pytest.raises(TypeError, match="needs a closure"):
        build("gsam", model).step([closure])


def test_the_example_keeps_the_first_task_by_replaying_it():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/second_task.py"))
    for name in set(example["METHODS"]) - {"AdamW", "PCGrad, replay"}:
        del example["METHODS"][name]
    found = example["compare"](seed=0, steps=100)
    assert found["PCGrad, replay"][0] > found["AdamW"][0] + 20
    assert found["PCGrad, replay"][1] > found["Before the second task"][1] + 20
