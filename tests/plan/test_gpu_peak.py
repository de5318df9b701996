"""The planner's GPU figure, against the peak that the real `finetune` reaches."""

import gc
import json
import re
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import simulated_gpu
from shardwise import kernels
from shardwise.cli import main
from shardwise.plan import activations
from shardwise.schedule.state import slices
from shardwise.streaming import tiles
from shardwise.streaming.loss import tiles as loss_tiles

# A real GPU's workspaces would dwarf these models: the planner's benchmark is for hardware.
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("machine")]

# The type, hidden size, inner size, blocks, heads, key heads, vocabulary and sequence length.
SHAPES = {
    "long": ("llama", 64, 192, 4, 4, 2, 256, 128),  # mostly activations
    "deep": ("llama", 64, 192, 8, 4, 2, 256, 128),  # the same, with twice the blocks
    "wide": ("llama", 128, 384, 3, 4, 2, 1024, 16),  # mostly blocks' weights
    "tied": ("llama", 64, 128, 2, 2, 2, 4096, 32),  # mostly one matrix
    "qwen": ("qwen3", 64, 128, 2, 8, 4, 512, 128),  # wide heads, with norms of their own
    "experts": ("qwen3_moe", 64, 64, 2, 4, 2, 256, 64),
    "tiny": ("llama", 32, 48, 2, 2, 2, 300, 16),
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
RECOMPUTE = "--activation-checkpointing"
UNCLIPPED = "--max-grad-norm 0 --overlap backward"
RANK = "--optimizer-args rank=16"
ON_ONE_GPU = [
    ("long", "--tier device"),
    ("qwen", "--tier device --precision compact"),
    ("long", f"--tier cpu {RECOMPUTE}"),
    ("long", "--tier cpu --dtype float32 --packing joined"),
    ("tied", "--tier cpu --overlap none"),
    ("wide", "--tier cpu --device-budget 2MiB"),
    ("tied", "--tier disk --micro-batch-size 1"),
    ("wide", "--tier disk --host-budget 1MiB --precision compact"),
    ("tied", f"--tier device {UNCLIPPED} {RECOMPUTE}"),
    ("long", f"--tier cpu {UNCLIPPED}"),
    ("wide", f"--tier cpu --offload-grads {RECOMPUTE}"),
    ("tied", "--tier disk --offload-grads"),
    ("long", f"--params cpu {RECOMPUTE}"),
    ("tied", "--params cpu"),
    ("wide", "--params disk --tier disk"),
    ("tied", "--optimizer zenflow --tier cpu"),
    ("wide", f"--optimizer apollo {RANK} --tier device"),
    ("wide", f"--optimizer apollo-mini --tier device {UNCLIPPED}"),
    ("wide", f"--optimizer galore {RANK} --tier device"),
    ("wide", "--optimizer muon --optimizer-args ns_steps=2 --tier device"),
    ("long", "--optimizer zeroflow"),
    ("tied", "--optimizer sam --tier cpu"),
    ("tied", "--optimizer gam --tier cpu --offload-grads"),
    ("wide", "--tier device --freeze mlp"),
    ("experts", f"--params cpu {RECOMPUTE}"),
]
STREAMED = "--params cpu --offload-activations --micro-batch-size 1"
ONE, EIGHT = "--batch-size 1", "--batch-size 8 --forward-batch-size 8"
# With the tokens in a tile of an MLP or a norm, where there are tiles.
STREAMING = [
    ("long", ONE, None),
    ("deep", f"{ONE} --seq-len 256", None),
    ("wide", EIGHT, None),
    ("tied", EIGHT, None),
    ("tied", f"{ONE} --seq-len 256", 64),
    ("qwen", f"{ONE} --seq-len 256", 64),
    ("wide", "--batch-size 4 --forward-batch-size 2 --device-budget 1MiB", None),
]
ON_TWO_GPUS = [
    ("wide", f"{STREAMED} --batch-size 4 --forward-batch-size 2"),
    ("tied", "--stage 0 --tier cpu --offload-grads --batch-size 4 --micro-batch-size 1"),
    ("tied", "--stage 1 --tier cpu"),
    ("wide", f"--stage 3 --tier device {RECOMPUTE}"),
    ("tied", "--stage 3 --optimizer zeroflow"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model of each shape, and examples so short that every row has several."""
    home = tmp_path_factory.mktemp("shapes")
    (home / "data.jsonl").write_text('{"text": "a b c d a b c"}\n' * 400)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(".abcd")}, "."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for name, (kind, hidden, inner, blocks, heads, key_heads, vocabulary, _) in SHAPES.items():
        config = AutoConfig.for_model(
            kind,
            hidden_size=hidden,
            intermediate_size=inner,
            num_hidden_layers=blocks,
            num_attention_heads=heads,
            num_key_value_heads=key_heads,
            head_dim=16 if kind == "qwen3" else hidden // heads,
            vocab_size=vocabulary,
            tie_word_embeddings=name in ("tied", "tiny"),
            **(EXPERTS if name == "experts" else {}),
        )
        AutoModelForCausalLM.from_config(config).save_pretrained(home / name)
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(home / name)
    return home


def planned_and_peak(folder, scratch, shape, flags, scaled=True, tile_tokens=None):
    """If `scaled`, chunks shrink with the model, so that it has many, as a real one does."""
    arguments = [
        *("finetune", f"--model={folder}/{shape}", f"--data={folder}/data.jsonl"),
        *(f"--out={scratch}/out", f"--offload-dir={scratch}", f"--cache-dir={folder}/cache"),
        *(f"--seq-len={SHAPES[shape][-1]}", "--steps=2", "--batch-size=2", "--held-out=0"),
        *("--sample-tokens=0", "--no-charts", "--overwrite", *flags.split()),
    ]
    # The planner counts the most offloaded gradients that can wait, which takes a slow link.
    changes = [(simulated_gpu.machine, "lag", 60 if "--offload-grads" in flags else 0)]
    # The simulator's attention allocates nothing inside its operator.
    changes += [(activations, "attention_workspace", lambda _: 0)]
    if tile_tokens:
        changes += [(tiles, "TILE_ELEMENTS", tile_tokens * SHAPES[shape][1])]
    if scaled:
        changes += [(slices, "CHUNK_BYTES", 256 << 10)]
        changes += [(loss_tiles, "TILE_TOKENS", 128), (loss_tiles, "TILE_VOCABULARY", 256)]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, had_group = torch.cuda.memory_allocated(), dist.is_initialized()
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(patch.object(*change))
        if scaled and re.search("--optimizer [sg]am", flags):  # whose rings hold such slices
            stack.enter_context(patch.dict(slices.UPDATE_NUMEL, cuda=16 << 10))
        status = main(arguments)
    if dist.is_initialized() and not had_group:
        dist.destroy_process_group()
    assert status == 0
    planned = json.loads(Path(scratch, "out/finetune.json").read_text())["estimated_bytes"]["gpu"]
    return planned, torch.cuda.max_memory_allocated() - before


@pytest.fixture
def measure(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda *arguments, **keywords: planned_and_peak(folder, tmp_path, *arguments, **keywords)


@pytest.mark.parametrize(("shape", "flags"), ON_ONE_GPU)
def test_one_gpu(measure, shape, flags):
    planned, peak = measure(shape, flags)
    assert planned == pytest.approx(peak, rel=0.1)


@pytest.mark.filterwarnings("error:this model reads its attention mask")
@pytest.mark.parametrize(("shape", "flags", "tile_tokens"), STREAMING)
def test_block_streaming(measure, shape, flags, tile_tokens):
    planned, peak = measure(shape, f"{STREAMED} {flags}", tile_tokens=tile_tokens)
    assert planned == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ("tied", "--batch-size 2 --forward-batch-size 2"),
        ("wide", "--batch-size 2 --forward-batch-size 1 --device-budget 1MiB"),
    ],
)
def test_the_planned_traffic_is_what_a_step_moves(measure, folder, machine, capsys, shape, flags):
    flags = f"{STREAMED} --tier cpu --precision exact {flags}"

    def moved_in(steps):
        machine.counters.clear()
        measure(shape, f"{flags} --steps {steps}")
        return np.array([machine.counters[f"{way} pinned"] for way in ("up", "down")])

    one_step = moved_in(2) - moved_in(1)
    capsys.readouterr()
    flags += f" --seq-len {SHAPES[shape][-1]} --optimizer adamw --gpus 1 --json"
    assert main(["plan", f"--model={folder}/{shape}", *flags.split()]) == 0
    row = json.loads(capsys.readouterr().out)["recommended"]
    planned = [row["upload_bytes_per_step"], row["download_bytes_per_step"]]
    assert planned == pytest.approx(one_step, rel=0.02)


@pytest.mark.parametrize(("shape", "flags"), ON_TWO_GPUS)
def test_two_gpus(gpu_ranks, folder, tmp_path, shape, flags):
    for planned, peak in gpu_ranks(2, planned_and_peak, str(folder), str(tmp_path), shape, flags):
        assert planned == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize("flags", ["--tier cpu", "--tier disk", "--tier disk --precision compact"])
def test_a_model_that_is_smaller_than_a_chunk(measure, flags):
    planned, peak = measure("tiny", flags, scaled=False)
    assert planned == pytest.approx(peak, rel=0.1)


def test_grouped_queries_in_fp32_take_memory_linear_in_the_sequence(measure):
    flags = "--dtype float32 --packing joined --tier device --micro-batch-size"
    _, of_two_rows = measure("long", f"{flags} 2")
    _, of_one_row = measure("long", f"{flags} 1 --batch-size 1 --seq-len 256")
    assert of_one_row == pytest.approx(of_two_rows, rel=0.02)


def test_without_triton_it_counts_the_temporaries_of_the_torch_kernels(measure, monkeypatch):
    with_triton, _ = measure("wide", "--tier device --seq-len 4", scaled=False)
    monkeypatch.setattr(kernels, "backend_for", lambda _: kernels.reference)
    planned, peak = measure("wide", "--tier device --seq-len 4", scaled=False)
    assert with_triton < peak <= planned
