"""A thread for the copies of offloaded parameters that would stop the training thread."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from shardwise.kernels.streams import Runtime, Stream, ThreadStream

T = TypeVar("T")


class Worker:
    """Runs jobs in order. It has a `stream` of the device, on which they may issue copies."""

    def __init__(self, name: str, runtime: Runtime) -> None:
        self.stream = runtime.new_stream(name)
        self._thread = ThreadStream(name, runtime.device)
        weakref.finalize(self, _close, self._thread, self.stream)

    def submit(self, job: Callable[[], T]) -> Callable[[], T]:
        """Queue `job`. Returns a function that waits for its result, or raises its error."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(job())
            except BaseException as error:
                outcome.set_exception(error)

        ended = self._thread.run(run)

        def result() -> T:
            ended.synchronize()  # by when the thread has let go of the job's tensors
            return outcome.result()

        return result


def _close(*opened: Stream) -> None:
    for stream in opened:
        stream.close()
