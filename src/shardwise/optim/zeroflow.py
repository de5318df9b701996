"""ZeroFlow (Feng et al., 2025: arXiv 2501.01045) and MeZO (Malladi et al., 2023: 2305.17333)."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal, Unpack, get_args

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import ParamsT

from shardwise import kernels
from shardwise.kernels.noise import key_of
from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.checks import require_choice, require_count, require_number
from shardwise.optim.registry import OPTIMIZERS
from shardwise.optim.replay import evaluating, mark_random_state
from shardwise.optim.rounding import Rounding, keeps_master_extra
from shardwise.optim.zeroth_order import ZerothOrderRule, along, descend
from shardwise.parallel.losses import mean_over_ranks
from shardwise.schedule.attach.param_swap import ParamSwap
from shardwise.schedule.rule import Update

Method = Literal[
    "zo_sgd", "zo_adam", "zo_sgd_sign", "zo_adam_sign", "zo_sgd_conserve", "forward_grad"
]
#: A loss, or a loss and its weight among the ranks.
Closure = Callable[[], Tensor | float | tuple[Tensor | float, Tensor | float]]
_Change = Callable[[Update, Tensor], Tensor]

_NO_GRADIENTS = {
    "max_grad_norm": None,
    "offload_grads": False,
    "grad_dtype": None,
    "loss_scaling": None,
}


class _Passes:
    """The forward passes of one step."""

    def __init__(self, model: nn.Module, updates: Mapping[int, Update], closure: Closure) -> None:
        self.param_swap = ParamSwap(model, updates)
        self._model, self._updates, self._closure = model, updates, closure
        self._weight: Tensor | None = None
        self._rewind = mark_random_state()

    def run(self, change: _Change | None) -> tuple[Tensor, Tensor]:
        def substitute(key: int, weight: Tensor) -> Tensor:
            assert change
            return change(self._updates[key], weight.contiguous())

        self._rewind()
        with self.param_swap.using(change and substitute):
            result = self._closure()
        loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, 1)
        self._weight = _as_scalar(weight)
        return _as_scalar(loss), self._weight

    @property
    def unseen(self) -> set[int]:
        """The `id`s of parameters that no pass used, unless this rank had no data."""
        return self.param_swap.unseen if self.param_swap.unseen and self._weight else set()

    def mean(self, losses: Sequence[tuple[Tensor, Tensor]]) -> list[float]:
        seeds = key_of(*{update.options["seed"]: None for update in self._updates.values()})
        return mean_over_ranks(self._model, losses, agreeing={"seed": seeds})


def _as_scalar(value: object) -> Tensor:
    if isinstance(value, Real):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise TypeError(f"the closure must return a loss, or a loss and its weight, not {value!r}")
    return value.reshape(())


def _perturbed(query: int, size: float, update: Update, weight: Tensor) -> Tensor:
    target = torch.empty_like(weight)
    kernels.backend_for(weight.device).perturb([along(weight, target, update, query, size)])
    return target


def _with_tangent(query: int, update: Update, weight: Tensor) -> Tensor:
    tangent = torch.zeros_like(weight)
    kernels.backend_for(weight.device).perturb([along(tangent, tangent, update, query, 1.0)])
    return forward_ad.make_dual(weight, tangent)  # type: ignore[no-any-return]


def _stepped(factors: Sequence[float], update: Update, weight: Tensor) -> Tensor:
    return descend(weight, torch.empty_like(weight), replace(update, context=factors))


class ZeroFlow(Optimizer):
    """Trains by forward passes alone, on any objective that gives a number.

    For each of `q` random directions z it measures the loss's slope g along z, and takes the mean
    of g z for the gradient. The stored weights are never perturbed: each block runs on a copy.

    Args:
        params: The parameters to train, or groups of them.
        lr, betas, eps, weight_decay: As for `AdamW`. Only the Adam methods use `betas` and `eps`.
        method: SGD or AdamW on that estimate: "zo_sgd", "zo_adam". With "_sign", only the sign of
            g counts. "zo_sgd_conserve" keeps the best of the step, its opposite and no step.
            "forward_grad" is SGD with exact slopes, from forward-mode differentiation.
        q: The number of random directions in a step.
        zo_eps: How far along z the loss is measured.
        perturbation_mode: On both sides ("two_side"), or on one and at the weights ("one_side").
        gradient_sparsity: The share of each z that is zero; or such shares by parameter name.
        rounding: How 16-bit weights keep small updates: by a "remainder", or at no cost in memory
            by "stochastic" rounding.
        seed: Seeds the directions. It must be the same on every rank.
        **common: `model`, which is required, and optionally `storage` and `overlap="forward"`.

    Example:
        >>> optimizer = sw.ZeroFlow(model.parameters(), lr=1e-6, model=model)
        >>> loss = optimizer.step(lambda: model(batch).square().mean())
    """

    traits = OPTIMIZERS["zeroflow"].traits

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        method: Method = "zo_sgd",
        q: int = 1,
        zo_eps: float = 1e-3,
        perturbation_mode: Literal["two_side", "one_side"] = "two_side",
        gradient_sparsity: float | Mapping[str, float] = 0.0,
        rounding: Rounding = "stochastic",
        seed: int = 0,
        **common: Unpack[CommonKeywords],
    ) -> None:
        require_choice("method", method, get_args(Method))
        require_choice("perturbation_mode", perturbation_mode, ("two_side", "one_side"))
        require_count("q", q, least=1)
        require_number("zo_eps", zo_eps)
        if not zo_eps:
            raise ValueError("zo_eps must be above 0")
        _check_keywords(dict(common))
        if method == "zo_sgd_conserve" and rounding == "remainder":
            raise ValueError(
                "zo_sgd_conserve must try the very weights that it would keep, and a forward "
                "cannot see a remainder: use rounding='stochastic'"
            )
        rule = ZerothOrderRule(
            is_adam="adam" in method,
            keeps_master_extra=keeps_master_extra(rounding),
            sparsity=gradient_sparsity,
        )
        self.method, self.q = method, q
        self.zo_eps, self.perturbation_mode = zo_eps, perturbation_mode
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "seed": seed,
        }
        super().__init__(params, rule, defaults, **common)
        self.step_runner.needs()  # which checks the names

    def step(self, closure: Closure | None = None) -> Tensor:  # type: ignore[override]
        """Measure the loss at perturbed weights, and step against its estimated gradient.

        Args:
            closure: Runs the model on the same batch each time, with no backward. It returns the
                loss, or the loss and its weight among the ranks, such as a count of tokens.

        Returns:
            The loss over all ranks. With two sides it is the mean of theirs.
        """
        if closure is None:
            raise TypeError("ZeroFlow.step needs a closure that returns the loss")
        self.bind()
        runner, model = self.step_runner, self.step_runner.model
        assert model is not None
        passes = _Passes(model, runner.next_updates(), closure)
        with (
            torch.no_grad(),
            evaluating(model),
            runner.hooks.training_without_grad(),
            passes.param_swap.hooked(),
        ):
            loss, slopes = self._measure(passes)
            self._report_unseen(passes.unseen)
            if not all(map(math.isfinite, (loss, *slopes))):
                message = "a loss is not finite, so this step was skipped"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                return torch.tensor(math.nan, device="cpu")
            if self.method.endswith("sign"):
                slopes = [float((slope > 0) - (slope < 0)) for slope in slopes]
            factors = [slope / self.q for slope in slopes]
            if self.method == "zo_sgd_conserve":
                loss, factors = _conserve(passes, factors)
        self.bind()
        with self._stepping():
            runner.step_without_gradients(lambda update: replace(update, context=factors))
        return torch.tensor(loss, device="cpu")

    def _measure(self, passes: _Passes) -> tuple[float, list[float]]:
        """The loss, and its slope along each direction."""
        queries, size = range(self.q), float(self.zo_eps)
        if self.method == "forward_grad":
            found = passes.mean(
                [each for query in queries for each in _differentiate(passes, query)]
            )
            return found[0], found[1::2]
        ahead = [passes.run(partial(_perturbed, query, size)) for query in queries]
        if self.perturbation_mode == "one_side":
            *losses, here = passes.mean([*ahead, passes.run(None)])
            return here, [(loss - here) / size for loss in losses]
        losses = passes.mean(ahead + [passes.run(partial(_perturbed, i, -size)) for i in queries])
        slopes = [(losses[i] - losses[self.q + i]) / (2 * size) for i in queries]
        return sum(losses) / len(losses), slopes

    def _report_unseen(self, unseen: set[int]) -> None:
        param_states = self.step_runner.param_states
        if unseen and unseen == self.step_runner.next_updates().keys():
            raise RuntimeError("the closure did not call model=, so no weight was perturbed")
        if unseen:
            name = min(param_states[key].spec.name for key in unseen)
            warnings.warn(
                f"{name} is in a block that the closure did not call, so its update is mere noise; "
                "freeze it, or call the block",
                RuntimeWarning,
                stacklevel=4,
            )

    def __getstate__(self) -> dict[str, Any]:
        own = ("method", "q", "zo_eps", "perturbation_mode")
        return super().__getstate__() | {name: getattr(self, name) for name in own}


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    if keywords.get("model") is None:
        raise TypeError("ZeroFlow needs model=, whose blocks it perturbs")
    refused = [name for name, unset in _NO_GRADIENTS.items() if keywords.get(name, unset) != unset]
    if refused or keywords.get("overlap") == "backward":
        name = refused[0] if refused else "overlap='backward'"
        raise ValueError(f"ZeroFlow has no backward and no gradients, so it cannot take {name}")


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """Turn off fused attention, which has no forward-mode derivative."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


def _differentiate(passes: _Passes, query: int) -> list[tuple[Tensor, Tensor]]:
    with forward_ad.dual_level(), _unfused_attention():
        dual, weight = passes.run(partial(_with_tangent, query))
        loss, slope = forward_ad.unpack_dual(dual)
    if slope is None and not weight:
        slope = loss
    if slope is None:
        raise RuntimeError("forward_grad needs a loss that has a derivative; for others use zo_sgd")
    return [(loss, weight), (slope, weight)]


def _conserve(passes: _Passes, factors: list[float]) -> tuple[float, list[float]]:
    """The loss before the step, and the factors that give the least after it."""
    choices = [[], factors, [-factor for factor in factors]]
    losses = passes.mean([passes.run(partial(_stepped, c) if c else None) for c in choices])
    return losses[0], choices[min(range(3), key=losses.__getitem__)]
