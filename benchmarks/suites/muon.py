"""Muon's step beside `torch.optim.Muon`'s, on the matrices of one of a Llama's blocks."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import torch

import shardwise as sw
from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Result, Table, progress
from benchmarks.turns import COLUMNS, time_in_turns
from shardwise.kernels.products import multiplies_bfloat16
from shardwise.optim import muon

# The weights' type, and whether our products are in bf16 even where torch has to emulate them.
ROWS = {
    "shardwise-muon-fp32": (torch.float32, False),
    "shardwise-muon-bf16": (torch.bfloat16, False),
    "shardwise-muon-same-products": (torch.bfloat16, True),
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Torch's step would take a minute for each round where it emulates bf16.
DIVISOR = 1 if multiplies_bfloat16(DEVICE) else 4


def run(options: Options) -> Iterator[Table]:
    rows = {}
    for name in options.select(ROWS):
        progress(f"muon {name} ...")
        missing = skipped(("transformers",))
        rows[name] = missing or run_isolated(options, measure, name, options.size, options.steps)
        caption = f"Muon's step, and torch's, on one block of the {options.size} Llama."
        caption += f" Its sides are divided by {DIVISOR}." * (DIVISOR > 1)
        yield Table("muon", caption, COLUMNS, rows)


def measure(name: str, size: str, rounds: int) -> Result:
    dtype, has_same_products = ROWS[name]
    block = replace(JOBS[size], layers=1).build_model(DEVICE).model.layers[0]

    def matrices() -> list[torch.nn.Parameter]:
        torch.manual_seed(0)
        found = (p.detach()[::DIVISOR, ::DIVISOR] for p in block.parameters() if p.ndim == 2)
        params = [torch.nn.Parameter(values.to(dtype, copy=True).contiguous()) for values in found]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    products = patch.object(muon, "multiplies_bfloat16", lambda _: True)
    with products if has_same_products else nullcontext():
        return time_in_turns(sw.Muon(matrices()).step, torch.optim.Muon(matrices()).step, rounds)
