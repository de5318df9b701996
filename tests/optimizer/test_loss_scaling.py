"""Loss scaling, against plain torch with fp32 masters and a real `GradScaler`."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STEPS = 12
SKIPPED = 0.0  # in a log, for a norm that is not finite
ADAM = {"lr": 1e-2, "eps": 1e-6}
# The first steps overflow, and so do some after the scale has grown.
SCALING = sw.LossScaling(init_scale=2.0**20, growth_interval=2)


def build(device="cpu"):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*blocks, nn.Linear(16, 3)).to(device, torch.float16)


def losses(model, step, device="cpu", ranks=(0,)):
    for part in range(2):
        for rank in ranks:
            generator = torch.Generator().manual_seed(100 * step + 10 * part + rank)
            batch = torch.randn(8, 16, generator=generator).to(device, torch.float16)
            yield (model(batch).float() - 1).square().mean() / 2 / len(ranks)


def by_torch(limit):
    model = build()
    masters = [nn.Parameter(param.detach().float()) for param in model.parameters()]
    optimizer, log = torch.optim.AdamW(masters, **ADAM), []
    scaler = torch.amp.GradScaler("cpu", SCALING.init_scale, growth_interval=2)
    for step in range(STEPS):
        for loss in losses(model, step):
            scaler.scale(loss).backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad, param.grad = param.grad.float(), None
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(masters, limit or 1e30).item()
        scaler.step(optimizer)
        scaler.update()
        for master, param in zip(masters, model.parameters(), strict=True):
            param.data.copy_(master)
        log.append((scaler.get_scale(), norm if math.isfinite(norm) else SKIPPED))
    return log, [master.detach() for master in masters]


def train(model, optimizer, steps, device="cpu"):
    def closure(step):
        for loss in losses(model, step, device):
            optimizer.scale_loss(loss).backward()

    log = []
    for step in steps:
        optimizer.step(partial(closure, step))
        optimizer.zero_grad()
        norm = optimizer.grad_norm.item()
        log.append((optimizer.loss_scale, norm if math.isfinite(norm) else SKIPPED))
    return log


def masters_of(model, optimizer):
    return list(sw.full_state_dict(model, optimizer).get("model", {}).values())


@pytest.mark.parametrize(
    ("limit", "tier", "keywords"),
    [
        (None, "device", {}),
        (0.1, "cpu", {"overlap": "forward"}),
        (0.1, "disk", {"offload_grads": True}),
    ],
)
def test_the_run_is_torchs(device, tmp_path, limit, tier, keywords):
    model = build(device)
    storage = sw.Storage(tier, path=tmp_path if tier == "disk" else None)
    keywords = ADAM | keywords | {"max_grad_norm": limit, "storage": storage, "model": model}
    optimizer = sw.AdamW(model.parameters(), loss_scaling=SCALING, **keywords)
    scales, norms = zip(*train(model, optimizer, range(STEPS), device), strict=True)
    log, masters = by_torch(limit)
    assert list(scales) == [scale for scale, _ in log]
    assert list(norms) == pytest.approx([norm for _, norm in log], rel=2e-3)
    taken = [index for index, norm in enumerate(norms) if norm]
    assert 0 < taken[0] < taken[-1] - len(taken) + 1, "overflows come first, and between steps"
    assert max(norms) > 0.1
    torch.testing.assert_close(masters_of(model, optimizer), masters, atol=2e-4, rtol=0)


OPTIMIZERS = {
    "zenflow": lambda p, **k: sw.ZenFlow(p, update_interval="auto", topk_ratio=0.25, **k),
    "apollo": lambda p, **k: sw.Apollo(p, rank=2, target_modules=".*", **k),
    "apollo-mini": lambda p, **k: sw.ApolloMini(p, target_modules=".*", **k),
    "galore": lambda p, **k: sw.GaLore(p, rank=2, target_modules=".*", **k),
    "muon": lambda p, eps, **k: sw.Muon([{"params": p, "use_muon": True}], adamw_eps=eps, **k),
    "sam": lambda p, **k: sw.SAM(sw.AdamW(p, **k), model=k["model"]),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_in_fp32_a_scale_changes_nothing(name):
    """A power of two scales fp32 exactly. The large eps would show a gradient left scaled."""

    def run(scaling):
        model = build().float()
        model.register_forward_pre_hook(lambda _, args: args[0].float())
        keywords = {"lr": 1e-2, "eps": 1e-2, "max_grad_norm": 1.0, "loss_scaling": scaling}
        optimizer = OPTIMIZERS[name](model.parameters(), model=model, **keywords)
        return [norm for _, norm in train(model, optimizer, range(6))], list(model.parameters())

    torch.testing.assert_close(run(SCALING), run(None), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["zenflow", "galore", "sam"])
def test_a_resumed_run_is_bit_identical(tmp_path, name):
    def start():
        model = build()
        return model, OPTIMIZERS[name](model.parameters(), model=model, loss_scaling=SCALING)

    whole, loaded = start(), start()
    before = train(*whole, range(6))
    assert before[0] == (SCALING.init_scale / 2, SKIPPED)
    sw.save(tmp_path, *whole)
    sw.load(tmp_path, *loaded)
    copied = copy.deepcopy(whole)
    after = train(*whole, range(6, STEPS))
    for resumed in (loaded, copied):
        assert train(*resumed, range(6, STEPS)) == after
        torch.testing.assert_close(masters_of(*resumed), masters_of(*whole), atol=0, rtol=0)


def overflow_on_the_last_rank(stage, params, offload_grads):
    model = sw.shard(build(), stage, params=params)
    keywords = {"model": model, "offload_grads": offload_grads}
    optimizer = sw.AdamW(model.parameters(), loss_scaling=sw.LossScaling(init_scale=64), **keywords)
    log, rank = [], dist.get_rank()
    for step in range(3):
        for loss in losses(model, step, ranks=[rank]):
            optimizer.scale_loss(loss * (1e6 if (step, rank) == (1, 1) else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        log.append((optimizer.loss_scale, optimizer.grad_norm.item(), masters_of(model, optimizer)))
    return log


@pytest.mark.parametrize(
    "case",
    [(0, "device", True), (1, "device", False), (2, "device", True), (3, "cpu", False)],
    ids=str,
)
def test_one_ranks_overflow_skips_the_step_on_all(ranks, case):
    logs = ranks(2, overflow_on_the_last_rank, *case)
    model = build().float()
    model.register_forward_pre_hook(lambda _, args: args[0].float())
    sum(losses(model, 0, ranks=(0, 1))).backward()
    norm = nn.utils.get_total_norm([param.grad for param in model.parameters()]).item()
    for log in logs:
        assert [scale for scale, *_ in log] == [64, 32, 32]
        assert log[0][1] == pytest.approx(norm, rel=2e-3)
    first, second, third = (masters for *_, masters in logs[0])
    assert all(map(torch.equal, first, second))
    assert not any(map(torch.equal, second, third))


def test_an_overflow_at_the_least_scale_is_an_error_that_changes_no_weight():
    model = build()
    optimizer = sw.AdamW(model.parameters(), loss_scaling=sw.LossScaling(init_scale=2))

    def step():
        optimizer.zero_grad()
        optimizer.scale_loss(next(losses(model, 0)) * 1e9).backward()
        optimizer.step()

    step()
    with pytest.raises(RuntimeError, match="overflow even at the least loss scale, 1"):
        step()
    assert all(map(torch.equal, model.parameters(), build().parameters()))


def test_a_loss_that_is_not_scaled_once_is_refused():
    model = build()
    optimizer = sw.AdamW(model.parameters(), loss_scaling=sw.LossScaling(init_scale=8))
    train(model, optimizer, [0])
    next(losses(model, 1)).backward()
    with pytest.raises(RuntimeError, match=r"call optimizer\.scale_loss"):
        optimizer.step()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(optimizer.scale_loss(next(losses(model, 1)))).backward()
    with pytest.raises(RuntimeError, match="takes the place of a GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
@pytest.mark.parametrize("keywords", [{}, {"overlap": "forward"}], ids=str)
def test_torchs_clipping_of_scaled_gradients_is_refused(clip, keywords):
    def start():
        model, scaling = build(), sw.LossScaling(init_scale=1024)
        return model, sw.AdamW(model.parameters(), model=model, loss_scaling=scaling, **keywords)

    (model, optimizer), untouched = start(), start()
    for step in range(2):
        for loss in losses(model, step):
            optimizer.scale_loss(loss).backward()
        with pytest.raises(RuntimeError, match="give the optimizer max_grad_norm"):
            clip(model.parameters(), 1.0)
        nn.utils.clip_grad_norm_(model.parameters(), math.inf)  # which only measures
        optimizer.step()
        optimizer.zero_grad()
    train(*untouched, range(2))
    torch.testing.assert_close(masters_of(model, optimizer), masters_of(*untouched), atol=0, rtol=0)
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


def test_what_cannot_be_scaled_is_refused_by_name():
    model = build()
    with pytest.raises(ValueError, match="loss_scaling cannot be combined with overlap='backward'"):
        sw.AdamW(model.parameters(), model=model, overlap="backward", loss_scaling=SCALING)
    with pytest.raises(ValueError, match="cannot take loss_scaling"):
        sw.ZeroFlow(model.parameters(), lr=1e-3, model=model, loss_scaling=SCALING)
    with pytest.raises(TypeError, match="must be a LossScaling"):
        sw.AdamW(model.parameters(), loss_scaling=128)
    for name, value in [("init_scale", math.nan), ("min_scale", 2**17), ("growth_interval", 0)]:
        with pytest.raises(ValueError, match=name):
            sw.LossScaling(**{name: value})
