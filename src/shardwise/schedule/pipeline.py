"""Running jobs on one device: upload, compute and download lanes over a fixed ring of memory.

A dispatcher thread hands jobs to the lanes only as the ring has room. So a job that the next
forward needs early can overtake those that backward happened to submit before it, and the link
never idles. The order of jobs on different pieces has no bearing on their results.
"""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels.threads import THREAD_PREFIX
from shardwise.schedule.failure import Failure
from shardwise.schedule.lanes import Engine, Event
from shardwise.schedule.staging import Staging
from shardwise.storage.arena import Extent

Work = Callable[[Mapping[Extent, Tensor]], None]

# How soon an idle dispatcher notices that a job is over, and lets go of its gradients.
_POLL_SECONDS = 0.002


class Job:
    """`work` is given the device copies of `staging`. It runs after the `previous` jobs."""

    def __init__(
        self, engine: Engine, work: Work, staging: Staging, priority: int, previous: Iterable["Job"]
    ) -> None:
        self.engine = engine
        self.work: Work | None = work
        self.staging = staging
        self.previous = list(previous)
        self.issued: threading.Event = threading.Event()
        # Lower goes first, but never before a job that this one depends on.
        self.priority: int = max(
            [priority, *(job.priority for job in self.previous if not job.issued.is_set())]
        )
        # Set before `issued`, unless the pipeline has failed.
        self.computed: Event | None = None
        self.stored: Event | None = None
        self._holds_caller = False

    def hold_caller(self) -> None:
        """Whatever the caller does next sees the new weights."""
        if not self._holds_caller:
            self.issued.wait()
            if self.computed:
                self.engine.hold_caller(self.computed)
            self._holds_caller = True

    def wait_for_weights(self) -> None:
        self.issued.wait()
        if self.computed:
            self.computed.synchronize()

    def wait_for_state(self) -> None:
        self.issued.wait()
        if self.stored:
            self.stored.synchronize()


class _Flight(NamedTuple):
    stored: Event
    start: int  # in the ring
    stop: int
    work: Work  # keeps the gradients alive while a lane may read them


class Pipeline:
    def __init__(self, engine: Engine, failure: Failure) -> None:
        self.engine = engine
        self._failure = failure
        self._upload, self._compute, self._download = map(
            engine.open_lane, ("upload", "compute", "download")
        )
        self._ring = torch.empty(0, dtype=torch.uint8, device=engine.device)
        self._head = 0
        self._flights: deque[_Flight] = deque()

        self._changed = threading.Condition()
        self._closing = False
        self._arriving: deque[tuple[Job, Event]] = deque()  # their gradients may not exist yet
        self._eligible: list[tuple[int, int, Job, Event]] = []
        self._order = itertools.count()
        self._dispatcher = threading.Thread(
            target=self._dispatch, name=f"{THREAD_PREFIX}-dispatch", daemon=True
        )
        self._dispatcher.start()

    def reserve(self, nbytes: int) -> None:
        """Grow the ring, while no job is pending."""
        if nbytes > self._ring.numel():
            self._ring = self._ring.new_empty(nbytes)
            # The caller's stream may still be using this memory for something that it has freed.
            self.engine.now().synchronize()

    def submit(self, job: Job) -> None:
        """Start a job, which comes after everything that the caller has done so far."""
        if not self._dispatcher.is_alive():
            raise RuntimeError("this optimizer's threads did not survive a fork; build a new one")
        if self.engine.is_accelerator and not job.staging.nbytes:
            # The caller's stream is asynchronous already, and frees gradients the soonest.
            self._run_on_caller(job)
            return
        ready = self.engine.now()
        with self._changed:
            self._arriving.append((job, ready))
            self._changed.notify()

    def close(self) -> None:
        """Finish what was submitted, and stop the threads."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._dispatcher.join()
        for lane in (self._upload, self._compute, self._download):
            lane.close()

    def _run_on_caller(self, job: Job) -> None:
        assert job.work
        try:
            for earlier in job.previous:
                earlier.hold_caller()
            with self.engine.activated():
                self._failure.attempt(job.work, {})
            job.computed = job.stored = self.engine.now()
        finally:
            _mark_issued(job)

    def _dispatch(self) -> None:
        while True:
            try:
                with self.engine.activated():
                    while self._dispatch_one():
                        pass
                return
            except BaseException as error:
                self._failure.record(error)
                self._flights.clear()
                with self._changed:
                    for job in (
                        *(job for job, _ in self._arriving),
                        *(job for _, _, job, _ in self._eligible),
                    ):
                        _mark_issued(job)
                    self._arriving.clear()
                    self._eligible.clear()
                    if self._closing:
                        return
                    self._changed.wait()

    def _dispatch_one(self) -> bool:
        while self._flights and self._flights[0].stored.query():
            self._flights.popleft()
        with self._changed:
            if not (self._arriving or self._eligible):
                if self._closing and not self._flights:
                    return False
                self._changed.wait(_POLL_SECONDS if self._flights else None)
                return True
            # With nothing else to do, start uploading for a gradient that is still to come.
            while self._arriving and (not self._eligible or self._arriving[0][1].query()):
                job, ready = self._arriving.popleft()
                heapq.heappush(self._eligible, (job.priority, next(self._order), job, ready))
            _, _, job, ready = heapq.heappop(self._eligible)
        try:
            self._issue(job, ready)
        except BaseException as error:
            self._failure.record(error)  # before anybody who waits for this job wakes
            raise
        finally:
            _mark_issued(job)
        return True

    def _issue(self, job: Job, ready: Event) -> None:
        assert job.work
        attempt, staging = self._failure.attempt, job.staging
        earlier = [other.stored for other in job.previous if other.stored]
        start = stop = 0
        if staging.nbytes:
            start, stop = self._claim(staging.nbytes)
            buffer = self._ring[start:stop]
            uploaded = self._upload.run(partial(attempt, staging.upload, buffer), earlier)
            work = partial(attempt, job.work, staging.tensors(buffer))
            job.computed = self._compute.run(work, (uploaded, ready))
            job.stored = self._download.run(
                partial(attempt, staging.download, buffer), (job.computed,)
            )
        else:
            work = partial(attempt, job.work, {})
            job.computed = job.stored = self._compute.run(work, (*earlier, ready))
        self._flights.append(_Flight(job.stored, start, stop, job.work))

    def _claim(self, nbytes: int) -> tuple[int, int]:
        """The next range of the ring, once the jobs that used it are over."""
        start = self._head if self._head + nbytes <= self._ring.numel() else 0
        self._head = stop = start + nbytes
        while any(flight.start < stop and start < flight.stop for flight in self._flights):
            self._flights[0].stored.synchronize()
            self._flights.popleft()
        return start, stop


def _mark_issued(job: Job) -> None:
    job.work, job.previous = None, []
    job.issued.set()
