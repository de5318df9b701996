"""How saving and loading fail."""

from collections.abc import Iterator
from contextlib import contextmanager


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or does not suit the model or optimizer."""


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
