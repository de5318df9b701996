"""A private folder that does not outlive its process.

It is removed at exit; after a kill, by a small watching process; and if that died too, as in a
power cut, by the next process that makes such a folder beside it.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_PREFIX = "shardwise-"
_LOCK = "in-use.lock"
# `read` returns when it is told to, or when this process dies and its end of the pipe closes.
_WATCH = 'read _; rm -rf -- "$0"'


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Give an `OSError` a message that says what failed, and where."""
    try:
        yield
    except OSError as error:
        explained = OSError(f"cannot {action}: {error.strerror or error}")
        raise explained from error


def check_parent(parent: str | os.PathLike[str]) -> Path:
    """Only its last part is ever created: a disk that is not mounted must not go unnoticed."""
    path = Path(parent).expanduser().absolute()
    existing = path if path.exists() else path.parent
    if not existing.is_dir():
        raise OSError(f"cannot keep files in {path}: {existing} is not a folder that exists")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise OSError(f"cannot keep files in {path}: {existing} is read-only")
    return path


class ScratchFolder:
    def __init__(self, parent: str | os.PathLike[str]) -> None:
        parent = check_parent(parent)
        with explaining(f"keep files in {parent}"):
            parent.mkdir(exist_ok=True)
            _remove_abandoned(parent)
            self.path = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=parent))
            watcher = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH, self.path],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C, and of a launcher's signals
            )
            # Locked before it has its name, so that nobody takes a new folder for an abandoned one.
            unnamed = self.path / "new.lock"
            lock = unnamed.open("xb")
            weakref.finalize(self, _remove, self.path, lock, watcher, os.getpid())
            with contextlib.suppress(OSError):  # without locks, the folder is never swept
                fcntl.flock(lock, fcntl.LOCK_EX)
                unnamed.rename(self.path / _LOCK)


def _remove_abandoned(parent: Path) -> None:
    for lock in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)


def _remove(path: Path, lock: BinaryIO, watcher: "subprocess.Popen[bytes]", pid: int) -> None:
    if os.getpid() == pid:  # and not a forked child
        lock.close()
        shutil.rmtree(path, ignore_errors=True)
        watcher.communicate(b"\n")
