"""Muon against torch's, and a user's own rule for whole matrices."""

import copy
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shardwise as sw
from shardwise.optim import muon
from shardwise.plan.matrices import MatrixWork
from shardwise.schedule.state import slices
from support.models import awkward
from support.training import SWAP, assert_identical, relative_error, run

pytestmark = pytest.mark.filterwarnings("error:Muon found no")
needs_torchs = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has no Muon")

SHAPES = [(24, 70), (70, 24), (33, 33), (1, 9)]


def drawn(shapes, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def weights(shapes, device="cpu"):
    return [nn.Parameter(values * 0.1) for values in drawn(shapes, 0, device)]


def step_on(params, optimizer, seeds):
    for seed in seeds:
        for param, grad in zip(params, drawn([p.shape for p in params], seed), strict=True):
            param.grad = grad.to(param)
        optimizer.step()


def assert_moved_alike(actual, expected, starts, tolerance):
    for own, other, start in zip(actual, expected, starts, strict=True):
        assert relative_error(own.cpu() - start, other - start) < tolerance


@needs_torchs
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "adjust_lr_fn": "match_rms_adamw", "nesterov": False, "weight_decay": 0.5},
        {"momentum": 0.5, "ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "eps": 100.0},
    ],
)
@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_it_is_torchs_muon(device, monkeypatch, options, has_bfloat16):
    """With torch's own products only fp32 rounding differs. Others round the iteration apart."""
    monkeypatch.setattr(muon, "multiplies_bfloat16", lambda _: has_bfloat16)
    ours, theirs = weights(SHAPES, device), weights(SHAPES)
    optimizer = sw.Muon(ours, storage=sw.Storage("cpu"), **options)
    step_on(ours, optimizer, range(1, 5))
    step_on(theirs, torch.optim.Muon(theirs, **options), range(1, 5))
    tolerance = 1e-4 if has_bfloat16 and device == "cpu" else 3e-2
    assert_moved_alike(ours, theirs, weights(SHAPES), tolerance)


@needs_torchs
def test_experts_are_one_matrix_each_and_a_convolution_is_one(device):
    shapes = [(3, 20, 12), (8, 2, 3, 3)]
    ours = weights(shapes, device)
    theirs = [nn.Parameter(m.detach().cpu().clone()) for m in (*ours[0], ours[1].flatten(1))]
    starts, peer = copy.deepcopy(theirs), torch.optim.Muon(theirs)
    step_on(ours, sw.Muon(ours), [1])
    for param, grad in zip(theirs, (*ours[0].grad, ours[1].grad.flatten(1)), strict=True):
        param.grad = grad.cpu()
    peer.step()
    assert_moved_alike([*ours[0], ours[1].flatten(1)], theirs, starts, 3e-2)


def orthogonalized(model, groups=None):
    optimizer = sw.Muon(groups or model.parameters(), model=model)
    optimizer.bind()
    names = {param: name for name, param in model.named_parameters()}
    return {names[p] for p, state in optimizer.state.items() if "momentum_buffer" in state}


def test_only_hidden_matrices_are_orthogonalized_unless_a_group_chooses():
    model = awkward()
    model.blocks[0].experts_bias = nn.Parameter(torch.zeros(2, 50))
    parts = ("tall.weight", "wide.weight", "experts")
    assert orthogonalized(model) == {f"blocks.{i}.{part}" for i in (0, 1) for part in parts}
    groups = [
        {"params": [model.embed.weight, model.blocks[0].norm.weight], "use_muon": True},
        {"params": model.blocks[1].parameters(), "use_muon": False},
    ]
    assert orthogonalized(model, groups) == {"embed.weight"}
    plain = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    assert orthogonalized(plain) == {"1.weight"}
    with pytest.warns(UserWarning, match="no hidden matrix"):
        orthogonalized(nn.Linear(4, 4))


