"""The extra host memory of loading and exporting a mixture of experts, at two sizes."""

import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import shardwise as sw
from benchmarks import machine
from benchmarks.isolation import run_isolated
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Column, Result, Table, progress

#: The number of experts in a layer, and their inner width.
ROWS = {"shardwise-64-experts": (64, 256), "shardwise-128-experts": (128, 512)}
LAYERS, WIDTH, TINY_WIDTH = 3, 1024, 8
COLUMNS = [
    Column("model_bytes", "Model, MiB", ".0f", 2**20),
    Column("layer_bytes", "One layer's experts, MiB", ".0f", 2**20),
    Column("load_extra_bytes", "Load, extra host MiB", ".0f", 2**20),
    Column("export_extra_bytes", "Export, extra host MiB", ".0f", 2**20),
]


def run(options: Options) -> Iterator[Table]:
    rows: dict[str, Result] = {}
    width = TINY_WIDTH if options.size == "tiny" else WIDTH
    for name in options.select(ROWS):
        progress(f"{name} ...")
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = skipped(("transformers",)) or run_isolated(
                options, measure, *ROWS[name], width, folder
            )
        yield Table("experts", "A bf16 Qwen3 mixture of experts, on the host.", COLUMNS, rows)


def measure(experts: int, inner: int, width: int, folder: str) -> Result:
    load_and_export(2, 8, TINY_WIDTH, Path(folder, "warm-up"))  # Imports are not counted.
    return {"status": "ok"} | load_and_export(experts, inner, width, Path(folder))


def load_and_export(experts: int, inner: int, width: int, folder: Path) -> Result:
    publish(skeleton(experts, inner, width), folder / "source")
    gc.collect()
    model = skeleton(experts, inner, width)
    with machine.HostPeak() as loading:
        sw.load(folder / "source", model)
    with machine.HostPeak() as exporting:
        sw.export(folder / "out", model)
    model_bytes = sum(param.nbytes for param in model.parameters())
    return {
        "model_bytes": model_bytes,
        "layer_bytes": sum(p.nbytes for p in model.model.layers[0].mlp.experts.parameters()),
        "load_extra_bytes": loading.extra_bytes - model_bytes,
        "export_extra_bytes": exporting.extra_bytes,
    }


def skeleton(experts: int, inner: int, width: int) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=1024,
        hidden_size=width,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_experts=experts,
        moe_intermediate_size=inner,
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def publish(model: Any, folder: Path) -> None:
    """Have transformers write the model's files, with a tensor for each expert."""
    model.to_empty(device="cpu").save_pretrained(folder)
