"""Each module here is a suite, and the command finds it by itself."""

import importlib
import pkgutil
from collections.abc import Collection, Iterator
from typing import Protocol

from benchmarks.options import Options
from benchmarks.report import Table


class Suite(Protocol):
    ROWS: Collection[str]

    def run(self, options: Options) -> Iterator[Table]:
        """Yield tables as they fill; a later one replaces an earlier one of the same name."""


def find_suites() -> dict[str, Suite]:
    return {
        module.name.replace("_", "-"): importlib.import_module(f"{__name__}.{module.name}")
        for module in pkgutil.iter_modules(__path__)
    }
