"""Writing safetensors files in chunks. The safetensors library needs all tensors in memory."""

import json
import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.arrays.dtypes import FLOAT32, FLOAT64, Dtype
from shardwise.formats.contents import ABOUT, Contents
from shardwise.formats.errors import CheckpointError
from shardwise.formats.io.output import Part, Values, write_files
from shardwise.formats.io.work import Progress
from shardwise.formats.torch_save.archive_writer import Archiver

INDEX = "model.safetensors.index.json"
CONFIG = "config.json"
#: The file in which `--to safetensors` puts steps, groups, ties and other non-tensor state.
REST = "rest.pt"
#: An export deletes these files of an earlier model, which would shadow the new weights.
WEIGHT_FILES = (INDEX, "model.safetensors", "model-*-of-*.safetensors")
#: A new file is started when the next tensor would take the current one past this size.
FILE_BYTES = 5 * 10**9

Described = Mapping[str, tuple[tuple[int, ...], Dtype]]


class FileLayout(NamedTuple):
    header: bytes
    starts: dict[str, int]  # each tensor's byte offset in the file, in file order


def lay_out(tensors: Described) -> tuple[dict[str, FileLayout], bytes | None]:
    """Plan the files for `tensors`: each file's layout, and the index if there are several."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in tensors.items()}
    shards: list[list[str]] = [[]]
    room = FILE_BYTES
    for name, size in sizes.items():
        if shards[-1] and size > room:
            shards.append([])
            room = FILE_BYTES
        shards[-1].append(name)
        room -= size
    files = {}
    for number, names in enumerate(shards, start=1):
        stem = f"model-{number:05}-of-{len(shards):05}" if shards[1:] else "model"
        files[f"{stem}.safetensors"] = _lay_out_file(tensors, {name: sizes[name] for name in names})
    weight_map = {name: file for file, laid in files.items() for name in laid.starts}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    return files, json.dumps(index, indent=2).encode() if shards[1:] else None


def _lay_out_file(tensors: Described, sizes: Mapping[str, int]) -> FileLayout:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The widest types first, so that every tensor is aligned.
    for name in sorted(sizes, key=lambda name: -tensors[name][1].itemsize):
        shape, dtype = tensors[name]
        if dtype.code is None or (dtype.is_packed and not shape):
            raise CheckpointError(f"{name} is {dtype}, which safetensors cannot hold")
        if dtype.is_packed:
            shape = (*shape[:-1], 2 * shape[-1])
        starts[name], end = end, end + sizes[name]
        header[name] = {"dtype": dtype.code, "shape": shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    preamble = struct.pack("<Q", len(text)) + text
    return FileLayout(preamble, {name: len(preamble) + start for name, start in starts.items()})


def write_safetensors(contents: Contents, folder: Path, progress: Progress | None) -> list[str]:
    """Write weights and optimizer state as safetensors, widening 16-bit floats to fp32."""
    arrays: dict[str, Array] = {}

    def leave(prefix: str, entries: Mapping[str, Any], but: str | None = None) -> dict[str, Any]:
        """Move the arrays, except the key `but`, into `arrays`, and return the other entries."""
        for key, value in entries.items():
            if isinstance(value, Array) and key != but:
                arrays[prefix + key] = value if value.dtype == FLOAT64 else value.cast(FLOAT32)
        return {key: value for key, value in entries.items() if prefix + key not in arrays}

    rest = {
        "names": list(contents.model),
        "model": leave("model/", contents.model),
        "ties": contents.ties,
        "state": {name: leave(f"optim/{name}/", s, "step") for name, s in contents.state.items()},
        "param_groups": contents.groups,
        "extra": contents.extra,
        ABOUT: contents.about(),
    }
    archiver = Archiver()
    write_files({folder / REST: archiver.parts(rest), **model_files(folder, arrays)}, progress)
    return archiver.notes()


def file_parts(arrays: Mapping[str, Array]) -> list[Part]:
    """The parts of a single safetensors file of any size."""
    header, starts = _lay_out_file(
        {key: (array.shape, array.dtype) for key, array in arrays.items()},
        {key: array.nbytes for key, array in arrays.items()},
    )
    return [header, *(Values(arrays[key], needs_crc=False) for key in starts)]


def model_files(folder: Path, arrays: Mapping[str, Array]) -> dict[Path, list[Part]]:
    """The parts of a model's safetensors files, and of their index if there are several."""
    laid, index = lay_out({name: (array.shape, array.dtype) for name, array in arrays.items()})
    files: dict[Path, list[Part]] = {
        folder / file: [header, *(Values(arrays[name], needs_crc=False) for name in starts)]
        for file, (header, starts) in laid.items()
    }
    return files | ({folder / INDEX: [index]} if index else {})
