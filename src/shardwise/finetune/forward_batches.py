"""Gradient accumulation: run one rank's share of a batch, a micro-batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.finetune.data.batches import Batch
from shardwise.finetune.objective import LossAndMetrics, Objective
from shardwise.optim.base import Optimizer
from shardwise.parallel.ranks import rank


@dataclass(frozen=True)
class ForwardBatchRunner:
    """Decides the order of the micro-batches, seeds each one, and accumulates their gradients."""

    model: nn.Module
    optimizer: Optimizer
    objective: Objective
    micro_batch_size: int
    world_size: int
    seed: int

    def split(self, batch: Batch) -> list[Batch]:
        """Return this rank's micro-batches of `batch`, in the order in which they run."""
        return batch.micro_batches(self.micro_batch_size, rank(), self.world_size)

    def run(self, step: int, batch: Batch) -> LossAndMetrics:
        """Run forward on each of this rank's micro-batches, and backward if grad mode is on.

        Calling it again with the same step repeats the dropout masks, as SAM and ZeroFlow need.

        Returns:
            This rank's loss and metrics, scaled so that their mean over the ranks is the batch's.
        """
        micro_batches, count = self.split(batch), max(self.objective.count(batch), 1)
        losses: list[Tensor] = []
        metrics: dict[str, Tensor] = {}
        for micro_batch in micro_batches:
            torch.manual_seed(dropout_seed(self.seed, step, micro_batch.first_row))
            with nullcontext() if micro_batch is micro_batches[-1] else self._accumulating():
                sums = self.objective(micro_batch)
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
        # FSDP reduces after every micro-batch: otherwise each rank would keep full gradients.
        model = self.model
        no_sync = model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext()
        with no_sync, self.optimizer.accumulate():
            yield


def dropout_seed(seed: int, step: int, first_row: int) -> int:
    """Return a micro-batch's seed, which is the same whichever rank runs it.

    A checkpoint therefore needs no RNG state: the run's seed and the step determine it.
    """
    sequence = np.random.SeedSequence(seed, spawn_key=(step, first_row))
    return int(sequence.generate_state(1, np.uint64)[0])
