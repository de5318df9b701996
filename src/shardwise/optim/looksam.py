"""LookSAM (Liu et al., 2022), which makes SAM's second pass only now and then."""

import math
from typing import Any

import torch
from torch import nn

from shardwise.optim.checks import require_count, require_number
from shardwise.optim.passes import Closure, Gradient, Passes
from shardwise.optim.registry import SAM_VARIANTS
from shardwise.optim.wrapper import OneLossWrapper
from shardwise.optim.wrapper_state import PREFIX
from shardwise.storage.policy import Storage

_DIRECTION, _STEPS = f"{PREFIX}direction", "looksam_steps"


class LookSAM(OneLossWrapper):
    """SAM at every k-th step. The steps between make one pass, and reuse what SAM added.

    That is v, the part of SAM's gradient that is orthogonal to the plain one, g. They step with
    g + alpha |g| v / |v|. Checkpoints hold v and the count of steps.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closure runs.
        rho: The distance of the perturbed weights from the present ones.
        k: The steps from one of SAM's to the next. The first step is one of them.
        alpha: The length of what is added to g, relative to g's own.
        storage: Where the unperturbed weights, g and v are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.LookSAM(sw.AdamW(model.parameters()), model=model, rho=0.1, k=5)
        >>> def closure():
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
    """

    traits = SAM_VARIANTS["looksam"].traits
    kept_gradients, lasting_vectors = 1, (_DIRECTION,)

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        rho: float = 0.1,
        k: int = 5,
        alpha: float = 0.7,
        storage: Storage | None = None,
    ) -> None:
        self.rho = rho
        self.k = k
        self.alpha = alpha
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_number("rho", self.rho)
        require_count("k", self.k, least=1)
        require_number("alpha", self.alpha)

    def _first_progress(self) -> dict[str, Any]:
        return {_STEPS: 0}

    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        is_due = self._progress[_STEPS] % self.k == 0
        self._progress[_STEPS] += 1
        plain, direction = passes.gradient(closure, keep=0), passes.recall(_DIRECTION)
        # There is none after loading the base optimizer's own checkpoint, or if it overflowed fp16.
        if not is_due and 0 < (length := direction.norm()) < math.inf:
            return plain + float(self.alpha) * plain.norm() / length * direction
        passes.ascend(plain, self.rho)
        perturbed = passes.gradient(closure, again=True)
        passes.remember(_DIRECTION, perturbed.orthogonal_to(plain))
        return perturbed
