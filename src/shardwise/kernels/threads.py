"""A thread pool that splits work among threads, for kernels that release the GIL.

`concurrent.futures` refuses work once the main thread has ended, which is just when a pending step
has to finish. Numba's own pool is not safe to call from several threads.
"""

import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")

_THREAD_PREFIX = "shardwise"

# Below this many elements, waking a thread costs more than it saves.
_ELEMENTS_PER_THREAD = 1 << 17
# Limits the memory of `in_threads`, whose items may each hold a buffer while in progress.
_MOST_ITEMS_AT_ONCE = 4


def start_thread(
    name: str, serve: Callable[[], None], device: torch.device | None = None
) -> threading.Thread:
    """Run `serve` on a new daemon thread, with `device` current if that is a GPU."""

    def run() -> None:
        # A thread starts on GPU 0, where even waiting for an event would make a CUDA context.
        if device is not None and device.type == "cuda":
            torch.cuda.set_device(device)
        serve()

    thread = threading.Thread(target=run, name=f"{_THREAD_PREFIX}-{name}", daemon=True)
    thread.start()
    return thread


def is_worker_thread() -> bool:
    """Whether the calling thread was started by `start_thread`."""
    return threading.current_thread().name.startswith(_THREAD_PREFIX)


class _Pool:
    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]]
        self._calls = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._size = 0

    def grow_to(self, size: int) -> None:
        with self._lock:
            while self._size < size:
                start_thread("kernel", self._serve)
                self._size += 1

    def submit(self, call: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._calls.put((call, future))
        return future

    def _serve(self) -> None:
        while True:
            call, future = self._calls.get()
            try:
                call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)


_pool = _Pool()
_thread_count: int | None = None
_this_thread = threading.local()


def _forget_pool() -> None:
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_forget_pool)


def set_thread_count(count: int | None) -> None:
    """Set how many threads the CPU kernels use. With None, they use as many as torch does."""
    global _thread_count
    _thread_count = count


def leave_a_core() -> None:
    """From now on, the CPU kernels that this thread calls use one thread fewer."""
    _this_thread.spare_cores = 1


def thread_count() -> int:
    spare: int = getattr(_this_thread, "spare_cores", 0)
    return max(1, (_thread_count or torch.get_num_threads()) - spare)


def run_in_parts(work: Callable[[int, int], None], count: int, elements: int) -> None:
    """Split `range(count)` among threads, call `work(start, stop)` on each part, and wait.

    Args:
        elements: The tensor elements in all of the work, which decides how many threads are used.
    """
    parts = max(1, min(thread_count(), count, elements // _ELEMENTS_PER_THREAD))
    first, *others = pairwise(count * part // parts for part in range(parts + 1))
    _pool.grow_to(len(others))
    futures = [_pool.submit(partial(work, *bounds)) for bounds in others]
    try:
        work(*first)
    finally:
        # Wait even after an error: the other threads hold raw pointers into the tensors.
        wait(futures)
    for future in futures:
        future.result()


def in_threads(work: Callable[[T], object], items: Sequence[T], size: Callable[[T], int]) -> None:
    """Call `work` on each item, on a few threads. `size` gives an item's element count."""
    remaining = iter(items)

    def drain(*_: int) -> None:
        for item in remaining:
            work(item)

    run_in_parts(drain, min(len(items), _MOST_ITEMS_AT_ONCE), sum(map(size, items)))
