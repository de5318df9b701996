"""`recompute` on plain torch models, against the same models without it."""

import copy
import gc
import inspect
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from shardwise.streaming import tiles
from shardwise.streaming.recompute import unsliced_blocks

pytestmark = pytest.mark.filterwarnings("error:shardwise.recompute")

WIDTH = 8


class MLP(nn.Sequential):
    def __init__(self, dropout=0.0):
        super().__init__(nn.Linear(WIDTH, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, WIDTH))


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(WIDTH), MLP(dropout)

    def forward(self, x, *_):
        return x + self.mlp(self.norm(x.cumsum(1)))


class Stack(nn.Module):
    def __init__(self, make_block=Block, extras=lambda x: ()):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.extras = nn.ModuleList(make_block() for _ in range(3)), extras
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        extras = self.extras(x)
        for block in self.blocks:
            x = block(x, *extras)
        return (self.norm(x) * x).float().mean()


def batch(rows=5, tokens=6, seed=0):
    return torch.randn(rows, tokens, WIDTH, generator=torch.Generator().manual_seed(seed))


def outcome(model, x):
    model.zero_grad()
    loss = model(x)
    loss.backward()
    return loss, [param.grad for param in model.parameters()], list(model.buffers())


def rows_seen(monkeypatch, kind=nn.GELU):
    """The shapes of the inputs of every module of that class. A hook would prevent slicing."""
    seen, forward = [], kind.forward
    monkeypatch.setattr(kind, "forward", lambda s, x: seen.append(x.shape[:-1]) or forward(s, x))
    return seen


@pytest.mark.parametrize("size", [None, 1, 2, 5, 9])
def test_gradients_are_the_plain_models(size):
    model = sw.recompute(Stack(), micro_batch_size=size, offload=True)
    assert_close(outcome(model, batch()), outcome(Stack(), batch()))


def test_each_block_runs_every_slice_before_the_next_block_starts(monkeypatch):
    model, seen = sw.recompute(Stack(), micro_batch_size=2), rows_seen(monkeypatch)
    outcome(model, batch())
    seen.clear()
    outcome(model, batch())
    assert [shape[0] for shape in seen] == [2, 2, 1] * 3 + [1, 2, 2] * 3
    seen.clear()
    with torch.inference_mode():
        model.eval()(batch())
        seen.clear()
        loss = model(batch())
    assert [shape[0] for shape in seen] == [2, 2, 1] * 3
    assert_close(loss, Stack()(batch()))


def test_dropout_repeats_its_masks_and_the_trial_draws_none():
    class BySlices(Block):
        def forward(self, x):
            return torch.cat([Block.forward(self, rows) for rows in x.split(2)])

    results = []
    for model in (
        sw.recompute(Stack(lambda: Block(0.5)), micro_batch_size=2),
        Stack(lambda: BySlices(0.5)),
    ):
        torch.manual_seed(1)
        results.append((outcome(model, batch()), torch.rand(1)))
    assert_close(*results)


@pytest.mark.parametrize("generator", [random, np.random])
def test_draws_from_python_and_numpy_are_repeated(generator):
    class Jitters(Block):
        def forward(self, x):
            return super().forward(x * generator.random() if self.training else x)

    class BySlices(Jitters):
        def forward(self, x):
            return torch.cat([Jitters.forward(self, rows) for rows in x.split(2)])

    results = []
    for model in (sw.recompute(Stack(Jitters), micro_batch_size=2), Stack(BySlices)):
        generator.seed(0)
        results.append((outcome(model, batch()), generator.random()))
    assert_close(*results)


def test_16_bit_gradients_are_added_in_fp32_and_handed_on_once():
    model = nn.Sequential(nn.Linear(1, 1, bias=False, dtype=torch.bfloat16))
    handed = []
    model[0].weight.register_hook(handed.append)
    sw.recompute(model, micro_batch_size=1)(torch.ones(320, 1).bfloat16()).sum().backward()
    assert [grad.item() for grad in handed] == [320]  # a bf16 sum of ones stops at 256


def test_autocast_a_retained_graph_and_input_gradients():
    results = []
    for model in (sw.recompute(Stack(), micro_batch_size=2), Stack()):
        x = batch().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x)
        (input_grad,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
        results.append([loss, input_grad, x.grad, *(param.grad for param in model.parameters())])
    assert_close(*results, atol=3e-3, rtol=2e-2)


def test_nested_shared_and_batched_arguments():
    class Takes(Block):
        def forward(self, x, table, nest):
            return super().forward(x) * table[0] + table[1] + nest["rows"][0] * nest["scale"]

    def extras(x):
        return (x[:1].cos(), x[0].sin()), {"rows": [x * 2], "scale": 0.5}

    model = sw.recompute(Stack(Takes, extras), micro_batch_size=2)
    assert_close(outcome(model, batch()), outcome(Stack(Takes, extras), batch()))


@pytest.mark.parametrize("size", [None, 2])
def test_blocks_may_pass_tensors_on_in_a_shared_container(size):
    class Shares(Block):
        def forward(self, x, shared):
            shared.setdefault("first", self.mlp(x))
            return super().forward(x) + shared["first"]

    model = sw.recompute(Stack(Shares, lambda x: [{}]), micro_batch_size=size)
    assert_close(outcome(model, batch()), outcome(Stack(Shares, lambda x: [{}]), batch()))


class WithBatchNorm(Block):
    def __init__(self):
        super().__init__()
        self.statistics = nn.BatchNorm1d(6)

    def forward(self, x):
        return super().forward(self.statistics(x))


class MixesBehindZeros(Block):
    """Like a residual branch that starts at zero: no first output shows what it does."""

    def __init__(self):
        super().__init__(dropout=1e-9)
        self.gate = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return super().forward(x) + self.gate * x.cumsum(0)


class KnowsItsRow(Block):
    def forward(self, x):
        return super().forward(x) + torch.arange(len(x))[:, None, None]


class Counts(Block):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls)


