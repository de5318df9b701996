"""Blocks of zeroed memory, and typed ranges of them."""

import contextlib
import mmap
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.threads import run_in_parts
from shardwise.storage.host import require_host_memory
from shardwise.storage.sizes import format_bytes

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Arena:
    """One allocation. `pin_for` page-locks host memory, for asynchronous copies to that GPU."""

    def __init__(
        self, nbytes: int, device: torch.device, *, pin_for: torch.device | None = None
    ) -> None:
        nbytes = max(nbytes, ALIGNMENT)
        if device.type != "cpu":
            self.bytes = torch.zeros(nbytes, dtype=torch.uint8, device=device)
            return
        self.bytes = _map_host_memory(nbytes, inheritable=pin_for is None)
        if pin_for is not None:
            # Torch's pinned allocator would round the size up to a power of two.
            with torch.cuda.device(pin_for):
                status = torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), nbytes, 0)
            if int(status) != 0:
                raise MemoryError(
                    f"could not pin {format_bytes(nbytes)} of host memory for optimizer state: "
                    f"{torch.cuda.CudaError(int(status))}"
                )
            weakref.finalize(self, _unpin, self.bytes, pin_for).atexit = False


def _map_host_memory(nbytes: int, *, inheritable: bool) -> Tensor:
    require_host_memory(nbytes, "optimizer state")
    try:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(
            f"optimizer state needs {format_bytes(nbytes)} of host memory: {error.strerror}"
        ) from None
    # A forked data loader would otherwise copy every pinned page.
    for advice in ("MADV_HUGEPAGE", *(() if inheritable else ("MADV_DONTFORK",))):
        with contextlib.suppress(AttributeError, OSError):  # advice that this system lacks
            pages.madvise(getattr(mmap, advice))
    memory = torch.frombuffer(pages, dtype=torch.uint8)
    # The pages are zero already; faulting them in from every thread is the quick way to get them.
    first_bytes = memory.numpy()[:: mmap.PAGESIZE]
    run_in_parts(lambda start, stop: first_bytes[start:stop].fill(0), first_bytes.size, nbytes)
    return memory


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


@dataclass(frozen=True, eq=False, slots=True)
class Extent:
    """`numel` values of one type, at a byte offset of an arena."""

    arena: Arena
    offset: int
    numel: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def part(self, start: int, stop: int) -> "Extent":
        offset = self.offset + start * self.dtype.itemsize
        return Extent(self.arena, offset, stop - start, self.dtype)

    def tensor(self) -> Tensor:
        """A flat alias with a storage of its own, so that saving it does not save the arena."""
        memory = self.arena.bytes
        alias = memory.new_empty(0, dtype=self.dtype)
        if self.numel:
            alias.set_(memory.untyped_storage()[self.offset : self.offset + self.nbytes])
        return alias


def allocate(
    requests: Sequence[tuple[int, Mapping[str, torch.dtype]]],
    device: torch.device,
    *,
    pin_for: torch.device | None = None,
) -> list[dict[str, Extent]]:
    """Extents in one new arena for each (length, named types) request.

    Extents of one name follow each other, so that one copy can move those of many small tensors.
    """
    offsets, end = {}, 0
    for name in dict.fromkeys(name for _, dtypes in requests for name in dtypes):
        for index, (numel, dtypes) in enumerate(requests):
            if name in dtypes:
                offsets[index, name] = end
                end += aligned(numel * dtypes[name].itemsize)
    arena = Arena(end, device, pin_for=pin_for)
    return [
        {name: Extent(arena, offsets[index, name], numel, dtype) for name, dtype in dtypes.items()}
        for index, (numel, dtypes) in enumerate(requests)
    ]
