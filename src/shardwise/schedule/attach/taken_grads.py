"""Notices outside code that clears or clips gradients which the optimizer has already taken."""

import math
import warnings
from collections.abc import Iterable
from functools import partial
from types import FrameType
from weakref import ref

from shardwise.parallel.internals import clipping_limit
from shardwise.parallel.param_guards import guard_gradient, release_gradient
from shardwise.schedule.settings import Settings
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step.collect import GradCollector


class TakenGradients:
    """The parameters whose `.grad` is None because backward handed it to the optimizer.

    `model.zero_grad()` and `clip_grad_norm_` both skip such a parameter, so they are recognised as
    they read its `.grad`. The first then clears the offloaded sum, and the second raises.
    """

    def __init__(self, settings: Settings, collector: GradCollector) -> None:
        self._settings = settings
        self._collector = ref(collector)  # which leads back to the optimizer
        self._states: set[ParamState] = set()
        self._has_warned = False

    def add(self, states: Iterable[ParamState]) -> None:
        for state in states:
            self._states.add(state)
            guard_gradient(state.param, partial(self._on_access, state))

    def clear(self) -> None:
        while self._states:
            release_gradient(self._states.pop().param)

    def _on_access(self, state: ParamState, reader: FrameType | None) -> None:
        if reader is None or reader.f_code.co_name == "zero_grad":
            self._states.discard(state)
            release_gradient(state.param)
            if collector := self._collector():
                collector.discard([state])
        # A limit that is no tighter than the optimizer's own changes nothing.
        elif clipping_limit(reader) < (self._settings.max_grad_norm or math.inf):
            remedy = (
                "it cannot clip at all, so use overlap='forward'"
                if self._settings.overlap == "backward"
                else "give the optimizer max_grad_norm instead"
            )
            raise RuntimeError(
                f"clipping finds no gradients, because {self._settings.mode} has taken them; "
                f"{remedy}, or turn off the clipping (max_grad_norm=0 in Trainer's arguments)"
            )
        elif self._settings.max_grad_norm is None and not self._has_warned and _is_users(reader):
            # Clipping of only the parameters that have a gradient cannot be told from logging.
            self._has_warned = True
            warnings.warn(
                f".grad is None because {self._settings.mode} has taken the gradient, so code that "
                "measures or clips gradients finds none; use the optimizer's max_grad_norm and "
                "grad_norm",
                RuntimeWarning,
                stacklevel=4,
            )


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "shardwise")
