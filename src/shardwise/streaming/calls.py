"""A call of a module's forward that can be repeated on other tensors, such as some of its rows."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.streaming import nested

#: Where transformers has the hooks that record router logits and the like.
RECORDING_MODULE = "transformers.utils.output_capturing"


class Effects(NamedTuple):
    """Everything that a call hands on to the rest of the model."""

    result: Any
    #: The new contents of the list and mapping arguments that it changed, by their number.
    #: Gemma 4's layers pass keys and values to later ones in this way.
    changed: dict[int, Any]
    #: The outputs that transformers' hooks recorded.
    recorded: dict[str, list[Any]]


@dataclass(frozen=True)
class _Placeholder:
    index: int


class Call:
    """A forward and its arguments, but for their tensors, which it must not keep alive."""

    def __init__(self, forward: Callable[..., Any], arguments: Any) -> None:
        self._forward = forward
        self.arguments = arguments
        self._recorded_before = _copy_records(_records())

    @classmethod
    def of(
        cls, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple["Call", list[Tensor]]:
        """Return a call, and the distinct tensors of its arguments."""
        tensors = {id(tensor): tensor for tensor in nested.tensors((args, kwargs))}
        placeholders = {key: _Placeholder(index) for index, key in enumerate(tensors)}
        arguments = nested.map_leaves(lambda leaf: placeholders.get(id(leaf), leaf), (args, kwargs))
        return cls(forward, arguments), list(tensors.values())

    @property
    def constants(self) -> list[Any]:
        """The arguments that are neither tensors nor containers."""
        return [leaf for leaf in nested.leaves(self.arguments) if type(leaf) is not _Placeholder]

    @property
    def signature(self) -> tuple[Any, ...]:
        """A key that is equal for calls whose effects can be expected to have one structure."""
        shapes = (
            tuple(key for key, _ in items)
            if (items := nested.children(each)) is not None
            else each
            if isinstance(each, bool | str | _Placeholder)
            else type(each)
            for each in nested.walk(self.arguments)
        )
        return tuple(shapes), tuple(self._recorded_before)

    def run(self, tensors: Sequence[Tensor]) -> Effects:
        """Run the forward on copies of the containers, so that the caller sees no effect yet."""
        args, kwargs = nested.map_leaves(
            lambda leaf: tensors[leaf.index] if type(leaf) is _Placeholder else leaf, self.arguments
        )
        containers = nested.mutables((args, kwargs))
        before = list(map(nested.children, containers))
        with _recording(self._recorded_before) as recorded:
            result = self._forward(*args, **kwargs)
        changed = {
            number: container
            for number, container in enumerate(containers)
            if _identities(nested.children(container)) != _identities(before[number])
        }
        return Effects(result, changed, recorded)


def apply_effects(effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Do to the caller's arguments and records what the call did, and return its result."""
    containers = nested.mutables((args, kwargs)) if effects.changed else []
    for number, contents in effects.changed.items():
        nested.overwrite(containers[number], contents)
    for key, outputs in effects.recorded.items():
        _records()[key] += outputs
    return effects.result


def _identities(items: list[tuple[Any, Any]] | None) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in items or ()]


def _collector() -> Any:
    """The context variable with the outputs of transformers' running forward, if it is loaded."""
    module = sys.modules.get(RECORDING_MODULE)
    return module and module._active_collector


def _records() -> dict[str, Any]:
    return ((collector := _collector()) and collector.get()) or {}


def _copy_records(records: dict[str, Any]) -> dict[str, Any]:
    return {key: value.copy() for key, value in records.items()}


@contextmanager
def _recording(before: dict[str, Any]) -> Iterator[dict[str, list[Any]]]:
    """Yield a dict that ends up with what transformers' hooks have added to `before`."""
    added: dict[str, list[Any]] = {}
    if not before:
        yield added
        return
    records = _copy_records(before)
    token = _collector().set(records)
    try:
        yield added
    finally:
        _collector().reset(token)
    added.update(
        (key, records[key][len(old) :])
        for key, old in before.items()
        if len(records[key]) > len(old)
    )
