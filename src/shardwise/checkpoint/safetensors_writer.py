"""Writing safetensors files a part of a tensor at a time, which the library cannot do."""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.records import bytes_of

INDEX = "model.safetensors.index.json"
#: Tensors fill one file after another, up to this size.
FILE_BYTES = 5 * 10**9

DTYPE_CODES = {
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}

Described = Mapping[str, tuple[tuple[int, ...], torch.dtype]]


class SafetensorsWriter:
    """Lays out `model.safetensors`, or several files and their index, to be filled in any order."""

    def __init__(self, folder: Path, tensors: Described) -> None:
        self._tensors = tensors
        self._places: dict[str, tuple[Path, int]] = {}
        sizes = {
            name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in tensors.items()
        }
        shards: list[list[str]] = [[]]
        room = FILE_BYTES
        for name, size in sizes.items():
            if shards[-1] and size > room:
                shards.append([])
                room = FILE_BYTES
            shards[-1].append(name)
            room -= size

        for number, names in enumerate(shards, start=1):
            stem = f"model-{number:05}-of-{len(shards):05}" if shards[1:] else "model"
            self._start_file(folder / f"{stem}.safetensors", {name: sizes[name] for name in names})
        if shards[1:]:
            weight_map = {name: path.name for name, (path, _) in self._places.items()}
            index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
            (folder / INDEX).write_text(json.dumps(index, indent=2))

    def write(self, name: str, box: Box, values: Tensor) -> None:
        """`box` must be contiguous in the whole tensor."""
        path, start = self._places[name]
        shape, dtype = self._tensors[name]
        first = sum(offset * math.prod(shape[dim + 1 :]) for dim, offset in enumerate(box.offsets))
        with path.open("r+b") as file:
            file.seek(start + first * dtype.itemsize)
            file.write(bytes_of(values))

    def _start_file(self, path: Path, sizes: Mapping[str, int]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # The widest types first, so that every tensor is aligned.
        for name in sorted(sizes, key=lambda name: -self._tensors[name][1].itemsize):
            shape, dtype = self._tensors[name]
            if dtype not in DTYPE_CODES:
                raise TypeError(f"{name} is {dtype}, which safetensors cannot hold")
            starts[name], end = end, end + sizes[name]
            offsets = [starts[name], end]
            header[name] = {"dtype": DTYPE_CODES[dtype], "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        preamble = struct.pack("<Q", len(text)) + text
        path.write_bytes(preamble)
        self._places |= {name: (path, len(preamble) + start) for name, start in starts.items()}
