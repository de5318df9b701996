"""ZeroFlow against autograd and against plain torch on the same directions."""

import copy
import math
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shardwise as sw
from support.models import awkward, tokens
from support.training import assert_identical, build, relative_error, run

METHODS = ["zo_sgd", "zo_adam", "zo_sgd_sign", "zo_adam_sign", "zo_sgd_conserve", "forward_grad"]


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
        self.blocks = nn.ModuleList([nn.Linear(3, 3)])
        self.last.weight = self.first.weight
        self.register_buffer("x", torch.randn(8, 3))
        self.seen = []

    def forward(self):
        self.seen.append(self.first.weight.detach().clone())
        return self.last(self.blocks[0](self.first(self.x).tanh())).square().mean()


def flat(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()]).double()


def zeroflow(model, lr, **keywords):
    return sw.ZeroFlow(model.parameters(), lr, model=model, **keywords)


@pytest.mark.parametrize(
    "keywords", [{}, {"perturbation_mode": "one_side"}, {"method": "forward_grad"}], ids=str
)
def test_the_mean_of_many_estimates_is_autograds_gradient(keywords):
    reference = Small()
    reference().backward()
    gradient = torch.cat([param.grad.flatten() for param in reference.parameters()])
    errors = []
    for q in (20, 1000):
        model = Small()
        zeroflow(model, 1.0, q=q, **keywords).step(model)
        errors.append(relative_error(flat(reference) - flat(model), gradient))
        assert all(param.grad is None for param in model.parameters())
    assert errors[1] < 1.5 * math.sqrt(len(gradient) / 1000) < errors[0]


@pytest.mark.parametrize("method", METHODS[:4])
def test_it_is_torchs_optimizer_on_the_estimate(method, device):
    model = nn.Linear(300, 70, bias=False).to(device)
    x, seen = torch.randn(4, 300, device=device), []
    model.forward = lambda: (seen.append(model.weight) or x @ model.weight.T).square().mean()
    ours = zeroflow(
        model, 1e-3, method=method, q=2, zo_eps=0.25, weight_decay=3, storage=sw.Storage("cpu")
    )
    plain = nn.Parameter(model.weight.detach().clone())
    theirs = (torch.optim.AdamW if "adam" in method else torch.optim.SGD)(
        [plain], 1e-3, weight_decay=3
    )
    start = plain.detach().clone()
    for _ in range(3):
        ours.step(model)
        plain.grad = torch.zeros_like(plain)
        for ahead, behind in zip(seen[-4:-2], seen[-2:], strict=True):
            slope = ((x @ ahead.T).square().mean() - (x @ behind.T).square().mean()) / 0.5
            plain.grad += (slope.sign() if "sign" in method else slope) * (ahead - behind) / 0.5 / 2
        theirs.step()
    assert relative_error(model.weight - start, plain - start) < 1e-3


@pytest.mark.parametrize("rounding", ["remainder", "stochastic"])
def test_a_thousand_steps_at_lr_zero_change_no_bit(rounding):
    model = Small().bfloat16()
    model.first.bias.data[0] = -0.0
    before = copy.deepcopy(model.state_dict())
    optimizer = zeroflow(model, 0.0, rounding=rounding)
    for _ in range(1000):
        optimizer.step(model)
    assert not torch.equal(*model.seen[-2:])
    for name, value in model.state_dict().items():
        assert torch.equal(value.view(torch.int16), before[name].view(torch.int16))


def test_a_closure_that_raises_halfway_changes_nothing():
    model, optimizer = build(torch.bfloat16, optimizer_class=sw.ZeroFlow)
    before, params = sw.full_state_dict(model, optimizer), list(model.parameters())
    with (
        model.blocks[1].wide.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        optimizer.step(lambda: model(tokens(0)))
    model.calls -= 1
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert model.training
    assert_identical(sw.full_state_dict(model, optimizer), before)


def test_one_block_at_a_time_has_a_copy_and_ties_share_theirs():
    model, copies = awkward(), []

    def look(module, _):
        assert all(earlier() is None for earlier in copies)
        assert model.embed.weight is model.head.weight is not tied
        assert not isinstance(module.weight, nn.Parameter)
        assert isinstance(model.frozen.weight, nn.Parameter)
        copies.append(weakref.ref(module.weight))

    tied = model.embed.weight
    for block in model.blocks:
        block.wide.register_forward_pre_hook(look)
    zeroflow(model, 1e-3).step(lambda: model(tokens(0)))
    assert len(copies) == 4


def test_sparsity_masks_its_share_anew_at_each_step():
    model = nn.Linear(400, 300)
    optimizer = zeroflow(model, 0.1, method="zo_sgd_sign", gradient_sparsity={"weight": 0.1})
    masks = []
    for _ in range(2):
        weight, bias = model.weight.clone(), model.bias.clone()
        optimizer.step(lambda: model(torch.ones(400)).sum())
        masks.append(model.weight == weight)
        assert (model.bias != bias).all()
    assert masks[0].float().mean() == pytest.approx(0.1, abs=0.004)
    assert (masks[0] & masks[1]).float().mean() == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.usefixtures("small_chunks")
def test_a_conservative_step_never_raises_the_loss(dtype):
    model = awkward(dtype)
    optimizer = zeroflow(model, 6e-3, method="zo_sgd_conserve", q=2, weight_decay=1.0)
    tried, changes = [], []
    for step in range(12):
        before = optimizer.step(lambda step=step: tried.append(model(tokens(step))) or tried[-1])
        with torch.no_grad():
            after = model(tokens(step))
        assert after == min(tried[-3:])
        changes.append(after - before)
    assert min(changes) < 0 >= max(changes)


def test_it_leaves_modes_and_random_state_alone_and_dropout_out():
    def trained(dropout, seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 9), nn.Dropout(dropout), nn.Linear(9, 1).eval())
        state = torch.manual_seed(seed).get_state()
        zeroflow(model, 0.1).step(lambda: model(torch.ones(4)).square())
        assert torch.equal(torch.get_rng_state(), state)
        assert [module.training for module in model.modules()] == [True, True, True, False]
        return flat(model)

    assert torch.equal(trained(0.5, 1), trained(0, 2))


