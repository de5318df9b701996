"""Runs the tasks of one device on an upload, a compute and a download stream.

A dispatcher thread issues a task only when the ring of device memory has room for it. A task that
the next forward needs early can thus overtake those that backward submitted before it, and PCIe
never idles. The order of tasks on different row slices has no bearing on their results.
"""

import heapq
import itertools
import threading
from collections import deque
from functools import partial

import torch
from torch import Tensor

from shardwise.kernels.streams import Event, Runtime
from shardwise.kernels.threads import leave_a_core, start_thread
from shardwise.schedule.failure import Failure
from shardwise.schedule.transfer.disk_queue import DiskQueue
from shardwise.schedule.transfer.ring import Ring
from shardwise.schedule.transfer.staging import Staging
from shardwise.schedule.transfer.task import Task, Work

# How soon an idle dispatcher notices that a task is over, and lets go of its gradients.
_POLL_SECONDS = 0.002


class Pipeline:
    def __init__(self, runtime: Runtime, failure: Failure) -> None:
        self.runtime = runtime
        self._failure = failure
        self._upload, self._compute, self._download = map(
            runtime.new_stream, ("upload", "compute", "download")
        )
        self._ring = Ring(torch.empty(0, dtype=torch.uint8, device=runtime.device))
        self._disk_queue: DiskQueue | None = None

        self._changed = threading.Condition()
        self._closing = False
        self._arriving: deque[tuple[Task, Event]] = deque()  # their gradients may not exist yet
        self._eligible: list[tuple[int, int, Task, Event]] = []
        self._order = itertools.count()
        self._dispatcher = start_thread("dispatch", self._dispatch, runtime.device)

    def reserve(self, nbytes: int, host_bytes: int = 0) -> None:
        """Grow the device's ring and the host's, while no task is pending."""
        if host_bytes:
            self._disk_queue = self._disk_queue or DiskQueue(
                self.runtime.device, self._failure, self._enqueue
            )
            self._disk_queue.reserve(host_bytes)
        if nbytes > len(self._ring.memory):
            self._ring.memory = self._ring.memory.new_empty(nbytes)
            # The current stream may still be using this memory for something that it has freed.
            self.runtime.record_event().synchronize()

    def leave_a_core(self) -> None:
        """On the CPU, keep updates off one core, for the thread that launches a GPU's kernels."""
        self._compute.run(leave_a_core)

    def submit(self, task: Task) -> None:
        """Start a task, which comes after all the work on the current stream."""
        if not self._dispatcher.is_alive():
            raise RuntimeError("this optimizer's threads did not survive a fork; build a new one")
        if self.runtime.is_accelerator and not task.staging.nbytes:
            # The current stream is asynchronous already, and frees gradients the soonest.
            self._run_on_current_stream(task)
        elif self._disk_queue and self._disk_queue.wants(task):
            self._disk_queue.submit(task, self.runtime.record_event())
        else:
            self._enqueue(task, self.runtime.record_event())

    def close(self) -> None:
        """Finish what was submitted, and stop the threads."""
        if self._disk_queue:
            self._disk_queue.close()
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._dispatcher.join()
        for stream in (self._upload, self._compute, self._download):
            stream.close()

    def _enqueue(self, task: Task, ready: Event) -> None:
        with self._changed:
            self._arriving.append((task, ready))
            self._changed.notify()

    def _run_on_current_stream(self, task: Task) -> None:
        assert task.work
        try:
            for earlier in task.previous:
                earlier.wait_on_stream()
            with torch.autocast(self.runtime.device.type, enabled=False):
                self._failure.attempt(task.work, {})
            task.computed = task.downloaded = self.runtime.record_event()
        finally:
            task.mark_issued()

    def _dispatch(self) -> None:
        while True:
            try:
                while self._dispatch_one():
                    pass
                return
            except BaseException as error:
                self._failure.record(error)
                self._ring.in_use.clear()
                with self._changed:
                    for task in (
                        *(task for task, _ in self._arriving),
                        *(task for _, _, task, _ in self._eligible),
                    ):
                        task.mark_issued()
                    self._arriving.clear()
                    self._eligible.clear()
                    if self._closing:
                        return
                    self._changed.wait()

    def _dispatch_one(self) -> bool:
        self._ring.retire()
        with self._changed:
            if not (self._arriving or self._eligible):
                if self._closing and not self._ring.in_use:
                    return False
                self._changed.wait(_POLL_SECONDS if self._ring.in_use else None)
                return True
            # With nothing else to do, start uploading for a gradient that is still to come.
            while self._arriving and (not self._eligible or self._arriving[0][1].query()):
                task, ready = self._arriving.popleft()
                heapq.heappush(self._eligible, (task.priority, next(self._order), task, ready))
            _, _, task, ready = heapq.heappop(self._eligible)
        try:
            self._issue(task, ready)
        except BaseException as error:
            self._failure.record(error)  # before anybody who waits for this task wakes
            raise
        finally:
            task.mark_issued()
        return True

    def _issue(self, task: Task, ready: Event) -> None:
        assert task.work
        attempt, staging, host = self._failure.attempt, task.staging, task.host_buffer
        earlier = [other.downloaded for other in task.previous if other.downloaded]
        if self.runtime.is_accelerator:
            buffer = self._ring.claim(staging.nbytes)
            uploaded = self._upload.run(partial(attempt, staging.upload, buffer, host), earlier)
            work = partial(attempt, _work_on, task.work, staging, buffer)
            task.computed = self._compute.run(work, (uploaded, ready))
            task.downloaded = self._download.run(
                partial(attempt, staging.download, buffer, host), (task.computed,)
            )
        else:
            work = partial(attempt, _work_on, task.work, staging, host)
            task.computed = task.downloaded = self._compute.run(work, (*earlier, ready))
        # The work has the gradients, which must live for as long as a stream may read them.
        self._ring.hold(task.downloaded, task.work)


def _work_on(work: Work, staging: Staging, buffer: Tensor | None) -> None:
    work(staging.tensors(buffer))
