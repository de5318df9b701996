"""`recompute` on transformers' models, against the same models without it."""

import copy
import inspect
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import shardwise as sw
from shardwise.streaming import tiles
from support.architectures import VOCABULARY, tiny_model

pytestmark = pytest.mark.filterwarnings("error:shardwise.recompute")

ARCHITECTURES = [
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gemma4_text"),
    *("phi", "phi3", "olmo2", "granite", "cohere", "stablelm", "starcoder2", "smollm3", "glm4"),
    *("gpt2", "gpt_neox", "gptj", "opt", "falcon", "bloom", "mamba", "lfm2", "qwen3_5_text"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "deepseek_v3"),
]
# Its position biases have a row for each head of each sequence.
UNSLICED = {"bloom"}
ROWS, TOKENS = 5, 12


def batches(model):
    tokens = torch.randint(
        3, VOCABULARY, (ROWS, TOKENS), generator=torch.Generator().manual_seed(0)
    )
    mask = torch.arange(TOKENS) < torch.tensor([12, 12, 7, 3, 9])[:, None]
    for each in (mask, mask.flip(1)):
        # A padded position's logits are arbitrary, so the token after it is no target.
        labels = tokens.where(each & each.roll(1, 1), -100)
        yield {"input_ids": tokens, "attention_mask": each.long(), "labels": labels}
    if "position_ids" in inspect.signature(model.forward).parameters:
        positions = torch.stack([torch.arange(TOKENS) % length for length in (12, 12, 4, 7, 5)])
        labels = tokens.where(positions > 0, -100)
        yield {"input_ids": tokens, "position_ids": positions, "labels": labels}


def outcome(model, **inputs):
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss, {name: param.grad for name, param in model.named_parameters()}


def assert_same_outcome(actual, expected):
    assert_close(actual[0], expected[0])
    for name, grad in expected[1].items():
        # The floor is for gradients that are zero but for rounding, such as a key bias's.
        atol = 0 if grad is None else 1e-4 * grad.abs().max().item() + 1e-8
        assert_close({name: actual[1][name]}, {name: grad}, atol=atol, rtol=0)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_loss_and_gradients_on_padded_and_packed_batches(model_type, monkeypatch):
    plain = tiny_model(model_type)
    model = sw.recompute(copy.deepcopy(plain), micro_batch_size=2)
    for number, batch in enumerate(batches(plain)):
        if number == 1:
            monkeypatch.setattr(tiles, "TILE_ELEMENTS", 32 * TOKENS)
        expected = outcome(plain, **batch, use_cache=False)
        with (
            pytest.warns(match="runs each batch whole") if model_type in UNSLICED else nullcontext()
        ):
            assert_same_outcome(outcome(model, **batch), expected)


@pytest.mark.parametrize("tile", [tiles.TILE_ELEMENTS, 32 * 5])
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_the_routers_balancing_loss_is_that_of_the_whole_batch(model_type, tile, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", tile)
    plain = tiny_model(model_type, output_router_logits=True, router_aux_loss_coef=1.0)
    model, batch = sw.recompute(copy.deepcopy(plain), micro_batch_size=2), next(batches(plain))
    assert_same_outcome(outcome(model, **batch), outcome(plain, **batch))
    assert_close(model(**batch).router_logits, plain(**batch).router_logits)


def test_hidden_states_and_attentions_are_recorded_whole():
    plain = tiny_model("llama", attn_implementation="eager")
    model, batch = sw.recompute(copy.deepcopy(plain), micro_batch_size=2), next(batches(plain))
    batch |= {"output_hidden_states": True, "output_attentions": True}
    ours, theirs = model(**batch), plain(**batch)
    assert_close((ours.hidden_states, ours.attentions), (theirs.hidden_states, theirs.attentions))


@pytest.mark.parametrize("is_training", [False, True])
def test_generation_keeps_its_cache(is_training):
    plain = tiny_model("llama").train(is_training)
    model, prompts = sw.recompute(copy.deepcopy(plain), micro_batch_size=1), torch.eye(3).long() + 3
    keywords = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    assert_close(
        model.generate(prompts, **keywords).logits, plain.generate(prompts, **keywords).logits
    )


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the method is being renamed
def test_transformers_own_checkpointing_adds_no_third_forward(monkeypatch):
    model = sw.recompute(tiny_model("llama"))
    model.gradient_checkpointing_enable()
    kind, calls = type(model.model.layers[0].self_attn), []
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    outcome(model, **next(batches(model)))
    assert len(calls) == 2 * len(model.model.layers)


def test_an_encoder_and_decoder_with_shared_position_biases():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    torch.manual_seed(0)
    plain = T5ForConditionalGeneration(config).train()
    model, batch = sw.recompute(copy.deepcopy(plain), micro_batch_size=2), next(batches(plain))
    assert_same_outcome(outcome(model, **batch), outcome(plain, **batch))


def test_experts_with_a_capacity_are_not_tiled(monkeypatch):
    from transformers import SwitchTransformersConfig, SwitchTransformersEncoderModel

    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 16 * 600)
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    experts = {"num_sparse_encoder_layers": 1, "num_experts": 2, "expert_capacity": 128}
    config = SwitchTransformersConfig(vocab_size=VOCABULARY, **sizes, **experts)
    torch.manual_seed(0)
    plain = SwitchTransformersEncoderModel(config).eval()
    model, tokens = sw.recompute(copy.deepcopy(plain)), torch.randint(VOCABULARY, (50, 20))
    assert_close(model(tokens).last_hidden_state, plain(tokens).last_hidden_state)


def test_lora_adapters_on_a_frozen_model():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    plain = get_peft_model(tiny_model("llama"), config)
    model = sw.recompute(copy.deepcopy(plain), micro_batch_size=2)
    batch = next(batches(plain))
    assert_same_outcome(outcome(model, **batch), outcome(plain, **batch))
