"""`.metadata`: torch's index of a distributed checkpoint."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.errors import CheckpointError, blaming
from shardwise.checkpoint.live import Address, dotted
from shardwise.checkpoint.manifest import FORMAT
from shardwise.checkpoint.records import Span
from shardwise.checkpoint.unpickle import read_structure
from shardwise.parallel.internals import storage_info

# Of torch's layout, not of ours.
_TORCH_FORMAT_VERSION = "1.0.0"


@dataclass
class TensorEntry:
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: dict[Box, Span] = field(default_factory=dict)


Entries = dict[Address, TensorEntry | Span]  # a bare span holds a value that is not a tensor


def encode_metadata(entries: Entries) -> bytes:
    from torch.distributed.checkpoint import metadata as dcp

    described: dict[str, Any] = {}
    places = {}
    for address, entry in entries.items():
        key = dotted(address)
        if key in described:
            raise CheckpointError(f"two things in the checkpoint would both be called {key}")
        if isinstance(entry, Span):
            described[key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(key)] = entry
            continue
        chunks = [dcp.ChunkStorageMetadata(*map(torch.Size, box)) for box in entry.parts]
        properties = dcp.TensorProperties(entry.dtype)
        described[key] = dcp.TensorStorageMetadata(properties, torch.Size(entry.shape), chunks)
        for index, (box, span) in enumerate(entry.parts.items()):
            places[dcp.MetadataIndex(key, box.offsets, index)] = span
    metadata = dcp.Metadata(
        described,
        planner_data={dotted(address): address for address in entries},
        storage_data={
            index: storage_info(span.file.name, span.offset, span.length)
            for index, span in places.items()
        },
        # So that ours is never taken for a checkpoint that needs no manifest.
        storage_meta=dcp.StorageMeta(save_id=FORMAT),
        version=_TORCH_FORMAT_VERSION,
    )
    return pickle.dumps(metadata, protocol=4)


def read_metadata(path: Path) -> tuple[Entries, bool]:
    """The entries, and whether shardwise wrote them."""
    with blaming(path):
        metadata = read_structure(path.read_bytes()).state
        spans = {
            (index.state["fqn"], index.state.get("offset")): _span(path, place.state)
            for index, place in metadata["storage_data"].items()
        }
        addresses = metadata.get("planner_data") or {}
        entries: Entries = {}
        for key, described in metadata["state_dict_metadata"].items():
            address = tuple(addresses.get(key, (key,)))
            if described.name == "BytesStorageMetadata":
                entries[address] = spans[key, None]
                continue
            shape, dtype = described.state["size"], described.state["properties"].state[0]
            entry = entries[address] = TensorEntry(shape, dtype)
            for chunk in described.state["chunks"]:
                if (box := Box(chunk.state["offsets"], chunk.state["sizes"])).numel:
                    entry.parts[box] = spans[key, box.offsets]
        about = metadata.get("storage_meta")
        return entries, about is not None and about.state["save_id"] == FORMAT


def _span(metadata: Path, place: dict[str, Any]) -> Span:
    name = Path(place["relative_path"])
    if name.is_absolute() or ".." in name.parts:
        raise CheckpointError(f"{metadata} points outside its folder, to {name}")
    if place.get("transform_descriptors"):
        raise CheckpointError(f"{metadata} is of a compressed checkpoint, which is not supported")
    return Span(metadata.parent / name, int(place["offset"]), int(place["length"]))
