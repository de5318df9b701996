"""Manage the checkpoints under `--out`: find the one to resume from, and delete old ones."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from shardwise.finetune.options import Options
from shardwise.formats.dcp.folder import METADATA, abandon, begin, is_committed
from shardwise.formats.dcp.manifest import MANIFEST, Manifest
from shardwise.formats.deepspeed.files import latest_tag
from shardwise.formats.errors import CheckpointError
from shardwise.formats.huggingface.source_layout import SOURCE_FOLDER
from shardwise.formats.opening import newest_in

FOLDER_NAME = "checkpoints"
#: The name of a checkpoint's `SOURCE_FOLDER` until that is complete.
SOURCE_DRAFT = f"{SOURCE_FOLDER}.next"

_STEP_FOLDER = re.compile(r"step-([1-9][0-9]*)")
# The file that marks a checkpoint which the user did not ask for.
_TIMED = "timed-save.txt"
_TIMED_TEXT = (
    "finetune deletes this checkpoint once it has written a newer one, or the model.\n"
    "To keep the checkpoint, delete this file.\n"
)


def checkpoint_path(out: Path, step: int) -> Path:
    return out / FOLDER_NAME / f"step-{step}"


def best_path(out: Path) -> Path:
    """Return the folder of the weights that `--keep-best` keeps, which pruning never deletes."""
    return out / FOLDER_NAME / "best"


def find_resume_checkpoint(options: Options) -> Path | None:
    """Return the checkpoint to resume from, or None for a new run.

    Raises an error if the run would add its checkpoints to those of a different run.
    """
    out, named = options.out, options.resume_from
    parent = out / FOLDER_NAME
    if parent.exists() and not parent.is_dir():
        raise NotADirectoryError(f"--out {out}: {parent} is not a folder")
    newest = next(filter(_was_finished, _newest_first(out)), None)
    if options.resume:
        newest = newest or _foreign_checkpoint(out)
        if newest is None:
            raise FileNotFoundError(
                f"--resume: there is no finished checkpoint in {parent}; omit it for a new run"
            )
        return newest
    if newest and (named is None or named.resolve() != newest.resolve()):
        raise FileExistsError(
            f"--out {out} has checkpoints up to {newest.name}: pass --resume to continue, "
            f"choose another --out, or move {parent} away"
        )
    return named


def _foreign_checkpoint(out: Path) -> Path | None:
    """Return the newest checkpoint that a DeepSpeed or Trainer run left in `out`."""
    return latest_tag(out) or newest_in(out)


def mark_as_timed(folder: Path, is_timed: bool) -> None:
    """Record whether the checkpoint in `folder`, which need not exist yet, is a timed save."""
    if is_timed:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _TIMED).write_text(_TIMED_TEXT)
    elif _is_timed(folder):
        (folder / _TIMED).unlink()


def remove_source_folder(checkpoint: Path) -> None:
    for name in (SOURCE_FOLDER, SOURCE_DRAFT):
        shutil.rmtree(checkpoint / name, ignore_errors=True)


def timed_bytes(out: Path) -> int:
    """Return the bytes that timed checkpoints take now, and that later saves will free."""
    folders = filter(_is_timed, _newest_first(out))
    return sum(file.stat().st_size for folder in folders for file in folder.glob("*.distcp"))


def prune_checkpoints(out: Path, keep: int | None, keep_timed: int | None) -> None:
    """Delete unfinished and old checkpoints. Do not call this while a save is in progress.

    Args:
        out: The run's folder.
        keep: How many of the checkpoints that the user asked for stay. None keeps them all.
        keep_timed: A timed checkpoint stays if it is among this many newest of either kind.
    """
    folders = _newest_first(out)
    finished = list(filter(_was_finished, folders))
    asked = [folder for folder in finished if not _is_timed(folder)]
    kept = {*asked[:keep], *filter(_is_timed, finished[:keep_timed])}
    for folder in folders:
        if folder not in kept and not folder.is_symlink():
            _delete(folder)
    with suppress(OSError):  # unless it is empty
        if folders:
            (out / FOLDER_NAME).rmdir()


def _is_timed(folder: Path) -> bool:
    return (folder / _TIMED).is_file()


def _newest_first(out: Path) -> list[Path]:
    matches = (_STEP_FOLDER.fullmatch(path.name) for path in (out / FOLDER_NAME).glob("step-*/"))
    steps = sorted((int(match[1]) for match in matches if match), reverse=True)
    return [checkpoint_path(out, step) for step in steps]


def _was_finished(folder: Path) -> bool:
    # The metadata is written after the manifest. Without a manifest, the save finished and the
    # checkpoint was damaged later.
    return is_committed(folder) or (folder / METADATA).exists()


def _delete(folder: Path) -> None:
    """Delete a checkpoint's own files, and its folder if no other file is in it."""
    with suppress(CheckpointError):  # Without our manifest, another program may own it.
        if _was_finished(folder):
            Manifest.read(folder)
            (folder / METADATA).unlink(missing_ok=True)
            (folder / MANIFEST).unlink()
        mark_as_timed(folder, False)
        remove_source_folder(folder)
        abandon(folder, begin(folder))
