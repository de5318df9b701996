"""Remembering that an update stopped halfway."""

import copy
import traceback
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch

_watching: WeakValueDictionary[int, "Failure"] = WeakValueDictionary()  # by parameter `id`


def excuse_failures(param_ids: Iterable[int]) -> None:
    """A newer optimizer takes these parameters over, and an older failure no longer stops them."""
    for failure in {_watching.get(key) for key in param_ids}:
        if failure and failure.error:
            failure.stops_model = False


class Failure:
    """The first error of any lane. Later work is skipped, and every call raises it."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self.reported = False
        self.stops_model = True

    def watch(self, param_ids: Iterable[int]) -> None:
        _watching.update(dict.fromkeys(param_ids, self))

    def record(self, error: BaseException) -> None:
        if self.error is None:
            self.error = _without_frames(error)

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

    def check_model(self, *_: Any) -> None:
        """Before the weights are used."""
        if self.stops_model:
            self.check()

    def clear(self) -> None:
        self.error, self.reported, self.stops_model = None, False, True


def _without_frames(error: BaseException) -> BaseException:
    """Its frames would keep the optimizer, with its memory and files, until the process ends."""
    try:
        detached = copy.copy(error)
    except Exception:  # a class whose constructor does not take its own `args`
        detached = RuntimeError(f"{type(error).__name__}: {error}")
    detached.__notes__ = ["".join(traceback.format_exception(error))]
    return detached
