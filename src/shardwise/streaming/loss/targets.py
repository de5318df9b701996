"""Find the tokens that have a target, without making a GPU finish its queued work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwise.kernels.streams import AsyncScalar


class TargetFinder:
    """Finds the targets of one call of a model. Build it before the model's first layer runs.

    The count of targets sets the shapes of the head's products, so the host must know it. Read at
    the head, it would arrive only after all the layers. So it is taken early, from the labels.

    Args:
        labels: Tensors of which one has at least as many targets as the loss will have. With none,
            `find` waits for the exact count.
        ignore_index: The label of a token with no target.
    """

    def __init__(self, labels: Sequence[Tensor], ignore_index: int) -> None:
        self._ignore_index = ignore_index
        self._counts = [
            AsyncScalar((each != ignore_index).sum()) for each in labels if _has_values(each)
        ]

    def find(self, has_target: Tensor, ignore_index: int) -> Tensor:
        """Return the indices at which `has_target` is true, perhaps followed by a few others."""
        if not _has_values(has_target):
            count = len(has_target)
        elif has_target.is_cpu or not self._counts or ignore_index != self._ignore_index:
            count = int(has_target.sum())
        else:
            count = int(max(map(float, self._counts)))
        return (~has_target).to(torch.uint8).argsort(stable=True)[:count]


def _has_values(tensor: Tensor) -> bool:
    """Whether `tensor` is neither on the meta device nor fake."""
    return tensor.untyped_storage().device.type != "meta"
