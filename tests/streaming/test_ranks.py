"""`recompute` with every optimizer, stage and place of the parameters, on real ranks."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from support.architectures import VOCABULARY, tiny_model
from support.battery import OPTIMIZERS, assert_follow_one_plain_process, sampled, ten_steps
from support.training import assert_close, assert_identical

SLICED = {"micro_batch_size": 5, "offload": True}
PLACEMENTS = [(0, "device"), (1, "device"), (2, "device"), (3, "device"), (3, "cpu"), (3, "disk")]


@pytest.mark.parametrize(("optimizer", "stage", "params"), sampled(PLACEMENTS, 6))
def test_every_optimizer_follows_one_plain_process(ranks, optimizer, stage, params):
    offloads = stage == 1 and "offload_grads" not in OPTIMIZERS[optimizer].refuses
    placement = {"params": params, "overlap": "forward", "offload_grads": offloads}
    results = ranks(2, ten_steps, optimizer, stage, recompute=SLICED, **placement)
    assert_follow_one_plain_process(results, optimizer)


def tokens(step):
    everyones = torch.randint(3, VOCABULARY, (8, 9), generator=torch.Generator().manual_seed(step))
    return everyones.chunk(dist.get_world_size())[dist.get_rank()]


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        model(input_ids=tokens(step), labels=tokens(step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model, optimizer)


def first_moments(model_type, stage, params, recomputes_first):
    """After one step these are a tenth of the gradients."""
    model = tiny_model(model_type)
    if recomputes_first:
        sw.recompute(model, micro_batch_size=3)
    model = sw.shard(model, stage, params=params)
    if recomputes_first is False:
        sw.recompute(model, micro_batch_size=3)
    optimizer = sw.AdamW(model.parameters(), model=model, overlap="backward")
    state = train(model, optimizer, [0]).get("optimizer", {"state": {}})["state"]
    return {name: each["exp_avg"] for name, each in state.items()}


@pytest.mark.parametrize(
    ("model_type", "stage", "params", "recomputes_first"),
    [
        ("llama", 0, "device", False),
        ("gpt2", 2, "device", True),
        ("qwen3_moe", 3, "cpu", False),
        ("gemma4_text", 3, "cpu", True),
    ],
)
def test_a_language_model_gets_the_plain_gradients(
    ranks, model_type, stage, params, recomputes_first
):
    (expected,) = ranks(1, first_moments, model_type, 0, "device", None)
    actual, _ = ranks(2, first_moments, model_type, stage, params, recomputes_first)
    assert_close(actual, expected, 1e-4)


def resume(path):
    def build():
        model = sw.shard(tiny_model("llama", attention_dropout=0.2).bfloat16(), params="cpu")
        sw.recompute(model, micro_batch_size=3, offload=True)
        return model, sw.AdamW(
            model.parameters(), max_grad_norm=0.1, model=model, overlap="forward"
        )

    first, second = build(), build()
    train(*first, range(2))
    sw.save(path, *first)
    sw.load(path, *second)
    assert_identical(train(*second, range(2, 4)), train(*first, range(2, 4)))


def test_a_resumed_run_with_dropout_is_bit_identical(ranks, tmp_path):
    ranks(2, resume, tmp_path)
