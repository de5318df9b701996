"""GSAM (Zhuang et al., 2022), which also narrows the gap between SAM's two losses."""

import torch
from torch import nn

from shardwise.optim.checks import require_number
from shardwise.optim.passes import Closure, Gradient, Passes
from shardwise.optim.registry import SAM_VARIANTS
from shardwise.optim.wrapper import OneLossWrapper
from shardwise.storage.policy import Storage


class GSAM(OneLossWrapper):
    """SAM's gradient, less `alpha` times the part of the plain gradient that is orthogonal to it.

    Norms and inner products are over all parameters and ranks. Options may change between steps.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closure runs.
        rho: The distance of the perturbed weights from the present ones.
        alpha: The weight of the orthogonal part. With 0 this is SAM.
        storage: Where the unperturbed weights and the plain gradient are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.GSAM(sw.AdamW(model.parameters()), model=model, rho=0.1, alpha=0.2)
        >>> def closure():
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
    """

    traits = SAM_VARIANTS["gsam"].traits
    kept_gradients = 1

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        rho: float = 0.1,
        alpha: float = 0.2,
        storage: Storage | None = None,
    ) -> None:
        self.rho = rho
        self.alpha = alpha
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_number("rho", self.rho)
        require_number("alpha", self.alpha)

    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        plain = passes.gradient(closure, keep=0)
        passes.ascend(plain, self.rho)
        perturbed = passes.gradient(closure, again=True)
        return perturbed - float(self.alpha) * plain.orthogonal_to(perturbed)
