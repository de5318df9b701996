"""Lion (Chen et al., 2023: arXiv 2302.06675)."""

from collections.abc import Mapping
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.checks import require_betas, require_number
from shardwise.schedule.rule import Options, Rule, State


class LionRule(Rule):
    state: Mapping[str, State] = {"exp_avg": State(torch.float32, codes=torch.int8)}
    needs_step = False

    def check(self, options: Options) -> None:
        for name in ("lr", "weight_decay"):
            require_number(name, options[name])
        require_betas(options["betas"])

    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Options, step: int
    ) -> None:
        beta1, beta2 = group["betas"]
        direction = state["exp_avg"].lerp(grad, 1 - beta1).sign_()
        param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
        state["exp_avg"].lerp_(grad, 1 - beta2)


class Lion(Optimizer):
    """Lion, which moves every weight by the learning rate and keeps one moment.

    For a gradient g (clipped, if asked) and the master weight w::

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate. Its authors advise a third to a tenth of AdamW's.
        betas: The weights of the average in the direction, and in the next average.
        weight_decay: The decoupled weight decay.
        **common: The keywords of `Optimizer`, such as `storage`, `max_grad_norm` and `overlap`.

    Example:
        >>> optimizer = sw.Lion(model.parameters(), lr=3e-6, storage=sw.Storage("cpu"))
        >>> model(batch).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **common: Unpack[CommonKeywords],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, LionRule(), defaults, **common)
