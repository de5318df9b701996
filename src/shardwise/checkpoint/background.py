"""The thread on which a save finishes while training goes on. A process has at most one."""

import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

import torch.distributed as dist

from shardwise.formats.errors import CheckpointError, failing_to
from shardwise.parallel.collectives import world_size
from shardwise.parallel.ranks import side_group, together


class PendingSave(Future[None]):
    """A save that cannot be cancelled, and that knows whether the program has seen its error."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder, self.is_reported = folder, False

    def cancel(self) -> bool:
        return False  # The other ranks would wait for this one.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def raise_unreported(self) -> None:
        """Wait for the save, and raise its error unless that has been seen already."""
        was_reported = self.is_reported
        if not self.cancelled() and (error := self.exception()) and not was_reported:
            raise CheckpointError(
                f"the earlier save to {self.folder}, with wait=False, failed: {error}"
            ) from error


_pending: PendingSave | None = None


def finish_pending_save() -> None:
    """Wait for a save in the background, and raise its error. Every rank must call this."""
    together(_pending.raise_unreported if _pending else lambda: None, CheckpointError)


def background_group() -> "dist.ProcessGroup | None":
    """A group for the saves' threads, whose messages must not be paired with those of training."""
    if world_size() == 1:
        return None
    assert dist.group.WORLD
    return side_group("saving", dist.group.WORLD, "gloo")


def start_in_background(folder: Path, finish: Callable[[], None]) -> Future[None]:
    """Run `finish`, which completes the save to `folder`, on a new thread."""
    global _pending
    future = PendingSave(folder)
    if not threading.main_thread().is_alive():
        # In an exit handler, nothing would wait for a thread or report its error.
        finish()
        future.set_result(None)
        return future

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            with failing_to(f"save to {folder}"):
                finish()
        except BaseException as error:
            _release_frames(error)
            future.set_exception(error)
        else:
            future.set_result(None)

    try:
        _pending = future
        _watch_exit(os.getpid())
        # Python waits for a thread that is no daemon before it exits.
        threading.Thread(target=run, name="shardwise-save", daemon=False).start()
    except BaseException:
        Future.cancel(future)  # Unless the thread has begun, it now never will.
        raise
    return future


def _release_frames(error: BaseException | None) -> None:
    """Free the part of the snapshot that the frames of a kept error would hold on to."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@cache
def _watch_exit(_pid: int) -> None:
    # Unlike `atexit`, this also runs in a worker that multiprocessing has forked.
    Finalize(None, _report_at_exit, exitpriority=0)


def _report_at_exit() -> None:
    """Print the error of a save that nobody asked about, and make the process fail."""
    assert _pending
    try:
        if not (_pending.done() or threading.main_thread().is_alive()):
            # Ctrl-C has ended Python's wait for the thread.
            raise CheckpointError(f"the save to {_pending.folder} was interrupted")
        _pending.raise_unreported()
    except CheckpointError as error:
        print(f"shardwise: {error}", file=sys.stderr)
        _exit_with_failure_after_shutdown()


def _exit_with_failure_after_shutdown() -> None:
    """Keep the exit status from being 0. Exiting at once would skip the other exit handlers."""
    # C's handlers run once Python has shut down and closed its files.
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
    # A worker that multiprocessing has forked ends in `os._exit`, which runs none of them.
    # A process that a later exit handler forks inherits this, but has not failed.
    failed, leave = os.getpid(), os._exit
    os._exit = lambda status: leave(status or int(os.getpid() == failed))


def _forget_in_child() -> None:
    global _pending
    _pending = None


os.register_at_fork(after_in_child=_forget_in_child)
