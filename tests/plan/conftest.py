"""Folders that hold a config and nothing else, and the real command."""

import json

import pytest
from transformers import LlamaConfig

from shardwise.cli import main

# Hidden size, inner size, blocks, heads and key-value heads.
SHAPES = {
    "3b": (3072, 8192, 28, 24, 8),
    "7b": (4096, 11008, 32, 32, 32),
    "13b": (5120, 13824, 40, 40, 40),
}


@pytest.fixture(scope="session")
def configs(tmp_path_factory):
    home = tmp_path_factory.mktemp("configs")
    for name, (hidden, inner, blocks, heads, kv_heads) in SHAPES.items():
        config = LlamaConfig(
            hidden_size=hidden,
            intermediate_size=inner,
            num_hidden_layers=blocks,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
        )
        config.save_pretrained(home / name)
    LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        max_position_embeddings=131_072,
    ).save_pretrained(home / "llama-3.1-8b")
    return home


@pytest.fixture
def command(configs, capsys):
    """Gives the exit status, the output and the errors."""

    def run(model, flags):
        status = main(["plan", f"--model={configs / model}", *flags.split()])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def plan(command):
    def run(model, gpu, host, flags=""):
        flags += "" if "--optimizer" in flags else " --optimizer adamw"
        status, output, errors = command(
            model, f"--json --gpu-memory {gpu} --host-memory {host} {flags}"
        )
        assert (status, errors) == (0, "")
        return json.loads(output)

    return run
