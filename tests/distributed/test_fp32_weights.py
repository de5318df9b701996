"""A few fp32 weights in a bf16 block, such as a router's, at stages 2 and 3."""

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.architectures import VOCABULARY, tiny_config

ROUTER = "model.layers.1.mlp.gate.weight"
TOKENS = torch.randint(VOCABULARY, (2, 1, 8), generator=torch.Generator().manual_seed(0))


def build():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny_config("deepseek_v3"), dtype=torch.bfloat16)


def router_gradient(model, tokens):
    model(input_ids=tokens, labels=tokens).loss.backward()
    return model.get_parameter(ROUTER).grad


def sharded_gradient(keywords):
    return router_gradient(sw.shard(build(), **keywords), TOKENS[dist.get_rank()])


@pytest.mark.parametrize("keywords", [{"stage": 2}, {"stage": 3, "params": "cpu"}])
def test_their_gradients_are_averaged_in_fp32(ranks, keywords):
    expected = sum(router_gradient(build(), tokens) for tokens in TOKENS) / 2
    assert expected.dtype == torch.float32
    assert expected.any()
    for gradient in ranks(2, sharded_gradient, keywords):
        torch.testing.assert_close(gradient, expected, atol=0, rtol=1e-5)


def train_with_trainer(folder):
    args = transformers.TrainingArguments(
        folder, max_steps=1, learning_rate=1e-3, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS[:, 0]]
    sw.Trainer(model := sw.shard(build(), 3), args, train_dataset=rows).train()
    return model.get_parameter(ROUTER).detach()


def test_trainer_trains_them_alike_on_every_rank(ranks, tmp_path):
    first, second = ranks(2, train_with_trainer, tmp_path)
    assert first.equal(second)
    assert not first.equal(build().get_parameter(ROUTER))
