"""The numbers, against `torch.optim.AdamW` on fp32 copies that get the same gradients."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import shardwise as sw
from support.models import awkward, tokens, two_groups
from support.rules import ColumnMomentum
from support.training import relative_error

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def fp32_twin(model):
    twin = awkward()
    twin.load_state_dict(model.state_dict())
    return twin


def give_gradients(model, twin, max_norm=None):
    """Returns the fp64 norm."""
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    norm = torch.stack([grad.double().norm() for grad in grads]).norm().item()
    scale = min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = None if param.grad is None else param.grad.float().cpu() * scale
    return norm


def assert_follows(model, optimizer, twin, reference):
    full = sw.full_state_dict(model, optimizer)
    for name, param in twin.named_parameters():
        assert relative_error(full["model"][name], param) < 1e-6, name
        for key, value in reference.state.get(param, {}).items():
            assert relative_error(full["optimizer"]["state"][name][key], value) < 1e-6, (name, key)


@pytest.mark.parametrize("max_norm", [None, 0.5, 100.0])
@pytest.mark.parametrize("dtype", DTYPES)
def test_masters_follow_torch_for_twenty_steps(device, dtype, max_norm):
    model = awkward(dtype, device)
    twin = fp32_twin(model)
    options = {"lr": 1e-2, "betas": (0.8, 0.95), "weight_decay": 0.1}
    optimizer = sw.AdamW(two_groups(model), max_grad_norm=max_norm, **options)
    reference = torch.optim.AdamW(two_groups(twin), **options)
    for step in range(20):
        model(tokens(step, device=device)).backward()
        if step % 3 == 0:  # its step count falls behind the others'
            model.blocks[0].tall.bias.grad = None
        norm = give_gradients(model, twin, max_norm)
        optimizer.step()
        reference.step()
        optimizer.zero_grad()
        assert optimizer.grad_norm == (pytest.approx(norm, rel=1e-7) if max_norm else None)
    assert_follows(model, optimizer, twin, reference)


def test_defaults_are_torchs():
    params = [nn.Parameter(torch.ones(1))]
    assert sw.AdamW(params).defaults.items() <= torch.optim.AdamW(params).defaults.items()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_thousand_updates_too_small_for_the_weights_add_up(dtype):
    param, exact = nn.Parameter(torch.ones(5, dtype=dtype)), nn.Parameter(torch.ones(5))
    optimizers = sw.AdamW([param], lr=1e-4), torch.optim.AdamW([exact], lr=1e-4)
    param.grad, exact.grad = torch.ones_like(param), torch.ones_like(exact)
    for _ in range(1000):
        for optimizer in optimizers:
            optimizer.step()
    assert exact[0] < 0.91
    assert torch.equal(param, exact.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_pruned_and_reloaded_weights_stay_as_set(device, dtype):
    model = awkward(dtype, device)
    optimizer = sw.AdamW(model.parameters(), storage=sw.Storage("cpu"))
    model(tokens(0, device=device)).backward()
    optimizer.step()

    model.load_state_dict(awkward(dtype, seed=1).state_dict())
    model.blocks[1].wide.weight.data = torch.randn_like(model.blocks[1].wide.weight)
    with torch.no_grad():
        model.blocks[0].tall.weight[::2] = 0
    expected = {name: param.clone() for name, param in model.named_parameters()}
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()

    masters = sw.full_state_dict(model, optimizer)["model"]
    assert not masters["blocks.0.tall.weight"][::2].any()
    for name, param in model.named_parameters():
        assert torch.equal(param, expected[name]), name
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert not torch.equal(model.blocks[1].wide.weight, expected["blocks.1.wide.weight"])


SCHEDULERS = {
    "constant": lambda o: lr_scheduler.ConstantLR(o, total_iters=2),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 3),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 1e-3, 1e-2, step_size_up=2),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.5),
    "warm-up from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 5),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.7),
    "multi-step": lambda o: lr_scheduler.MultiStepLR(o, [1, 3]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 1e-2, total_steps=8),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "polynomial": lambda o: lr_scheduler.PolynomialLR(o),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_every_scheduler(kind):
    model = awkward()
    twin = fp32_twin(model)
    optimizer = sw.AdamW(two_groups(model), model=model, overlap="forward")
    reference = torch.optim.AdamW(two_groups(twin))
    schedulers = [SCHEDULERS[kind](each) for each in (optimizer, reference)]
    for step in range(5):
        model(tokens(step)).backward()
        give_gradients(model, twin)
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step(*([1.0] if kind == "plateau" else []))
    assert_follows(model, optimizer, twin, reference)


def test_added_groups_thawed_parameters_and_a_tensor_learning_rate(device):
    model = awkward(torch.bfloat16, device)
    twin = fp32_twin(model)

    def part(module, in_blocks):
        return [(n, p) for n, p in module.named_parameters() if n.startswith("blocks") == in_blocks]

    storage = sw.Storage("cpu", device_budget="40KB")
    optimizer = sw.AdamW(part(model, False), lr=torch.tensor(1e-2), storage=storage)
    reference = torch.optim.AdamW(part(twin, False), lr=torch.tensor(1e-2).item())
    for step in range(6):
        if step == 2:
            optimizer.add_param_group({"params": part(model, True), "lr": 1e-3})
            reference.add_param_group({"params": part(twin, True), "lr": 1e-3})
        model.frozen.requires_grad_(step in (3, 4))
        model.zero_grad()
        model(tokens(step, device=device)).backward()
        give_gradients(model, twin)
        optimizer.step()
        reference.step()
    assert optimizer.state[model.frozen.weight]["step"] == 2
    assert 0 < optimizer.memory()["device"] <= 40_000
    assert_follows(model, optimizer, twin, reference)


def test_a_closure_runs_with_gradients_and_its_loss_is_returned():
    param = nn.Parameter(torch.tensor([2.0]))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert sw.AdamW([param], lr=0.5, weight_decay=0).step(closure) == 4.0
    assert param.item() == pytest.approx(1.5)


def test_odd_shapes_mixed_types_and_strided_gradients(device):
    torch.manual_seed(0)
    values = [
        torch.randn(0, 3),
        torch.randn(3, 0),
        torch.randn(1, 70_001).bfloat16(),
        torch.randn(2, 300, 257).half(),
        torch.randn(4, 3, 5, 5).bfloat16().to(memory_format=torch.channels_last),
    ]
    params = [nn.Parameter(value.to(device)) for value in values]
    params.append(nn.Parameter(torch.randn(6, 10, device=device)[:, ::2]))
    copies = [nn.Parameter(param.detach().float().cpu().clone()) for param in params]
    optimizer = sw.AdamW(params, storage=sw.Storage("cpu"), max_grad_norm=1e9)
    reference = torch.optim.AdamW(copies)
    for _ in range(3):
        for param, copy in zip(params, copies, strict=True):
            param.grad = torch.randn(*param.shape, 2).to(param)[..., 0]
            copy.grad = param.grad.float().cpu().contiguous()
        optimizer.step()
        reference.step()
    masters = sw.full_state_dict(nn.ParameterList(params), optimizer)["model"]
    for master, copy in zip(masters.values(), copies, strict=True):
        assert relative_error(master, copy) < 1e-6


def test_a_rule_that_measures_gets_sums_over_all_the_rows(device):
    model = awkward(device=device)
    weight = model.blocks[0].tall.weight
    optimizer = ColumnMomentum(model.parameters(), lr=0.1, storage=sw.Storage("cpu"))
    model(tokens(0, device=device)).backward()
    expected = weight - 0.1 * weight.grad / (weight.grad.norm(dim=0) + 0.1)
    optimizer.step()
    assert relative_error(weight, expected) < 1e-6
