"""The planner's memory figures, against the peaks that real runs reach."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.isolation import run_isolated
from benchmarks.llama import JOBS, Job
from benchmarks.machine import proc_field
from benchmarks.options import Options
from benchmarks.outcome import skipped
from benchmarks.report import Column, Result, Table, progress

# What a row adds to a `shardwise finetune` of two sequences a step, and its ranks.
USUAL = "--tier cpu --precision exact --params device --micro-batch-size 2"
RUNS = {
    "exact": ("", 1),
    "compact": ("--precision compact", 1),
    # Short, because a CPU that must emulate bfloat16 is very slow at it.
    "bfloat16": ("--dtype bfloat16 --seq-len 4", 1),
    "bfloat16-compact": ("--dtype bfloat16 --seq-len 4 --precision compact", 1),
    "accumulating": ("--micro-batch-size 1 --forward-batch-size 1", 1),
    "all-activations": ("--no-activation-checkpointing", 1),
    "offload-grads": ("--offload-grads", 1),
    "disk": ("--tier disk", 1),
    "disk-compact": ("--tier disk --precision compact", 1),
    "disk-budget": ("--tier disk --host-budget 256MiB", 1),
    "params-cpu": ("--params cpu --precision compact", 1),
    "streaming": ("--params cpu --micro-batch-size 1 --forward-batch-size 2", 1),
    "params-disk": ("--params disk --tier disk", 1),
    "zenflow": ("--optimizer zenflow", 1),
    "apollo": ("--optimizer apollo --optimizer-args rank=128 --tier device", 1),
    "layerwise": ("--optimizer apollo-mini --tier device --max-grad-norm 0 --overlap backward", 1),
    "zeroflow": ("--optimizer zeroflow", 1),
    "sam": ("--optimizer sam", 1),
    "stage-0": ("--stage 0", 1),
    "stage-1": ("--stage 1 --micro-batch-size 1", 2),
    "stage-3": ("--stage 3 --micro-batch-size 1", 2),
}
# The rows that differ in what a GPU would hold. The profiler misses what other threads free.
COUNTED = {"exact", "accumulating", "all-activations", "params-cpu", "streaming", "stage-0"}
ROWS = [f"shardwise-plan-{name}" for name in RUNS]
# Deep and narrow, with a tied head: the shape of SmolLM2-135M.
SMOL = Job(576, 1536, layers=30, heads=9, kv_heads=3, vocabulary=49_152, sequence=256)
COLUMNS = [
    column
    for key, place in (("host", "Host"), ("gpu", "GPU"), ("tensors", "Tensors"))
    for column in (
        Column(f"{key}_planned", f"{place}: planned, MiB", ",.0f", 2**20),
        Column(f"{key}_measured", "Measured", ",.0f", 2**20),
        Column(f"{key}_error", "Error", "+.1%"),
    )
]


def run(options: Options) -> Iterator[Table]:
    chosen = [name.removeprefix("shardwise-plan-") for name in options.select(ROWS)]
    missing = skipped(("transformers",))
    for shape in [options.size, *(["smol"] if options.size == "small" else [])]:
        rows: dict[str, Result] = {}
        with tempfile.TemporaryDirectory() as folder:
            for name in chosen:
                progress(f"planner {shape} {name} ...")
                result = missing or run_isolated(options, measure, shape, name, folder)
                rows[f"shardwise-plan-{name}"] = result
                caption = f"Planned and measured peaks of `finetune`: the {shape} Llama."
                yield Table(f"planner/{shape}", caption, COLUMNS, rows)


def compare(key: str, planned: int, measured: int) -> Result:
    figures = {"planned": planned, "measured": measured, "error": planned / measured - 1}
    return {f"{key}_{name}": figure for name, figure in figures.items()}


def measure(shape: str, name: str, folder: str) -> Result:
    job, model = SMOL if shape == "smol" else JOBS[shape], Path(folder, "model")
    if not model.exists():
        write_model(job, model, tied=job is SMOL)
    return measure_run(str(model), max(job.sequence, 256), name)


def measure_run(model: str, seq_len: int, name: str) -> Result:
    own_flags, ranks = RUNS[name]
    if 0 < torch.cuda.device_count() < ranks:
        return {"status": "skipped", "reason": f"needs {ranks} GPUs"}
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "data.txt"), Path(folder, "out")
        data.write_text("a b c d " * seq_len)
        arguments = [
            *f"finetune --steps 2 --batch-size 2 --seq-len {seq_len} --held-out 0".split(),
            "--packing=joined",  # One document needs no boundaries, which the planner cannot know.
            *f"--activation-checkpointing --overlap none {USUAL} {own_flags}".split(),
            *(f"--model={model}", f"--data={data}", f"--out={out}", f"--offload-dir={folder}"),
        ]
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [sys.executable, *(launcher if ranks > 1 else []), "-m", "shardwise", *arguments]
        unmapped_peak = run_and_sample(command)
        summary = json.loads((out / "finetune.json").read_text())
        planned, peak = summary["estimated_bytes"], summary["peak_bytes"]
        host = unmapped_peak if summary["options"]["params"] == "disk" else ranks * peak["host"]
        result = compare("host", planned["host"], host)
        if "gpu" in peak:
            return result | compare("gpu", planned["gpu"], peak["gpu"])
        return result | (count_tensors([*arguments, "--overwrite"]) if name in COUNTED else {})


def write_model(job: Job, folder: Path, *, tied: bool) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    model = job.build_model(torch.device("cpu"))
    model.config.tie_word_embeddings = tied
    if tied:
        del model.lm_head
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(".abcd")}, "."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(folder)


def run_and_sample(command: list[str]) -> int:
    """The peak of resident memory, less the pages of any file mapped after the libraries."""

    def resident(kind: str) -> int:
        return int((proc_field(f"/proc/{process.pid}/status", kind) or "0").split()[0]) * 1024

    anonymous = libraries = 0
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stderr=errors)
        for tick, _ in enumerate(iter(lambda: process.poll() is None, False)):
            anonymous = max(anonymous, resident("RssAnon") + resident("RssShmem"))
            if tick % 200 == 0:
                libraries = max(libraries, library_bytes(process.pid))
            time.sleep(0.005)
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(errors.read())
    return anonymous + libraries


def library_bytes(pid: int) -> int:
    total, is_library = 0, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        key, *rest = line.split()
        if not key.endswith(":"):
            is_library = ".so" in rest[-1]
        elif is_library and key in ("Rss:", "Anonymous:"):
            total += int(rest[0]) * (1024 if key == "Rss:" else -1024)
    return total


def count_tensors(arguments: list[str]) -> Result:
    """What a GPU would hold: torch's allocator has that, and none of our arenas or files."""
    from shardwise.cli import main
    from shardwise.finetune import run as running
    from shardwise.plan.placement import Workload

    with (
        patch.object(running, "describe", wraps=running.describe) as describe,
        torch.profiler.profile(profile_memory=True) as profile,
    ):
        if main([*arguments, "--steps=1"]):
            raise RuntimeError("finetune failed under the profiler")
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    (config,) = describe.call_args.args
    seq_len = config.corpus.train.seq_len
    work = Workload(config.options, config.footprint, config.machine, seq_len, is_packed=False)
    return compare("tensors", planned_tensors(work, config.placement), peak)


def planned_tensors(work: Any, placement: Any) -> int:
    """The planner's figure for a CPU as the device, which has no ring and no link to wait for."""
    from shardwise.plan.memory import held_bytes
    from shardwise.plan.request import Tier

    return held_bytes(work, placement)[Tier.DEVICE]