def test_a_closure_that_draws_its_batch_gets_one_for_each_step():
    model, batches = nn.Linear(4, 1), []
    optimizer = zeroflow(model, 0.1)
    for _ in range(2):
        optimizer.step(lambda: model(batches.append(torch.randn(4)) or batches[-1]))
    assert [torch.equal(batches[0], batch) for batch in batches] == [True, True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rounding", ["remainder", "stochastic"])
def test_16_bit_weights_keep_small_perturbations_and_updates(dtype, rounding):
    def moved(dtype):
        model = nn.Linear(512, 512, bias=False).to(dtype)
        nn.init.constant_(model.weight, 1.5)
        seen, losses = [], iter([1.0, 0.0])
        model.forward = lambda: seen.append(model.weight.float() - 1.5) or next(losses)
        optimizer = zeroflow(model, 1e-4, method="zo_sgd_sign", zo_eps=1e-4, rounding=rounding)
        optimizer.step(model)
        return seen[0], 1.5 - sw.full_state_dict(model, optimizer)["model"]["weight"]

    for actual, exact in zip(moved(dtype), moved(torch.float32), strict=True):
        assert abs((actual * exact).sum() / exact.square().sum() - 1) < 0.08


def test_with_stochastic_rounding_sgd_has_no_state():
    model = awkward(torch.bfloat16)
    assert not any(zeroflow(model, 1e-3, rounding="stochastic").memory().values())


def test_a_loss_that_is_not_finite_skips_the_step():
    model = Small()
    before = flat(model)
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert zeroflow(model, 0.1).step(lambda: model() * math.inf).isnan()
    assert torch.equal(flat(model), before)


def test_a_compiled_model_is_perturbed_too():
    plain, compiled = awkward(), torch.compile(awkward(), backend="eager")
    for model in (plain, compiled):
        with torch.no_grad():
            model(tokens(0))
        zeroflow(model, 1e-3).step(lambda model=model: model(tokens(0)))
    assert torch.equal(flat(compiled), flat(plain))


def test_a_weight_that_a_hook_computes_is_perturbed_before_that():
    model = nn.Sequential(prune.l1_unstructured(nn.Linear(4, 1, bias=False), "weight", 0))
    losses = []
    zeroflow(model, 0.1).step(
        lambda: losses.append(model(torch.ones(4)).item()) or np.float32(losses[-1])
    )
    assert losses[0] != losses[1]


def test_a_closure_may_catch_the_models_error():
    model = nn.Sequential(nn.Linear(4, 1))
    weight = model[0].weight

    def closure():
        with pytest.raises(RuntimeError):
            model(torch.ones(3))
        assert model[0].weight is weight
        return model(torch.ones(4))

    zeroflow(model, 0.1).step(closure)


def test_forward_grad_gets_through_torchs_attention():
    def moved(**keywords):
        torch.manual_seed(0)
        model, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 3, 8)
        before = flat(model)
        zeroflow(model, 1.0, **keywords).step(lambda: model(x, x, x)[0].square().mean())
        return flat(model) - before

    assert relative_error(moved(method="forward_grad"), moved()) < 1e-2


def test_weights_that_no_forward_saw_are_reported():
    model = Small()
    with pytest.raises(RuntimeError, match="did not call model="):
        zeroflow(model, 0.1).step(lambda: model.first.weight.sum())
    with pytest.warns(RuntimeWarning, match=r"blocks\.0\.bias is in a block"):
        zeroflow(model, 0.1).step(lambda: model.first(model.x).sum())
    with pytest.raises(TypeError, match="must return a loss"):
        zeroflow(model, 0.1).step(lambda: model.first(model.x))
    with pytest.raises(RuntimeError, match="has a derivative"):
        zeroflow(model, 0.1, method="forward_grad").step(lambda: model().item())


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"method": "zo_adam_conserve"}, "method must be"),
        ({"q": 0}, "q must be"),
        ({"zo_eps": 0}, "zo_eps must be"),
        ({"gradient_sparsity": 1.5}, "gradient_sparsity must be"),
        ({"gradient_sparsity": {"embed": 0.5}}, "names 'embed'"),
        ({"max_grad_norm": 1.0}, "cannot take max_grad_norm"),
        ({"offload_grads": True}, "cannot take offload_grads"),
        ({"overlap": "backward"}, "cannot take overlap='backward'"),
        ({"method": "zo_sgd_conserve", "rounding": "remainder"}, "rounding='stochastic'"),
    ],
)
def test_bad_options_are_refused_at_once(keywords, cause):
    with pytest.raises(ValueError, match=cause):
        build(optimizer_class=sw.ZeroFlow, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_gpu_makes_the_same_run(method):
    on_cpu, on_gpu = (
        run(device=device, optimizer_class=sw.ZeroFlow, method=method, zo_eps=1e-2)["losses"]
        for device in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
