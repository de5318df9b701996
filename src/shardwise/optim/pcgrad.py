"""PCGrad (Yu et al., 2020), which removes the parts of gradients that oppose each other."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwise.optim.checks import require_count
from shardwise.optim.passes import Array
from shardwise.optim.registry import wrapper_traits
from shardwise.optim.wrapper import SeveralLossesWrapper
from shardwise.storage.policy import Storage

_STEPS = "pcgrad_steps"


class PCGrad(SeveralLossesWrapper):
    """Steps with the sum of the losses' gradients, each less its projections on those it opposes.

    Each meets the others in a random order, which depends only on `seed` and the count of steps.
    Inner products are over all parameters and ranks. Checkpoints hold the count.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closures run.
        seed: Of that order. It must be the same on every rank.
        storage: Where the gradients of all losses but the last are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.PCGrad(sw.AdamW(model.parameters()), model=model)
        >>> def closure(target):
        ...     loss = (model(batch) - target).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> old, new = optimizer.step([lambda: closure(0.0), lambda: closure(1.0)])
    """

    traits = wrapper_traits("seed")

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        seed: int = 0,
        storage: Storage | None = None,
    ) -> None:
        self.seed = seed
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_count("seed", self.seed, least=0)

    def _first_progress(self) -> dict[str, Any]:
        return {_STEPS: 0}

    def _weigh(self, gram: Array) -> Array:
        draw = random.Random(f"{self.seed} {self._progress[_STEPS]}")
        self._progress[_STEPS] += 1
        projected = np.eye(len(gram))  # each row is a gradient, in terms of the original ones
        for own, row in enumerate(projected):
            others = [other for other in range(len(gram)) if other != own]
            draw.shuffle(others)
            for other in others:
                if (product := row @ gram[other]) < 0:
                    row[other] -= product / gram[other, other]
        factors: Array = projected.sum(axis=0)
        return factors
