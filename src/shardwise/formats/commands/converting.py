"""`convert`: rewrite a checkpoint of any readable format in any writable one."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from shardwise.formats.arrays.dtypes import DTYPES
from shardwise.formats.contents import ABOUT, Contents, Hints
from shardwise.formats.dcp.writer import write_dcp
from shardwise.formats.deepspeed.files import latest_tag
from shardwise.formats.deepspeed.layout import LayoutConfig
from shardwise.formats.deepspeed.target import Request, resolve_target
from shardwise.formats.deepspeed.writer import write_deepspeed
from shardwise.formats.errors import CheckpointError, failing_to
from shardwise.formats.huggingface import adapters
from shardwise.formats.huggingface.folders import (
    add_side_files,
    side_checksums,
    without_training_state,
)
from shardwise.formats.huggingface.model_writer import note_lacking, write_hf
from shardwise.formats.huggingface.safetensors_writer import CONFIG, write_safetensors
from shardwise.formats.huggingface.source_layout import (
    LAYOUT,
    SOURCE_FOLDER,
    UNTRAINED,
    SourceLayout,
)
from shardwise.formats.io.destination import check_destination, staged
from shardwise.formats.io.json_files import read_json
from shardwise.formats.io.output import write_files
from shardwise.formats.io.spans import verify
from shardwise.formats.io.work import Progress
from shardwise.formats.opening import open_checkpoint
from shardwise.formats.state.groups import groups_for_torch, regroup
from shardwise.formats.state.portable import portable
from shardwise.formats.torch_save.archive_writer import Archiver
from shardwise.formats.values import as_number

TARGETS = ("dcp", "deepspeed", "torch", "safetensors", "hf")

_DTYPES = ("float32", "bfloat16", "float16")
_TARGETS_OF_OPTION = {
    "world_size": ("deepspeed",),
    "stage": ("deepspeed",),
    "buffers": ("deepspeed",),
    "dtype": ("deepspeed", "hf"),
    "config": ("deepspeed", "hf"),
}
_MOST_RANKS = 1 << 16
_NUMERIC_OPTIONS = {"betas", "eps", "initial_lr", "lr", "momentum", "weight_decay"}

PathLike = str | os.PathLike[str]
Groups = Sequence[Sequence[str] | Mapping[str, Any]]


def convert(
    source: PathLike,
    destination: PathLike,
    to: str,
    *,
    world_size: int | None = None,
    stage: int | None = None,
    dtype: str | None = None,
    config: PathLike | None = None,
    groups: PathLike | Groups | None = None,
    buffers: Sequence[str] | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> list[str]:
    """Convert a checkpoint to another format, ZeRO stage or world size.

    The source is never changed, and the destination appears only once it is complete. No GPU is
    needed, and only a few megabytes of tensor data are in memory at a time.

    Args:
        source: A checkpoint, or a run's folder to use its latest checkpoint.
        destination: The folder to create, or for "torch" the file.
        to: The format to write: "dcp" (shardwise's own), "deepspeed", "torch", "safetensors" or
            "hf" (only the weights, for `from_pretrained`).
        world_size: For "deepspeed", the number of ranks that will resume. Defaults to the source's.
        stage: For "deepspeed", the ZeRO stage, 0 to 3. Defaults to the stage in `config`, else the
            source's, else 2.
        dtype: "float32", "bfloat16" or "float16". For "deepspeed", the dtype of the run that will
            resume. For "hf", the dtype of the written weights.
        config: For "deepspeed", the `ds_config.json` of the run that will resume. For "hf", the
            model's `config.json`, or the folder that has it.
        groups: The optimizer's parameter groups, or the path of a JSON file that lists them. Each
            group is a list of parameter names, or a dictionary of options with an optional "params"
            list.
        buffers: For "deepspeed", glob patterns for the names of the model's buffers, if the source
            does not tell them from frozen weights.
        force: Whether to replace `destination` if it exists.
        progress: Called with the name of the current phase, the bytes done and the total bytes.

    Returns:
        Notes on what had to be assumed or left out, as sentences to show to the user.

    Raises:
        CheckpointError: If the source is damaged or cannot be expressed in the format `to`, or the
            destination exists or cannot be written.
        ValueError: If an argument is invalid, or does not apply to the format `to`.

    Example:
        >>> notes = sw.checkpoint.convert("run", "run-6", "deepspeed", world_size=6)
    """
    _check_arguments(to, locals())
    source, destination = Path(source), Path(destination)
    check_destination(destination, [source], force=force)
    if to == "torch" and destination.is_dir() and any(destination.iterdir()):
        raise CheckpointError(f"{destination} is a folder, and --to torch writes one file")
    contents = _open(source, groups, wants_optimizer=to != "hf")
    if contents.path != source and latest_tag(source) != contents.path:
        contents.notes.insert(0, f"the source is {contents.path}")
    files = {checksum.span.file for checksum in contents.checksums} | set(
        contents.side_files.values()
    )
    check_destination(destination, files | ({Path(config)} if config else set()), force=force)
    loses_nothing = to == "hf" or (to == "safetensors" and contents.format == to)
    if contents.unreadable and not loses_nothing:
        contents.require_optimizer()
    if to == "hf" and any(as_number(e.get("window_length")) for e in contents.state.values()):
        contents.notes.append(
            "these weights lack the updates that ZenFlow had deferred when it was saved; to "
            "include them, load the checkpoint, call optimizer.flush(), and use shardwise.export"
        )
    contents = contents if to == "dcp" else portable(contents)
    contents = contents if to == "deepspeed" else contents.without_wrappers()
    weights_dtype = DTYPES.get(dtype or "")
    if to == "deepspeed":
        own = read_json(Path(config), allow_repeats=False) if config else None
        LayoutConfig(own).check(config)
        request = Request(world_size, stage, weights_dtype, own, buffers, groups is not None)
        target = resolve_target(contents, request)
    elif to == "hf":
        layout = _take_source_layout(contents)
        _choose_model_files(contents, Path(config) if config else None)
    copied = side_checksums(() if to == "torch" else contents.side_files.values())
    verify(contents.checksums + copied, progress=progress)

    with staged(destination, force=force) as path:
        if to == "deepspeed":
            notes = write_deepspeed(target, path, progress)
        elif to == "hf":
            notes = write_hf(contents, path, weights_dtype, layout, progress)
            notes += note_lacking(path, Path(config)) if config else []
        else:
            write = {"dcp": write_dcp, "torch": _write_torch, "safetensors": write_safetensors}[to]
            notes = write(contents, path, progress)
        if to != "torch":
            _copy_side_files(contents, path, with_adapter=to == "deepspeed")
    return contents.notes + notes


def _check_arguments(to: str, given: Mapping[str, Any]) -> None:
    if to not in TARGETS:
        raise ValueError(f"--to must be one of {', '.join(TARGETS)}, not {to!r}")
    for name, targets in _TARGETS_OF_OPTION.items():
        if given[name] is not None and to not in targets:
            is_layout = name in ("world_size", "stage")
            reason = f": {to} loads at any world size and stage" if is_layout else ""
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} is only for --to {' or '.join(targets)}{reason}")
    if given["world_size"] is not None and not 1 <= given["world_size"] <= _MOST_RANKS:
        raise ValueError(f"--world-size must be from 1 to {_MOST_RANKS}, not {given['world_size']}")
    if given["stage"] not in (None, 0, 1, 2, 3):
        raise ValueError(f"--stage must be 0, 1, 2 or 3, not {given['stage']}")
    if given["dtype"] not in (None, *_DTYPES):
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {given['dtype']!r}")


def _open(source: Path, groups: PathLike | Groups | None, *, wants_optimizer: bool) -> Contents:
    if groups is None:
        return open_checkpoint(source, Hints(wants_optimizer=wants_optimizer))
    given: Groups
    if isinstance(groups, str | os.PathLike):
        given = read_json(Path(groups), list, allow_repeats=False)
    else:
        given = groups
    wanted = [dict(group) if isinstance(group, Mapping) else {"params": group} for group in given]
    names = [group.get("params", []) for group in wanted]
    if not all(isinstance(own, list | tuple) and set(map(type, own)) <= {str} for own in names):
        raise ValueError('--groups must be a list of lists of names, or of {"params": names, ...}')
    for index, group in enumerate(wanted):
        _check_numbers(group, f"{'groups' if given is groups else groups}: group {index}")
    return regroup(open_checkpoint(source, Hints(groups=names)), wanted)


def _check_numbers(group: Mapping[str, Any], where: str) -> None:
    """Raise now for an option that would otherwise fail only when the run resumes."""
    for key in sorted(_NUMERIC_OPTIONS & group.keys()):
        values = (
            group[key] if key == "betas" and isinstance(group[key], list | tuple) else [group[key]]
        )
        if not all(isinstance(value, Real) and math.isfinite(value) for value in values):
            raise ValueError(f"{where} has {key} {group[key]!r}, which is not a finite number")


def _take_source_layout(contents: Contents) -> SourceLayout | None:
    """Make the config and tokenizer in a checkpoint of `finetune` side files, and read the rest."""
    prefix, files = f"{SOURCE_FOLDER}/", contents.side_files
    if not (nested := [name for name in files if name.startswith(prefix)]):
        return None
    own = {name.removeprefix(prefix): files.pop(name) for name in nested}
    if missing := {LAYOUT, UNTRAINED} - own.keys():
        raise CheckpointError(f"{contents.path} lacks {prefix}{min(missing)}")
    del own[UNTRAINED]
    layout = SourceLayout.read(own.pop(LAYOUT).parent)
    contents.side_files = own | files
    return layout


def _choose_model_files(contents: Contents, config: Path | None) -> None:
    if config and config.is_dir():
        read_json(config / CONFIG)
        add_side_files(other := Contents(config, "hf"), config)
        contents.side_files |= other.side_files
        contents.notes += [note for note in other.notes if note.endswith("not copied")]
    elif config:
        read_json(config)
        contents.side_files[CONFIG] = config
    contents.side_files = without_training_state(contents.side_files)


def _copy_side_files(contents: Contents, folder: Path, *, with_adapter: bool) -> None:
    for name, file in contents.side_files.items():
        if not (folder / name).exists() and (with_adapter or name != adapters.WEIGHTS):
            with failing_to(f"copy {file}"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / name)


def _write_torch(contents: Contents, file: Path, progress: Progress | None) -> list[str]:
    saved = {"model": contents.weights(), "extra": contents.extra, ABOUT: contents.about()}
    if contents.groups is not None:
        groups = groups_for_torch(contents, is_distributed=False)
        saved["optimizer"] = {"state": contents.state, "param_groups": groups}
    archiver = Archiver()
    write_files({file: archiver.parts(saved)}, progress)
    left = ", ".join(contents.side_files)
    return archiver.notes() + (
        [f"--to torch writes one file, so these are not copied: {left}"] if left else []
    )
