"""`Optimizer`, which turns a `Rule` into a `torch.optim.Optimizer`."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypedDict, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from shardwise.optim.registry import Traits
from shardwise.optim.state_dict import check_state, export_param_state, merge_groups
from shardwise.parallel.internals import HANDLES_GRAD_SCALER, is_replica
from shardwise.parallel.replacement import follow_replacements, live_optimizers, replace_gathered
from shardwise.schedule.attach.hook_set import take_over
from shardwise.schedule.hooks import WeakHook
from shardwise.schedule.loss_scaling import LossScaling
from shardwise.schedule.rule import Rule
from shardwise.schedule.rule_checks import check_rule
from shardwise.schedule.runner import StepRunner
from shardwise.schedule.settings import Groups, Overlap, Settings
from shardwise.schedule.state.param_state import ParamState
from shardwise.storage.policy import Storage
from shardwise.storage.scratch import check_parent


class CommonKeywords(TypedDict, total=False):
    storage: Storage
    max_grad_norm: float | None
    model: nn.Module | None
    overlap: Overlap
    offload_grads: bool
    grad_dtype: torch.dtype | None
    loss_scaling: LossScaling | None


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that runs a `Rule`, and the base of shardwise's own optimizers.

    It gives the rule fp32 master weights, clipping, every storage tier, overlap mode and ZeRO
    stage, and checkpoints. A subclass usually has only an `__init__`, which names its options.

    Nothing is allocated until the first forward of `model`, or the first step. `state` holds each
    parameter's step count and the tier of each of its tensors; `state_dict()` has the tensors.

    Args:
        params: The parameters to train, or groups of them, as for any torch optimizer.
        rule: The algorithm.
        defaults: The hyperparameters of every group that does not give its own.

    Keyword Args:
        storage: Where the state is stored, and how precisely. The default is beside the parameters.
        max_grad_norm: Clip the gradients to this global norm, as part of the update. A norm that
            is not finite skips the step, with a warning.
        model: The model, for its parameter names and blocks. `overlap` and `offload_grads` need it.
        overlap: With None, weights are current when `step()` returns. With "forward", `step()`
            returns at once and each block waits for its own weights. With "backward", updates also
            start inside backward: see `accumulate`. Operations on a parameter wait by themselves.
        offload_grads: Move gradients to the host during backward, and add them up there.
        grad_dtype: The type of that sum. The default is each parameter's own.
        loss_scaling: For fp16 weights: run backward on `scale_loss(loss)`, and the update divides
            the gradients by the scale. An overflow skips the step and lowers the scale.

    Example:
        >>> class SignRule(sw.Rule):
        ...     def update(self, param, grad, state, group, step):
        ...         param.sub_(grad.sign(), alpha=group["lr"])
        >>> optimizer = sw.Optimizer(model.parameters(), SignRule(), {"lr": 1e-4}, max_grad_norm=1)
    """

    traits: ClassVar[Traits] = Traits()

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        defaults: dict[str, Any],
        **common: Unpack[CommonKeywords],
    ) -> None:
        if unknown := common.keys() - CommonKeywords.__annotations__:
            raise TypeError(f"{type(self).__name__} has no option {min(unknown)!r}")
        check_rule(rule)
        keywords: dict[str, Any] = dict(common)
        model = keywords.pop("model", None)
        settings = Settings(**keywords)
        if model is not None and not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if model is None and settings.needs_model:
            raise ValueError(f"{settings.mode} needs model=, whose forward and backward it hooks")
        if settings.storage.precision == "compact" and not any(
            s.codes for s in (*rule.state.values(), *rule.matrix_state.values())
        ):
            raise ValueError(f"{type(self).__name__} has no state that can be compact")
        if settings.storage.path:
            check_parent(settings.storage.path)
        rule.check(defaults)
        self._rule = rule
        super().__init__(params, defaults)
        self._open(settings, model, tuple(defaults))

    def _open(self, settings: Settings, model: nn.Module | None, options: Collection[str]) -> None:
        self._summaries: list[tuple[dict[str, Any], ParamState]] = []
        live_optimizers.add(self)
        if model is not None:
            replace_gathered(model, self.param_groups)
        own = weakref.proxy(self)
        self.step_runner = StepRunner(
            self._rule, settings, model, lambda: own.param_groups, options
        )
        # A scaler then announces itself, instead of finding no gradients or scaling them twice.
        refuses = settings.takes_gradients_in_backward or settings.loss_scaling is not None
        setattr(self, HANDLES_GRAD_SCALER, refuses)
        if model is not None:
            hook = model.register_forward_pre_hook(WeakHook(self._before_forward), prepend=True)
            weakref.finalize(self, hook.remove)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's global norm before clipping, on the CPU.

        It is measured with `max_grad_norm`, `loss_scaling` or `overlap="backward"`, and is None
        otherwise. It is that of the unscaled gradients, and is not finite after an overflow.
        """
        return self.step_runner.grad_norm

    @property
    def loss_scale(self) -> float:
        """The factor by which `scale_loss` multiplies now. It is 1 without `loss_scaling`."""
        scaler = self.step_runner.loss_scaler
        return scaler.state.loss_scale if scaler else 1.0

    def scale_loss(self, loss: Tensor) -> Tensor:
        """Return the tensor to run backward on: `loss` times `loss_scale`.

        Without `loss_scaling` that is `loss` itself, so one loop serves every dtype.

        Args:
            loss: A micro-batch's loss. Every loss of a step must go through this method.
        """
        return self.step_runner.scale_loss(loss)

    def memory(self) -> dict[str, int]:
        """The bytes of state that this process holds, or will hold, on each tier.

        Returns:
            A count for each of "device", "cpu" and "disk".
        """
        return self.step_runner.memory()

    def bind(self, frozen: Collection[Tensor] = ()) -> None:
        """Allocate the state and hook the model now. A forward or a step does so by itself.

        Args:
            frozen: Parameters that need no gradient, and should get state all the same.
        """
        if cleared := self._cleared_param_states():
            self.step_runner.require_whole_step()
            for param_state in cleared:
                param_state.reset()
        if self.step_runner.bind(frozen) or cleared:
            self._summarize()

    def detach(self) -> None:
        """Leave gradients in `.grad` until this optimizer's next step, for another one to use.

        Building another shardwise optimizer on the same parameters does this by itself.
        """
        self.step_runner.hooks.detach()

    def synchronize(self) -> None:
        """Wait until weights and state are current, and raise any failure of a pending update."""
        self.step_runner.synchronize()

    def flush(self) -> None:
        """Apply deferred updates, such as ZenFlow's, and wait for them. Call it on every rank."""
        self.synchronize()

    @property
    def has_deferred_updates(self) -> bool:
        """Whether the weights lack an update that `flush` would apply."""
        return False

    @contextmanager
    def accumulate(self) -> Iterator[None]:
        """A context in which backward only adds to the gradients, and starts no update.

        With `overlap="backward"`, every micro-batch but the last needs this. Elsewhere it changes
        nothing, so one loop serves every mode.
        """
        with self.step_runner.gradients.accumulating():
            yield

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. With `overlap`, do not wait for the updates.

        Args:
            closure: Runs forward and backward, and returns the loss. It is called once, first.

        Returns:
            The closure's result, if there is a closure.
        """
        if hasattr(self, "found_inf"):
            del self.found_inf
            if self.step_runner.loss_scaler:
                raise RuntimeError("loss_scaling takes the place of a GradScaler: use only one")
            raise RuntimeError(
                f"a GradScaler cannot work with {self.step_runner.settings.mode}, which takes "
                "gradients before they are unscaled; give the optimizer loss_scaling instead"
            )
        # Torch's distributed checkpoint asks for state by stepping at lr 0 with zero gradients.
        may_be_probe = not self.state and not any(g.get("lr", 1) for g in self.param_groups)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.bind()
        self._check_step()
        with self._stepping():
            self.step_runner.step(only_if_nonzero=may_be_probe)
        return loss

    def _check_step(self) -> None:
        """Lets a subclass refuse a step, before anything has changed."""

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        finally:
            for entry, param_state in self._summaries:
                entry["step"] = param_state.step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, offloaded ones included, also after a backward that has raised.

        Args:
            set_to_none: Set each `.grad` to None, rather than fill it with zeros.
        """
        self.step_runner.zero_grad()
        super().zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. Their state is allocated at the next forward or step.

        Args:
            param_group: The parameters under "params", and hyperparameters of their own.
        """
        if isinstance(param_group, dict):
            if misplaced := param_group.keys() & CommonKeywords.__annotations__:
                raise ValueError(f"{min(misplaced)} is for the whole optimizer, not for a group")
            self._rule.check({**self.defaults, **param_group})
        super().add_param_group(param_group)
        follow_replacements([param_group])
        take_over(map(id, param_group["params"]))

    def state_dict(self) -> dict[str, Any]:
        """Wait for pending updates, and return the state and groups in torch's format.

        As in torch, the tensors alias the live state, on its tier. Counters are copies.
        """
        if self.step_runner.param_states:
            self.bind()
        self.step_runner.require_whole_step()

        def fill(_: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
            param_states = self.step_runner.param_states
            state_dict["state"] = {
                key: export_param_state(param_states[id(param)])
                for group, packed in zip(self.param_groups, state_dict["param_groups"], strict=True)
                for param, key in zip(group["params"], packed["params"], strict=True)
                if id(param) in param_states
            }
            # Torch's distributed checkpoint loads only the keys that it finds here.
            for packed in state_dict["param_groups"] if param_states else ():
                packed |= {name: packed.get(name) for name in self._rule.group_state}

        with self.register_state_dict_post_hook(fill, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replace the state and the groups' options. A dict that does not fit changes nothing.

        Args:
            state_dict: From this kind of optimizer, on any tier and in either precision. `AdamW`
                also takes `torch.optim.AdamW`'s.
        """

        # The base class would cast the state to each parameter's dtype, so it gets only the groups.
        def take_state(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            if not given.keys() >= {"state", "param_groups"}:
                raise ValueError("this is no optimizer state dict: it lacks state or param_groups")
            groups = merge_groups(self._rule, self.param_groups, given["param_groups"])
            if given["state"] or self.step_runner.param_states:
                self._load_state(given, groups)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(Optimizer._summarize, prepend=True),  # type: ignore[arg-type]
        ):
            super().load_state_dict(state_dict)

    def _load_state(self, given: Mapping[str, Any], groups: Groups) -> None:
        # A parameter that is frozen just now keeps its state too.
        self.bind(
            [
                param
                for group, saved in zip(self.param_groups, given["param_groups"], strict=True)
                for param, key in zip(group["params"], saved["params"], strict=True)
                if given["state"].get(key)
            ]
        )
        self.step_runner.binding.require_same_shapes(groups)
        loads = check_state(self.step_runner.param_states, self.param_groups, given)
        with self.step_runner.replacing_state():
            for load in loads:
                load.copy_in()

    def _cleared_param_states(self) -> list[ParamState]:
        """Those whose entry the user has deleted from `state`, to reset them as in torch."""
        if len(self.state) >= len(self._summaries):
            return []
        return [
            param_state for _, param_state in self._summaries if param_state.param not in self.state
        ]

    def _summarize(self) -> None:
        # No tensors: frameworks move whatever they find here to the device.
        self.state.clear()
        param_states = self.step_runner.param_states.values()
        for param_state in param_states:
            self.state[param_state.param] = {"step": param_state.step, **param_state.spec.tiers}
        self._summaries = [
            (self.state[param_state.param], param_state) for param_state in param_states
        ]

    def _before_forward(self, module: nn.Module, *_: Any) -> None:
        if is_replica(module):  # several threads run these at once, so none of them may bind
            self.step_runner.hooks.before_replica_forward()
            return
        self.bind()
        if torch.is_grad_enabled():
            self.step_runner.gradients.refuse_discarded_step()
        self.step_runner.hooks.before_forward()

    def __getstate__(self) -> dict[str, Any]:
        runner = self.step_runner
        opened = runner.settings, runner.model, runner.option_names
        return {
            **super().__getstate__(),
            "_rule": self._rule,
            "_reopen": (opened, self.state_dict()),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        reopen = state.pop("_reopen", None)
        super().__setstate__(state)
        if reopen:
            self._open(*reopen[0])
            self.load_state_dict(reopen[1])
