"""CAGrad (Liu et al., 2021), which stays near the mean gradient and helps the worst-off loss."""

import numpy as np
import torch
from torch import nn

from shardwise.optim.checks import require_number
from shardwise.optim.passes import Array
from shardwise.optim.registry import wrapper_traits
from shardwise.optim.wrapper import SeveralLossesWrapper
from shardwise.storage.policy import Storage

# Where the gradients cancel, the best mix has no length and so no direction. This much of the
# shortest gradient's squared length is added to the mix's, which picks one that fp32 can compute.
_SMOOTHING = 1e-7
_BARRIERS = 10.0 ** -np.arange(0, 13, 2)
_MOST_NEWTON_STEPS = 50


class CAGrad(SeveralLossesWrapper):
    """Steps with the direction near the losses' mean gradient that is best for the worst-off loss.

    It is the mean, plus a convex mix of the gradients that is scaled to `calpha` times the mean's
    length. Inner products are over all parameters and ranks.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closures run.
        calpha: How far from the mean the direction may be. With 0 it is the mean.
        rescale: Divide the direction by 1 (with 0), by 1 + calpha^2 (1) or by 1 + calpha (2).
        storage: Where the gradients of all losses but the last are stored.
            The default is the tier of a shardwise base optimizer, and otherwise the device.

    Example:
        >>> optimizer = sw.CAGrad(sw.AdamW(model.parameters()), model=model, calpha=0.4)
        >>> def closure(target):
        ...     loss = (model(batch) - target).square().mean()
        ...     loss.backward()
        ...     return loss
        >>> old, new = optimizer.step([lambda: closure(0.0), lambda: closure(1.0)])
    """

    traits = wrapper_traits("calpha", "rescale")

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        *,
        model: nn.Module,
        calpha: float = 0.1,
        rescale: int = 0,
        storage: Storage | None = None,
    ) -> None:
        self.calpha = calpha
        self.rescale = rescale
        super().__init__(base_optimizer, model=model, storage=storage)

    def _check_options(self) -> None:
        require_number("calpha", self.calpha)
        if type(self.rescale) is not int or self.rescale not in (0, 1, 2):
            raise ValueError(f"rescale must be 0, 1 or 2, not {self.rescale!r}")

    def _weigh(self, gram: Array) -> Array:
        calpha, factors = float(self.calpha), np.full(len(gram), 1 / len(gram))
        if calpha and gram.mean() > 0:
            factors += _towards_worst_off(gram / gram.mean(), calpha)
        factors /= (1, 1 + calpha**2, 1 + calpha)[self.rescale]
        return factors


def _towards_worst_off(gram: Array, radius: float) -> Array:
    """The factors of what to add to the mean gradient, whose length is 1.

    The mix w minimizes w.mean + radius |w| over the simplex. That is convex, so Newton's method
    finds it, under a logarithmic barrier that fades.
    """
    count, shortest = len(gram), gram.diagonal()[gram.diagonal() > 0].min()
    along_mean, scale = gram.mean(axis=1), np.sqrt(shortest)

    def length(mix: Array) -> float:
        return float(np.sqrt(max(mix @ gram @ mix, 0.0) + _SMOOTHING * shortest))

    def slope(mix: Array, barrier: float) -> Array:
        slopes: Array = along_mean + radius * (gram @ mix) / length(mix) - barrier / mix
        return slopes

    mix = np.full(count, 1 / count)
    for barrier in scale * _BARRIERS:
        for _ in range(_MOST_NEWTON_STEPS):
            unit = gram @ mix / length(mix)
            curvature = radius * (gram - np.outer(unit, unit)) / length(mix)
            # In units of each weight's own size, and with a multiplier that keeps their sum.
            system = np.zeros((count + 1, count + 1))
            system[:-1, :-1] = curvature * np.outer(mix, mix) + barrier * np.eye(count)
            system[-1, :-1] = system[:-1, -1] = mix
            slopes = slope(mix, barrier)
            level = mix @ slopes  # A constant changes nothing on the simplex, but loses digits.
            relative = np.linalg.lstsq(system, np.append((level - slopes) * mix, 0.0))[0][:-1]
            step = relative * mix
            if (level - slopes) @ step < 1e-6 * barrier:
                break
            step /= max(1.0, -relative.min() / 0.99)
            for _ in range(_MOST_NEWTON_STEPS):
                if (slope(mix + step, barrier) - level) @ step <= 0:
                    break
                step /= 2
            mix = mix + step
    mix *= radius / length(mix)
    return mix
