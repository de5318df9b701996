"""Gradient accumulation: run one rank's share of a batch, in calls of the model."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.finetune.data.batches import Batch, Limits
from shardwise.finetune.objective import LossAndMetrics, Objective, run_model
from shardwise.finetune.router_loss import RouterLoss
from shardwise.optim.base import Optimizer
from shardwise.parallel.ranks import rank

_ROUTER_METRIC = "router_aux_loss"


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
    router_loss: RouterLoss | None = None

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
        router, routed = self.router_loss, self._count_routed(step, parts[1:])
        for number, part in enumerate(parts, start=1):
            with nullcontext() if number == len(parts) else self._accumulating():
                output = self._forward(step, part)
                sums = self.objective(part, output.log_probs)
                # DDP and FSDP average gradients over the ranks, which the last factor undoes.
                loss = sums.loss / count * self.world_size
                if router:
                    if number == 1:
                        routed = self._sum(routed + router.count(output.router_logits, part))
                    share = router(output.router_logits, part, routed) * self.world_size
                    loss = loss + router.weight * share
                    metrics[_ROUTER_METRIC] = metrics.get(_ROUTER_METRIC, 0) + share.detach()
                del output  # It holds the graph of the model's own balancing loss.
                if torch.is_grad_enabled():
                    if not loss.requires_grad:
                        raise ValueError(
                            "--freeze and --train-only leave only parameters that this model "
                            "does not use on text, so there is nothing to train"
                        )
                    self.optimizer.scale_loss(loss).backward()
                    loss = loss.detach()
            losses.append(loss)
            for name, value in sums.metrics.items():
                metrics[name] = metrics.get(name, 0) + value.detach() / count * self.world_size
        return LossAndMetrics(sum(losses[1:], losses[0]), metrics)

    def _forward(self, step: int, part: Batch) -> Any:
        torch.manual_seed(dropout_seed(self.seed, step, part.rows[0]))
        keywords = {"output_router_logits": True} if self.router_loss else {}
        return run_model(self.model, part, self.device, **keywords)

    @torch.no_grad()
    def _count_routed(self, step: int, parts: list[Batch]) -> Any:
        """Count each expert's tokens in later calls, which the first call's backward needs."""
        if not (router := self.router_loss):
            return 0
        return sum(router.count(self._forward(step, part).router_logits, part) for part in parts)

    def _sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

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
