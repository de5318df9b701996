"""What the planner counts of experts, of towers and of frozen weights."""

import shlex

import pytest
from transformers import Gemma3Config, Qwen3MoeConfig

GIB = 2**30
ON_THE_HOST = "--params cpu --tier cpu --precision exact"


@pytest.fixture(scope="module", autouse=True)
def _more_configs(configs):
    # The sizes of Qwen3-30B-A3B, and of a model that has only as many experts as a token uses.
    for name, experts in (("30b-a3b", 128), ("a3b", 8)):
        Qwen3MoeConfig(
            hidden_size=2048,
            moe_intermediate_size=768,
            num_hidden_layers=48,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=experts,
            num_experts_per_tok=8,
            vocab_size=151_936,
        ).save_pretrained(configs / name)
    Gemma3Config().save_pretrained(configs / "with-tower")
    Gemma3Config().text_config.save_pretrained(configs / "without-tower")


def test_all_experts_take_memory_and_only_the_active_ones_time(plan):
    report = plan("30b-a3b", "24GiB", "256GiB")
    expert = 3 * 2048 * 768
    assert report["parameters"] == pytest.approx(30.5e9, rel=0.002)
    assert report["active_parameters"] == report["parameters"] - 48 * 120 * expert
    best = report["recommended"]
    assert (best["params"], best["precision"], best["tier"]) == ("cpu", "compact", "cpu")
    assert best["gpu_bytes"] < 24 * GIB
    assert 6 * report["parameters"] < best["host_bytes"] < 256 * GIB

    few = plan("a3b", "24GiB", "256GiB", "--params cpu --activation-checkpointing")["recommended"]
    assert best["flops_per_step"] == pytest.approx(few["flops_per_step"], rel=0.01)


def test_a_tower_takes_neither(plan):
    whole, text = (plan(name, "24GB", "128GB") for name in ("with-tower", "without-tower"))
    assert whole["parameters"] == text["parameters"]
    for key in ("gpu_bytes", "host_bytes", "step_seconds"):
        assert whole["recommended"][key] == text["recommended"][key]


def test_a_frozen_weight_takes_only_its_own_two_bytes(plan):
    flags = f"{ON_THE_HOST} --activation-checkpointing --no-offload-activations"
    whole = plan("7b", "24GB", "256GB", flags)
    part = plan("7b", "24GB", "256GB", f"{flags} --freeze layers.1 --freeze layers.2?")
    frozen = 11 * (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096)
    assert part["trained_parameters"] == part["parameters"] - frozen
    before, after = whole["recommended"], part["recommended"]
    # The gradient, the master's low bits and two moments.
    assert before["host_bytes"] - after["host_bytes"] == pytest.approx(12 * frozen, rel=0.01)
    assert after["flops_per_step"] < before["flops_per_step"]
    assert " --freeze layers.1 --freeze layers.2?" in " ".join(shlex.split(after["command"]))
