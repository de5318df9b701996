"""AdamW (Loshchilov and Hutter, 2019: arXiv 1711.05101)."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise import kernels
from shardwise.kernels import AdamWBatch, AdamWCoefficients, CompactAdamWBatch
from shardwise.kernels.codes import noise_seed
from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.checks import require_number
from shardwise.schedule.rule import Chunk, Options, Rule, coded_names


class AdamWRule(Rule):
    state: Mapping[str, torch.dtype] = {"exp_avg": torch.float32, "exp_avg_sq": torch.float32}
    codes = MappingProxyType({"exp_avg": torch.int8, "exp_avg_sq": torch.uint8})
    torch_options = MappingProxyType(
        dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False)
        | {"foreach": None, "fused": None, "decoupled_weight_decay": True}
    )

    def check(self, options: Options) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, options[name])
        betas = options["betas"]
        if not (isinstance(betas, tuple | list) and len(betas) == 2):
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        for index, beta in enumerate(betas):
            require_number(f"betas[{index}]", beta, below=1)
        # These come with groups that were written for torch's Adam and AdamW.
        for name in ("amsgrad", "maximize"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by shardwise.AdamW")
        if options["weight_decay"] and not options.get("decoupled_weight_decay", True):
            raise ValueError("decoupled_weight_decay=False (Adam's L2 penalty) is not AdamW")

    def apply(self, chunk: Chunk) -> None:
        distinct = {id(update): update for update in chunk.updates}
        coefficients = {
            key: AdamWCoefficients.at_step(u.step, grad_scale=chunk.grad_scale, **u.options)
            for key, u in distinct.items()
        }
        tensors = chunk.weights, chunk.extensions, chunk.grads
        each = [coefficients[id(update)] for update in chunk.updates]
        guards = [update.guard for update in chunk.updates]
        if "exp_avg" in chunk.state:
            moments = chunk.state["exp_avg"], chunk.state["exp_avg_sq"]
            kernels.backend_for(chunk.weights[0].device).adamw(
                AdamWBatch(*tensors, *moments, each, guards)
            )
        else:
            first, second = (
                (chunk.state[codes], chunk.state[scales])
                for codes, scales in map(coded_names, self.codes)
            )
            seeds = list(map(noise_seed, (u.step for u in chunk.updates), chunk.origins))
            kernels.backend_for(chunk.weights[0].device).compact_adamw(
                CompactAdamWBatch(*tensors, *first, *second, seeds, each, guards)
            )


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with fp32 state and master weights whatever the parameters' type.

    At step t, for a gradient g (clipped, if asked) and the master weight w::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay) - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    `Optimizer` describes the keywords that choose where the state lives and when updates run.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **common: Unpack[CommonKeywords],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, AdamWRule(), defaults, **common)
