"""The steps of a load: each copies a bounded part of a stored tensor into a live one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint import plan
from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.errors import blaming
from shardwise.checkpoint.live import Address, LiveTensor
from shardwise.checkpoint.records import TensorRecord
from shardwise.checkpoint.stored import Stored
from shardwise.kernels import codes
from shardwise.schedule.fields import CODED_WIDTHS
from shardwise.storage import paging


class Copy(NamedTuple):
    record: TensorRecord
    box: Box
    target: LiveTensor

    def run(self) -> None:
        place = self.target.place_for(self.box, self.record.dtype)
        with paging.visiting(place, writing=True), blaming(self.record.storage.file):
            values = self.record.read(self.box, place)
        if place is None:
            self.target.write(self.box, values)


def copies(stored: Stored, address: Address, target: LiveTensor) -> Iterator[Copy]:
    for record, overlap in stored.records(address, target.box):
        for part in overlap.cut(plan.RECORD_BYTES // record.dtype.itemsize):
            yield Copy(record, part, target)


class _Source(NamedTuple):
    box: Box
    records: list[tuple[TensorRecord, Box]]

    def read(self) -> Tensor:
        values = torch.empty(self.box.sizes, dtype=self.records[0][0].dtype, device="cpu")
        for record, part in self.records:
            with blaming(record.storage.file):
                record.read(part, values[part.index_in(self.box)])
        return values


class Recode(NamedTuple):
    """Whole rows of a moment, from its values to codes and scales, or the other way."""

    sources: list[_Source]
    box: Box
    scales_box: Box
    targets: Sequence[LiveTensor]

    def run(self) -> None:
        found = [source.read() for source in self.sources]
        if len(self.targets) == 1:
            self.targets[0].write(self.box, codes.decode(*found))
            return
        boxes = self.box, self.scales_box
        pair = [
            torch.empty(box.sizes, dtype=target.dtype, device="cpu")
            for box, target in zip(boxes, self.targets, strict=True)
        ]
        codes.encode(found[0], *pair)
        for target, box, values in zip(self.targets, boxes, pair, strict=True):
            target.write(box, values)


def recodes(
    stored: Stored,
    addresses: Sequence[Address],
    targets: Sequence[LiveTensor],
    scales_shape: tuple[int, ...],
) -> Iterator[Recode]:
    row_dims = len(scales_shape) - 1
    for box in targets[0].box.cut(CODED_WIDTHS[-1]) if targets[0].box.numel else ():
        scales_box = Box((*box.offsets[:row_dims], 0), (*box.sizes[:row_dims], scales_shape[-1]))
        sources = [
            _Source(part, stored.records(address, part))
            for address, part in zip(addresses, (box, scales_box), strict=False)
        ]
        yield Recode(sources, box, scales_box, targets)
