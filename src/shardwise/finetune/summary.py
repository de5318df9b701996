"""Describe a job: in words before it runs, and as JSON beside its model."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from shardwise.finetune.data.corpus import Corpus
from shardwise.finetune.job import Job
from shardwise.plan.report import COMPACT_NOTE, machine_in_words, wear_in_words
from shardwise.plan.request import Precision
from shardwise.storage.sizes import format_bytes


def describe(job: Job) -> dict[str, str]:
    """A line on each topic, naming every choice that was made for the user."""
    train = job.corpus.train
    schedule, batch_size = job.schedule, job.options.batch_size
    chosen = {"dtype": job.dtype, **asdict(job.placement)}
    for budget in ("device_budget", "host_budget"):
        chosen[budget] = format_bytes(chosen[budget]) if chosen[budget] else None
    return {
        "model": f"{job.options.model}, {job.footprint.parameter_count:,} parameters",
        **({"deepspeed": job.options.deepspeed_remarks} if job.options.deepspeed_remarks else {}),
        **describe_data(job.corpus),
        "schedule": (
            f"{schedule.steps} steps of {batch_size} x {train.seq_len} tokens "
            f"({schedule.steps * batch_size / len(train):.1f} passes), "
            f"lr {schedule.peak_lr:g} after {schedule.warmup_steps} warm-up steps"
        ),
        "machine": machine_in_words(job.machine),
        "using": ", ".join(
            f"{name.replace('_', '-')} {_in_words(value)}"
            for name, value in chosen.items()
            if value is not None
        ),
        **_consequences(job),
        **({"resuming": job.start_in_words} if job.start_in_words else {}),
    }


def describe_data(corpus: Corpus) -> dict[str, str]:
    train, held_out, caveats = corpus.train, corpus.held_out, corpus.caveats()
    return {
        "examples": corpus.origin + (f"; {caveats}" if caveats else ""),
        "data": (
            f"{train.token_count:,} tokens to train on, {held_out.token_count:,} held out, "
            f"in {len(train) + len(held_out):,} rows of up to {train.seq_len}"
        ),
    }


def summarize(job: Job) -> dict[str, Any]:
    """The options as the run settled them, and what it ran on."""
    return {
        "versions": {name: version(name) for name in ("shardwise", "torch", "transformers")},
        "machine": asdict(job.machine),
        "options": {
            **asdict(job.options),
            **asdict(job.placement),
            "dtype": job.dtype,
            "seq_len": job.corpus.train.seq_len,
            "lr": job.schedule.peak_lr,
            "steps": job.schedule.steps,
            "warmup_steps": job.schedule.warmup_steps,
        },
        "estimated_bytes": asdict(job.plan.memory),
        "train_tokens": job.corpus.train.token_count,
        "held_out_tokens": job.corpus.held_out.token_count,
    }


def _consequences(job: Job) -> dict[str, str]:
    plan = job.plan
    sizes = asdict(plan.memory).items()
    lines = {"estimate": ", ".join(f"{place} {format_bytes(n)}" for place, n in sizes if n)}
    if not plan.fits:
        lines["warning"] = (
            f"this may run out of {' and '.join(plan.short_of)} memory: shardwise plan shows "
            "what fits"
        )
    if plan.placement.precision is Precision.COMPACT and job.options.precision is None:
        lines["precision"] = COMPACT_NOTE
    if plan.disk_writes:
        lines["disk"] = f"under {job.options.offload_dir}, this run {wear_in_words(plan)}"
    return lines


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
