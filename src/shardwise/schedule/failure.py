"""Remembering that an update stopped halfway."""

from collections.abc import Callable
from typing import Any

import torch


class Failure:
    """The first error of any lane. Later work is skipped, and every call raises it."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.reported = False

    def record(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error

    def attempt(self, work: Callable[..., object], *arguments: Any) -> None:
        if self.error is None:
            try:
                with torch.no_grad():
                    work(*arguments)
            except BaseException as error:
                self.record(error)

    def check(self) -> None:
        if self.error is not None:
            self.reported = True
            raise RuntimeError(
                f"an optimizer update failed ({type(self.error).__name__}: {self.error}), so "
                "weights and state may be half updated; load a checkpoint to go on"
            ) from self.error

    def clear(self) -> None:
        self.error, self.reported = None, False
