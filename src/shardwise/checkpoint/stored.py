"""A distributed checkpoint on disk, ours or plain torch's, as named tensors readable by slice."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.errors import CheckpointError, blaming
from shardwise.checkpoint.folder import METADATA, is_committed, metadata_path
from shardwise.checkpoint.live import Address, dotted
from shardwise.checkpoint.manifest import MANIFEST, Manifest
from shardwise.checkpoint.metadata import TensorEntry, read_metadata
from shardwise.checkpoint.records import Span, TensorRecord, zip_members
from shardwise.checkpoint.unpickle import read_value
from shardwise.kernels.threads import in_threads


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest: Manifest | None = None
        if not folder.is_dir():
            raise CheckpointError(f"{folder} is not a checkpoint: there is no such folder")
        if is_committed(folder):
            self.manifest = Manifest.read(folder)
            self.entries, _ = read_metadata(metadata_path(folder, self.manifest))
        elif (folder / METADATA).exists():
            self.entries, is_ours = read_metadata(folder / METADATA)
            if is_ours:
                raise CheckpointError(f"{folder / MANIFEST} is missing")
        else:
            raise CheckpointError(
                f"{folder} is not a checkpoint, or its save did not finish: it has no {METADATA}, "
                "and no safetensors"
            )
        self._owners = {
            span: address
            for address, entry in reversed(self.entries.items())
            for span in ([entry] if isinstance(entry, Span) else entry.parts.values())
        }
        self._check_sizes()

    def verify(self, rank: int, ranks: int) -> None:
        """Compare this rank's share of the records with their checksums."""
        checksums = dict(self._manifest_checksums())

        def check(span: Span) -> None:
            with blaming(span.file):
                # Plain torch's records have checksums only inside them, and 0 if that was off.
                expected = (
                    [(span, checksums[span])]
                    if self.manifest
                    else [member for member in zip_members(span).values() if member[1]]
                )
                if any(part.crc32() != checksum for part, checksum in expected):
                    what = dotted(self._owners.get(span, ("a record",)))
                    raise CheckpointError(f"{span.file} is damaged: {what} fails its checksum")

        spans = sorted(checksums or self._owners, key=lambda span: (span.length, span))
        in_threads(check, spans[rank::ranks], lambda span: span.length)

    def records(self, address: Address, wanted: Box) -> list[tuple[TensorRecord, Box]]:
        """The records that make up part of a tensor, each with what it has of that part."""
        entry = self.entries[address]
        assert isinstance(entry, TensorEntry)
        found = []
        for box, span in entry.parts.items():
            if overlap := box.overlap(wanted):
                with blaming(f"{span.file} ({dotted(address)})"):
                    found.append((self._record(entry, box), overlap))
        if sum(overlap.numel for _, overlap in found) != wanted.numel:
            raise CheckpointError(f"{self.folder} lacks some rows of {dotted(address)}")
        return found

    def _record(self, entry: TensorEntry, box: Box) -> TensorRecord:
        return TensorRecord.parse(entry.parts[box], box)

    def _checksum(self, span: Span) -> int:
        return zip_members(span)["data/0"][1]

    def has_same_values(self, first: Address, second: Address) -> bool:
        def fingerprint(address: Address) -> object:
            entry = self.entries[address]
            assert isinstance(entry, TensorEntry)
            with blaming(self.folder):
                return {box: self._checksum(span) for box, span in entry.parts.items()}

        return self.entries[first] == self.entries[second] or fingerprint(first) == fingerprint(
            second
        )

    def read(self, address: Address) -> Any:
        """One whole tensor or value."""
        entry = self.entries[address]
        if isinstance(entry, Span):
            with blaming(f"{entry.file} ({dotted(address)})"):
                return read_value(entry.read())
        whole = Box.whole(entry.shape)
        records = self.records(address, whole)
        tensor: Tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        for record, box in records:
            record.read(box, tensor[box.index_in(whole)])
        return tensor

    def below(self, prefix: Address) -> list[Address]:
        return [address for address in self.entries if address[: len(prefix)] == prefix]

    def read_tree(self, addresses: Sequence[Address], depth: int) -> Any:
        """Entries that share their first `depth` keys, nested again as they were saved."""
        if len(addresses) == 1 and len(addresses[0]) == depth:
            return self.read(addresses[0])
        branches: dict[str | int, list[Address]] = {}
        for address in addresses:
            branches.setdefault(address[depth], []).append(address)
        tree = {key: self.read_tree(below, depth + 1) for key, below in branches.items()}
        is_list = tree and tree.keys() == set(range(len(tree)))
        return [tree[index] for index in range(len(tree))] if is_list else tree

    def _manifest_checksums(self) -> Iterator[tuple[Span, int]]:
        for name, records in self.manifest.records.items() if self.manifest else ():
            if Path(name).name != name:
                raise CheckpointError(f"{self.folder / MANIFEST} points outside its folder")
            offsets = accumulate((length for length, _ in records), initial=0)
            for offset, (length, checksum) in zip(offsets, records, strict=False):
                yield Span(self.folder / name, offset, length), checksum

    def _check_sizes(self) -> None:
        sizes: dict[Path, int] = {}
        if self.manifest:  # a rank may have had nothing to write
            sizes = {self.folder / name: 0 for name in self.manifest.records}
        for span in (*self._owners, *dict(self._manifest_checksums())):
            sizes[span.file] = max(sizes.get(span.file, 0), span.offset + span.length)
        for file, size in sorted(sizes.items()):
            if not file.is_file():
                raise CheckpointError(f"{file} is missing")
            if (found := file.stat().st_size) < size:
                raise CheckpointError(f"{file} is truncated: it has {found} of {size} bytes")
            if found > size and self.manifest:
                raise CheckpointError(f"{file} is damaged: it has {found} bytes, not {size}")
