"""AdamW (Loshchilov and Hutter, 2019: arXiv 1711.05101)."""

from collections.abc import Mapping, Sequence
from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from shardwise import kernels
from shardwise.kernels import AdamWBatch, AdamWCoefficients, CompactAdamWBatch
from shardwise.kernels.codes import coded_names
from shardwise.kernels.noise import noise_seed
from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.checks import require_betas, require_number
from shardwise.optim.registry import TORCH_ADAMW
from shardwise.schedule.rule import Chunk, Needs, Options, ParamInfo, Rule, State, Update

ADAMW_OPTIONS = ("lr", "betas", "eps", "weight_decay")


class AdamWRule(Rule):
    state: Mapping[str, State] = {
        "exp_avg": State(torch.float32, codes=torch.int8),
        "exp_avg_sq": State(torch.float32, codes=torch.uint8),
    }
    torch_options: Options = TORCH_ADAMW

    def check(self, options: Options) -> None:
        for name in ("lr", "eps", "weight_decay"):
            require_number(name, options[name])
        require_betas(options["betas"])
        # These come with groups that were written for torch's Adam and AdamW.
        for name in ("amsgrad", "maximize"):
            if options.get(name):
                raise ValueError(f"{name}=True is not supported by shardwise")
        if not options.get("bias_correction", True):
            raise ValueError("bias_correction=False is not supported by shardwise")
        if options["weight_decay"] and not options.get("decoupled_weight_decay", True):
            raise ValueError("decoupled_weight_decay=False (Adam's L2 penalty) is not AdamW")

    def needs(self, params: Sequence[ParamInfo]) -> Sequence[Needs]:
        return [Needs(self.state, is_fused=True)] * len(params)

    def apply(self, chunk: Chunk) -> None:
        steps = [update.step for update in chunk.updates]
        step_adamw(chunk, chunk.grads, usual_coefficients(chunk), steps)


def usual_coefficients(chunk: Chunk) -> list[AdamWCoefficients]:
    """For each slice, the scalars of a plain AdamW step, computed once for slices that agree."""

    def of(update: Update) -> AdamWCoefficients:
        options = {name: update.options[name] for name in ADAMW_OPTIONS}
        return AdamWCoefficients.at_step(update.step, grad_scale=chunk.grad_scale, **options)

    coefficients = {update: of(update) for update in set(chunk.updates)}
    return [coefficients[update] for update in chunk.updates]


def step_adamw(
    chunk: Chunk,
    grads: Sequence[Tensor],
    coefficients: Sequence[AdamWCoefficients],
    steps: Sequence[int],
) -> None:
    """Update the chunk's masters and moments, of either precision. `steps` seed the rounding."""
    backend, state = kernels.backend_for(chunk.weights[0].device), chunk.state
    tensors = chunk.weights, chunk.master_extras, grads
    guards = [update.grad_sq_norm for update in chunk.updates]
    if "exp_avg" in state:
        moments = state["exp_avg"], state["exp_avg_sq"]
        backend.adamw(AdamWBatch(*tensors, *moments, coefficients, guards))
    else:
        m, v = (
            (state[codes], state[scales]) for codes, scales in map(coded_names, AdamWRule.state)
        )
        seeds = list(map(noise_seed, steps, chunk.origins))
        backend.compact_adamw(CompactAdamWBatch(*tensors, *m, *v, seeds, coefficients, guards))


class AdamW(Optimizer):
    """`torch.optim.AdamW`, with fp32 state and master weights whatever the parameters' type.

    At step t, for a gradient g (clipped, if asked) and the master weight w::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w * (1 - lr * weight_decay) - lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: The parameters to train, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the averages of the gradient and of its square.
        eps: Is added to the denominator.
        weight_decay: The decoupled weight decay.
        **common: The keywords of `Optimizer`, such as `storage`, `max_grad_norm` and `overlap`.

    Example:
        >>> optimizer = sw.AdamW(
        ...     model.parameters(), lr=1e-5, max_grad_norm=1.0, storage=sw.Storage("cpu")
        ... )
        >>> model(batch).sum().backward()
        >>> optimizer.step()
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
