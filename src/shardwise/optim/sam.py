"""SAM (Foret et al., 2021: arXiv 2010.01412) and adaptive SAM (Kwon et al., 2021: 2102.11600)."""

import torch
from torch import nn

from shardwise.optim.checks import require_flag, require_number
from shardwise.optim.passes import Closure, Gradient, Passes
from shardwise.optim.registry import OPTIMIZERS
from shardwise.optim.wrapper import OneLossWrapper
from shardwise.storage.policy import Storage


class SAM(OneLossWrapper):
    """Steps `base_optimizer` with the gradient at the worst nearby weights, w + rho g / |g|.

    The norm is over all parameters and ranks. `param_groups`, `state`, the state dict and any other
    member are the base optimizer's: SAM has nothing to save.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closure runs.
        rho: The distance of those weights from the present ones. It may be changed between steps.
        adaptive: Measure each weight's part of that distance relative to the weight's size.
        storage: Where the unperturbed weights are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.SAM(sw.AdamW(model.parameters()), model=model, rho=0.05)
        >>> def closure():
        ...     loss = model(batch).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> loss = optimizer.step(closure)
    """

    traits = OPTIMIZERS["sam"].traits

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        rho: float = 0.05,
        adaptive: bool = False,
        storage: Storage | None = None,
    ) -> None:
        self.rho = rho
        self.adaptive = adaptive
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_number("rho", self.rho)
        require_flag("adaptive", self.adaptive)

    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        passes.ascend(passes.gradient(closure), self.rho, adaptive=self.adaptive)
        return passes.gradient(closure, again=True)
