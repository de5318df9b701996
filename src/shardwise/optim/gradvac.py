"""Gradient Vaccine (Wang et al., 2021), which keeps two gradients as aligned as they have been."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwise.optim.checks import require_finite, require_number
from shardwise.optim.passes import Array
from shardwise.optim.registry import wrapper_traits
from shardwise.optim.wrapper import SeveralLossesWrapper
from shardwise.storage.policy import Storage

_TARGET = "gradvac_target"


class GradVac(SeveralLossesWrapper):
    """Steps with the sum of two losses' gradients, each first turned towards the other.

    If their cosine is below a target, each gets enough of the other to reach it. The target is a
    moving average of their cosines, over all parameters and ranks. Checkpoints hold it.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closures run.
        S_T: The first target, above -1 and below 1.
        beta: The weight of each step's cosine in the target. With 0 the target stays `S_T`.
        storage: Where the first loss's gradient is stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.GradVac(sw.AdamW(model.parameters()), model=model)
        >>> def closure(target):
        ...     loss = (model(batch) - target).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> old, new = optimizer.step([lambda: closure(0.0), lambda: closure(1.0)])
    """

    traits = wrapper_traits("S_T", "beta")
    most_losses = 2

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        S_T: float = 0.0,
        beta: float = 0.01,
        storage: Storage | None = None,
    ) -> None:
        self.S_T = S_T
        self.beta = beta
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_finite("S_T", self.S_T)
        if not -1 < self.S_T < 1:
            raise ValueError(f"S_T must be a cosine, above -1 and below 1, not {self.S_T!r}")
        require_number("beta", self.beta, at_most=1)

    def _first_progress(self) -> dict[str, Any]:
        return {_TARGET: float(self.S_T)}

    def _weigh(self, gram: Array) -> Array:
        norms, factors = np.sqrt(gram.diagonal()), np.ones(len(gram))
        if len(gram) < 2 or not norms.all():
            return factors
        cosine = min(max(float(gram[0, 1] / norms.prod()), -1.0), 1.0)
        target, beta = self._progress[_TARGET], float(self.beta)
        # Backends add in different orders, which rounding to fp32 hides.
        self._progress[_TARGET] = float(np.float32((1 - beta) * target + beta * cosine))
        # No amount of the other gradient reaches a cosine of 1.
        if cosine < target < 1:
            turn = target * math.sqrt((1 - cosine**2) / (1 - target**2)) - cosine
            factors += turn * norms[::-1] / norms
        return factors
