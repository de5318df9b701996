"""C-Flat (Bian et al., 2024), which seeks minima where both the loss and its slope stay low."""

import torch
from torch import nn

from shardwise.optim.checks import require_number
from shardwise.optim.passes import Closure, Gradient, Passes
from shardwise.optim.registry import SAM_VARIANTS
from shardwise.optim.wrapper import OneLossWrapper
from shardwise.storage.policy import Storage


class CFlat(OneLossWrapper):
    """SAM's gradient, plus `lamb` times an estimate of how the gradient's norm grows nearby.

    A step makes four passes: g0 at the weights w, g1 at w + rho unit(g0), g2 at
    u = w + rho unit(g1 - g0), and g3 at u + rho unit(g2). It steps with g1 + lamb (g3 - g2).

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closure runs.
        rho: The length of each move.
        lamb: The weight of g3 - g2. With 0 this is SAM.
        storage: Where the unperturbed weights and two gradients are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.CFlat(sw.AdamW(model.parameters()), model=model, rho=0.1, lamb=0.2)
        >>> def closure():
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
    """

    traits = SAM_VARIANTS["cflat"].traits
    kept_gradients = 2

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        rho: float = 0.1,
        lamb: float = 0.2,
        storage: Storage | None = None,
    ) -> None:
        self.rho = rho
        self.lamb = lamb
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_number("rho", self.rho)
        require_number("lamb", self.lamb)

    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        g0 = passes.gradient(closure, keep=0)
        passes.ascend(g0, self.rho)
        g1 = passes.gradient(closure, keep=1, again=True)
        passes.ascend(g1 - g0, self.rho)
        g2 = passes.gradient(closure, keep=0, again=True)
        passes.ascend(g2, self.rho, further=True)
        g3 = passes.gradient(closure, again=True)
        return g1 + float(self.lamb) * (g3 - g2)
