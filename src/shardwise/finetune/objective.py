"""Training objectives: what `finetune` computes from a micro-batch, and minimizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from shardwise.finetune.data.batches import Batch
from shardwise.finetune.transfers import to_device


class LossAndMetrics(NamedTuple):
    """Scalar tensors on the training device. The metrics are logged, but not trained on."""

    loss: Tensor
    metrics: Mapping[str, Tensor]


class Objective(Protocol):
    """A loss that is a mean over a batch's items, such as its target tokens.

    It returns sums, which the training loop divides by the whole batch's count. The mean thus does
    not depend on how the batch is split into ranks and micro-batches.
    """

    def count(self, batch: Batch) -> int:
        """Return how many items of `batch` the loss is averaged over, without using the GPU."""

    def __call__(self, batch: Batch) -> LossAndMetrics:
        """Run the model on a micro-batch, and return the loss and metrics summed over its items."""


@dataclass(frozen=True)
class CrossEntropy:
    """The next-token cross-entropy, averaged over target tokens. The model needs `tile_loss`."""

    model: nn.Module
    device: torch.device

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def __call__(self, batch: Batch) -> LossAndMetrics:
        tensors = {"input_ids": batch.inputs, "shift_labels": batch.targets}
        if batch.is_packed:  # Given positions and no mask, transformers isolates packed examples.
            tensors["position_ids"] = batch.positions
        inputs = {name: to_device(tensor, self.device) for name, tensor in tensors.items()}
        output = self.model(**inputs, use_cache=False, return_log_probs=True)
        return LossAndMetrics(-output.log_probs.sum(), {})
