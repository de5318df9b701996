"""One optimizer's steps: when gradients are taken, when updates start, and who waits for them."""

import math
import os
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.kernels.threads import THREAD_PREFIX
from shardwise.schedule import phases, slots
from shardwise.schedule.binding import Binding, Groups
from shardwise.schedule.gates import Gates
from shardwise.schedule.intake import Intake, evict_intakes
from shardwise.schedule.phases import Item
from shardwise.schedule.pipeline import Job
from shardwise.schedule.rule import Options, Rule, Update
from shardwise.schedule.settings import Settings
from shardwise.schedule.sharing import Sharing
from shardwise.schedule.slots import Slot

# As in `torch.nn.utils.clip_grad_norm_`.
_CLIP_EPS = 1e-6
# How many chunks of gradients may wait on the device to be offloaded before backward pauses.
_OFFLOAD_BACKLOG = 4


class Scheduler:
    """`groups` returns the optimizer's live groups; `option_names` are the rule's keys in them."""

    def __init__(
        self,
        rule: Rule,
        settings: Settings,
        model: nn.Module | None,
        groups: Callable[[], Groups],
        option_names: Collection[str],
    ) -> None:
        self.rule = rule
        self.settings = settings
        self.model = model
        self.grad_norm: Tensor | None = None
        self.accumulating = False
        self._groups = groups
        self.option_names = tuple(option_names)
        self._binding = Binding(rule, settings, model)
        self._failure = self._binding.failure
        self._sharing = Sharing(self._failure)
        self._gates: Gates | None = None
        self._intake: Intake | None = None
        self._hooks: list[RemovableHandle] = []

        # Autograd has a thread for each device.
        self._lock = threading.Lock()
        self._offloading: deque[Job] = deque()
        self._started: dict[Slot, Update] = {}  # by backward, since the last step
        self._started_options: list[Options] = []

        weakref.finalize(self, _shut_down, self._binding, self._sharing, self._hooks, os.getpid())

    @property
    def slots(self) -> dict[int, Slot]:
        return self._binding.slots

    def memory(self) -> dict[str, int]:
        return self._binding.memory(self._groups())

    def bind(self, also: Collection[Tensor] = ()) -> bool:
        """Bring slots and hooks up to date with the groups. True if anything had changed.

        Frozen parameters get no slot, unless they are in `also`.
        """
        groups = self._groups()
        wanted = {id(param) for param in also} - self.slots.keys() if also else set()
        if not wanted and self._binding.is_current(groups) and not self._hooks_are_missing():
            return False
        if self._started or any(slot.has_grad_sum for slot in self.slots.values()):
            raise RuntimeError(
                f"parameters were added, moved or replaced between backward and step(), but with "
                f"{self.settings.mode} their gradients are already in use; do it after step()"
            )
        self.drain()
        # The first forward may be an evaluation, and state must outlive it.
        with torch.inference_mode(False), torch.no_grad():
            self._binding.refresh(groups, wanted)
        self._install_hooks()
        return True

    def before_forward(self) -> None:
        if self._gates and self.model is not None:
            self._gates.enter(self.model)

    def step(self, *, only_if_nonzero: bool = False) -> None:
        """With `only_if_nonzero`, gradients that are all zero make no step."""
        self._failure.check()
        options = self._read_options()
        changed = self._describe_change(options)
        self._sharing.wait()
        items = self._collect(self._started_options or options)
        if (
            only_if_nonzero
            and not self._started
            and phases.measure(self.rule, items, norm=True, guards=False) == 0
        ):
            self.drop_offloaded_gradients()
            return

        if self.settings.overlap == "backward":
            with self._updating():
                self._start_guarded(items)
                updated, skipped = self._settle_guarded()
            trouble = f"the gradient of {_list_names(skipped)} is not finite, so it was not updated"
        else:
            finite = self._measure(items)
            updated, skipped = ([i.slot for i in items], []) if finite else ([], [items[0].slot])
            trouble = f"the gradient norm is {self.grad_norm}, so this step was skipped"
            with self._updating():
                phases.apply(self.rule, items if finite else ())
        with self._updating():
            for slot in updated:
                slot.step += 1
            self._sharing.start(updated)
            self._release_gradients(items)
        self._wait_unless_gated()

        if skipped:
            warnings.warn(trouble, RuntimeWarning, stacklevel=4)
        if changed:
            raise RuntimeError(
                f"{changed} changed between backward and step(), but overlap='backward' had "
                "already made this step with the old value; change it after step()"
            )

    def drop_offloaded_gradients(self) -> None:
        if self.settings.offload_grads:
            for slot in self.slots.values():
                slot.has_grad_sum = False

    def synchronize(self) -> None:
        self.drain()
        self._failure.check()

    def require_whole_step(self) -> None:
        """Wait for pending work, and refuse to show the state of half a step."""
        self.synchronize()
        if self._started:
            raise RuntimeError(
                "overlap='backward' has begun this step's updates; call step() before saving"
            )

    def drain(self) -> None:
        for slot in self.slots.values():
            slot.wait_for_state()
        self._offloading.clear()

    @contextmanager
    def replacing_state(self) -> Iterator[None]:
        """Around overwriting all the state, which ends any failure and any step in progress."""
        self.drain()
        self._failure.clear()
        self._started, self._started_options = {}, []
        self.drop_offloaded_gradients()
        with self._updating(), torch.no_grad():
            yield

    def _hooks_are_missing(self) -> bool:
        if not (self.slots and self.settings.needs_model):
            return False
        return self._gates is None or bool(self._intake and self._intake.misses_parameters())

    def _install_hooks(self) -> None:
        self._gates = self._intake = None
        while self._hooks:
            self._hooks.pop().remove()
        evict_intakes(self.slots)
        if self.model is None or not self.settings.needs_model:
            return
        if self.settings.takes_gradients_in_backward:
            # A weak method: with no cycle, deleting the optimizer frees its state at once.
            take = weakref.WeakMethod(self._take)
            self._intake = Intake(
                self.model,
                self.slots,
                lambda offered: (method := take()) is not None and method(offered),
                self.settings.mode,
            )
            self._hooks += self._intake.handles
        self._gates = Gates(self.model, self.slots, self._failure)
        self._hooks += self._gates.handles

    def _read_options(self) -> list[Options]:
        """A copy, because the user may change a group while its update is still running."""
        return [{name: _plain(g[name]) for name in self.option_names} for g in self._groups()]

    def _describe_change(self, options: Sequence[Options]) -> str | None:
        for index, (old, new) in enumerate(zip(self._started_options, options, strict=False)):
            for name in self.option_names:
                if old[name] != new[name]:
                    return f"param_groups[{index}][{name!r}]"
        return None

    def _collect(self, options: Sequence[Options]) -> list[Item]:
        """The gradients that backward left in `.grad` or on the host. Bad ones change nothing."""
        items, by_id = [], self.slots
        for group, group_options in zip(self._groups(), options, strict=False):
            for param in group["params"]:
                slot, grad = by_id.get(id(param)), param.grad
                if slot and (grad is not None or slot.has_grad_sum):
                    items.append(self._item(slot, grad, group_options))
        if self.settings.offload_grads:
            moved = self._offload(items)
            for item in items:
                item.slot.param.grad = None
            return moved
        return items

    def _item(self, slot: Slot, grad: Tensor | None, options: Options) -> Item:
        if slot in self._started:
            raise RuntimeError(
                f"{slot.name} got a second gradient after overlap='backward' had updated it; run "
                "every micro-batch but the last under `with optimizer.accumulate():`, and use "
                "use_reentrant=False for activation checkpointing"
            )
        local = None if grad is None else slot.local_gradient(grad)
        return Item(slot, local, Update(slot.layout.shape, options, slot.step + 1))

    def _take(self, offered: Sequence[tuple[Slot, Tensor]]) -> bool:
        updates_now = self.settings.overlap == "backward" and not self.accumulating
        with self._lock, torch.no_grad():
            self._sharing.wait()
            self._failure.check()
            for slot, _ in offered:
                # FSDP2 may move its shards during the first forward, just after they were bound.
                if not slot.follow_parameter():
                    raise RuntimeError(f"{slot.name} was converted between forward and backward")
            if updates_now and not self._started_options:
                self._started_options = self._read_options()
            items = [
                self._item(slot, grad, self._started_options[slot.group] if updates_now else {})
                for slot, grad in offered
            ]
            if self.settings.offload_grads:
                items = self._offload(items)
            if updates_now:
                with self._updating():
                    self._start_guarded(items)
        return updates_now or self.settings.offload_grads

    def _offload(self, items: Sequence[Item]) -> list[Item]:
        with self._updating():
            self._offloading += phases.offload([item for item in items if item.grad is not None])
        while sum(job.staging.nbytes for job in self._offloading) > (
            _OFFLOAD_BACKLOG * slots.CHUNK_BYTES
        ) or (self._offloading and not self._offloading[0].staging.nbytes):
            self._offloading.popleft().wait_for_state()
        return [item._replace(grad=None) for item in items]

    def _measure(self, items: Sequence[Item]) -> bool:
        """Measure and reduce, and work out the clipping. False if the step must be skipped."""
        limit = self.settings.max_grad_norm
        squares = phases.measure(self.rule, items, norm=limit is not None, guards=False)
        self._failure.check()
        if limit is None or squares is None:
            return True
        self.grad_norm = squares.sqrt().float()
        norm = self.grad_norm.item()
        if norm + _CLIP_EPS > limit:
            for item in items:
                item.update.grad_scale = limit / (norm + _CLIP_EPS)
        return math.isfinite(norm)

    def _start_guarded(self, items: Sequence[Item]) -> None:
        phases.measure(self.rule, items, norm=False, guards=True)
        phases.apply(self.rule, items)
        for slot, _, update in items:
            slot.has_grad_sum = False
            self._started[slot] = update

    def _settle_guarded(self) -> tuple[list[Slot], list[Slot]]:
        """The slots that were updated, and those that their guards left alone."""
        started, self._started, self._started_options = self._started, {}, []
        squares = phases.to_host([u.guard for u in started.values() if u.guard is not None])
        self.grad_norm = squares.sum().sqrt().float()
        finite = dict(zip(started, squares.isfinite().tolist(), strict=True))
        return [s for s in started if finite[s]], [s for s in started if not finite[s]]

    def _release_gradients(self, items: Sequence[Item]) -> None:
        self.drop_offloaded_gradients()
        if self.settings.overlap is not None:
            for item in items:
                item.slot.param.grad = None

    def _wait_unless_gated(self) -> None:
        if self.settings.overlap is not None and self._gates:
            self._gates.end_step()
            return
        for slot in self.slots.values():
            slot.hold_caller()
        self._failure.check()

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """An error or an interrupt in here may leave some parameters updated and others not."""
        try:
            yield
        except BaseException as error:
            self._failure.record(error)
            self._failure.reported = True
            raise


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value


def _list_names(slots: Sequence[Slot]) -> str:
    more = f" and {len(slots) - 3} more" if len(slots) > 3 else ""
    return ", ".join(slot.name for slot in slots[:3]) + more


def _shut_down(binding: Binding, sharing: Sharing, hooks: list[RemovableHandle], pid: int) -> None:
    """When the optimizer is collected, or at exit: finish pending work and stop the threads."""

    def finish() -> None:
        sharing.close()
        for pipeline in binding.pipelines.values():
            pipeline.close()
        for hook in hooks:
            hook.remove()
        if not binding.failure.reported:
            binding.failure.check()

    if os.getpid() != pid:  # a forked child has none of the threads
        return
    if threading.current_thread().name.startswith(THREAD_PREFIX):
        # The garbage collector ran on a worker, which cannot wait for itself.
        threading.Thread(target=finish).start()
    else:
        finish()
