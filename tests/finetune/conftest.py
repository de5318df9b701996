"""A tiny real model, a tokenizer trained on the spot, and the real command."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from shardwise.cli import main


@pytest.fixture(scope="session")
def documents():
    rng = random.Random(0)
    words = ["lamp", "tide", "gull", "rope", "café", "fog", "stairs", "keeper", "north", "oil"]
    return [f"The {' '.join(rng.choices(words, k=rng.randint(3, 12)))}." for _ in range(60)]


@pytest.fixture(scope="session")
def data_file(tmp_path_factory, documents):
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory, documents):
    folder = tmp_path_factory.mktemp("model")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(documents, trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def summary(self):
        assert self.status == 0, self.stderr
        return json.loads((self.out / "finetune.json").read_text())

    @property
    def weights(self):
        assert self.status == 0, self.stderr
        return load_file(self.out / "model.safetensors")

    @property
    def error(self):
        """The one line of a failure."""
        assert self.status != 0
        (line,) = self.stderr.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def finetune(model_dir, data_file, tmp_path, capsys):
    """Runs the command in this process. Keywords are flags, and None removes a usual one."""
    numbers = itertools.count()

    def run(*switches, **flags):
        usual = {"steps": 4, "seq_len": 16, "batch_size": 4, "lr": 1e-2, "dtype": "float32"}
        paths = {"model": model_dir, "data": data_file, "out": tmp_path / f"out-{next(numbers)}"}
        flags = usual | paths | flags
        arguments = [
            f"--{name.replace('_', '-')}={value}"
            for name, value in flags.items()
            if value is not None
        ]
        capsys.readouterr()
        status = main(["finetune", *arguments, *switches])
        return Outcome(status, *capsys.readouterr(), flags["out"])

    return run
