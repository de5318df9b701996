"""Walks the tuples, lists and mappings in which modules take and return tensors."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from torch import Tensor

Mutable = list[Any] | MutableMapping[Any, Any]


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and items, or None if `value` is a leaf."""
    if isinstance(value, MutableMapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple | list) else None


def walk(value: Any) -> Iterator[Any]:
    """Yield `value` and everything in it, containers before their items."""
    yield value
    for _, child in children(value) or ():
        yield from walk(child)


def leaves(value: Any) -> list[Any]:
    return [each for each in walk(value) if not isinstance(each, tuple | list | MutableMapping)]


def tensors(value: Any) -> list[Tensor]:
    return [each for each in walk(value) if isinstance(each, Tensor)]


def mutables(value: Any) -> list[Mutable]:
    return [each for each in walk(value) if isinstance(each, list | MutableMapping)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy every container in `value`, with `function` applied to each leaf, in `walk`'s order."""
    if (items := children(value)) is None:
        return function(value)
    mapped = [(key, map_leaves(function, item)) for key, item in items]
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([item for _, item in mapped])
    container = copy.copy(value)
    for key, item in mapped:
        container[key] = item
    return container


def overwrite(container: Mutable, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
