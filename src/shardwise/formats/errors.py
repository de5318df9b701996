"""How reading and writing checkpoints fail."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not suit the model or optimizer."""


class MissingFilesError(CheckpointError):
    """`found` is what the other files say of the checkpoint."""

    def __init__(self, files: Sequence[Path], **found: object) -> None:
        others = f", as are {len(files) - 1} more files" if len(files) > 1 else ""
        super().__init__(f"{files[0]} is missing{others}")
        self.files, self.found = list(files), found

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingFilesError, (self.files,)


def some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def inside(folder: Path, name: object, source: Path) -> Path:
    """A path that the file `source` gives, which must not lead out of `folder`."""
    path = Path(str(name))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise CheckpointError(f"{source} points outside its folder, to {str(name)!r}")
    return folder / path


@contextmanager
def blaming(subject: object) -> Iterator[None]:
    """Report any error as the fault of `subject`: bad bytes can make a parser raise anything."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise CheckpointError(f"{subject}: {error.strerror or error}") from error
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(f"{subject} is damaged ({type(error).__name__}: {cause})") from error
