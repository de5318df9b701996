"""Training objectives: what `finetune` computes from a micro-batch, and minimizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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

    @property
    def uses_dropout(self) -> bool:
        """Whether the model is trained in training mode, rather than in evaluation mode."""

    def count(self, batch: Batch) -> int:
        """Return how many items of `batch` the loss is averaged over, without using the GPU."""

    def __call__(self, batch: Batch, log_probs: Tensor) -> LossAndMetrics:
        """Return the loss and metrics summed over a micro-batch, from its targets' `log_probs`."""


class CrossEntropy:
    """The next-token cross-entropy, averaged over target tokens."""

    uses_dropout = True

    def count(self, batch: Batch) -> int:
        return batch.target_count

    def __call__(self, batch: Batch, log_probs: Tensor) -> LossAndMetrics:
        return LossAndMetrics(-log_probs.sum(), {})


@dataclass(frozen=True)
class DPO:
    """Direct preference optimization, averaged over pairs of rows: chosen, then rejected."""

    beta: float
    uses_dropout = False  # Its noise would count as a difference from the reference.

    def count(self, batch: Batch) -> int:
        return len(batch.lengths) // 2

    def __call__(self, batch: Batch, log_probs: Tensor) -> LossAndMetrics:
        reference = to_device(torch.tensor(batch.reference_log_probs), log_probs.device)
        chosen, rejected = (self.beta * (log_probs.sum(1) - reference)).view(-1, 2).unbind(1)
        margin = chosen - rejected
        values = {
            "loss": -nn.functional.logsigmoid(margin),
            "margin": margin,
            "accuracy": (margin.sign() + 1) / 2,  # A tie, as before training, counts as half.
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        sums = {name: value.sum() * (not batch.is_dummy) for name, value in values.items()}
        return LossAndMetrics(sums.pop("loss"), sums)


def run_model(model: nn.Module, batch: Batch, device: torch.device, **keywords: Any) -> Any:
    """Return the `LogProbsOutput` of a model that has `tile_loss`, for the batch's targets."""
    tensors = {"input_ids": batch.inputs, "shift_labels": batch.targets}
    if batch.is_packed:  # Given positions and no mask, transformers isolates packed examples.
        tensors["position_ids"] = batch.positions
    inputs = {name: to_device(tensor, device) for name, tensor in tensors.items()}
    return model(**inputs, **keywords, use_cache=False, return_log_probs=True)