class Block(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.linear, self.inner = nn.Linear(4, 4), inner


def linears(kind):
    return kind(nn.Linear(4, 4), nn.Linear(4, 4))


def as_list(*modules):
    return nn.ModuleList(modules)


def choices_in_usual_layouts(stage):
    in_sequential = nn.Sequential(Block(as_list(nn.Linear(4, 4))), Block(nn.LayerNorm((2, 4))))
    layouts = [
        {"stem": nn.Conv2d(3, 4, 2), "body": in_sequential, "head": nn.Linear(4, 2)},
        {"body": as_list(Block()), "heads": linears(as_list)},
        {"tables": as_list(nn.Embedding(9, 4)), "body": linears(nn.Sequential)},
        {"body": linears(as_list), "norm": nn.LayerNorm((2, 4)), "late": nn.Embedding(9, 4)},
    ]
    choices = []
    for parts in layouts:
        model = nn.Module()
        model.positions = nn.Parameter(torch.zeros(1, 5, 4))
        for name, part in parts.items():
            model.add_module(name, part)
        if stage:
            model = sw.shard(model, stage, blocks=list(model.body))
        choices.append(orthogonalized(model))
    return choices


def test_the_trunk_is_told_from_heads_and_norms_under_any_sharding(ranks):
    expected = [
        {"body.0.linear.weight", "body.0.inner.0.weight", "body.1.linear.weight"},
        {"body.0.linear.weight"},
        {"body.0.weight"},
        {"body.0.weight"},
    ]
    assert choices_in_usual_layouts(None) == expected
    assert ranks(2, choices_in_usual_layouts, 3) == [expected] * 2


def test_the_rest_takes_torchs_adamw():
    shapes = [(7,), (5, 6), (4, 4)]
    ours, theirs = weights(shapes), weights(shapes)
    own = {"lr": 0.03, "betas": (0.5, 0.6), "eps": 0.1}
    groups = [{"params": ours[::2]}, {"params": ours[1:2], "use_muon": False, **own}]
    optimizer = sw.Muon(groups, lr=0.1, adamw_lr_ratio=0.1, adamw_betas=(0.8, 0.9), adamw_eps=0.5)
    groups = [{"params": theirs[:1]}, {"params": theirs[1:2], **own}]
    step_on(ours, optimizer, range(1, 4))
    step_on(theirs, torch.optim.AdamW(groups, 0.01, (0.8, 0.9), 0.5, 0.1), range(1, 4))
    torch.testing.assert_close(ours[:2], theirs[:2])


def test_without_a_model_an_embedding_is_refused_before_any_change():
    model = nn.Embedding(9, 4)
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match="is an embedding"):
        step_on([model.weight], sw.Muon(model.parameters()), [1])
    assert torch.equal(model.weight, before)


@needs_torchs
@pytest.mark.parametrize("through", ["state dict", "file"])
def test_a_run_passes_to_torchs_muon_and_back(tmp_path, monkeypatch, through):
    monkeypatch.setattr(muon, "multiplies_bfloat16", lambda _: True)
    model, reference = (nn.ParameterList(weights(SHAPES)) for _ in range(2))
    step_on(reference, torch.optim.Muon(reference, lr=0.02, momentum=0.9), range(1, 7))

    theirs = torch.optim.Muon(model.named_parameters(), lr=0.02, momentum=0.9)
    step_on(model, theirs, (1, 2))
    ours = sw.Muon(model.parameters(), storage=sw.Storage("disk", path=SWAP))
    if through == "file":
        torch.save(
            {"model": model.state_dict(), "optimizer": theirs.state_dict()}, tmp_path / "a.pt"
        )
        sw.load(tmp_path / "a.pt", model, ours)
    else:
        ours.load_state_dict(theirs.state_dict())
    step_on(model, ours, (3, 4))
    theirs = torch.optim.Muon(model.parameters())
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    step_on(model, theirs, (5, 6))
    assert_moved_alike(model, reference, weights(SHAPES), 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1.5},
        {"ns_steps": 100},
        {"ns_coefficients": (1.0, 2.0)},
        {"adjust_lr_fn": "rms"},
        {"adamw_eps": -1},
        {"use_muon": "yes"},
        {"betas": (0.9, 0.95)},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sw.Muon([{"params": weights(SHAPES), **options}])


def test_in_backward_a_gradient_that_is_not_finite_changes_nothing_of_its_matrix(device):
    model = nn.ParameterList(weights(SHAPES[:2], device))
    optimizer = manuals_optimizer()([*model], model=model, overlap="backward", lr=0.1)
    optimizer.bind()
    (model[0].sum() * torch.nan + model[1].square().sum()).backward()
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    assert [
        torch.equal(*pair) for pair in zip(model, weights(SHAPES[:2], device), strict=True)
    ] == [
        True,
        False,
    ]
    assert not optimizer.state_dict()["state"][0]["momentum"].any()


def manuals_optimizer():
    page = (Path(__file__).parents[2] / "docs/custom-optimizers.md").read_text()
    code = next(c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "transform_" in c)
    names = {"sw": sw, "torch": torch}
    exec(code, names)
    rule = names["SpectralRule"]

    class Rule(rule):
        def is_matrix(self, param):
            return True

    return lambda params, lr, **keywords: sw.Optimizer(params, Rule(), {"lr": lr}, **keywords)


