"""Brings the gradients of offloaded parameters down from the GPU while backward goes on.

The GPU adds any earlier gradient to a new one, and measures the sum, before it is copied. A copy to
pinned memory is queued on FSDP2's stream. Any other would block, and so is left to a worker thread.
The training thread waits when backward ends, since from then on any code may read `.grad`.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor

from shardwise import kernels
from shardwise.kernels import SquaresBatch, streams
from shardwise.kernels.streams import Event, Stream
from shardwise.parallel.internals import gradient_hooks, is_in_backward, local_tensor, write_count
from shardwise.parallel.internals.fsdp import Shard, Unit
from shardwise.parallel.layout import is_dtensor
from shardwise.parallel.param_guards import clear_gradient, is_untouched, watch
from shardwise.parallel.worker import Worker
from shardwise.storage import paging

#: A gradient is handed to the optimizer in backward once so many bytes of later ones have been
#: sent, by when its own copy is over. Polling would give each rank another order of collectives.
LAG_BYTES = 256 << 20
_TILE_NUMEL = 8192


class GradientMemory(NamedTuple):
    """Where the host keeps one shard's gradient."""

    values: Tensor  # flat, and as long as the padded shard
    squares: Tensor  # one fp64 value
    is_pinned: bool


@dataclass(eq=False)
class Download:
    """The latest gradient that was sent down for a parameter."""

    param: Tensor
    grad: Tensor
    squares: Tensor | None  # if it was measured
    writes: int = field(init=False)
    has_arrived: bool = False
    on_arrival: list[Callable[[], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.writes = write_count(_local(self.grad))

    def squares_of(self, local: Tensor) -> Tensor | None:
        """The sum of the squares of `local`, if that is this gradient and nothing has used it.

        No counter shows a write through `.data`, NumPy or a collective, so any use counts.
        """
        is_same = local is _local(self.grad) and write_count(local) == self.writes
        return self.squares if self.has_arrived and is_same and is_untouched(self.grad) else None


@dataclass
class _Reduction:
    """The downloads of one unit."""

    downloads: list[Download] = field(default_factory=list)
    nbytes: int = 0  # of the whole parameters, which is the same on every rank
    event: Event | None = None  # follows the copies to pinned memory
    jobs: list[Callable[[], None]] = field(default_factory=list)  # each waits for another copy

    def wait_for_worker(self) -> None:
        while self.jobs:
            self.jobs[0]()
            del self.jobs[0]

    def wait(self) -> None:
        self.wait_for_worker()
        if self.event:
            self.event.synchronize()


_downloaders: WeakSet["Downloader"] = WeakSet()
_latest: WeakValueDictionary[int, Download] = WeakValueDictionary()  # by the parameter's `id`


def downloaders_of(param_ids: Container[int]) -> list["Downloader"]:
    """Those that bring the gradient of any of these parameters down from a GPU."""
    return [
        downloader
        for downloader in list(_downloaders)
        if any(id(shard.param) in param_ids for shard in downloader.shards)
    ]


def download_of(param: Tensor) -> Download | None:
    return _latest.get(id(param))


class Downloader:
    """Stores the gradients of one model's offloaded shards.

    A gradient hook that has `awaits_download` set may be called before the gradient has arrived,
    and must use `download_of`. For any other hook, the training thread waits.
    """

    def __init__(self, device: torch.device) -> None:
        self.shards: list[Shard] = []
        self._device = device
        self._runtime = streams.runtime_for(device)
        self._measures = False
        self._worker: Worker | None = None
        self._earlier: dict[Shard, Tensor] = {}
        self._downloads: dict[Shard, Download] = {}
        self._reductions: deque[_Reduction] = deque()
        self._last_event: Event | None = None
        if device.type == "cuda":
            _downloaders.add(self)

    def start_measuring(self) -> None:
        kernels.backend_for(self._device)  # so that any warning is raised here, and not in backward
        self._measures = True

    @contextlib.contextmanager
    def reducing(self, unit: Unit) -> Iterator[None]:
        """A context for FSDP2's reduction of `unit`, which calls `store`."""
        # FSDP2 would add to an earlier gradient itself: on the host, through pageable memory.
        for shard in unit.shards:
            if shard.has_gathered_gradient and (grad := shard.param.grad) is not None:
                self._earlier[shard] = grad
                clear_gradient(shard.param)
        self._reductions.append(_Reduction())
        try:
            yield
        finally:
            while self._earlier:
                shard, grad = self._earlier.popitem()
                shard.param.grad = grad
        if not self._reductions[-1].downloads:
            self._reductions.pop()
        elif len(self._reductions) > 1:
            self._reductions[-2].wait_for_worker()  # which has a gradient in device memory
            self._hand_over_oldest()

    def store(self, unit: Unit, shard: Shard, memory: GradientMemory, grad: Tensor) -> Tensor:
        """Add `grad` to the shard's gradient on the host, or begin to. Returns the new `.grad`."""
        earlier = self._earlier.get(shard)
        own = memory.values[: grad.numel()].view(grad.shape)
        stored = shard.wrap(own) if earlier is None else earlier
        target, adds = _local(stored).data, earlier is not None
        if not grad.is_cuda:
            paging.fault_in(target, writing=True)
            (target.add_ if adds else target.copy_)(grad)
            self._earlier.pop(shard, None)
            return stored

        # An earlier gradient that outside code has used may still have aliases there.
        measures = self._measures and (earlier is None or is_untouched(earlier))
        if measures and earlier is None:
            watch(stored)
        download = Download(shard.param, stored, memory.squares if measures else None)
        self._downloads[shard] = _latest[id(shard.param)] = download
        reduction = self._reductions[-1]
        reduction.downloads.append(download)
        reduction.nbytes += shard.param.numel() * grad.itemsize

        send = partial(_send, grad, target, download.squares, adds)
        if memory.is_pinned and target.data_ptr() == own.data_ptr():
            send()
            self._last_event = reduction.event = self._runtime.record_event()
        else:
            self._worker = self._worker or Worker("gradients", self._runtime)
            is_reduced = self._runtime.record_event()
            job = partial(_send_and_wait, send, target, self._worker.stream, is_reduced)
            reduction.jobs.append(self._worker.submit(job))
        self._earlier.pop(shard, None)

        may_lag = unit.is_last_backward
        if not all(may_lag and hasattr(h, "awaits_download") for h in gradient_hooks(shard.param)):
            reduction.wait()
            download.has_arrived = True
        return stored

    def finish(self) -> None:
        """Wait for every download. Outside a backward, which has then failed, hand none over."""
        if not (self._reductions or self._last_event):
            return
        failure: Exception | None = None
        for job in (job for reduction in self._reductions for job in reduction.jobs):
            try:
                job()
            except Exception as error:
                failure = failure or error
        if self._last_event:
            self._last_event.synchronize()
        reductions, self._reductions, self._last_event = self._reductions, deque(), None
        if not is_in_backward():
            return
        if failure:
            raise failure
        for download in self._downloads.values():
            download.has_arrived = True
        for reduction in reductions:
            _hand_over(reduction)

    def _hand_over_oldest(self) -> None:
        later = sum(reduction.nbytes for reduction in self._reductions)
        while (later := later - self._reductions[0].nbytes) >= LAG_BYTES:
            oldest = self._reductions.popleft()
            if any(download.on_arrival for download in oldest.downloads):
                oldest.wait()
                _hand_over(oldest)


def _hand_over(reduction: _Reduction) -> None:
    for download in reduction.downloads:
        if download_of(download.param) is download:  # or a later one is adding to it
            download.has_arrived = True
            while download.on_arrival:
                download.on_arrival.pop(0)()


def _local(grad: Tensor) -> Tensor:
    return local_tensor(grad) if is_dtensor(grad) else grad


def _send(grad: Tensor, target: Tensor, squares: Tensor | None, adds: bool) -> None:
    """On the current stream, copy `grad`, or its sum with `target`, to `target`."""
    if adds:
        grad += target.to(grad.device, non_blocking=True)
    if squares is not None:
        tiles = grad.new_empty(-(-grad.numel() // _TILE_NUMEL), dtype=torch.float64)
        kernels.backend_for(grad.device).sum_squares(SquaresBatch([grad], [_TILE_NUMEL], [tiles]))
        squares.copy_(tiles.sum(0, keepdim=True), non_blocking=True)
    target.copy_(grad, non_blocking=True)


def _send_and_wait(send: Callable[[], None], target: Tensor, stream: Stream, after: Event) -> None:
    paging.fault_in(target, writing=True)
    stream.run(send, [after]).synchronize()