class KeepsAPenalty(Block):
    def forward(self, x):
        self.penalty = self.mlp(x).square().mean()
        return super().forward(x)


class AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(())


class AddsALossInBackward(Block):
    """As the routers of DeepSeek and Megatron do."""

    def forward(self, x):
        return AddLoss.apply(super().forward(x), self.mlp(x).square().mean())


class TakesWeights(Block):
    def forward(self, x, weights):
        return super().forward(x * (weights / weights.max())[:, None, None])


class TakesFlatRows(Block):
    def forward(self, x, flat):
        return super().forward(x + flat.view_as(x))


class TakesLengths(Block):
    def forward(self, x, lengths):
        return super().forward(torch.stack([row / n for row, n in zip(x, lengths, strict=False)]))


def with_spectral_norm():
    block = Block()
    nn.utils.parametrizations.spectral_norm(block.mlp[0])
    return block


def with_a_hook():
    block = Block()
    block.mlp.register_forward_hook(lambda _, __, output: output - output.mean())
    return block


@pytest.mark.parametrize(
    ("make_block", "extras", "cause"),
    [
        (WithBatchNorm, (), "gives other results"),
        (MixesBehindZeros, (), "across the rows"),
        (KnowsItsRow, (), "gives other results"),
        (Counts, (), "gives other results"),
        (KeepsAPenalty, (), "changes KeepsAPenalty.penalty"),
        (AddsALossInBackward, (), "a gradient of its own"),
        (with_spectral_norm, (), "changes _SpectralNorm._u|other results"),
        (with_a_hook, (), "forward hook on its MLP"),
        (TakesWeights, [torch.tensor([1.0, 1, 2, 1, 1, 1])], "other results"),
        (TakesFlatRows, [torch.ones(6 * 2, 3, WIDTH)], "fails on a part"),
        (TakesLengths, [[1, 1, 2, 3, 4, 5]], "an item for each row"),
        (lambda: nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0), (), "other results"),
    ],
)
def test_a_block_that_slices_would_change_runs_whole(make_block, extras, cause):
    plain = Stack(make_block, lambda _: extras)
    model = sw.recompute(Stack(make_block, lambda _: extras), micro_batch_size=2)
    for x in (batch(1).expand(6, 6, WIDTH), batch(6)):  # equal rows must not fool the trial
        with pytest.warns(RuntimeWarning, match=cause):
            assert_close(outcome(model, x), outcome(plain, x))
    assert unsliced_blocks(model) == ["blocks.0", "blocks.1", "blocks.2"]


def test_an_input_that_is_handed_on_is_not_copied():
    class HandsOn(Block):
        def forward(self, x, bias, earlier):
            earlier.append(x * 2)
            return super().forward(x + bias), bias

    model = sw.recompute(Stack(HandsOn), micro_batch_size=2)
    x, bias, first = batch(), batch(seed=1), batch(seed=2)
    earlier = [first]
    assert model.blocks[0](x, bias, earlier)[1] is bias
    assert earlier[0] is first
    assert_close(earlier[1], x * 2)


def test_a_tensor_that_a_block_keeps_holds_no_earlier_steps():
    model, inputs = sw.recompute(Stack(KeepsAPenalty)), []
    for _ in range(3):
        x = batch()
        inputs.append(weakref.ref(x.untyped_storage()))
        outcome(model, x)
    gc.collect()
    assert [each() is None for each in inputs] == [True, True, False]


def test_the_trial_changes_no_argument():
    class Accumulates(Block):
        def forward(self, x, total):
            return super().forward(x + total.add_(x))

    def make():
        return Stack(Accumulates, lambda x: [torch.zeros_like(x)])

    with torch.no_grad(), pytest.warns(RuntimeWarning, match="changes its input in place"):
        assert_close(sw.recompute(make(), micro_batch_size=2)(batch()), make()(batch()))


def test_an_argument_that_was_made_in_inference_mode():
    class Adds(Block):
        def forward(self, x, table):
            return super().forward(x + table)

    with torch.inference_mode():
        table = batch(1)
    model = sw.recompute(Stack(Adds, lambda _: [table]), micro_batch_size=2)
    assert_close(outcome(model, batch()), outcome(Stack(Adds, lambda _: [table]), batch()))


