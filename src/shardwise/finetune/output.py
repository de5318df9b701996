"""Write the trained model so that a partial one never loads, and a finished one is never lost.

The model is written to a staging folder inside `--out`, which may be a mount point or hold other
files, and so cannot be replaced by one rename. A list of the staged files then commits the model:
from there on, moving them can be repeated, and the next command finishes it after a kill.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardwise.errors import explain
from shardwise.finetune import checkpoints
from shardwise.finetune.metrics import PLOT, own_metrics_files
from shardwise.finetune.options import Options
from shardwise.formats.errors import inside
from shardwise.formats.huggingface.publishing import KEPT_PREFIX, PENDING, STAGING
from shardwise.formats.huggingface.safetensors_writer import WEIGHT_FILES
from shardwise.parallel.ranks import on_first_rank
from shardwise.storage.filesystem import sync_files, sync_folder

SUMMARY_NAME = "finetune.json"

_UNFINISHED = ".unfinished-"
_STAGING_PREFIX = f"{_UNFINISHED}model-"
_KEPT_PREFIX = f"{_UNFINISHED}kept-"
_FILE_LIST = ".files-to-move"
# A folder without these neither loads nor looks finished, so they are deleted first and moved last.
_COMPLETION_MARKERS = ("config.json", SUMMARY_NAME)
# Left behind by an earlier model, these would be loaded with the new one, or in its place.
_MODEL_FILES = (
    *WEIGHT_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "*processor_config.json",
    "additional_chat_templates/*.jinja",
    PLOT,
)


def check_output(options: Options) -> None:
    """Raise an error now if the model could not be written to `--out`. Creates nothing."""
    out = options.out
    if out.resolve() == Path(options.model).resolve():
        raise ValueError(f"--out {out} is the --model folder: choose another")
    existing = nearest_existing(out)
    if not existing.is_dir():
        raise NotADirectoryError(f"--out {out}: {existing} is not a folder")
    if _is_occupied(options):
        state = "holds a finished model" if resumes_in_place(options) else "is not empty"
        raise FileExistsError(
            f"--out {out} {state}: choose another, or pass --overwrite to replace its model"
        )
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"--out {out}: cannot write in {existing}: {error.strerror}") from error


def recover_output(out: Path) -> bool:
    """Clean up after a run that was killed while writing its model. Call on one rank.

    Returns:
        Whether a finished model was found, and moved into place.
    """
    is_restored = False
    for staging in out.glob(f"{_STAGING_PREFIX}*/"):
        if (staging / _FILE_LIST).exists():
            _move_into_place(staging, out)
            is_restored = True
        elif not _has_weights(staging):
            shutil.rmtree(staging, ignore_errors=True)
    return is_restored


@contextmanager
def staged_output(options: Options, summary: dict[str, Any]) -> Iterator[Path]:
    """Yield a temporary folder, and move its files and the summary to `--out` on success.

    Call on every rank. Rank 0 creates the folder, writes the summary and moves the files. After an
    error, the folder stays if it has the weights, and the message says where it is.
    """
    out = options.out
    staging = on_first_rank(lambda: _make_staging(out), OSError)
    try:
        yield staging
        text = json.dumps(summary, indent=2, default=str) + "\n"
        on_first_rank(lambda: (staging / SUMMARY_NAME).write_text(text), OSError)
        on_first_rank(lambda: _commit(staging, options), OSError)
    except Exception as error:  # tokenizers reports a full disk as a plain Exception.
        kept = on_first_rank(lambda: _keep_if_it_has_weights(staging), OSError)
        outcome = (
            f"the model is in {kept}, but is not in place" if kept else "cannot write the model"
        )
        cause = explain(error).replace(staging.name, (kept or staging).name)
        raise OSError(f"--out {out}: {outcome}: {cause}") from error
    on_first_rank(lambda: _publish(staging, out), OSError)


def _make_staging(out: Path) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=out))


def _has_weights(staging: Path) -> bool:
    # `export` moves weights there only once they are complete.
    patterns = (PENDING, f"{KEPT_PREFIX}*", *WEIGHT_FILES)
    return any(any(staging.glob(pattern)) for pattern in patterns)


def _keep_if_it_has_weights(staging: Path) -> Path | None:
    # Unlike a kill, an error leaves `export`'s own staging folder only if it is complete.
    if not (_has_weights(staging) or (staging / STAGING).exists()):
        shutil.rmtree(staging, ignore_errors=True)
        return None
    with suppress(OSError):  # No later run cleans up under the new name.
        (staging / _FILE_LIST).unlink(missing_ok=True)
        return staging.rename(
            staging.with_name(staging.name.replace(_STAGING_PREFIX, _KEPT_PREFIX))
        )
    return staging


def _publish(staging: Path, out: Path) -> None:
    _move_into_place(staging, out)
    for abandoned in out.glob(f"{_STAGING_PREFIX}*/"):  # by a killed run, which this one replaces
        shutil.rmtree(abandoned, ignore_errors=True)


def _commit(staging: Path, options: Options) -> None:
    if _is_occupied(options):
        raise FileExistsError(f"{options.out} gained files during the run")
    names = [str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()]
    draft = staging / f"{_FILE_LIST}.next"
    draft.write_text("\n".join(names))
    sync_files(staging)
    draft.replace(staging / _FILE_LIST)
    sync_folder(staging)


def _move_into_place(staging: Path, out: Path) -> None:
    """Replace the model in `out` by the staged one, some of whose files may have moved already."""
    listing = staging / _FILE_LIST
    try:
        targets = {inside(out, name, listing): name for name in listing.read_text().splitlines()}
        moved = {target for target, name in targets.items() if not (staging / name).exists()}
        for pattern in (*reversed(_COMPLETION_MARKERS), *_MODEL_FILES):
            for earlier in set(out.glob(pattern)) - moved:
                earlier.unlink()
        for target in sorted(targets.keys() - moved, key=_order_of_moving):
            target.parent.mkdir(exist_ok=True)
            (staging / targets[target]).replace(target)
        sync_folder(out)
        listing.unlink()
    except OSError as error:
        raise OSError(
            f"--out {out}: the model is finished, but moving it from {staging} failed: {error}; "
            "the next finetune with this --out moves the rest"
        ) from error
    shutil.rmtree(staging, ignore_errors=True)


def _order_of_moving(file: Path) -> tuple[bool, str]:
    return file.name in _COMPLETION_MARKERS, file.name


def _is_occupied(options: Options) -> bool:
    if options.overwrite or not options.out.is_dir():
        return False
    names = {path.name for path in options.out.iterdir()} - {checkpoints.FOLDER_NAME}
    names -= own_metrics_files(options.out)
    if resumes_in_place(options):  # It owns the folder, even if the user has added logs.
        return not names.isdisjoint(_COMPLETION_MARKERS)
    return any(not name.startswith(_UNFINISHED) for name in names)


def resumes_in_place(options: Options) -> bool:
    named, own = options.resume_from, options.out / checkpoints.FOLDER_NAME
    return options.resume or (named is not None and named.parent.resolve() == own.resolve())


def nearest_existing(out: Path) -> Path:
    return next(path for path in (out, *out.parents) if path.exists() or path.is_symlink())
