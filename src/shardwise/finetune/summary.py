"""Describe a run: as lines printed before training, and as the JSON saved with the model."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

from shardwise.finetune.config import RunConfig
from shardwise.finetune.data.corpus import Corpus
from shardwise.finetune.data.readers.folders import names_of
from shardwise.finetune.saving import describe_saving
from shardwise.plan.report import (
    COMPACT_NOTE,
    FLOAT16_NOTE,
    format_disk_wear,
    format_machine,
    format_needs,
    format_parameters,
)
from shardwise.plan.request import Precision, Tier
from shardwise.storage.sizes import format_bytes


def describe(config: RunConfig) -> dict[str, str]:
    """Return the lines to print before training, by topic. They name every automatic choice."""
    train = config.corpus.train
    schedule, batch_size = config.schedule, config.options.batch_size
    rows = f"{batch_size} x 2" if config.options.has_pairs else batch_size
    return {
        "model": f"{config.options.model}, {format_parameters(config.footprint)}",
        **(
            {"deepspeed": config.options.deepspeed_remarks}
            if config.options.deepspeed_remarks
            else {}
        ),
        **describe_data(config.corpus),
        "schedule": (
            f"{schedule.steps} steps of {rows} x {train.seq_len} tokens "
            f"({schedule.steps * batch_size / len(train):.1f} epochs), "
            f"lr {schedule.peak_lr:g} after {schedule.warmup_steps} warm-up steps"
            + (f", {schedule.name}" if schedule.name else "")
        ),
        "saving": describe_saving(config.options, config.sizes, schedule.steps),
        "machine": format_machine(config.machine),
        **describe_plan(config),
        **({"resuming": config.resume_note} if config.resume_note else {}),
    }


def describe_plan(config: RunConfig) -> dict[str, str]:
    """Return the lines about the placement and its memory."""
    chosen = {"dtype": config.dtype, **asdict(config.placement)}
    for budget in ("device_budget", "host_budget"):
        chosen[budget] = format_bytes(chosen[budget]) if chosen[budget] else None
    return {
        "using": ", ".join(
            f"{name.replace('_', '-')} {_format_choice(value)}"
            for name, value in chosen.items()
            if value is not None
        ),
        **({"blocks": text} if (text := _describe_blocks(config)) else {}),
        **_estimate_and_warnings(config),
    }


def describe_data(corpus: Corpus, most_files: int | None = 20) -> dict[str, str]:
    """Return the lines about the data. Each list in them names up to `most_files` files."""
    train, held_out, caveats = corpus.train, corpus.held_out, corpus.caveats()
    listing, packed_len = corpus.source.listing, corpus.arrangement.packed_len
    alone = f"; an example of more than {packed_len} has a row of its own"
    rows = "pairs of rows" if corpus.store.totals.has_pairs else "rows"
    return {
        "read": names_of(listing.read, most_files),
        **({"left out": listing.describe_left_out(most_files)} if listing.left_out else {}),
        "examples": corpus.origin + (f"; {caveats}" if caveats else ""),
        **({"note": "; ".join(notes)} if (notes := corpus.store.totals.notes) else {}),
        **(
            {"eval": _describe_evaluation(corpus.evaluation, most_files)}
            if corpus.evaluation
            else {}
        ),
        "data": (
            f"{train.token_count:,} tokens to train on, {held_out.token_count:,} held out, "
            f"in {len(train) + len(held_out):,} {rows} of up to {train.seq_len}"
            + (alone if packed_len < train.seq_len else "")
        ),
    }


def summarize(config: RunConfig) -> dict[str, Any]:
    """Return the resolved options, the versions and the machine, for `finetune.json`."""
    return {
        "versions": {name: version(name) for name in ("shardwise", "torch", "transformers")},
        "machine": asdict(config.machine),
        "options": {
            **_without_local_paths(asdict(config.options)),
            "model": _public_name(Path(config.options.model)),
            **asdict(config.placement),
            "dtype": config.dtype,
            "seq_len": config.corpus.train.seq_len,
            "lr": config.schedule.peak_lr,
            "beta": config.hyperparameters.get("--beta"),
            "router_aux_loss": config.router_aux_loss,
            "steps": config.schedule.steps,
            "warmup_steps": config.schedule.warmup_steps,
        },
        "estimated_bytes": asdict(config.plan.memory),
        "train_tokens": config.corpus.train.token_count,
        "held_out_tokens": config.corpus.held_out.token_count,
    }


def _describe_evaluation(evaluation: Corpus, most_files: int | None) -> str:
    lines = describe_data(evaluation, most_files)
    left_out = lines.get("left out") and f"left out: {lines['left out']}"
    return "; ".join(filter(None, (lines["read"], left_out, lines["examples"], lines.get("note"))))


def _without_local_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_local_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_without_local_paths(each) for each in value]
    return _public_name(value) if isinstance(value, PurePath) else value


def _public_name(path: PurePath) -> str:
    """Keep only the last part of a path that leaves the working folder: the output is published."""
    return path.name if path.is_absolute() or ".." in path.parts else str(path)


def _describe_blocks(config: RunConfig) -> str:
    """Say what the flags for checkpointing and resident blocks mean together."""
    placement, facts = config.placement, []
    if placement.forward_batch_size > placement.micro_batch_size:
        facts.append(
            f"each runs {placement.forward_batch_size} sequences, {placement.micro_batch_size} at "
            "a time, before the next starts"
        )
    if placement.activation_checkpointing:
        is_offloaded = placement.offload_activations and config.machine.has_gpu
        kept = "wait in host memory" if is_offloaded else "are kept"
        facts.append(f"only their inputs {kept} for backward, which recomputes the rest")
    if placement.params is not Tier.DEVICE and placement.device_budget and config.machine.has_gpu:
        facts.append(f"the first stay on the GPU, in up to {format_bytes(placement.device_budget)}")
    return "; ".join(facts)


def _estimate_and_warnings(config: RunConfig) -> dict[str, str]:
    plan = config.plan
    sizes = asdict(plan.memory).items()
    lines = {"estimate": ", ".join(f"{place} {format_bytes(n)}" for place, n in sizes if n)}
    if not plan.fits:
        lines["warning"] = (
            f"this may run out of {' and '.join(plan.short_of)} memory, as it needs "
            f"{format_needs(plan)}: shardwise plan shows what fits"
        )
    if plan.placement.precision is Precision.COMPACT and config.options.precision is None:
        lines["precision"] = COMPACT_NOTE
    if config.machine.is_faster_in_float16 and config.options.dtype is None:
        lines["dtype"] = FLOAT16_NOTE
    if plan.disk_writes:
        lines["disk"] = f"under {config.options.offload_dir}, this run {format_disk_wear(plan)}"
    return lines


def _format_choice(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return str(value)
