"""Keeps blocks' inputs in pinned host memory from forward to backward."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels import streams
from shardwise.kernels.streams import Event
from shardwise.storage.arena import PAGE, Arena, aligned


class HostInputs:
    """The pinned memory and the copy stream of one model on one GPU.

    The memory is one range of bytes over several arenas. It grows by what a forward lacks, and is
    never given back, so batches of changing sizes pin no byte twice.
    """

    def __init__(self, device: torch.device) -> None:
        self._runtime = streams.runtime_for(device)
        # One stream for both directions, so that no download overtakes an upload of its memory.
        self._stream = self._runtime.new_stream("block-inputs")
        weakref.finalize(self, self._stream.close).atexit = False
        self._arenas: list[Arena] = []
        self._live: weakref.WeakSet[HostCopy] = weakref.WeakSet()
        self._last: weakref.ref[HostCopy] | None = None
        self._prefetched: _Upload | None = None

    @property
    def nbytes(self) -> int:
        return sum(len(arena.bytes) for arena in self._arenas)

    def download(self, tensors: list[Tensor]) -> tuple["HostCopy", Event]:
        """Start to copy contiguous `tensors`, which must live until `wait` has had the event."""
        self._take_prefetched()
        sizes = [aligned(tensor.nbytes) for tensor in tensors]
        copy = HostCopy(self, tensors, self._find_room(sum(sizes)), sizes, self._last)
        self._live.add(copy)
        self._last = weakref.ref(copy)
        return copy, self._start(partial(self._copy, copy, tensors, to_host=True))

    def wait(self, event: Event) -> None:
        self._runtime.wait_event(event)

    def upload(self, copy: "HostCopy") -> list[Tensor]:
        """Return the tensors on the device, and start on those that were downloaded before them."""
        upload = self._take_prefetched()
        if upload is None or upload.copy() is not copy:
            upload = self._start_upload(copy)
            self.wait(upload.done)
        if previous := copy.previous and copy.previous():
            self._prefetched = self._start_upload(previous)
        return upload.tensors

    def _take_prefetched(self) -> "_Upload | None":
        upload, self._prefetched = self._prefetched, None
        if upload:  # even if it is not wanted, since its memory is about to be freed
            self.wait(upload.done)
        return upload

    def _start_upload(self, copy: "HostCopy") -> "_Upload":
        device = self._runtime.device
        tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in copy.kinds]
        done = self._start(partial(self._copy, copy, tensors, to_host=False))
        return _Upload(weakref.ref(copy), tensors, done)

    def _start(self, work: "partial[None]") -> Event:
        return self._stream.run(work, [self._runtime.record_event()])

    def _copy(self, copy: "HostCopy", tensors: list[Tensor], *, to_host: bool) -> None:
        start = copy.start
        for tensor, size in zip(tensors, copy.sizes, strict=True):
            pieces = list(self._pieces(start, start + tensor.nbytes))
            on_device = tensor.detach().view(-1).view(torch.uint8)
            for host, device in zip(pieces, on_device.split(list(map(len, pieces))), strict=True):
                target, source = (host, device) if to_host else (device, host)
                target.copy_(source, non_blocking=True)
            start += size

    def _pieces(self, start: int, stop: int) -> Iterator[Tensor]:
        for arena in self._arenas:
            if start < len(arena.bytes) and stop > 0:
                yield arena.bytes[max(start, 0) : stop]
            start, stop = start - len(arena.bytes), stop - len(arena.bytes)

    def _find_room(self, nbytes: int) -> int:
        start = 0
        for used_start, used_stop in sorted((copy.start, copy.stop) for copy in self._live):
            if start + nbytes <= used_start:
                break
            start = used_stop
        if (lacking := start + nbytes - self.nbytes) > 0:
            host, device = torch.device("cpu"), self._runtime.device
            self._arenas.append(
                Arena(aligned(lacking, PAGE), host, pin_for=device, content="offloaded activations")
            )
        return start


class HostCopy:
    """One block's inputs in host memory, which is free again when this object dies."""

    def __init__(
        self,
        memory: HostInputs,
        tensors: list[Tensor],
        start: int,
        sizes: list[int],
        previous: "weakref.ref[HostCopy] | None",
    ) -> None:
        self._memory = memory
        self.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self.start, self.stop, self.sizes = start, start + sum(sizes), sizes
        self.previous = previous

    def upload(self) -> list[Tensor]:
        return self._memory.upload(self)


class _Upload(NamedTuple):
    copy: "weakref.ref[HostCopy]"
    tensors: list[Tensor]
    done: Event
