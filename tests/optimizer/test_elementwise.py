"""`Elementwise`, against the optimizers that it wraps."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

import shardwise as sw
from shardwise.schedule.state import slices

ELEVEN = {
    optim.SGD: {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
    optim.Adam: {"amsgrad": True, "weight_decay": 0.1},
    optim.AdamW: {"maximize": True, "fused": True},
    optim.Adamax: {"foreach": True},
    optim.NAdam: {},
    optim.RAdam: {},
    optim.Adagrad: {"initial_accumulator_value": 0.3, "lr_decay": 0.1},
    optim.Adadelta: {},
    optim.RMSprop: {"centered": True, "momentum": 0.5},
    optim.Rprop: {},
    optim.ASGD: {"t0": 3, "lambd": 0.1},
}


class OldStyle(optim.Optimizer):
    """Counts in its groups and in Python numbers, starts from the weights and assigns `.data`."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for param in group["params"]:
                if param.grad is None or not param.requires_grad:
                    continue
                state = self.state[param]
                if not state:
                    state.update(start=param.data.clone(), last=torch.zeros_like(param))
                    state["rates"] = 0
                state["rates"] += group["lr"]
                state["before"], state["last"] = state["last"], param.grad
                change = (state["before"] + state["last"]) * state["rates"] / group["step"]
                param.data = param.data.lerp(state["start"], 0.125) - change


CLASSES = ELEVEN | {OldStyle: {}}
each_class = pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setitem(slices.UPDATE_NUMEL, "cpu", 8192)


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [(320, 64), (64,), (4, 4, 2, 2), ()]
    drawn = [torch.randn(shape, generator=generator).bfloat16().to(dtype) for shape in shapes]
    return nn.ParameterList(drawn)


def build(kind, model, wraps=True, **keywords):
    groups = [{"params": list(model)[:2]}, {"params": list(model)[2:], "lr": 0.03}]
    options = {"lr": 0.01, **CLASSES[kind], **keywords}
    return sw.Elementwise(kind, groups, **options) if wraps else kind(groups, **options)


