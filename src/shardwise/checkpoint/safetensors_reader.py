"""A Hugging Face folder of safetensors, as a checkpoint that has only weights.

The library maps whole files, which would count as this process's memory. Only headers are parsed
here, and the values are read as those of any checkpoint are.
"""

import json
import math
import re
from pathlib import Path

from torch import nn

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.errors import CheckpointError, blaming
from shardwise.checkpoint.folder import METADATA
from shardwise.checkpoint.live import Picture
from shardwise.checkpoint.metadata import TensorEntry
from shardwise.checkpoint.records import Span, TensorRecord
from shardwise.checkpoint.safetensors_writer import DTYPE_CODES, INDEX
from shardwise.checkpoint.stored import Stored
from shardwise.parallel.structure import unwrap

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LONGEST_HEADER = 100_000_000  # as in the library
# Older files hold these buffers, which models now work out for themselves.
_OUTDATED = r"rotary_emb\.inv_freq$|position_ids$|\.attn\.(masked_)?bias$"


def open_stored(path: Path) -> Stored:
    """Whichever kind of checkpoint is at `path`."""
    if path.is_file() and path.suffix == ".safetensors":
        return StoredWeights(path, [path])
    if not any(path.glob(f"{METADATA}*")) and (files := _weight_files(path)):
        return StoredWeights(path, files)
    return Stored(path)


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    if not (folder / INDEX).exists():
        return sorted(folder.glob("*.safetensors"))
    with blaming(folder / INDEX):
        names = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise CheckpointError(f"{folder / INDEX} points outside its folder, to {outside[0]}")
    return [folder / name for name in names]


class StoredWeights(Stored):
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self.folder, self.manifest, self.entries = folder, None, {}
        for file in files:
            with blaming(file):
                for name, entry in _read_header(file).items():
                    if self.entries.setdefault(("model", name), entry) is not entry:
                        raise CheckpointError(f"{name} is in {file}, and in another file too")

    def verify(self, rank: int, ranks: int) -> None:
        """The format has no checksums, and the sizes were checked with the headers."""

    def follow_names(self, model: nn.Module, picture: Picture) -> None:
        """Allow for what `from_pretrained` does: a base model's prefix, ties and outdated keys."""
        model = unwrap(model)
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        ignored = [_OUTDATED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        own = {*picture.model_names, *picture.ties}
        saved, self.entries = self.entries, {}
        for (_, name), entry in saved.items():
            name = str(name)
            known = [n for n in (name, prefix + name, name.removeprefix(prefix)) if n in own]
            if known or not any(re.search(pattern, name) for pattern in ignored):
                self.entries["model", known[0] if known else name] = entry
        for alias, name in picture.ties.items():
            if ("model", alias) in self.entries:
                self.entries.setdefault(("model", name), self.entries["model", alias])

    def _record(self, entry: TensorEntry, box: Box) -> TensorRecord:
        strides = tuple(math.prod(entry.shape[dim + 1 :]) for dim in range(len(entry.shape)))
        return TensorRecord(box, entry.dtype, entry.parts[box], 0, strides)

    def _checksum(self, span: Span) -> int:
        return span.crc32()


def _read_header(file: Path) -> dict[str, TensorEntry]:
    size = file.stat().st_size
    length = int.from_bytes(Span(file, 0, 8).read(), "little")
    if length > min(_LONGEST_HEADER, size - 8):
        raise CheckpointError(f"{file} is truncated, or is not a safetensors file")
    header = json.loads(Span(file, 8, length).read())
    header.pop("__metadata__", None)
    entries = {}
    for name, described in header.items():
        if described["dtype"] not in _DTYPES:
            raise CheckpointError(f"{name} in {file} has the unknown type {described['dtype']}")
        entry = entries[name] = TensorEntry(tuple(described["shape"]), _DTYPES[described["dtype"]])
        start, stop = described["data_offsets"]
        if start < 0 or stop - start != math.prod(entry.shape) * entry.dtype.itemsize:
            raise CheckpointError(f"{file} is damaged: {name} is not as long as its shape")
        if (end := 8 + length + stop) > size:
            raise CheckpointError(f"{file} is truncated: it has {size} of at least {end} bytes")
        if stop > start:
            entry.parts[Box.whole(entry.shape)] = Span(file, 8 + length + start, stop - start)
    return entries
