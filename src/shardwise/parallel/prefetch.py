"""Fetches the next block's offloaded shards while the current block computes.

It predicts the next block as the one that followed the same two blocks last time, and at first by
the order of the model's modules. A wrong guess costs only time.

A worker thread waits for the block's pending update, and then uploads it straight into the memory
of FSDP2's gathered weights. So the device holds two blocks: the current one and the next. With
several ranks FSDP2 itself gathers ahead, on streams of its own, and only files are read ahead here.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels import streams
from shardwise.kernels.streams import Event, Stream
from shardwise.parallel.internals import is_in_backward, write_count
from shardwise.parallel.internals.fsdp import Shard, Unit
from shardwise.parallel.worker import Worker
from shardwise.storage import paging
from shardwise.storage.host import return_free_memory


class _Upload(NamedTuple):
    unit: Unit
    writes: list[int]  # the shards' write counts, which tell whether the copy is still current
    issued: Callable[[], Event]  # waits until the copies are on the worker's stream


class Prefetcher:
    def __init__(self, device: torch.device) -> None:
        self.order: Sequence[Unit] = ()  # the offloaded units, as a forward is likely to use them
        self._runtime = streams.runtime_for(device)
        self._worker = Worker("prefetch", self._runtime)
        self._successors: dict[tuple[bool, Unit | None, Unit | None], Unit | None] = {}
        self._is_training = False
        self._last_two: tuple[Unit | None, Unit | None] = (None, None)
        self._ahead: _Upload | None = None
        # Not counting the one ahead. A copy from a file has read its source when it is issued.
        self._last_upload: Event | None = None

    def start_pass(self) -> None:
        self.drop()
        self._successors[self._is_training, *self._last_two] = None
        self._is_training, self._last_two = torch.is_grad_enabled(), (None, None)

    def fetch(self, unit: Unit, shard: Shard) -> Tensor:
        """Return `shard` on the device. FSDP2 asks for the shards of a unit in order."""
        if shard is unit.shards[0]:
            if self._uploads(unit):
                self._finish_upload(unit)
            if paging.is_mapped(shard.padded):
                return_free_memory()  # or each block's gathered copy would stay resident
            self._prefetch_after(unit)
        if self._uploads(unit):
            return shard.allocate_gathered()  # FSDP2's copy of a tensor to itself does nothing
        paging.fault_in(shard.padded)
        on_device = shard.padded.to(self._runtime.device, non_blocking=True)
        if shard is unit.shards[-1] and not paging.is_mapped(shard.padded):
            self._last_upload = self._runtime.record_event()
        return on_device

    def wait_for_uploads(self) -> None:
        """Block this thread until the device has read the shards that it is going to use."""
        if self._last_upload:
            self._last_upload.synchronize()
            self._last_upload = None

    def drop(self) -> None:
        """Free what was fetched in vain."""
        if upload := self._ahead:
            with contextlib.suppress(OSError):  # a file that matters will be read again
                self._await(upload)
            for shard in upload.unit.shards:
                shard.free_gathered()

    def _uploads(self, unit: Unit) -> bool:
        return self._runtime.is_accelerator and unit.is_whole

    def _finish_upload(self, unit: Unit) -> None:
        upload = self._ahead
        if not (upload and upload.unit is unit and upload.writes == _write_counts(unit)):
            self.drop()
            upload = self._start_upload(unit)
        self._await(upload)

    def _await(self, upload: _Upload) -> None:
        try:
            self._runtime.wait_event(arrival := upload.issued())
        except Exception:  # but not an interrupt, after which the worker goes on
            self._ahead = None
            raise
        self._ahead = None
        if not paging.is_mapped(upload.unit.shards[0].padded):
            self._last_upload = arrival

    def _prefetch_after(self, unit: Unit) -> None:
        self._successors[self._is_training, *self._last_two] = unit
        self._last_two = self._last_two[1], unit
        key = self._is_training, *self._last_two
        upcoming = self._successors[key] if key in self._successors else self._guess_after(unit)
        if upcoming and upcoming is not unit and not upcoming.is_gathered:
            if self._uploads(upcoming):
                self._start_upload(upcoming)
            elif any(paging.is_mapped(shard.padded) for shard in upcoming.shards):
                self._worker.submit(partial(_page_in, [s.padded for s in upcoming.shards]))

    def _guess_after(self, unit: Unit) -> Unit | None:
        if unit not in self.order:
            return None
        index = self.order.index(unit)
        later = () if is_in_backward() else self.order[index + 1 :]
        earlier = reversed(self.order[:index] if self._is_training else ())
        candidates = *later, *(each for each in earlier if each.gathers_in_backward)
        return next((each for each in candidates if not each.is_gathered), None)

    def _start_upload(self, unit: Unit) -> _Upload:
        sources = [shard.padded for shard in unit.shards]
        # Through `.data`, or autograd would take the weights that it has saved for changed.
        targets = [shard.allocate_gathered().data for shard in unit.shards]
        # The current stream may still be using the targets' memory for something that it has freed.
        is_free = self._runtime.record_event()
        job = partial(_upload, unit, sources, targets, self._worker.stream, is_free)
        self._ahead = _Upload(unit, _write_counts(unit), self._worker.submit(job))
        return self._ahead


def _write_counts(unit: Unit) -> list[int]:
    return [write_count(shard.param) for shard in unit.shards]


def _page_in(sources: Sequence[Tensor]) -> None:
    for source in sources:
        paging.fault_in(source)


def _upload(
    unit: Unit, sources: Sequence[Tensor], targets: Sequence[Tensor], stream: Stream, after: Event
) -> Event:
    def copy() -> None:
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source, non_blocking=True)

    unit.wait_for_updates()
    _page_in(sources)
    return stream.run(copy, [after])
