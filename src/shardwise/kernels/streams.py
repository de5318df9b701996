"""Queues that run work in order: CUDA streams on a GPU, and threads elsewhere."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from shardwise.kernels.threads import start_thread


class Event(Protocol):
    """A point in a stream."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class Stream(Protocol):
    def run(self, work: Callable[[], None], after: Sequence[Event] = ()) -> Event:
        """Queue `work`, which must not raise, behind this stream's earlier work and `after`."""

    def close(self) -> None: ...


class ThreadEvent:
    def __init__(self) -> None:
        self._reached = threading.Event()

    def mark(self) -> None:
        self._reached.set()

    def query(self) -> bool:
        return self._reached.is_set()

    def synchronize(self) -> None:
        self._reached.wait()


class ThreadStream:
    """A worker thread that runs its work in order, as a CUDA stream does."""

    def __init__(self, name: str, device: torch.device | None = None) -> None:
        self._queue: queue.SimpleQueue[
            tuple[Callable[[], None], Sequence[Event], ThreadEvent] | None
        ]
        self._queue = queue.SimpleQueue()
        self._thread = start_thread(name, self._serve, device)

    def run(self, work: Callable[[], None], after: Sequence[Event] = ()) -> Event:
        done = ThreadEvent()
        self._queue.put((work, after, done))
        return done

    def close(self, timeout: float | None = None) -> None:
        self._queue.put(None)
        if threading.current_thread() is not self._thread:  # where a finalizer may happen to run
            self._thread.join(timeout)

    def _serve(self) -> None:
        while item := self._queue.get():
            work, after, done = item
            for event in after:
                event.synchronize()
            work()
            del item, work  # or the last chunk's gradients would live until the next step
            done.mark()


class CudaStream:
    def __init__(self, device: torch.device) -> None:
        # High priority: a short update should not queue behind the model's matrix products.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def run(self, work: Callable[[], None], after: Sequence[Event] = ()) -> Event:
        with torch.cuda.stream(self._stream):
            for event in after:
                self._stream.wait_event(event)  # type: ignore[arg-type]
            work()
        return _record(self._stream)

    def close(self) -> None:
        self._stream.synchronize()


def _record(stream: torch.cuda.Stream) -> Event:
    event = torch.cuda.Event(blocking=True)  # sleep rather than spin while waiting for it
    event.record(stream)
    return event


class Runtime:
    """The streams and events of the CPU, where a stream is a thread."""

    #: Whether the device has memory of its own, so that host state must be streamed to it.
    is_accelerator = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def new_stream(self, name: str) -> Stream:
        return ThreadStream(name)

    def current_stream(self) -> object:
        """A value that is equal for as long as the same stream is current."""
        return None

    def record_event(self) -> Event:
        """An event after all the work on the current stream."""
        event = ThreadEvent()
        event.mark()
        return event

    def wait_event(self, event: Event) -> None:
        """Make the current stream, which on the CPU is this thread, wait for `event`."""
        event.synchronize()


class CudaRuntime(Runtime):
    """The streams and events of one CUDA device."""

    is_accelerator = True

    def new_stream(self, name: str) -> Stream:
        return CudaStream(self.device)

    def current_stream(self) -> object:
        return torch.cuda.current_stream(self.device)

    def record_event(self) -> Event:
        return _record(torch.cuda.current_stream(self.device))

    def wait_event(self, event: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(event)  # type: ignore[arg-type]


def runtime_for(device: torch.device) -> Runtime:
    return CudaRuntime(device) if device.type == "cuda" else Runtime(device)


class AsyncScalar:
    """A scalar being copied to the host. `float()` waits for that copy, not for later GPU work."""

    def __init__(self, scalar: torch.Tensor) -> None:
        self._on_host = scalar.to("cpu", non_blocking=True)
        self._arrival = runtime_for(scalar.device).record_event()

    def __float__(self) -> float:
        if not self._arrival.query():
            self._arrival.synchronize()
        return float(self._on_host)
