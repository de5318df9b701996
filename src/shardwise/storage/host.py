"""How much host memory this process can still allocate, within its container's limits."""

import ctypes
import os
from pathlib import Path

from shardwise.storage.container import memory_headroom, read_counters
from shardwise.storage.sizes import format_bytes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def available_host_bytes(root: Path = Path("/")) -> int:
    """The bytes that can be allocated without swapping or exceeding a container's limit."""
    try:
        available = read_counters(root / "proc/meminfo")["MemAvailable"] * 1024
        return min([available, *memory_headroom(root)])
    except (OSError, KeyError):  # not Linux: all that is known is the machine's size
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_host_memory(nbytes: int, what: str) -> None:
    """Raise `MemoryError` now if `nbytes` will not fit, rather than be OOM-killed later."""
    if nbytes and nbytes > (available := available_host_bytes()):
        raise MemoryError(
            f"{what} needs {format_bytes(nbytes)} of host memory, "
            f"but only {format_bytes(available)} is available"
        )


def return_free_memory() -> None:
    """Return freed heap pages to the OS. glibc keeps, but seldom reuses, those of freed tensors."""
    if _malloc_trim:
        _malloc_trim(0)
