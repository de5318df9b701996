"""Gradient accumulation: run one rank's share of a batch, in calls of the model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.finetune.data.batches import Batch, Limits
from shardwise.finetune.objective import LossAndMetrics, Objective, run_model
from shardwise.optim.base import Optimizer
from shardwise.parallel.ranks import rank


@dataclass(frozen=True)
class ForwardBatchRunner:
    """Splits a batch into calls of the model, seeds each one, and accumulates their gradients."""

    model: nn.Module
    optimizer: Optimizer
    objective: Objective
    limits: Limits
    device: torch.device
    world_size: int
    seed: int

    def split(self, batch: Batch) -> list[Batch]:
        """Return this rank's parts of `batch`, in the order in which they run."""
        return batch.split(self.limits, rank(), self.world_size)

    def run(self, step: int, batch: Batch) -> LossAndMetrics:
        """Run forward on each of this rank's parts of `batch`, and backward if grad mode is on.

        Calling it again with the same step repeats the dropout masks, as SAM and ZeroFlow need.

        Returns:
            This rank's loss and metrics, scaled so that their mean over the ranks is the batch's.
        """
        parts, count = self.split(batch), max(self.objective.count(batch), 1)
        losses: list[Tensor] = []
        metrics: dict[str, Tensor] = {}
        for number, part in enumerate(parts, start=1):
            torch.manual_seed(dropout_seed(self.seed, step, part.rows[0]))
            with nullcontext() if number == len(parts) else self._accumulating():
                sums = self.objective(part, run_model(self.model, part, self.device).log_probs)
                # DDP and FSDP average gradients over the ranks, which the last factor undoes.
                loss = sums.loss / count * self.world_size
                if torch.is_grad_enabled():
                    loss.backward()
                    loss = loss.detach()
            losses.append(loss)
            for name, value in sums.metrics.items():
                metrics[name] = metrics.get(name, 0) + value.detach() / count * self.world_size
        return LossAndMetrics(sum(losses[1:], losses[0]), metrics)

    @contextmanager
    def _accumulating(self) -> Iterator[None]:
        # FSDP reduces after every call: otherwise each rank would keep full gradients.
        model = self.model
        no_sync = model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()
        with no_sync, self.optimizer.accumulate():
            yield


def dropout_seed(seed: int, step: int, first_row: int) -> int:
    """Return a call's seed, which is the same whichever rank runs it.

    A checkpoint therefore needs no RNG state: the run's seed and the step determine it.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(step, first_row))
    return int(sequence.generate_state(1, np.uint64)[0])
