"""Runs one optimizer's steps: collects gradients, clips, starts the updates and waits for them."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import without_torch_function
from shardwise.parallel.recovery import drop_unreduced_gradients, recover_all
from shardwise.schedule.attach.hook_set import HookSet
from shardwise.schedule.attach.scaled_grads import guard_scaled_gradients, release_scaled_gradients
from shardwise.schedule.loss_scaling import LossScaler
from shardwise.schedule.rule import Chunk, Needs, Rule, Update
from shardwise.schedule.rule_checks import try_update
from shardwise.schedule.settings import Groups, Settings, first_change, read_options
from shardwise.schedule.shutdown import shut_down
from shardwise.schedule.state.binding import Binding
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.step import norms
from shardwise.schedule.step.apply import ApplyPhase
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.step.collect import GradCollector
from shardwise.schedule.step.plan import PlanCache
from shardwise.schedule.step.prepare import Preparation
from shardwise.schedule.step.zero1 import Zero1Exchange

# As in `torch.nn.utils.clip_grad_norm_`.
_CLIP_EPS = 1e-6


class StepRunner:
    """Everything that an `Optimizer` does beyond the interface of `torch.optim.Optimizer`.

    Args:
        groups: Returns the optimizer's current parameter groups.
        option_names: The keys of a group that a fused rule reads. `Rule.update` sees them all.
        is_secondary: Whether this runner works beside another one of the same parameters, as a
            wrapper's does. It then leaves the parameters to that one, and makes no step.
    """

    def __init__(
        self,
        rule: Rule,
        settings: Settings,
        model: nn.Module | None,
        groups: Callable[[], Groups],
        option_names: Collection[str],
        *,
        is_secondary: bool = False,
    ) -> None:
        self.rule = rule
        self.settings = settings
        self.model = model
        self.option_names = tuple(option_names)
        self.grad_norm: Tensor | None = None
        scaling = settings.loss_scaling
        self.loss_scaler = LossScaler(scaling, groups) if scaling else None
        self._groups = groups
        # Otherwise `TakenGradients` watches them.
        self._leaves_scaled_grads = bool(scaling) and not settings.takes_gradients_in_backward
        names = None if rule.is_plain_torch else self.option_names
        self._read_options = lambda: read_options(groups(), names)
        self._plans = PlanCache()
        self.binding = Binding(rule, settings, model, on_change=self._plans.clear)
        self._failure = self.binding.failure
        self._zero1 = Zero1Exchange(self._failure)
        self.gradients = GradCollector(
            settings,
            self._read_options,
            partial(Preparation, rule, self._plans),
            self._plans,
            self._zero1,
            self._failure,
        )
        self.hooks = HookSet(model, settings, self._failure, self.gradients, is_secondary)
        weakref.finalize(self, shut_down, self.binding, self._zero1, self.hooks, os.getpid())

    @property
    def param_states(self) -> dict[int, ParamState]:
        """By the `id` of each bound parameter, its state."""
        return self.binding.param_states

    def needs(self) -> Sequence[Needs]:
        return self.binding.needs(self._groups())

    def memory(self) -> dict[str, int]:
        return self.binding.memory(self._groups())

    def bind(self, frozen: Collection[Tensor] = ()) -> bool:
        """Bring state and hooks up to date with the groups. Returns whether anything changed.

        A parameter that needs no gradient gets state only if it is in `frozen`.
        """
        groups = self._groups()
        wanted = set(map(id, frozen)) - self.param_states.keys() if frozen else set()
        with without_torch_function():  # Looking at addresses must not wait for pending updates.
            if not wanted and self.binding.is_current(groups) and not self.hooks.are_incomplete():
                return False
        self.drain()
        in_use = self.gradients.taken_from(self.param_states.values())
        # The first forward may be an evaluation, and state must outlive it.
        with torch.inference_mode(False), torch.no_grad():
            if self.rule.calls_update:
                self._try_rule()
            self.binding.refresh(groups, wanted)
        self.hooks.install(self.param_states)
        if lost := in_use.difference(self.param_states.values()):
            with self._failure.recording():
                raise RuntimeError(
                    f"{min(state.spec.name for state in lost)} was converted or replaced between "
                    f"backward and step(), when {self.settings.mode} had already taken its gradient"
                )
        return True

    def scale_loss(self, loss: Tensor) -> Tensor:
        if (scaler := self.loss_scaler) is None:
            return loss
        scaler.has_scaled_loss = True
        if self._leaves_scaled_grads:
            guard_scaled_gradients(self._groups())
        return loss.to(torch.promote_types(loss.dtype, torch.float32)) * scaler.state.loss_scale

    def step(self, *, only_if_nonzero: bool = False) -> None:
        """Update every parameter that has a gradient.

        Args:
            only_if_nonzero: Make no step if all gradients are zero.
        """
        if self._leaves_scaled_grads:
            release_scaled_gradients(self._groups())
        self._zero1.wait()
        self._failure.check()
        options, in_backward = self._read_options(), self.gradients.in_backward
        changed = first_change(in_backward.options, options)
        options[: len(in_backward.options)] = in_backward.options
        batch = self.gradients.collect(self._groups(), options, self.param_states)
        if only_if_nonzero and not self.gradients.is_mid_step and not any(norms.measure(batch)):
            self.drop_offloaded_gradients()
            return
        scaler = self.loss_scaler if batch.param_states else None
        if scaler:
            scaler.require_scaled_loss()

        if self.settings.overlap == "backward":
            updated, warning = self._finish_backward_updates(batch)
        else:
            updated, warning = self._clip_and_update(batch)
        with self._failure.recording():
            self._commit(updated)
            self._release_gradients(batch)
        self._wait_unless_overlapped()

        if scaler and not updated.param_states:
            scaler.record_overflow()
        elif scaler:
            scaler.record_step()
        if warning:
            warnings.warn(warning, RuntimeWarning, stacklevel=4)
        if changed:
            raise RuntimeError(
                f"{changed} changed between backward and step(), but overlap='backward' had "
                "already made this step with the old value; change it after step()"
            )

    def next_updates(self) -> dict[int, Update]:
        """By the `id` of each parameter that needs a gradient, the update of its next step."""
        options = self._read_options()
        return {
            id(state.param): Update(options[state.group], state.step + 1, state.aux_state)
            for state in self._in_order()
            if state.param.requires_grad
        }

    def step_without_gradients(self, decide: Callable[[Update], Update]) -> None:
        """Make a step whose updates `decide` derives from `next_updates`."""
        self._zero1.wait()
        self._failure.check()
        updates = {key: decide(update) for key, update in self.next_updates().items()}
        self._start_without_gradients(updates, self.rule.apply)
        self._wait_unless_overlapped()

    def update_between_steps(
        self, decide: Callable[[Update], Update | None], apply: Callable[[Chunk], None]
    ) -> None:
        """Run `apply` with no gradients, and wait for it.

        Args:
            decide: From a parameter's current step and aux state, the update to apply, if any.
        """
        self.require_whole_step()
        options = self._read_options()
        now = {id(s.param): Update(options[s.group], s.step, s.aux_state) for s in self._in_order()}
        updates = {key: new for key, update in now.items() if (new := decide(update))}
        self._start_without_gradients(updates, apply)
        with self._failure.recording():
            self.drain()
        self._failure.check()

    def drop_offloaded_gradients(self) -> None:
        self.gradients.drop_sums(self.param_states.values())
        self.hooks.taken.clear()

    def zero_grad(self) -> None:
        """Clear what `.grad` does not show, also after a forward or backward that has raised."""
        if self._leaves_scaled_grads:
            release_scaled_gradients(self._groups())
        recover_all()
        drop_unreduced_gradients(self.param_states)
        self.hooks.taken.clear()
        if self.settings.takes_gradients_in_backward:
            self.gradients.discard(self.param_states.values())

    def drain(self) -> None:
        """Block until no update or transfer is pending. It does not raise their failures."""
        for state in self.param_states.values():
            state.pending.wait_for_state()
        self.gradients.forget_transfers()

    def synchronize(self) -> None:
        """Block until no update or transfer is pending, and raise if one has failed."""
        self.drain()
        self._failure.check()

    def require_whole_step(self) -> None:
        """Synchronize, and raise if backward has updated some parameters ahead of `step`."""
        self.synchronize()
        if self.gradients.is_mid_step:
            raise RuntimeError(
                "overlap='backward' has begun this step's updates; call step() before saving"
            )

    @contextmanager
    def ignoring_failure(self) -> Iterator[None]:
        """Let a checkpoint loader inspect the model although an update has failed."""
        self.drain()
        with self._failure.ignored():
            yield

    @contextmanager
    def replacing_state(self) -> Iterator[None]:
        """Overwrite all the state in here. That ends any failure, and any step in progress."""
        self.drain()
        self._failure.clear()
        self.gradients.end_backward()
        self.drop_offloaded_gradients()
        with self._failure.recording(), torch.no_grad():
            yield

    def _try_rule(self) -> None:
        for group, options in zip(self._groups(), self._read_options(), strict=True):
            try_update(self.rule, options, group["params"])

    def _in_order(self) -> Iterator[ParamState]:
        params = (param for group in self._groups() for param in group["params"])
        return filter(None, map(self.param_states.get, map(id, params)))

    def _start_without_gradients(
        self, updates: Mapping[int, Update], apply: Callable[[Chunk], None]
    ) -> None:
        batch = Batch()
        for key, update in updates.items():
            batch.add(self.param_states[key], None, update)
        with self._failure.recording():
            ApplyPhase(apply, self._plans, batch, with_gradients=False).start()
            self._commit(batch)

    def _clip_and_update(self, batch: Batch) -> tuple[Batch, str | None]:
        """Start the updates. Returns those that started, and a warning if the step was skipped."""
        limit, grad_scale = self.settings.max_grad_norm, 1.0
        loss_scale = self.loss_scaler.state.loss_scale if self.loss_scaler else 1.0
        with closing(Preparation(self.rule, self._plans, batch)) as preparation:
            if self.settings.needs_norms:
                squares = norms.measure(batch)
                with self._failure.recording():
                    preparation.prefetch()
                self.grad_norm = (norms.to_host(squares).sum().sqrt() / loss_scale).float()
                if not math.isfinite(norm := self.grad_norm.item()):
                    warning = f"the gradient norm is {norm}, so this step was skipped"
                    # Overflows are how a loss scale is found, and no news.
                    return Batch(), None if self.loss_scaler else warning
                if limit is not None:
                    grad_scale = min(1.0, limit / (norm + _CLIP_EPS))
            self._failure.check()
            with self._failure.recording():
                preparation.apply(grad_scale / loss_scale)
        return batch, None

    def _finish_backward_updates(self, batch: Batch) -> tuple[Batch, str | None]:
        """Start what backward left. Returns the step's updates, and a warning of skipped ones."""
        with self._failure.recording():
            in_backward = self.gradients.end_backward()
            in_backward.start(batch)
            squares, updated, skipped = in_backward.finish()
        self.grad_norm = squares.sqrt().float()
        return updated, _not_finite_warning(skipped)

    def _commit(self, updated: Batch) -> None:
        for state, update in zip(updated.param_states, updated.updates, strict=True):
            state.advance(update)
        self._zero1.start(updated.param_states)

    def _release_gradients(self, batch: Batch) -> None:
        self.drop_offloaded_gradients()
        if self.settings.overlap or self.settings.offload_grads:
            for state in batch.param_states:
                state.param.grad = None

    def _wait_unless_overlapped(self) -> None:
        try:
            self.hooks.end_step(self.param_states.values())
        except KeyboardInterrupt:
            # Whoever catches this may well save the weights, so they must be those of a whole step.
            with self._failure.recording():
                self.drain()
            raise
        self._failure.check()
        if self.hooks.are_detached:  # from gradients, by another optimizer, but this one goes on
            self.drain()
            self.hooks.install(self.param_states)


def _not_finite_warning(skipped: Sequence[ParamState]) -> str | None:
    if not skipped:
        return None
    names = ", ".join(state.spec.name for state in skipped[:3])
    names += f" and {len(skipped) - 3} more" if skipped[3:] else ""
    return f"the gradient of {names} is not finite, so it was not updated"
