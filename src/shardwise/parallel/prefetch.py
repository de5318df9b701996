"""Fetches the next block's offloaded shards while the current block computes.

It predicts the next block as the one that followed the same two blocks last time, which works for
forward and backward alike. A wrong guess costs only time.
"""

import contextlib
import weakref
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from shardwise.kernels import streams
from shardwise.kernels.streams import Event, Stream, ThreadStream
from shardwise.parallel.internals import write_count
from shardwise.parallel.internals.fsdp import Shard, Unit
from shardwise.storage import paging
from shardwise.storage.host import return_free_memory


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self._runtime = streams.runtime_for(device)
        self._reader, self._uploader = ThreadStream("page-in"), self._runtime.new_stream("prefetch")
        weakref.finalize(self, _close, self._reader, self._uploader)
        self._successors: dict[tuple[Unit | None, Unit | None], Unit] = {}
        self._last_two: tuple[Unit | None, Unit | None] = (None, None)
        self._ahead: dict[Shard, tuple[Tensor, int]] = {}  # copies, with their shards' write counts
        self._uploaded: Event | None = None

    def start_pass(self) -> None:
        self._last_two = (None, None)
        self._await_upload()
        self._ahead.clear()

    def fetch(self, unit: Unit, shard: Shard) -> Tensor:
        """Return `shard` on the device. A unit's last shard also starts the next prefetch.

        FSDP2 asks for the shards of a unit in order.
        """
        self._await_upload()
        copy, writes = self._ahead.pop(shard, (None, 0))
        if copy is None or writes != write_count(shard.param):
            paging.fault_in(shard.padded)
            copy = shard.padded.to(self._runtime.device, non_blocking=True)
        if shard is unit.shards[-1]:
            self._successors[self._last_two] = unit
            self._last_two = (self._last_two[1], unit)
            self._ahead.clear()
            if paging.is_mapped(shard.padded):
                return_free_memory()  # or each block's gathered copy would stay resident
            if upcoming := self._successors.get(self._last_two):
                self._start(upcoming)
        return copy

    def _start(self, unit: Unit) -> None:
        """Start paging in the shards of `unit` from their files, or uploading them."""
        sources = [shard.padded for shard in unit.shards]
        if any(map(paging.is_mapped, sources)):
            self._reader.run(partial(_page_in, sources))
        # With more ranks, FSDP2 itself gathers ahead, on streams of its own.
        elif self._runtime.is_accelerator and unit.is_whole:
            unit.wait_for_updates()
            copies = [torch.empty_like(source, device=self._runtime.device) for source in sources]
            # The upload waits for the current stream, which may still be using the copies' memory.
            upload = partial(_upload, sources, copies)
            self._uploaded = self._uploader.run(upload, [self._runtime.record_event()])
            for shard, copy in zip(unit.shards, copies, strict=True):
                self._ahead[shard] = copy, write_count(shard.param)

    def _await_upload(self) -> None:
        if self._uploaded:
            self._runtime.wait_event(self._uploaded)
            self._uploaded = None


def _page_in(sources: Sequence[Tensor]) -> None:
    with contextlib.suppress(OSError):  # `fetch` meets the same error, and raises it
        for source in sources:
            paging.fault_in(source)


def _upload(sources: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
    for source, copy in zip(sources, copies, strict=True):
        # An inference tensor could not be written from another thread.
        with torch.inference_mode(copy.is_inference()):
            copy.copy_(source, non_blocking=True)


def _close(*opened: Stream) -> None:
    for stream in opened:
        stream.close()
