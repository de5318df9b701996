"""Write the result, so that an unfinished one never loads and no other file is lost."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardwise.finetune.options import Options
from shardwise.storage.sizes import format_bytes

SUMMARY_NAME = "finetune.json"

_STAGING_PREFIX = ".unfinished-"
# A folder without these neither loads nor looks finished, so they leave first and arrive last.
_MARKS_OF_COMPLETION = ("config.json", SUMMARY_NAME)
# Left behind by an earlier model, these would be loaded with the new one, or in its place.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def check_output(options: Options) -> None:
    """Refuse an output folder that could not be written at the end. Creates nothing."""
    out = options.out
    if out.resolve() == Path(options.model).resolve():
        raise ValueError(f"--out {out} is the --model folder: choose another")
    existing = _nearest_existing(out)
    if not existing.is_dir():
        raise NotADirectoryError(f"--out {out}: {existing} is not a folder")
    if _is_occupied(out) and not options.overwrite:
        raise FileExistsError(
            f"--out {out} is not empty: choose another, or pass --overwrite to replace its model"
        )
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"--out {out}: cannot write in {existing}: {error.strerror}") from error


def require_disk_space(out: Path, nbytes: int) -> None:
    free = shutil.disk_usage(_nearest_existing(out)).free
    if nbytes > free:
        raise OSError(
            f"--out {out}: the model needs {format_bytes(nbytes)}, "
            f"but the disk has {format_bytes(free)} free"
        )


@contextmanager
def staged_output(options: Options, summary: dict[str, Any]) -> Iterator[Path]:
    """Yield a folder to save in. Its files and the summary move to `out` once all are whole."""
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    # Inside `out`, which may be a mount point: files cannot be renamed across one.
    staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=out))
    try:
        try:
            yield staging
            (staging / SUMMARY_NAME).write_text(json.dumps(summary, indent=2, default=str) + "\n")
        except Exception as error:  # safetensors reports a full disk with a type of its own.
            raise OSError(f"--out {out}: cannot write the model: {error}") from error
    except BaseException:
        shutil.rmtree(staging)
        raise
    if _is_occupied(out) and not options.overwrite:
        raise FileExistsError(f"--out {out} was filled during the run: the model is in {staging}")
    _publish(staging, out)


def _publish(staging: Path, out: Path) -> None:
    for pattern in (*reversed(_MARKS_OF_COMPLETION), *_MODEL_FILES):
        for earlier in out.glob(pattern):
            earlier.unlink()
    files = [path for path in staging.rglob("*") if path.is_file()]
    for file in sorted(files, key=lambda path: (path.name in _MARKS_OF_COMPLETION, path.name)):
        target = out / file.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        shutil.copymode(staging / SUMMARY_NAME, file)  # safetensors ignores the umask.
        file.replace(target)
    shutil.rmtree(staging)


def _is_occupied(out: Path) -> bool:
    return out.is_dir() and any(not path.name.startswith(_STAGING_PREFIX) for path in out.iterdir())


def _nearest_existing(out: Path) -> Path:
    return next(path for path in (out, *out.parents) if path.exists() or path.is_symlink())
