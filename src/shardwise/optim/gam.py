"""GAM (Zhang et al., 2023), which seeks minima around which the gradient stays small."""

import torch
from torch import nn

from shardwise.optim.checks import require_finite, require_number
from shardwise.optim.passes import Closure, Gradient, Passes
from shardwise.optim.registry import SAM_VARIANTS
from shardwise.optim.wrapper import OneLossWrapper
from shardwise.storage.policy import Storage


class GAM(OneLossWrapper):
    """Gradient-norm-aware minimization, in its form with four passes and no Hessian.

    They are g0 at the weights w, g1 at w + rho unit(g0), g2 at u = w + norm_rho unit(g1 - g0), and
    g3 at u + rho unit(g2). With a = grad_beta_1 g1 + grad_beta_3 g3 and b = g0 + |grad_beta_2| g2,
    it steps with a, less `grad_gamma` times the part of b that is orthogonal to a.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closure runs.
        rho: The length of the moves along g0 and g2.
        norm_rho: The length of the move along g1 - g0.
        grad_beta_1: The weight of g1.
        grad_beta_2: The weight of g2. Its sign is ignored.
        grad_beta_3: The weight of g3.
        grad_gamma: The weight of the orthogonal part.
        storage: Where the unperturbed weights and three gradients are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.GAM(sw.AdamW(model.parameters()), model=model, rho=0.1)
        >>> def closure():
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
    """

    traits = SAM_VARIANTS["gam"].traits
    kept_gradients = 3

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        rho: float = 0.1,
        norm_rho: float = 0.02,
        grad_beta_1: float = 1.0,
        grad_beta_2: float = -1.0,
        grad_beta_3: float = 1.0,
        grad_gamma: float = 0.3,
        storage: Storage | None = None,
    ) -> None:
        self.rho = rho
        self.norm_rho = norm_rho
        self.grad_beta_1 = grad_beta_1
        self.grad_beta_2 = grad_beta_2
        self.grad_beta_3 = grad_beta_3
        self.grad_gamma = grad_gamma
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        for name in ("rho", "norm_rho", "grad_gamma"):
            require_number(name, getattr(self, name))
        for name in ("grad_beta_1", "grad_beta_2", "grad_beta_3"):
            require_finite(name, getattr(self, name))

    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        g0 = passes.gradient(closure, keep=0)
        passes.ascend(g0, self.rho)
        g1 = passes.gradient(closure, keep=1, again=True)
        passes.ascend(g1 - g0, self.norm_rho)
        g2 = passes.gradient(closure, keep=2, again=True)
        passes.ascend(g2, self.rho, further=True)
        g3 = passes.gradient(closure, again=True)
        a = float(self.grad_beta_1) * g1 + float(self.grad_beta_3) * g3
        b = g0 + abs(float(self.grad_beta_2)) * g2
        return a - float(self.grad_gamma) * b.orthogonal_to(a)
