"""An offloaded model's embedding and head are gathered on their own, however it uses them."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.parallel.internals.fsdp import units_of
from shardwise.parallel.layout import is_dtensor
from support.engines import slow_streams
from support.models import Untied, awkward, tokens
from support.training import assert_close

USES = ["call", "read", "chunks", "both"]


def gradients(model):
    whole = {
        n: p.grad.full_tensor() if is_dtensor(p) else p.grad for n, p in model.named_parameters()
    }
    model.zero_grad()
    return whole


def batches(step):
    """Of rank 0 and rank 1, which need one chunk and two."""
    return tokens(step).split([8, 16])[: dist.get_world_size()]


def one_pass(model, batch):
    model(batch).backward()


def two_forwards_first(model, batch):
    first, second = model(batch), model(batch.flip(1))
    with torch.no_grad():
        model(batch)
    first.backward()
    second.backward()


def recomputed(model, batch):
    checkpoint(model, batch, use_reentrant=False).backward()


def after_a_failure(model, batch):
    with pytest.raises(IndexError):
        model(batch + 1000)
    assert all(map(is_dtensor, model.parameters()))
    model(batch).backward()


def compare_gradients(use, stage):
    warnings.simplefilter("error", UserWarning)
    with slow_streams():
        model, plain = sw.shard(Untied(use), stage, params="cpu"), Untied(use)
        for step, run in enumerate((one_pass, two_forwards_first, recomputed, after_a_failure)):
            run(model, batches(step)[dist.get_rank()])
            for batch in batches(step):
                (two_forwards_first if run is two_forwards_first else one_pass)(plain, batch)
            expected = {n: grad / dist.get_world_size() for n, grad in gradients(plain).items()}
            assert all(map(is_dtensor, model.parameters()))
            assert not any(unit.is_gathered for unit in units_of(model))
            assert_close(gradients(model), expected, 1e-5)
    warnings.resetwarnings()


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("size", "stage"), [(1, 3), (2, 3), (2, 2)])
def test_gradients_are_the_plain_models(ranks, size, stage, use):
    ranks(size, compare_gradients, use, stage)


def gathered_while_a_block_runs(use):
    def look(*_):
        seen.append([units_of(m)[0].is_gathered for m in (model.embed, model.head)])

    model, seen = sw.shard(Untied(use), params="cpu"), []
    model.blocks[0].register_forward_hook(look)
    model.blocks[0].register_forward_hook(lambda *args: args[-1].register_hook(look) and None)
    model(tokens(0)).backward()
    return seen


def test_only_weights_that_are_used_from_outside_stay_gathered(ranks):
    assert ranks(1, gathered_while_a_block_runs, "call") == [[[False, False], [False, False]]]
    assert ranks(1, gathered_while_a_block_runs, "read") == [[[True, False], [True, True]]]


def check_units():
    def count(model, **keywords):
        return len(units_of(sw.shard(model, **keywords)))

    assert count(Untied(), params="cpu") == 5
    assert count(Untied()) == count(awkward(), params="cpu") == 3
    assert count(model := Untied(), params="cpu", blocks=list(model.blocks)) == 3


def test_they_stay_with_the_root_if_tied_or_not_offloaded_or_not_among_the_given_blocks(ranks):
    ranks(1, check_units)


def call_the_embedding_first():
    model, plain = sw.shard(Untied(), params="cpu"), Untied()
    for each in (model, plain):
        (each.embed(tokens(0)).square().mean() + each(tokens(1))).backward()
    assert_close(gradients(model), gradients(plain), 1e-5)


def test_the_embedding_may_be_called_before_the_model(ranks):
    ranks(2, call_the_embedding_first)


class Positions(nn.Embedding):
    def forward(self, tokens):
        return self.weight[: tokens.shape[1]].expand(len(tokens), -1, -1)


def return_a_view(model):
    model.embed.__class__ = Positions


def read_in_a_hook(model):
    model.embed.register_forward_hook(lambda module, _, output: output / module.weight.norm())


def read_in_a_pre_hook(model):
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(model.embed)


def compare_with_a_changed_embedding(change, is_called_alone):
    model, plain = Untied(), Untied()
    change(model), change(plain)
    for each in (sw.shard(model, params="cpu"), plain):
        extra = each.embed(tokens(0)).square().mean() if is_called_alone else 0
        (extra + each(tokens(1))).backward()
    assert_close(gradients(model), gradients(plain), 1e-5)


@pytest.mark.parametrize("change", [return_a_view, read_in_a_hook, read_in_a_pre_hook])
def test_the_embeddings_own_call_may_do_more_than_look_up(ranks, change):
    ranks(2, compare_with_a_changed_embedding, change, False)
    if change is not return_a_view:
        ranks(2, compare_with_a_changed_embedding, change, True)


class ReturnsItsHead(Untied):
    def forward(self, tokens):
        return self.norm(self.blocks[1](self.blocks[0](self.embed(tokens)))), self.head.weight


def use_a_returned_weight(is_trained):
    model, plain = sw.shard(ReturnsItsHead(), params="cpu"), ReturnsItsHead()
    for each in (model, plain):
        each.head.requires_grad_(is_trained)
        nn.functional.linear(*each(tokens(0))).square().mean().backward()
    torch.testing.assert_close(model.embed.weight.grad.full_tensor(), plain.embed.weight.grad)


@pytest.mark.parametrize("is_trained", [False, True])
def test_the_forward_may_return_the_heads_weight(ranks, is_trained):
    ranks(2, use_a_returned_weight, is_trained)


def fail_a_lone_call():
    model, plain = sw.shard(Untied(), params="cpu"), Untied()
    with pytest.raises(IndexError):
        model.embed(tokens(0) + 1000)
    assert all(map(is_dtensor, model.parameters()))
    for each in (model, plain):
        one_pass(each, tokens(0))
    assert_close(gradients(model), gradients(plain), 1e-5)


def test_a_failed_call_of_the_embedding_alone_leaves_the_shards(ranks):
    ranks(2, fail_a_lone_call)


def call_the_head_alone():
    outputs = []
    for model in (sw.shard(Untied(), params="cpu"), Untied()):
        model(tokens(0)).backward()
        model(tokens(1))
        for _ in range(2):
            torch.optim.SGD(model.parameters(), lr=1.0).step()
            outputs.append(model.head(torch.ones(16)))
    torch.testing.assert_close(outputs[:2], outputs[2:])


def test_the_head_on_its_own_has_current_weights(ranks):
    ranks(2, call_the_head_alone)


def compare_training(use, optimizer_class, is_compiled):
    def trained(model):
        optimizer = optimizer_class(model.parameters(), lr=0.01, model=model, overlap="forward")
        forward = torch.compile(model, backend="eager") if is_compiled else model

        def closure():
            loss = forward(tokens(0))
            if loss.requires_grad:
                loss.backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return sw.full_state_dict(model, optimizer)["model"]

    with slow_streams():
        assert_close(trained(sw.shard(Untied(use), params="cpu")), trained(Untied(use)), 1e-4)


@pytest.mark.parametrize(
    ("use", "optimizer_class", "is_compiled"),
    [("read", sw.AdamW, False), ("both", sw.AdamW, True), ("both", sw.ZeroFlow, False)],
)
def test_a_use_from_outside_sees_updated_and_perturbed_weights(
    ranks, use, optimizer_class, is_compiled
):
    ranks(1, compare_training, use, optimizer_class, is_compiled)
