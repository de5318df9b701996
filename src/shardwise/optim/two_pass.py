"""Optimizers that step a base optimizer with a gradient taken at perturbed weights."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from shardwise.optim.base import Optimizer
from shardwise.optim.registry import Traits
from shardwise.optim.replay import keeping_statistics, mark_random_state
from shardwise.parallel.internals.fsdp import reset_after_error
from shardwise.parallel.recovery import recover_all
from shardwise.schedule.rule import Chunk, Needs, ParamInfo, Rule, State, Update
from shardwise.schedule.runner import StepRunner
from shardwise.schedule.settings import Settings
from shardwise.storage.policy import Storage
from shardwise.storage.scratch import check_parent

T = TypeVar("T")


class PerturbRule(Rule):
    """A rule whose step saves the weights and then moves them, until `restore` puts them back."""

    def needs(self, params: Sequence[ParamInfo]) -> Sequence[Needs]:
        return [Needs({"saved": State(p.dtype)}, keeps_master_extra=False) for p in params]

    def apply(self, chunk: Chunk) -> None:
        for weight, saved in zip(chunk.weights, chunk.state["saved"], strict=True):
            saved.copy_(weight)
        self.perturb(chunk)

    @abstractmethod
    def perturb(self, chunk: Chunk) -> None:
        """Move the weights in place. `chunk.grad_scale` is what `grad_scale` made of the norm."""

    def restore(self, chunk: Chunk) -> None:
        for weight, saved in zip(chunk.weights, chunk.state["saved"], strict=True):
            weight.copy_(saved)


def _of_base(name: str) -> Any:
    return property(
        lambda self: getattr(self.base_optimizer, name),
        lambda self, value: setattr(self.base_optimizer, name, value),
    )


class TwoPassOptimizer(torch.optim.Optimizer):
    """Runs a batch, perturbs the weights, runs it again, restores them, and steps the base.

    `param_groups`, `state`, the state dict and any other member are the base optimizer's: the
    wrapper has nothing to save.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        rule: Perturbs the weights, given the first pass's gradients.
        model: The model that the closure runs.
        storage: Where the saved weights are stored during the second pass.
    """

    traits: ClassVar[Traits] = Traits(needs_closure=True, wraps_optimizer=True)
    param_groups, state, defaults = map(_of_base, ("param_groups", "state", "defaults"))

    def __init__(
        self,
        base_optimizer: torch.optim.Optimizer,
        rule: PerturbRule,
        *,
        model: nn.Module,
        storage: Storage | None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        settings = _perturbing_settings(type(self).__name__, base_optimizer, storage)
        # Torch's constructor sets its hooks up, but would also wipe the groups and the state.
        self.base_optimizer = torch.optim.Optimizer([{"params": []}], {})
        super().__init__([{"params": []}], {})
        self.base_optimizer, self._model, self._perturb_rule = base_optimizer, model, rule
        self._runner = StepRunner(
            rule, settings, model, lambda: base_optimizer.param_groups, (), is_secondary=True
        )

    def step(self, closure: Callable[[], T] | None = None) -> T:
        """Make one step. If the first pass's gradient is not finite, warn and change nothing.

        Args:
            closure: Runs forward and backward on the same batch, in any number of micro-batches.
                It is called twice, each time with the gradients cleared.

        Returns:
            The result of the closure's first call.
        """
        if closure is None:
            name = type(self).__name__
            raise TypeError(f"{name}.step needs a closure that runs forward and backward")
        self._before_step()
        rewind = mark_random_state()
        try:
            loss = self._perturb(closure)
            if self._was_skipped:
                self.zero_grad()
                return loss
            rewind()
            with keeping_statistics(self._model):
                self._run(closure)
        except BaseException:
            recover_all()
            reset_after_error(self._model)
            raise
        finally:
            self._restore()
        self.base_optimizer.step()
        return loss

    def _before_step(self) -> None:
        """Pass any option that the user may have changed on to the rule."""

    def _perturb(self, closure: Callable[[], T]) -> T:
        base, runner = self.base_optimizer, self._runner
        runner.bind()
        runner.drop_offloaded_gradients()
        if isinstance(base, Optimizer):
            with base.step_runner.gradients.divert(runner.gradients):
                loss = self._run(closure)
            base.synchronize()
        else:
            loss = self._run(closure)
        runner.bind()
        with torch.no_grad():
            runner.step()
        return loss

    def _restore(self) -> None:
        def undo(update: Update) -> Update | None:
            # Only a parameter that has been perturbed has made a step.
            return replace(update, step=0) if update.step else None

        with torch.no_grad():
            self._runner.update_between_steps(undo, self._perturb_rule.restore)
        torch.clear_autocast_cache()

    def _run(self, closure: Callable[[], T]) -> T:
        self.zero_grad()
        torch.clear_autocast_cache()  # which has casts of the earlier weights
        with torch.enable_grad():
            return closure()

    @property
    def _was_skipped(self) -> bool:
        return self._runner.grad_norm is not None and not self._runner.grad_norm.isfinite()

    @property
    def grad_norm(self) -> Tensor | None:
        """The base optimizer's last gradient norm, or the first pass's if that was not finite."""
        source = self._runner if self._was_skipped else self.base_optimizer
        return getattr(source, "grad_norm", None)

    def memory(self) -> dict[str, int]:
        """The bytes on each tier of the saved weights, and of a shardwise optimizer's state."""
        base = self.base_optimizer.memory() if isinstance(self.base_optimizer, Optimizer) else {}
        return {tier: own + base.get(tier, 0) for tier, own in self._runner.memory().items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._runner.zero_grad()
        self.base_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.base_optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base_optimizer.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base_optimizer":
            raise AttributeError(name)
        return getattr(self.base_optimizer, name)


#: Any optimizer of shardwise's.
AnyOptimizer = Optimizer | TwoPassOptimizer


def unwrap_optimizer(optimizer: torch.optim.Optimizer | None) -> Any:
    """The optimizer that holds the state: a wrapper's base, or else `optimizer` itself."""
    return optimizer.base_optimizer if isinstance(optimizer, TwoPassOptimizer) else optimizer


def settings_of(optimizer: torch.optim.Optimizer) -> Settings:
    """The keywords of the optimizer that holds the state. One of torch's has the defaults."""
    base = unwrap_optimizer(optimizer)
    return base.step_runner.settings if isinstance(base, Optimizer) else Settings()


def _perturbing_settings(wrapper: str, base: object, storage: Storage | None) -> Settings:
    needs_closure = isinstance(base, AnyOptimizer) and base.traits.needs_closure
    if needs_closure or not isinstance(base, torch.optim.Optimizer):
        raise TypeError(
            f"{wrapper} needs an optimizer that steps on gradients, not {type(base).__name__}"
        )
    settings = settings_of(base)
    if settings.overlap == "backward":
        raise ValueError(
            f"{wrapper} cannot take a base optimizer with overlap='backward', which would update "
            "the perturbed weights; use overlap='forward'"
        )
    storage = storage or replace(settings.storage, device_budget=0, host_budget=0)
    settings = replace(settings, storage=storage, max_grad_norm=math.inf, overlap=None)
    if storage.path:
        check_parent(storage.path)
    return settings