def train(model, optimizer, steps):
    """The second parameter has its first gradient late, and the rates change at every step."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for index, param in enumerate(model):
            grad = torch.randn(param.shape, generator=generator).bfloat16().to(param)
            param.grad = None if index == 1 and step < 4 else grad
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9


def assert_same(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-6, atol=1e-7)


@each_class
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_masters_and_state_follow_the_wrapped_optimizer(kind, dtype, tmp_path):
    model, plain = weights(dtype), weights()
    storage = sw.Storage("disk", path=tmp_path) if dtype == torch.bfloat16 else sw.Storage()
    ours, theirs = build(kind, model, storage=storage), build(kind, plain, wraps=False)
    train(model, ours, range(9))
    train(plain, theirs, range(9))
    full = sw.full_state_dict(model, ours)
    assert_same(full["model"].values(), plain)
    for name, param in plain.named_parameters():
        for key, value in theirs.state[param].items():
            own = full["optimizer"]["state"][name][key]
            assert_same([own.float()], [torch.as_tensor(value).float()])


@pytest.mark.gpu
@each_class
def test_state_that_is_streamed_through_a_gpu_follows_the_wrapped_optimizer(kind):
    model, plain = weights(torch.bfloat16).cuda(), weights()
    train(model, ours := build(kind, model, storage=sw.Storage("cpu")), range(6))
    train(plain, build(kind, plain, wraps=False), range(6))
    masters = sw.full_state_dict(model, ours)["model"].values()
    torch.testing.assert_close(list(masters), list(plain))


@each_class
def test_state_passes_both_ways_by_state_dicts_and_by_files(kind, tmp_path):
    expected = weights()
    train(expected, build(kind, expected, wraps=False), range(12))

    def hand_over(old, wraps):
        new = build(kind, model, wraps)
        new.load_state_dict(copy.deepcopy(old.state_dict()))
        return new

    # These start from the gradient, weight or rate of a parameter's first step.
    first = 5 if kind in (optim.SGD, OldStyle, optim.Rprop, optim.ASGD) else 2
    model = weights()
    train(model, optimizer := build(kind, model), range(first))
    train(model, optimizer := hand_over(optimizer, False), range(first, 7))
    train(model, optimizer := hand_over(optimizer, True), [7])
    sw.save(tmp_path / "ours", model, optimizer)
    sw.load(tmp_path / "ours", model := weights(), optimizer := build(kind, model))
    train(model, optimizer, [8])
    train(model, optimizer := hand_over(optimizer, False), [9])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "pt")
    sw.load(tmp_path / "pt", model := weights(), optimizer := build(kind, model))
    train(model, optimizer, [10])
    model, optimizer = copy.deepcopy((model, optimizer))
    train(model, optimizer, [11])
    torch.testing.assert_close(list(model), list(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", [optim.Rprop, optim.Adagrad, optim.NAdam, optim.ASGD])
def test_torch_can_start_from_state_that_has_made_no_step(kind):
    model, expected = weights(), weights()
    ours, theirs = build(kind, model), build(kind, model, wraps=False)
    ours.bind()
    theirs.load_state_dict(copy.deepcopy(ours.state_dict()))
    train(model, theirs, range(4, 7))
    train(expected, build(kind, expected, wraps=False), range(4, 7))
    assert_same(model, expected)


@pytest.mark.parametrize("kind", [optim.NAdam, OldStyle])
def test_a_skipped_step_advances_no_scalar(kind):
    model, expected = weights(), weights()
    optimizer = build(kind, model, max_grad_norm=math.inf)
    train(model, optimizer, range(2))
    model[0].grad[0] = math.nan
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    train(model, optimizer, range(2, 6))
    train(expected, build(kind, expected, wraps=False), range(6))
    assert_same(model, expected)


def test_fp16_weights_follow_scaled_gradients_and_a_scheduler_that_sets_momentum():
    model, plain = weights(torch.float16), weights()
    ours = sw.Elementwise(optim.SGD, model, loss_scaling=sw.LossScaling(init_scale=8.0))
    theirs = optim.SGD(plain)
    for each, optimizer in (model, ours), (plain, theirs):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for step in range(1, 6):
            loss = sum(param.float().sum() for param in each) * step
            (ours.scale_loss(loss) if optimizer is ours else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert_same(sw.full_state_dict(model, ours)["model"].values(), plain)


@pytest.mark.parametrize("kind", [optim.ASGD, optim.SGD, optim.Rprop, optim.Adagrad, OldStyle])
def test_torch_resumes_from_a_converted_checkpoint(kind, tmp_path):
    model, plain = weights(), weights()
    train(model, ours := build(kind, model), range(3))  # One parameter has made no step.
    sw.save(tmp_path / "ours", model, ours)
    sw.checkpoint.convert(tmp_path / "ours", tmp_path / "theirs.pt", to="torch")
    saved, theirs = torch.load(tmp_path / "theirs.pt"), build(kind, plain, wraps=False)
    plain.load_state_dict(saved["model"])
    theirs.load_state_dict(saved["optimizer"])
    train(model, ours, range(6, 9))
    train(plain, theirs, range(6, 9))
    torch.testing.assert_close(list(plain), list(model))


class CountsOwnSteps(OldStyle):
    def step(self, closure=None):
        groups = self.param_groups
        self.param_groups = [g for g in groups if any(p.grad is not None for p in g["params"])]
        super().step()
        self.param_groups = groups


@pytest.mark.parametrize("kind", [OldStyle, CountsOwnSteps])
def test_a_group_without_gradients_counts_as_the_class_does(kind):
    model, plain = weights(), weights()
    for each, make in (model, partial(sw.Elementwise, kind)), (plain, kind):
        optimizer = make([{"params": [param]} for param in each])
        for step in range(5):
            each[0].requires_grad_(step > 1)
            optimizer.zero_grad()
            sum(p.square().sum() for p in each if step != 3 or p is not each[1]).backward()
            optimizer.step()
    assert_same(model, plain)


@pytest.mark.parametrize("by_file", [False, True])
def test_going_back_to_before_the_first_step_resets_a_counter_in_the_groups(by_file, tmp_path):
    model, expected = weights(), weights()
    optimizer = build(OldStyle, model)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    sw.save(tmp_path / "start", model, optimizer)
    train(model, optimizer, range(3))
    if by_file:
        sw.load(tmp_path / "start", model, optimizer)
    else:
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    train(model, optimizer, range(3))
    train(expected, build(OldStyle, expected, wraps=False), range(3))
    assert_same(model, expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_restores_a_counter_in_the_groups(tmp_path):
    train(model := weights(), optimizer := build(OldStyle, model), range(3))
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(model := weights(), optimizer := build(OldStyle, model))
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, state)
    assert [group["step"] for group in optimizer.param_groups] == [3, 3]


def test_a_parameter_that_has_made_no_step_keeps_its_master_and_starts_afresh(tmp_path):
    plain = nn.ParameterList(param / 3 for param in weights())
    train(plain, optimizer := build(OldStyle, plain), range(2))
    sw.save(tmp_path / "early", plain, optimizer)
    train(model := weights(torch.bfloat16), ours := build(OldStyle, model), range(6))
    sw.load(tmp_path / "early", model, ours)
    train(model, ours, range(2, 6))
    train(plain, optimizer, range(2, 6))
    assert_same(sw.full_state_dict(model, ours)["model"].values(), plain)


class PlainLion(optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, options)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            (beta1, beta2), lr = group["betas"], group["lr"]
            for param in (param for param in group["params"] if param.grad is not None):
                average = self.state[param].get("exp_avg", 0)
                param *= 1 - lr * group["weight_decay"]
                param -= lr * (beta1 * average + (1 - beta1) * param.grad).sign()
                self.state[param]["exp_avg"] = beta2 * average + (1 - beta2) * param.grad


def test_lion_resumes_from_state_that_counts_no_steps():
    plain = weights()
    theirs = PlainLion(plain, lr=0.01, betas=(0.8, 0.95), weight_decay=0.1)
    train(plain, theirs, range(3))
    ours = sw.Lion(model := copy.deepcopy(plain))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(model, ours, range(3, 6))
    train(plain, theirs, range(3, 6))
    assert_same(model, plain)


def stepping(name, change):
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.data.sub_(change(self, param, param.grad), alpha=self.param_groups[0]["lr"])

    def init(self, params, lr=1e-9):
        optim.Optimizer.__init__(self, params, {"lr": lr, "mode": 1})
        self.calls, self.history = 0, []

    return type(name, (optim.Optimizer,), {"__init__": init, "step": step})


def counted(optimizer, param, grad):
    optimizer.calls += 1
    return grad * (optimizer.calls < 1000)


def counted_lazily(optimizer, param, grad):
    optimizer.seen = getattr(optimizer, "seen", torch.zeros(())) + 1
    return grad * (optimizer.seen < 1000)


def adapted(optimizer, param, grad):
    group = optimizer.param_groups[0]
    group["seen"] = group.get("seen", 0) + grad.numel()
    return grad


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (optim.Adafactor, "row_var"),
        (optim.Muon, "2D"),
        (optim.LBFGS, "closure"),
        (optim.SparseAdam, "dense"),
        (stepping("Lars", lambda _, p, g: g * p.norm() / g.norm()), "norm"),
        (stepping("Centred", lambda _, p, g: g - g.mean(-1, True) * (g.ndim > 1)), "mean"),
        (stepping("Noisy", lambda _, p, g: g + 1e-9 * torch.randn_like(g)), "randn_like"),
        (stepping("ByExpert", lambda _, p, g: g * (g.ndim != 3)), "other results"),
        (stepping("CountingLazily", counted_lazily), r"self\.seen"),
        (stepping("Listing", lambda o, p, g: o.history.append(0) or g), r"self\.history"),
        (stepping("RarelyClipped", lambda _, p, g: g / max(1, g.max().item() / 1e9)), "max"),
        (stepping("Shaped", lambda _, p, g: g / len(g)), "other results"),
        (stepping("Smoothed", lambda _, p, g: g + g.roll(1, -1)), "other results"),
        (stepping("Adapted", adapted), r"group\['seen'\]"),
        (stepping("Counting", counted), r"self\.calls"),
    ],
)
def test_an_optimizer_that_is_not_elementwise_is_refused_by_name(kind, cause):
    with pytest.raises(ValueError, match=f"^{kind.__name__} cannot run as an element.*{cause}"):
        sw.Elementwise(kind, weights())


def test_an_option_that_is_turned_on_later_is_tried_too():
    kind = stepping("Trust", lambda o, p, g: g / g.norm() if o.param_groups[0].get("trust") else g)
    train(model := weights(), optimizer := sw.Elementwise(kind, model), range(2))
    optimizer.param_groups[0]["trust"] = 0.5
    with pytest.raises(ValueError, match="Trust cannot run"):
        optimizer.step()


def test_another_mode_is_tried_before_backward_changes_a_weight():
    kind = stepping("Modal", lambda o, p, g: g / g.norm() if o.param_groups[0]["mode"] > 1 else g)
    model = nn.Linear(4, 4)
    optimizer = sw.Elementwise(kind, model.parameters(), model=model, overlap="backward")
    optimizer.param_groups[0]["mode"] = 2
    with pytest.raises(ValueError, match="Modal cannot run"):
        model(torch.ones(4))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="must be a subclass"):
        sw.Elementwise("os.system", weights())
    with pytest.raises(TypeError, match="AdamW is shardwise's own"):
        sw.Elementwise(sw.AdamW, weights())
    with pytest.raises(TypeError, match="momentun"):
        sw.Elementwise(optim.SGD, weights(), momentun=0.9)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        sw.Elementwise(optim.SGD, weights(), lr=-1)


def test_an_option_that_needs_new_state_is_refused_before_any_weight_changes():
    model = weights()
    train(model, optimizer := sw.Elementwise(optim.SGD, model), range(2))
    before = copy.deepcopy(model)
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ValueError, match=r"SGD now keeps state\['momentum_buffer'\]"):
        optimizer.step()
    assert all(map(torch.equal, model, before))


def test_global_step_hooks_see_one_step():
    model, seen = weights(), []
    with register_optimizer_step_post_hook(lambda own, *_: seen.append(own)):
        train(model, optimizer := build(optim.NAdam, model), [0])
    assert seen == [optimizer]


def test_a_rule_may_declare_an_initial_value(tmp_path):
    class AdagradRule(sw.Rule):
        state = {"sum": sw.State(initial=0.3)}

        def update(self, param, grad, state, group, step):
            param.addcdiv_(grad, state["sum"].addcmul_(grad, grad).sqrt(), value=-group["lr"])

    model, plain = weights(), weights()
    ours = sw.Optimizer(
        model, AdagradRule(), {"lr": 0.1}, storage=sw.Storage("disk", path=tmp_path)
    )
    empty = ours.state_dict()
    for restart in (lambda: None, ours.state.clear, lambda: ours.load_state_dict(empty)):
        restart()
        lr = ours.param_groups[0]["lr"]
        train(model, ours, [5, 6])
        train(plain, optim.Adagrad(plain, lr, eps=0, initial_accumulator_value=0.3), [5, 6])
        assert_same(model, plain)