def test_a_table_that_is_as_long_as_the_batch_is_shared():
    class TakesPositions(Block):
        def forward(self, x, scales, positions):
            return super().forward(x * scales + positions[None, :, None])

    def make():
        return Stack(TakesPositions, lambda x: [x[:, :1].cos(), torch.arange(6.0)])

    model = sw.recompute(make(), micro_batch_size=2)
    for rows in (6, 5):
        assert_close(outcome(model, batch(rows)), outcome(make(), batch(rows)))


def test_a_block_that_is_given_an_object_runs_as_it_is():
    class Cache:
        uses = 0

    class Uses(Block):
        def forward(self, x, cache):
            cache.uses += 1
            return super().forward(x * cache.uses)

    model = sw.recompute(Stack(Uses, lambda _: [Cache()]), micro_batch_size=2)
    with pytest.warns(RuntimeWarning, match="is given a Cache"):
        assert_close(outcome(model, batch()), outcome(Stack(Uses, lambda _: [Cache()]), batch()))


def test_a_mode_that_changes_before_backward_does_not_change_the_recomputation():
    grads = []
    for model in (sw.recompute(Stack(lambda: Block(0.5))), Stack(lambda: Block(0.5))):
        torch.manual_seed(0)
        loss = model(batch())
        model.eval()
        grads.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*grads)


def test_changes_in_place_are_refused_by_name():
    class Overwrites(Block):
        def forward(self, x):
            return super().forward(x.mul_(2))

    class Averages(Block):
        def forward(self, x):
            self.norm.bias.data.lerp_(x.mean((0, 1)), 0.1)
            return super().forward(x)

    with pytest.raises(ValueError, match="Overwrites changes its input in place"):
        sw.recompute(Stack(Overwrites))(batch())
    model = sw.recompute(Stack(Averages), micro_batch_size=1)
    with pytest.raises(ValueError, match=r"Averages changes its parameter norm\.bias"):
        model(batch())
    assert_close(model.state_dict(), Stack(Averages).state_dict())


@pytest.mark.parametrize("size", [None, 2])
def test_long_inputs_run_in_tiles_and_only_twice(monkeypatch, size):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 10 * WIDTH)
    model, x = sw.recompute(Stack(), micro_batch_size=size), batch(4, 15)
    assert_close(outcome(model, x), outcome(Stack(), x))
    seen = rows_seen(monkeypatch)
    outcome(model, x)
    assert seen == [(1, 10)] * (6 * 3 * 2)  # in forward and in backward


def test_tiles_repeat_their_dropout_masks(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 4 * WIDTH)
    model = sw.recompute(Stack(lambda: Block(0.5)).double(), micro_batch_size=1)

    def loss(x):
        torch.manual_seed(0)
        return model.norm(model.blocks[1](model.blocks[0](x)))

    assert torch.autograd.gradcheck(loss, batch(2, 9).double().requires_grad_(), fast_mode=True)


def test_an_mlp_that_mixes_tokens_is_not_tiled(monkeypatch):
    class ShiftingMLP(MLP):
        def forward(self, x):
            return super().forward(x + 1e-5 * x.roll(1, 1))

    def make_block():
        block = Block()
        block.mlp = ShiftingMLP()
        return block

    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 4 * WIDTH)
    model, x = sw.recompute(Stack(make_block)), batch(1, 20)
    outcome(model, x)
    seen = rows_seen(monkeypatch)
    outcome(model, x)
    assert set(seen) == {(1, 20)}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(clone):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.LayerNorm(WIDTH)))
    expected = model(batch())
    twin = clone(sw.recompute(model, micro_batch_size=2))
    nn.init.zeros_(model[0].weight)
    assert_close(twin(batch()), expected)
    assert list(inspect.signature(twin[0].forward).parameters) == ["input"]


def test_a_second_call_replaces_the_settings(monkeypatch):
    model = sw.recompute(sw.recompute(Stack(), micro_batch_size=1), blocks=Block)
    seen = rows_seen(monkeypatch)
    outcome(model, batch())
    assert [shape[0] for shape in seen] == [5] * 6


def test_a_deleted_model_is_freed_without_the_garbage_collector():
    outcome(sw.recompute(Stack(), micro_batch_size=2), batch())  # torch's first call leaves cycles
    gc.disable()
    try:
        model = sw.recompute(Stack(), micro_batch_size=2)
        outcome(model, batch())
        weight = weakref.ref(model.blocks[0].norm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("model", "keywords", "message"),
    [
        (nn.Linear(1, 1), {}, "Linear has no ModuleList of blocks"),
        (Stack(), {"micro_batch_size": 0}, "micro_batch_size must be a positive integer, not 0"),
        (Stack(), {"micro_batch_size": 2.0}, "micro_batch_size must be a positive integer"),
        (Stack(), {"blocks": [nn.Conv1d]}, "no module of the model"),
    ],
)
def test_bad_arguments(model, keywords, message):
    with pytest.raises(ValueError, match=message):
        sw.recompute(model, **keywords)
