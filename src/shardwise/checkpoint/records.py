"""A record: what `torch.save` writes for one value or part of a tensor, inside a data file."""

import io
import math
import os
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.unpickle import read_structure
from shardwise.kernels.threads import in_threads

_STORAGE_DTYPES = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}
# In a zip member's own header: the lengths of its name and of its padding.
_LOCAL_HEADER = struct.Struct("<26xHH")
# Small enough to be checksummed while it is still in the cache.
_READ_BYTES = 1 << 20


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy().data


class Span(NamedTuple):
    file: Path
    offset: int
    length: int

    def read(self) -> bytes:
        data = bytearray(self.length)
        self.read_into(memoryview(data))
        return bytes(data)

    def read_into(self, buffer: memoryview) -> None:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            if file.readinto(buffer) != self.length:
                raise EOFError("it ends too soon")

    def crc32(self) -> int:
        checksum, buffer = 0, memoryview(bytearray(min(self.length, _READ_BYTES)))
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.length, _READ_BYTES):
                count = file.readinto(buffer[: self.length - start])
                checksum = zlib.crc32(buffer[:count], checksum)
        return checksum


class RecordWriter:
    """Appends records to a data file, and notes the length and checksum of each."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._length = self._checksum = 0
        self._error: BaseException | None = None
        self.records: list[tuple[int, int]] = []

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor) and value.untyped_storage().nbytes() != value.nbytes:
            value = _with_own_storage(value)
        self._length = self._checksum = 0
        start = self._file.tell()
        torch.save(value, self)  # type: ignore[arg-type]
        if self._error:
            raise self._error
        if hasattr(os, "posix_fadvise"):
            # The disk starts on these pages now, and not only at the final sync.
            os.posix_fadvise(self._file.fileno(), start, self._length, os.POSIX_FADV_DONTNEED)
        self.records.append((self._length, self._checksum))

    def write(self, data: memoryview) -> int:
        # Raised through torch's zip writer, a full disk would come out as a failed assertion.
        if self._error is None:
            try:
                in_threads(lambda do: do(data), (self._append, self._sum), lambda _: len(data))
            except BaseException as error:
                self._error = error
        return len(data)

    def flush(self) -> None:
        """`torch.save` calls this."""

    def _append(self, data: memoryview) -> None:
        self._length += self._file.write(data)

    def _sum(self, data: memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)


def _with_own_storage(view: Tensor) -> Tensor:
    """An alias of a contiguous view, which `torch.save` would write with all that it is part of."""
    start = int(view.storage_offset()) * view.element_size()
    if not view.numel():
        return view.clone()
    return (
        view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes]).view(view.shape)
    )


class TensorRecord(NamedTuple):
    """Where a record's values are, so that any of its rows can be read alone."""

    box: Box
    dtype: torch.dtype
    storage: Span
    start: int  # of the values in the storage, in elements
    strides: tuple[int, ...]

    @classmethod
    def parse(cls, span: Span, box: Box) -> "TensorRecord":
        members = zip_members(span)
        rebuild = read_structure(members["data.pkl"][0].read())
        if rebuild.name == "_rebuild_parameter":
            rebuild = rebuild.arguments[0]
        (_, storage_type, key, _, _), start, sizes, strides, *rest = rebuild.arguments
        dtype = rest[2] if rebuild.name.endswith("v3") else _STORAGE_DTYPES[storage_type.name]
        record = cls(box, dtype, members[f"data/{key}"][0], start, tuple(strides))
        if tuple(sizes) != box.sizes or min((start, *strides)) < 0:
            raise ValueError(f"a record has shape {tuple(sizes)}, not {box.sizes}")
        if record._reach(box).stop * dtype.itemsize > record.storage.length:
            raise ValueError("a record has fewer values than its shape")
        return record

    def read(self, box: Box, out: Tensor | None = None) -> Tensor:
        """A part of this record: straight into `out`, if that is laid out as the file is."""
        reach, size = self._reach(box), self.dtype.itemsize
        span = Span(self.storage.file, self.storage.offset + reach.start * size, len(reach) * size)
        fits = out is not None and (out.dtype, out.is_cpu, out.is_contiguous()) == (
            self.dtype,
            True,
            True,
        )
        if out is not None and fits and self._is_contiguous(box):
            span.read_into(bytes_of(out))
            return out
        flat = torch.empty(span.length, dtype=torch.uint8, device="cpu")
        span.read_into(bytes_of(flat))
        values = flat.view(self.dtype).as_strided(box.sizes, self.strides)
        return values if out is None else out.copy_(values)

    def _reach(self, box: Box) -> range:
        """From the first to the last element of the storage that `box` has."""
        steps = zip(box.offsets, self.box.offsets, self.strides, strict=True)
        first = self.start + sum((offset - origin) * stride for offset, origin, stride in steps)
        extent = sum((n - 1) * stride for n, stride in zip(box.sizes, self.strides, strict=True))
        return range(first, first + extent + 1)

    def _is_contiguous(self, box: Box) -> bool:
        return all(
            size == 1 or stride == math.prod(box.sizes[dim + 1 :])
            for dim, (size, stride) in enumerate(zip(box.sizes, self.strides, strict=True))
        )


def zip_members(span: Span) -> dict[str, tuple[Span, int]]:
    """By name inside a record, each member's bytes and the CRC-32 that torch gave them."""
    members = {}
    with _Window(span) as window, zipfile.ZipFile(window) as archive:
        for member in archive.infolist():
            window.seek(member.header_offset)
            start = sum(_LOCAL_HEADER.unpack(window.read(_LOCAL_HEADER.size))) + window.tell()
            if member.compress_type or start + member.file_size > span.length:
                raise ValueError(f"{member.filename} of a record is compressed or cut short")
            where = Span(span.file, span.offset + start, member.file_size)
            members[member.filename.partition("/")[2]] = where, member.CRC
    return members


class _Window(io.RawIOBase):
    """A span, as a file of its own."""

    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0
        self._descriptor = os.open(span.file, os.O_RDONLY)

    def close(self) -> None:
        if not self.closed and hasattr(self, "_descriptor"):
            os.close(self._descriptor)
        super().close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._span.length)[whence]
        if position < 0:
            raise OSError("a record is too short")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._span.length - self._position)
        offset = self._span.offset + self._position
        data = os.pread(self._descriptor, left if size < 0 else min(size, left), offset)
        self._position += len(data)
        return data
