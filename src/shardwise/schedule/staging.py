"""Laying a job's host memory out in a device buffer, with as few copies as possible."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shardwise.storage.arena import Arena, Extent, aligned


class Transfer(NamedTuple):
    extent: Extent
    upload: bool
    download: bool


@dataclass(slots=True)
class _Span:
    arena: Arena
    upload: bool
    download: bool
    start: int  # in the arena
    stop: int
    position: int  # in the buffer

    def pair(self, buffer: Tensor) -> tuple[Tensor, Tensor]:
        staged = buffer[self.position : self.position + self.stop - self.start]
        return self.arena.bytes[self.start : self.stop], staged


class Staging:
    def __init__(self, transfers: Iterable[Transfer]) -> None:
        self._spans: list[_Span] = []
        self._positions: dict[Extent, int] = {}
        self.nbytes = 0
        span = None
        for extent, upload, download in sorted(
            transfers, key=lambda transfer: (id(transfer.extent.arena), transfer.extent.offset)
        ):
            if not (
                span
                and (span.arena, span.upload, span.download) == (extent.arena, upload, download)
                and extent.offset == aligned(span.stop)
            ):
                span = _Span(extent.arena, upload, download, extent.offset, 0, self.nbytes)
                self._spans.append(span)
            span.stop = extent.offset + extent.nbytes
            self._positions[extent] = span.position + extent.offset - span.start
            self.nbytes = aligned(span.position + span.stop - span.start)

    def upload(self, buffer: Tensor) -> None:
        for host, staged in (span.pair(buffer) for span in self._spans if span.upload):
            staged.copy_(host, non_blocking=True)

    def download(self, buffer: Tensor) -> None:
        for host, staged in (span.pair(buffer) for span in self._spans if span.download):
            host.copy_(staged, non_blocking=True)

    def tensors(self, buffer: Tensor) -> dict[Extent, Tensor]:
        return {
            extent: buffer[position : position + extent.nbytes].view(extent.dtype)
            for extent, position in self._positions.items()
        }
