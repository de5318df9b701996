"""A wrapper's vectors that last from step to step, in state dicts and checkpoints.

They are stored with the base optimizer's state of each parameter, under names with a prefix.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor

from shardwise.schedule.passes.runner import PassRunner
from shardwise.schedule.settings import Groups
from shardwise.schedule.state.param_state import ParamState
from shardwise.storage import paging

PREFIX = "wrapper_"
#: By a parameter's position among those of all the groups, its logical tensors.
Vectors = Mapping[int, Mapping[str, Tensor]]


class LastingState:
    def __init__(self, runner: PassRunner) -> None:
        self.runner = runner

    def bound(self, frozen: Collection[Tensor] = ()) -> Iterator[tuple[ParamState, str, Tensor]]:
        """Allocate the vectors if need be, and yield this rank's rows of each, with its name."""
        if self.runner.lasting:
            self.runner.bind(frozen)
            for state in self.runner.param_states.values():
                tensors = state.tensors()
                yield from ((state, name, tensors[name]) for name in self.runner.lasting)

    def export(self, groups: Groups) -> Vectors:
        """Aliases of the vectors. Before the first step there are none."""
        positions = {id(param): index for index, param in enumerate(_params(groups))}
        vectors: dict[int, dict[str, Tensor]] = {}
        for state, name, local in self.bound() if self.runner.param_states else ():
            vectors.setdefault(positions[id(state.param)], {})[name] = state.spec.layout.logical(
                local
            )
        return vectors

    def check(self, groups: Groups, vectors: Vectors) -> Callable[[], None]:
        """Raise unless `vectors` fit. Returns a function that loads them, and zeroes the rest."""
        params = _params(groups)
        given = {id(param): vectors[i] for i, param in enumerate(params) if i in vectors}
        frozen = [param for param in params if id(param) in given]
        copies = []
        for state, name, local in self.bound(frozen) if given or self.runner.param_states else ():
            layout, value = state.spec.layout, given.get(id(state.param), {}).get(name)
            if not (value is None or (isinstance(value, Tensor) and value.shape == layout.shape)):
                raise ValueError(
                    f"the saved {name} of {state.spec.name} is not a tensor of shape "
                    f"{tuple(layout.shape)}"
                )
            copies.append((local, None if value is None else layout.local(value)))

        def copy_in() -> None:
            with self.runner.replacing_state():
                for local, value in copies:
                    overwrite(local, value)

        return copy_in


def overwrite(local: Tensor, value: Tensor | None) -> None:
    """Copy `value` in, or with None zeros."""
    with paging.visiting(local, writing=True):
        if value is None:
            local.zero_()
        elif value.data_ptr() != local.data_ptr():  # Distributed checkpoints load in place.
            local.copy_(value)


def split_entry(entry: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split one parameter's state into the base optimizer's and the wrapper's."""
    own = {key: value for key, value in entry.items() if str(key).startswith(PREFIX)}
    return {key: value for key, value in entry.items() if key not in own}, own


def with_lasting(state_dict: dict[str, Any], vectors: Vectors) -> dict[str, Any]:
    keys, state = _params(state_dict["param_groups"]), dict(state_dict["state"])
    for position, own in vectors.items():
        state[keys[position]] = {**state.get(keys[position], {}), **own}
    return {**state_dict, "state": state}


def without_lasting(state_dict: dict[str, Any]) -> tuple[dict[str, Any], Vectors]:
    if not state_dict.keys() >= {"state", "param_groups"}:
        raise ValueError("this is no optimizer state dict: it lacks state or param_groups")
    state, vectors = dict(state_dict["state"]), {}
    for position, key in enumerate(_params(state_dict["param_groups"])):
        of_base, own = split_entry(state.get(key, {}))
        if own:
            state[key], vectors[position] = of_base, own
            if not of_base:
                del state[key]
    return {**state_dict, "state": state}, vectors


def _params(groups: Groups) -> list[Any]:
    return [param for group in groups for param in group["params"]]
