"""Refuses torch's clipping of gradients that still carry the loss scale.

It would clip the true gradients to the limit divided by the scale, which rounds them to zero.
"""

import math
from collections.abc import Iterator
from types import FrameType

from torch import Tensor

from shardwise.parallel.internals import clipping_limit
from shardwise.parallel.param_guards import guard_gradient, release_gradient
from shardwise.schedule.settings import Groups


def guard_scaled_gradients(groups: Groups) -> None:
    for param in _first_of_each(groups):
        guard_gradient(param, _refuse_clipping)


def release_scaled_gradients(groups: Groups) -> None:
    for param in _first_of_each(groups):
        release_gradient(param)


def _first_of_each(groups: Groups) -> Iterator[Tensor]:
    """One parameter of a group is enough, as clipping reads the `.grad` of them all."""
    for group in groups:
        trained = (param for param in group["params"] if param.requires_grad)
        if (first := next(trained, None)) is not None:
            yield first


def _refuse_clipping(reader: FrameType | None) -> None:
    if reader and clipping_limit(reader) < math.inf:
        raise RuntimeError(
            "the gradients are multiplied by the loss scale, so torch would clip them far too "
            "much: give the optimizer max_grad_norm instead"
        )
