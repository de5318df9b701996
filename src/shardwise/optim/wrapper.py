"""Optimizers that make two or more passes, and step a base optimizer with what they find."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from shardwise.optim.base import Optimizer
from shardwise.optim.passes import Array, Closure, Gradient, NotFiniteError, Passes, kept_name
from shardwise.optim.registry import Traits
from shardwise.optim.wrapper_state import LastingState, with_lasting, without_lasting
from shardwise.parallel.internals.fsdp import reset_after_error
from shardwise.parallel.recovery import recover_all
from shardwise.schedule.passes.runner import SAVED, PassRunner
from shardwise.schedule.settings import Settings
from shardwise.storage.policy import Storage
from shardwise.storage.scratch import check_parent

T = TypeVar("T")


def _of_base(name: str) -> Any:
    return property(
        lambda self: getattr(self.base_optimizer, name),
        lambda self, value: setattr(self.base_optimizer, name, value),
    )


class Wrapper(torch.optim.Optimizer):
    """Runs passes, restores the weights, and steps the base with a combination of the gradients.

    `param_groups`, `state` and any other member are the base optimizer's. A subclass sets the
    options that its `traits` name as attributes, before it calls this constructor.

    Args:
        base_optimizer: One of shardwise's or torch's, which takes gradients.
        model: The model that the closures run.
        storage: Where the kept gradients and the saved weights are stored.
    """

    traits: ClassVar[Traits] = Traits(needs_closure=True, wraps_optimizer=True)
    param_groups, state, defaults = map(_of_base, ("param_groups", "state", "defaults"))
    #: How many gradients must outlive a later pass at the same time.
    kept_gradients: ClassVar[int] = 0
    #: The vectors that last from step to step. Each name starts with `wrapper_state.PREFIX`.
    lasting_vectors: ClassVar[tuple[str, ...]] = ()
    moves_weights: ClassVar[bool] = True

    def __init__(
        self, base_optimizer: torch.optim.Optimizer, *, model: nn.Module, storage: Storage | None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._check_options()
        self._storage = _choose_storage(self, base_optimizer, storage)
        # Torch's constructor sets its hooks up, but would also wipe the groups and the state.
        self.base_optimizer = torch.optim.Optimizer([{"params": []}], {})
        super().__init__([{"params": []}], {})
        self.base_optimizer, self._model = base_optimizer, model
        self._skipped_norm: Tensor | None = None
        self._open(self.kept_gradients)
        self._set_progress(self._first_progress())

    def _open(self, kept_gradients: int) -> None:
        base = self.base_optimizer
        self._runner = PassRunner(
            [*[SAVED] * self.moves_weights, *map(kept_name, range(kept_gradients))],
            self.lasting_vectors,
            self._storage,
            self._model,
            lambda: base.param_groups,
            base.step_runner if isinstance(base, Optimizer) else None,
        )
        self._lasting = LastingState(self._runner)

    @abstractmethod
    def _check_options(self) -> None:
        """Raise `ValueError` for an option that makes no sense. Users may change them any time."""

    def _first_progress(self) -> dict[str, Any]:
        """The numbers that steps change. They are keys of every group, so checkpoints hold them."""
        return {}

    def _read_progress(self) -> dict[str, Any]:
        group = self.param_groups[0]
        return {key: group.get(key, first) for key, first in self._first_progress().items()}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        for group in self.param_groups:
            group.update(progress)

    def _step(self, find_gradient: Callable[[Passes], Gradient]) -> list[Any]:
        """Make a step, and return each pass's result. `find_gradient` may change `_progress`."""
        self._check_options()
        base, runner = self.base_optimizer, self._runner
        runner.bind()
        self._progress, self._skipped_norm = self._read_progress(), None
        passes = Passes(base, self._model, runner)
        try:
            passes.hand_over(find_gradient(passes))
        except NotFiniteError as error:
            self._skipped_norm = torch.tensor(error.norm, dtype=torch.float32, device="cpu")
        except BaseException:
            recover_all()
            reset_after_error(self._model)
            raise
        finally:
            runner.release()
            runner.restore()
        if self._skipped_norm is None:
            base.step()
            # The base optimizer skips a step too, as when the combination overflows fp16.
            if (
                not isinstance(base, Optimizer)
                or base.grad_norm is None
                or base.grad_norm.isfinite()
            ):
                self._set_progress(self._progress)
            return passes.results
        self.zero_grad()
        if isinstance(base, Optimizer) and (scaler := base.step_runner.loss_scaler):
            scaler.record_overflow()  # which is how a loss scale is found, and no news
        else:
            message = f"the gradient norm is {self._skipped_norm.item()}, so this step was skipped"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return passes.results

    @property
    def grad_norm(self) -> Tensor | None:
        """The base optimizer's last gradient norm, or that of a pass which was not finite."""
        if self._skipped_norm is not None:
            return self._skipped_norm
        return getattr(self.base_optimizer, "grad_norm", None)

    def memory(self) -> dict[str, int]:
        """The bytes on each tier of what the wrapper holds, and of a shardwise base's state."""
        base = self.base_optimizer.memory() if isinstance(self.base_optimizer, Optimizer) else {}
        return {tier: own + base.get(tier, 0) for tier, own in self._runner.memory().items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._runner.zero_grad()
        self.base_optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.base_optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The base optimizer's, with the wrapper's lasting vectors in each parameter's state."""
        return with_lasting(
            self.base_optimizer.state_dict(), self._lasting.export(self.param_groups)
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this wrapper's state dict, or its base optimizer's alone."""
        state_dict, vectors = without_lasting(state_dict)
        copy_in = self._lasting.check(self.param_groups, vectors)
        self.base_optimizer.load_state_dict(state_dict)
        copy_in()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "base_optimizer":
            raise AttributeError(name)
        return getattr(self.base_optimizer, name)

    def __reduce__(self) -> tuple[Any, ...]:
        keywords = {name: getattr(self, name) for name in self.traits.wrapper_options}
        keywords |= {"model": self._model, "storage": self._storage}
        own = self._read_progress(), self._lasting.export(self.param_groups)
        return _rebuild, (type(self), self.base_optimizer, keywords, *own)


def _rebuild(
    kind: type[Wrapper],
    base: torch.optim.Optimizer,
    keywords: dict[str, Any],
    progress: Mapping[str, Any],
    vectors: Mapping[int, Mapping[str, Tensor]],
) -> Wrapper:
    """Pickles name this function: do not move it."""
    wrapper = kind(base, **keywords)
    wrapper._set_progress(progress)
    wrapper._lasting.check(wrapper.param_groups, vectors)()
    return wrapper


class OneLossWrapper(Wrapper):
    """A wrapper that takes the gradients of one batch at several nearby weights."""

    def step(self, closure: Callable[[], T] | None = None) -> T:
        """Make one step. If a gradient is not finite, warn and change nothing.

        Args:
            closure: Runs forward and backward on the same batch, in any number of micro-batches.
                It is called once for each pass, each time with the gradients cleared.

        Returns:
            The result of the closure's first call.
        """
        if not callable(closure):
            name = type(self).__name__
            raise TypeError(f"{name}.step needs a closure that runs forward and backward")
        result: T = self._step(lambda passes: self._find_gradient(passes, closure))[0]
        return result

    @abstractmethod
    def _find_gradient(self, passes: Passes, closure: Closure) -> Gradient:
        """Run the passes, and return the gradient for the base optimizer."""


class SeveralLossesWrapper(Wrapper):
    """A wrapper that takes a gradient for each of several losses, at the same weights."""

    kept_gradients, moves_weights = 1, False
    most_losses: ClassVar[int | None] = None

    def step(self, closures: Sequence[Callable[[], T]] | None = None) -> list[T]:  # type: ignore[override]
        """Make one step. If a gradient is not finite, warn and change nothing.

        Args:
            closures: One for each loss, which runs its forward and backward, in any number of
                micro-batches. Each is called once, in order, with the gradients cleared.

        Returns:
            The result of each closure.
        """
        name = type(self).__name__
        if not (isinstance(closures, Sequence) and closures and all(map(callable, closures))):
            raise TypeError(
                f"{name}.step needs a list of closures, one for each loss, each of which runs "
                "forward and backward"
            )
        if self.most_losses and len(closures) > self.most_losses:
            raise ValueError(f"{name} takes at most {self.most_losses} losses, not {len(closures)}")
        if len(closures) - 1 > len(self._runner.names):
            self._open(len(closures) - 1)

        def find_gradient(passes: Passes) -> Gradient:
            gradients = passes.gradients(closures)
            return passes.combine(self._weigh(passes.gram(gradients)), gradients)

        return self._step(find_gradient)

    @abstractmethod
    def _weigh(self, gram: Array) -> Array:
        """From the matrix of the gradients' inner products, the factor for each."""


#: Any optimizer of shardwise's.
AnyOptimizer = Optimizer | Wrapper


def unwrap_optimizer(optimizer: torch.optim.Optimizer | None) -> Any:
    """The optimizer that holds the state: a wrapper's base, or else `optimizer` itself."""
    return optimizer.base_optimizer if isinstance(optimizer, Wrapper) else optimizer


def lasting_state_of(optimizer: torch.optim.Optimizer | None) -> LastingState | None:
    """The vectors that a wrapper holds from step to step, beside its base optimizer's state."""
    return optimizer._lasting if isinstance(optimizer, Wrapper) else None


def settings_of(optimizer: torch.optim.Optimizer) -> Settings:
    """The keywords of the optimizer that holds the state. One of torch's has the defaults."""
    base = unwrap_optimizer(optimizer)
    return base.step_runner.settings if isinstance(base, Optimizer) else Settings()


def _choose_storage(wrapper: Wrapper, base: object, storage: Storage | None) -> Storage:
    name = type(wrapper).__name__
    needs_closure = isinstance(base, AnyOptimizer) and base.traits.needs_closure
    if needs_closure or not isinstance(base, torch.optim.Optimizer):
        raise TypeError(
            f"{name} needs an optimizer that steps on gradients, not {type(base).__name__}"
        )
    settings = settings_of(base)
    if settings.overlap == "backward":
        what = "the perturbed weights" if wrapper.moves_weights else "the weights after each loss"
        raise ValueError(
            f"{name} cannot take a base optimizer with overlap='backward', which would update "
            f"{what}; use overlap='forward'"
        )
    storage = Settings(storage or replace(settings.storage, device_budget=0, host_budget=0)).storage
    if storage.path:
        check_parent(storage.path)
    return storage
