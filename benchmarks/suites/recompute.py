"""What `recompute` costs beside torch's activation checkpointing, on the same micro-batches."""

from collections.abc import Iterator

import torch

import shardwise as sw
from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Result, Table, progress
from benchmarks.rows.training_step import MICRO_BATCHES, nothing, plain_loop
from benchmarks.turns import COLUMNS, time_in_turns
from shardwise.kernels.products import multiplies_bfloat16

#: The keywords of `recompute` in each row.
ROWS = {
    "shardwise-recompute": {},
    "shardwise-recompute-blocks": {"tiled_loss": False},
}


def run(options: Options) -> Iterator[Table]:
    rows = {}
    caption = (
        f"Forward and backward of {MICRO_BATCHES} micro-batches of the {options.size} Llama. "
        "The baseline is torch's activation checkpointing."
    )
    for name in options.select(ROWS):
        progress(f"recompute {name} ...")
        missing = skipped(("transformers",))
        rows[name] = missing or run_isolated(options, measure, name, options.size, options.steps)
        yield Table("recompute", caption, COLUMNS, rows)


def measure(name: str, size: str, rounds: int) -> Result:
    job, device = JOBS[size], torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Emulated bf16 is so slow that it would hide any overhead.
    dtype = torch.bfloat16 if multiplies_bfloat16(device) else torch.float32
    model, baseline = (job.build_model(device).to(dtype) for _ in range(2))
    sw.recompute(model, micro_batch_size=job.batch, **ROWS[name])
    tokens = job.build_tokens(device, MICRO_BATCHES)
    return time_in_turns(
        plain_loop(model, tokens, nothing).step,
        plain_loop(baseline, tokens, nothing, micro_batches=MICRO_BATCHES).step,
        rounds,
    )
