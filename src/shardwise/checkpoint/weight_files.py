"""Rank 0's side of an export: safetensors files that are filled as the weights' parts arrive."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.arrays.dtypes import Bytes, Dtype
from shardwise.formats.huggingface.pretrained_models import Stored
from shardwise.formats.huggingface.safetensors_writer import INDEX, lay_out


class Arriving(Array):
    """A weight that rank 0 receives in parts. It can be read while `data` holds them."""

    def __init__(self, shape: tuple[int, ...], dtype: Dtype) -> None:
        super().__init__(shape, dtype)
        self.data: Bytes = np.empty(0, np.uint8)
        self.received = 0  # in bytes

    def keep(self, offset: int, part: Bytes) -> None:
        if not self.received:
            self.data = np.empty(self.nbytes, np.uint8)
        self.data[offset : offset + len(part)] = part
        self.received += len(part)

    def release(self) -> None:
        self.data = np.empty(0, np.uint8)

    def fill(self, start: int, stop: int, out: Bytes) -> None:
        out[:] = self.data[start * self.dtype.itemsize : stop * self.dtype.itemsize]


class WeightFiles:
    """Writes each part of a weight at once, or if the weight is converted, when it is whole."""

    def __init__(self, folder: Path, tensors: Mapping[str, Stored]) -> None:
        """Write the headers, and the tensors that need no arriving weight."""
        self._tensors = tensors
        self._places: dict[str, tuple[Path, int]] = {}
        files, index = lay_out({k: (t.array.shape, t.array.dtype) for k, t in tensors.items()})
        for file, (header, starts) in files.items():
            (folder / file).write_bytes(header)
            self._places |= {key: (folder / file, at) for key, at in starts.items()}
        if index:
            (folder / INDEX).write_bytes(index)
        # For each weight, the keys that store it unchanged, and the unwritten ones made from it.
        self._copies: dict[Array, list[str]] = defaultdict(list)
        self._waiting: dict[Array, list[str]] = defaultdict(list)
        for key, (array, inputs) in tensors.items():
            if not inputs:
                self._write_whole(key)
            for weight in inputs:
                (self._copies if array is weight else self._waiting)[weight].append(key)

    def add(self, weight: Arriving, offset: int, part: Bytes) -> None:
        """Take the bytes of `weight` that start at byte `offset`."""
        for key in self._copies[weight]:
            self._write(key, offset, part)
        if not self._waiting[weight]:
            return
        weight.keep(offset, part)
        for key in list(self._waiting[weight]) if weight.received == weight.nbytes else ():
            inputs = [each for each in self._tensors[key].inputs if isinstance(each, Arriving)]
            if all(each.received == each.nbytes for each in inputs):
                self._write_whole(key)
                for each in inputs:
                    self._waiting[each].remove(key)
                    if not self._waiting[each]:
                        each.release()

    def _write_whole(self, key: str) -> None:
        array = self._tensors[key].array
        for start, stop in array.chunks():
            self._write(key, start * array.dtype.itemsize, array.read(start, stop))

    def _write(self, key: str, offset: int, data: Bytes) -> None:
        file, start = self._places[key]
        with file.open("r+b") as opened:
            opened.seek(start + offset)
            opened.write(data.data)
