"""The limits that a container puts on this process's memory and CPU time."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NO_MEMORY_LIMIT = 1 << 62  # cgroup v1 reports "unlimited" as a number above this

# By cgroup version.
_MEMORY_LIMIT_FILES = {1: ["memory.limit_in_bytes"], 2: ["memory.max"]}
_MEMORY_USAGE_FILE = {1: "memory.usage_in_bytes", 2: "memory.current"}
_PAGE_CACHE_COUNTERS = {
    1: ("total_active_file", "total_inactive_file"),
    2: ("active_file", "inactive_file"),
}
_CPU_QUOTA_FILES = {1: ["cpu.cfs_quota_us", "cpu.cfs_period_us"], 2: ["cpu.max"]}


def memory_limit(root: Path) -> int | None:
    """The bytes that this process may use, or None if there is no limit."""
    return min((limit for _, _, limit in _memory_limits(root)), default=None)


def memory_headroom(root: Path) -> Iterator[int]:
    """Yield the bytes left under each memory limit. Page cache counts as free."""
    for version, folder, limit in _memory_limits(root):
        with suppress(OSError, ValueError):
            usage = int((folder / _MEMORY_USAGE_FILE[version]).read_text())
            stats = read_counters(folder / "memory.stat")
            cache = sum(stats.get(name, 0) for name in _PAGE_CACHE_COUNTERS[version])
            yield max(0, limit - usage + cache)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The CPU time that this process may use, in cores, or None if there is no limit."""
    found = (numbers for _, _, numbers in _settings(root, "cpu", _CPU_QUOTA_FILES))
    return min((quota / period for quota, period in found if quota > 0), default=None)


def read_counters(path: Path) -> dict[str, int]:
    """Read a file with a name and a number on each line, such as memory.stat or /proc/meminfo."""
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _memory_limits(root: Path) -> Iterator[tuple[int, Path, int]]:
    """Yield the version, folder and limit of each cgroup that limits this process's memory."""
    for version, folder, (limit,) in _settings(root, "memory", _MEMORY_LIMIT_FILES):
        if limit < _NO_MEMORY_LIMIT:
            yield version, folder, limit


def _settings(
    root: Path, controller: str, files: dict[int, list[str]]
) -> Iterator[tuple[int, Path, list[int]]]:
    """Yield the version and folder of each cgroup, with the numbers in that version's `files`."""
    for version, folder in _cgroup_folders(root, controller):
        with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
            text = " ".join((folder / name).read_text() for name in files[version])
            yield version, folder, [int(word) for word in text.split()]


def _cgroup_folders(root: Path, controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and folder of this process's cgroup, and of each cgroup above it.

    Args:
        root: The root of the file system.
        controller: Such as "memory" or "cpu". Version 1 has a hierarchy for each controller.
    """
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if os.access(listing, os.R_OK) else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        version, mount = (1, controller) if controllers else (2, "")
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            yield version, root / "sys/fs/cgroup" / mount / level
