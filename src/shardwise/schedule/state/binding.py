"""Gives each trained parameter its state, and follows it when it is moved or replaced."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import kernels
from shardwise.kernels import streams
from shardwise.kernels.threads import set_thread_count
from shardwise.parallel.downloads import downloaders_of
from shardwise.parallel.launch import thread_share
from shardwise.parallel.layout import Layout
from shardwise.parallel.replacement import follow_replacements, is_replaced
from shardwise.parallel.structure import first_blocks, parameter_names, parameter_places
from shardwise.schedule.failure import Failure
from shardwise.schedule.rule import Needs, ParamInfo, Rule
from shardwise.schedule.settings import Groups, Settings
from shardwise.schedule.state.allocator import StateAllocator, ring_bytes
from shardwise.schedule.state.aux_state import aux_state_bytes, first_aux_state
from shardwise.schedule.state.param_state import ParamState
from shardwise.schedule.state.spec import StateSpec, row_width
from shardwise.schedule.transfer.pipeline import Pipeline
from shardwise.storage import paging
from shardwise.storage.host import require_host_memory
from shardwise.storage.policy import TIERS

Position = tuple[int, int]  # of a group, and of a parameter in it


class _Unbound(NamedTuple):
    """A parameter that needs new state."""

    param: Tensor
    spec: StateSpec
    old_state: ParamState | None

    @property
    def device(self) -> torch.device:
        return self.spec.layout.local(self.param).device


class Binding:
    """An optimizer's `ParamState`s, and a `Pipeline` for each of their devices.

    Args:
        on_change: Is called whenever a parameter's state or row slices have been replaced.
    """

    def __init__(
        self, rule: Rule, settings: Settings, model: nn.Module | None, on_change: Callable[[], None]
    ) -> None:
        self.failure = Failure()
        self.param_states: dict[int, ParamState] = {}  # by the `id` of the parameter
        self._rule = rule
        self._settings = settings
        self._model = model
        self._on_change = on_change
        self._allocator = StateAllocator(settings.storage)
        self._pipelines: dict[torch.device, Pipeline] = {}
        self._at_position: dict[Position, ParamState] = {}
        self._fixed_options: list[dict[str, Any]] = []  # by group

    def require_same_shapes(self, groups: Groups) -> None:
        """Raise if `groups` have changed an option that shapes the existing state."""
        for index, (bound, group) in enumerate(zip(self._fixed_options, groups, strict=False)):
            for name, value in bound.items():
                if group[name] != value:
                    raise ValueError(
                        f"{name} shapes the state of group {index}, which was made for {value}; "
                        f"for {group[name]}, build the optimizer with that value"
                    )

    def is_current(self, groups: Groups) -> bool:
        """Whether every trained parameter has state that still suits it, and no other has any."""
        self.require_same_shapes(groups)
        found = 0
        for index, group in enumerate(groups):
            for param in group["params"]:
                if (state := self.param_states.get(id(param))) is None:
                    if _is_trained(param):
                        return False
                elif state.group == index and not is_replaced(param) and state.follow_parameter():
                    found += 1
                else:
                    return False
        return found == len(self.param_states)

    def needs(self, groups: Groups) -> Sequence[Needs]:
        """Ask the rule which state each parameter needs, in the order of the groups."""
        names = self._names(groups)
        places = parameter_places(self._model) if self._model is not None else {}

        def describe(param: Tensor, group: dict[str, Any]) -> ParamInfo:
            known = names.get(id(param)), places.get(id(param)), _is_trained(param)
            return ParamInfo(param.shape, row_width(param.shape), param.dtype, group, *known)

        return self._rule.needs([describe(p, group) for group in groups for p in group["params"]])

    def memory(self, groups: Groups) -> dict[str, int]:
        """The bytes that the state takes, or will take once it is bound, on each tier."""
        kept, unbound = self._survey(groups)
        specs = [state.spec for state in kept] + [each.spec for each in unbound]
        memory: dict[str, int] = {tier: sum(s.bytes_on(tier) for s in specs) for tier in TIERS}
        memory["device"] += sum(aux_state_bytes(first_aux_state(s.needs, s.layout)) for s in specs)
        return memory

    def refresh(self, groups: Groups, frozen: Collection[int]) -> None:
        """Bind every trained parameter, and those whose `id` is in `frozen`.

        No task may be pending. An error loses no state.
        """
        self.require_same_shapes(groups)
        kept, unbound = self._survey(groups, frozen)
        _check(unbound)
        set_thread_count(thread_share())
        by_device: dict[torch.device, list[_Unbound]] = defaultdict(list)
        for each in unbound:
            by_device[each.device].append(each)
        bound = kept + [state for item in by_device.items() for state in self._create(*item)]
        for pipeline in self._pipelines.values():
            pipeline.reserve(*ring_bytes(pipeline, bound))
        self.param_states = {id(state.param): state for state in bound}
        on_cpu = self._pipelines.get(torch.device("cpu"))
        if on_cpu and self._settings.overlap and downloaders_of(self.param_states):
            on_cpu.leave_a_core()
        self._on_change()
        self._at_position = {
            position: self.param_states[id(param)]
            for position, param in _positions(groups)
            if id(param) in self.param_states
        }
        for (group, _), state in self._at_position.items():
            state.group = group
        self._fixed_options = [{name: g[name] for name in self._rule.fixed_options} for g in groups]

    def close(self) -> None:
        """Finish pending tasks, and stop the pipelines' threads."""
        for pipeline in self._pipelines.values():
            pipeline.close()
        for state in self.param_states.values():
            state.pending.abandon()
        self._on_change()  # Cached plans and the states refer to each other.

    def _survey(
        self, groups: Groups, frozen: Collection[int] = ()
    ) -> tuple[list[ParamState], list[_Unbound]]:
        """The states that still suit their parameters, and the rest in the order of a forward."""
        follow_replacements(groups)
        names, priorities = self._names(groups), self._priorities()
        present = {id(param) for _, param in _positions(groups)}
        kept, unbound, seen = [], [], set()
        for (position, param), needs in zip(_positions(groups), self.needs(groups), strict=True):
            state = self.param_states.get(id(param))
            if state is None and not _is_trained(param) and id(param) not in frozen:
                continue
            name = names.get(id(param), f"parameter {position[1]} of group {position[0]}")
            layout = Layout.of(param, name)
            if (memory := _address(param, layout)) in seen:
                raise ValueError(
                    f"{name} would be updated twice: it is listed twice, or shares memory with "
                    "another parameter. Tie weights by using one Parameter, and list it once"
                )
            seen.add(memory)
            if state is None:
                # Frameworks swap a parameter for its sharded or converted self, in the same place.
                swapped = self._at_position.get(position)
                if swapped and id(swapped.param) not in present:
                    state = swapped if swapped.spec.layout.shape == layout.shape else None
            elif state.spec.layout == layout and state.follow_parameter():
                kept.append(state)
                continue
            priority, is_plain_torch = priorities.get(id(param), 0), self._rule.is_plain_torch
            spec = StateSpec.of(
                name, layout, param.dtype, needs, self._settings, priority, is_plain_torch
            )
            unbound.append(_Unbound(param, spec, state))
        return kept, self._assign_tiers(kept, sorted(unbound, key=lambda u: u.spec.priority))

    def _assign_tiers(
        self, kept: Sequence[ParamState], unbound: Sequence[_Unbound]
    ) -> list[_Unbound]:
        used = {t: sum(s.spec.stored_bytes for s in kept if s.spec.tier == t) for t in TIERS}
        tiers = self._settings.storage.assign_tiers([u.spec.stored_bytes for u in unbound], used)
        return [
            each._replace(spec=replace(each.spec, tier=tier))
            for each, tier in zip(unbound, tiers, strict=True)
        ]

    def _names(self, groups: Groups) -> dict[int, str]:
        names = {
            id(param): name
            for group in groups
            for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        return names | (parameter_names(self._model) if self._model is not None else {})

    def _priorities(self) -> dict[int, int]:
        """With overlap, a parameter is the more urgent the sooner the next forward needs it."""
        if self._model is None or self._settings.overlap is None:
            return {}
        return first_blocks(self._model)

    def _create(self, device: torch.device, unbound: Sequence[_Unbound]) -> Iterator[ParamState]:
        kernels.backend_for(device)  # so that any warning is raised here, and not on a worker
        if device not in self._pipelines:
            self._pipelines[device] = Pipeline(streams.runtime_for(device), self.failure)
        by_tier = [
            self._allocator.allocate(tier, device, [each.spec.sizes_on(tier) for each in unbound])
            for tier in TIERS
        ]
        for (param, spec, old), *parts in zip(unbound, *by_tier, strict=True):
            extents = {name: extent for part in parts for name, extent in part.items()}
            state = ParamState(param, spec, self._pipelines[device], extents, self._on_change)
            if old and old.step:
                _carry_over(old, state)
            yield state


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _positions(groups: Groups) -> Iterator[tuple[Position, Tensor]]:
    for group_index, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            yield (group_index, index), param


def _address(param: Tensor, layout: Layout) -> int:
    local = layout.local(param)
    return local.data_ptr() if local.numel() and not local.is_meta else id(param)


def _check(unbound: Sequence[_Unbound]) -> None:
    host_bytes = 0
    for each in unbound:
        (_, spec, old), kind = each, each.device.type
        if kind not in ("cpu", "cuda"):
            raise ValueError(
                f"{spec.name} is on the {kind} device; give it values on a CPU or CUDA device "
                "before training"
            )
        now = spec.layout.shape, spec.layout.rows
        if old and old.step and (old.spec.layout.shape, old.spec.layout.rows) != now:
            raise ValueError(
                f"{spec.name} was resized or resharded after training began, so its state no "
                "longer fits; build a new optimizer"
            )
        host_bytes += spec.bytes_on("cpu") + (spec.bytes_on("device") if kind == "cpu" else 0)
    require_host_memory(host_bytes, "optimizer state")


def _carry_over(old: ParamState, new: ParamState) -> None:
    new.set_progress(old.step, old.aux_state)
    before = old.tensors()
    for name, tensor in new.tensors().items():
        if name in before:
            with paging.visiting(tensor, writing=True), paging.visiting(before[name]):
                tensor.copy_(before[name])
    if old.spec.master_extra_name not in (None, new.spec.master_extra_name):
        message = "parameters changed dtype, so training goes on without their fp32 master weights"
        warnings.warn(message, stacklevel=2)
