"""The flags of `shardwise checkpoint`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import shardwise as sw
from shardwise.cli.checkpoint_display import progress_bar, report_lines
from shardwise.cli.flags import automatic

_MOST_DIFFERENCES_SHOWN = 50

app = typer.Typer(
    help="Inspect, compare, reshard and convert anyone's checkpoint.", rich_markup_mode=None
)

Checkpoint = Annotated[Path, typer.Argument(help="A checkpoint, or the folder of a run.")]


class Format(StrEnum):
    DCP = "dcp"
    DEEPSPEED = "deepspeed"
    TORCH = "torch"
    SAFETENSORS = "safetensors"
    HF = "hf"


class Part(StrEnum):
    MODEL = "model"
    TENSORS = "tensors"
    OPTIMIZER = "optimizer"


@app.command()
def inspect(
    path: Checkpoint,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    scan: Annotated[
        bool | None, automatic("Check checksums, and look for NaN and infinity.", "up to 256 MiB")
    ] = None,
) -> None:
    """Say what a checkpoint holds. The exit status is 1 if something is wrong with it."""
    with progress_bar() as progress:
        report = sw.checkpoint.inspect(path, scan=scan, progress=progress)
    print(json.dumps(report, indent=2) if as_json else "\n".join(report_lines(report)))
    if report["problems"]:
        raise sw.CheckpointError("; ".join(report["problems"]))


@app.command()
def diff(
    first: Checkpoint,
    second: Checkpoint,
    only: Annotated[
        Part | None,
        automatic("Compare the weights; the moments too; or the steps and groups too.", "all"),
    ] = None,
) -> None:
    """Compare two checkpoints bit for bit. The exit status is 0 only if they are equal."""
    with progress_bar() as progress:
        differences = sw.checkpoint.diff(first, second, only=only, progress=progress)
    for difference in differences[:_MOST_DIFFERENCES_SHOWN]:
        print(difference)
    if not differences:
        print("equal")
        return
    print(f"{len(differences):,} difference{'s' * (len(differences) > 1)} in all")
    raise typer.Exit(1)


@app.command()
def convert(
    source: Checkpoint,
    destination: Annotated[Path, typer.Argument(help="A new folder, or for torch a file.")],
    to: Annotated[Format, typer.Option(help="The format to write; dcp is shardwise's.")],
    world_size: Annotated[int | None, automatic("DeepSpeed's ranks.", "the source's")] = None,
    stage: Annotated[int | None, automatic("DeepSpeed's stage, 0 to 3.", "the source's")] = None,
    dtype: Annotated[
        str | None, automatic("float32, bfloat16 or float16, for deepspeed and hf.", "unchanged")
    ] = None,
    config: Annotated[
        Path | None,
        automatic("The ds_config.json to resume with; for hf, a model's folder.", "the source's"),
    ] = None,
    groups: Annotated[
        Path | None, automatic("JSON with each group's parameter names.", "the source's")
    ] = None,
    buffer: Annotated[
        list[str] | None,
        typer.Option(
            "--buffers", help="A pattern for buffers' names, if the source has no record."
        ),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the destination.")] = False,
) -> None:
    """Write a checkpoint in another format, stage or world size. The source is never changed."""
    with progress_bar() as progress:
        notes = sw.checkpoint.convert(
            source,
            destination,
            to.value,
            world_size=world_size,
            stage=stage,
            dtype=dtype,
            config=config,
            groups=groups,
            buffers=buffer,
            force=force,
            progress=progress,
        )
    for note in notes:
        print(f"note: {note}")
    print(f"wrote {destination}")