class RowNormalized(sw.Rule):
    """It has state on both sides of its transform, which mixes all rows."""

    matrix_state = {"momentum": sw.State(), "squares": sw.State()}

    def update(self, param, grad, state, group, step):
        param.sub_(grad, alpha=group["lr"])

    def direction(self, grad, state, group, step):
        return state["momentum"].mul_(0.9).add_(grad)

    def transform_matrix(self, matrix, group, step):
        return matrix.cumsum(0) / matrix.norm()

    def matrix_lr(self, shape, group):
        return group["lr"] * shape[1] / shape[0]

    def apply_direction(self, param, direction, state, group, step):
        state["squares"].add_(direction.square().mean(1, keepdim=True))
        param.addcdiv_(direction, state["squares"].sqrt() + 1e-3, value=-group["matrix_lr"])


def test_a_users_rules_equal_plain_torch(device):
    ours, theirs = weights(SHAPES, device), weights(SHAPES)
    storage = sw.Storage("disk", path=SWAP)
    step_on(ours, sw.Optimizer(ours, RowNormalized(), {"lr": 0.1}, storage=storage), (1, 2))
    step_on(ours, manuals_optimizer()(ours, 0.1, storage=storage), (3,))
    gradients = zip(*(drawn(SHAPES, seed) for seed in (1, 2, 3)), strict=True)
    for own, param, (first, second, third) in zip(ours, theirs, gradients, strict=True):
        squares = 0
        for momentum in (first, 0.9 * first + second):
            direction = momentum.cumsum(0) / momentum.norm()
            squares = squares + direction.square().mean(1, keepdim=True)
            param = param - 0.1 * param.shape[1] / len(param) * direction / (squares.sqrt() + 1e-3)
        left, _, right = torch.linalg.svd(third, full_matrices=False)
        assert relative_error(own, param - 0.1 * left @ right) < 1e-5


def row_normalized(params, lr, **keywords):
    return sw.Optimizer(params, RowNormalized(), {"lr": lr}, **keywords)


def on_several_ranks(stage):
    expected = run(optimizer_class=row_normalized, stage=stage)
    for chunk_bytes in (slices.CHUNK_BYTES, 1 << 10):
        with patch.object(slices, "CHUNK_BYTES", chunk_bytes):
            storage = sw.Storage("disk", path=SWAP)
            keywords = {"stage": stage, "storage": storage, "overlap": "backward"}
            assert_identical(run(optimizer_class=row_normalized, **keywords), expected)

    counts = []
    for overlap in (None, "backward"):
        with patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as spy:
            run(optimizer_class=sw.Muon, stage=stage, steps=1, overlap=overlap)
        counts.append(sum(call.args[0].shape != (50, 50) for call in spy.call_args_list))
    return expected.get("model") if dist.get_rank() == 0 else None, counts


@pytest.mark.parametrize("stage", [1, 3])
def test_ranks_share_the_matrices_out_and_follow_one_process(ranks, stage):
    (model, counts), (_, other_counts) = ranks(2, on_several_ranks, stage)
    torch.testing.assert_close(model, run(optimizer_class=row_normalized)["model"])
    assert counts == other_counts == [2, 2]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"direction": lambda _, grad, *__: grad / grad.norm()}, "direction.* other results"),
        ({"direction": lambda *_: None}, "direction must return a tensor"),
        ({"transform_matrix": lambda _, matrix, *__: matrix.T}, "transform_matrix must return"),
        ({"transform_matrix": lambda _, matrix, *__: torch.rand_like(matrix)}, "two results"),
        ({"takes_stacks": True}, "other matrices of a stack"),
        ({"transform_matrix": sw.Rule.transform_matrix}, "must define transform_matrix"),
    ],
)
def test_a_wrong_rule_for_matrices_is_refused_before_any_change(methods, message):
    params, rule = weights(SHAPES), type("Wrong", (RowNormalized,), methods)
    with pytest.raises((TypeError, ValueError), match=message):
        step_on(params, sw.Optimizer(params, rule(), {"lr": 0.1}), [1])
    assert all(map(torch.equal, params, weights(SHAPES)))


def test_the_planner_counts_the_flops_that_torch_counts():
    shapes = [(24, 70), (70, 24), (3, 20, 12)]
    params = weights(shapes)
    with FlopCounterMode(display=False) as counter:
        step_on(params, sw.Muon(params, ns_steps=3), [1])
    assert MatrixWork(tuple(map(torch.Size, shapes)), 3).flops == counter.get_total_flops()


def two_rows_under_sam(stage):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 2), nn.Linear(2, 5))
    model = model if stage is None else sw.shard(model, stage)
    optimizer = sw.SAM(sw.Muon(model.parameters(), lr=0.1, model=model), model=model)
    optimizer.step(lambda: model(drawn([(4, 9)], 1)[0]).square().mean().backward())
    return sw.full_state_dict(model).get("model")


def test_a_rank_may_have_no_rows_of_a_matrix(ranks):
    actual, expected = ranks(3, two_rows_under_sam, 3)[0], two_rows_under_sam(None)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
