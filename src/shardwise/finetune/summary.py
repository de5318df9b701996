"""Describe a job: in words before it runs, and as JSON beside its model."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from shardwise.finetune.job import Job
from shardwise.storage.sizes import format_bytes


def describe(job: Job) -> dict[str, str]:
    """A line on each topic, naming every choice that was made for the user."""
    train, held_out = job.corpus.train, job.corpus.held_out
    machine, schedule, placement = job.machine, job.schedule, job.placement
    batch_size = job.options.batch_size
    stage = {} if job.stage is None else {"stage": job.stage}
    chosen = {**stage, "dtype": job.dtype, **asdict(placement)}
    chosen["device_budget"] = placement.device_budget and format_bytes(placement.device_budget)
    each = f"{machine.ranks} ranks, each with " if machine.ranks > 1 else ""
    return {
        "model": f"{job.options.model}, {job.parameter_count:,} parameters",
        "data": f"{train.token_count:,} tokens to train on, {held_out.token_count:,} held out",
        "schedule": (
            f"{schedule.steps} steps of {batch_size} x {train.seq_len} tokens "
            f"({schedule.steps * batch_size / len(train):.1f} passes), "
            f"lr {schedule.peak_lr:g} after {schedule.warmup_steps} warm-up steps"
        ),
        "machine": (
            f"{each}{machine.name}, {format_bytes(machine.free_bytes)} free, "
            f"{'native' if machine.fast_bfloat16 else 'no native'} bfloat16"
        ),
        "using": ", ".join(
            f"{name.replace('_', '-')} {_in_words(value)}" for name, value in chosen.items()
        ),
        **({"resuming": job.start_in_words} if job.start_in_words else {}),
    }


def summarize(job: Job) -> dict[str, Any]:
    """The options as the run settled them, and what it ran on."""
    return {
        "versions": {name: version(name) for name in ("shardwise", "torch", "transformers")},
        "machine": asdict(job.machine),
        "options": {
            **asdict(job.options),
            **asdict(job.placement),
            "stage": job.stage,
            "dtype": job.dtype,
            "seq_len": job.corpus.train.seq_len,
            "steps": job.schedule.steps,
            "warmup_steps": job.schedule.warmup_steps,
        },
        "train_tokens": job.corpus.train.token_count,
        "held_out_tokens": job.corpus.held_out.token_count,
    }


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
