"""What the user asked for, as the suites see it."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Options:
    size: str
    rows: tuple[str, ...] = ("*",)
    steps: int = 10
    time_limit: int = 300
    verbose: bool = False
    gpu_memory: int | None = None

    def select(self, names: Iterable[str]) -> list[str]:
        """The names that match a pattern in `rows`, in their own order."""
        return [name for name in names if any(fnmatchcase(name, row) for row in self.rows)]
