"""Lets a forward run again without a trace, although it may update buffers or attributes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import write_count
from shardwise.parallel.internals.modules import BUFFERS, STANDARD_ATTRIBUTES

# Batch norm's kernels update its statistics without counting a write, so small tensors are
# always taken to have changed.
_SMALL_ELEMENTS = 1 << 16
_CONTAINERS = (list, dict, set)


class ModuleState:
    """The attributes and buffers, but not the parameters, that some modules have now."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._attributes = [_copy(vars(module)) for module in modules]
        #: By `id`, the tensors that may be changed in place, with their write counts and values.
        self._values = {
            id(tensor): (tensor, _writes(tensor), tensor.detach().clone())
            for attributes in self._attributes
            for table in (attributes, attributes[BUFFERS])
            for tensor in table.values()
            if isinstance(tensor, Tensor) and not tensor.requires_grad
        }

    def release_unneeded(self) -> None:
        """Free autograd graphs, and the copies of large tensors that nothing has written to."""
        # A tensor that the last forward left would keep that forward's state, and so on back.
        for attributes in self._attributes:
            for name in attributes.keys() - (STANDARD_ATTRIBUTES - {BUFFERS}):
                attributes[name] = _without_graphs(attributes[name])
        self._values = {
            key: (tensor, writes, values)
            for key, (tensor, writes, values) in self._values.items()
            if tensor.numel() <= _SMALL_ELEMENTS or _writes(tensor) != writes
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give the modules a copy of this state, and afterwards drop whatever was done to it."""
        copies = {key: values.clone() for key, (_, _, values) in self._values.items()}
        current = list(map(vars, self._modules))
        try:
            for module, attributes in zip(self._modules, map(_copy, self._attributes), strict=True):
                for table in (attributes, attributes[BUFFERS]) if copies else ():
                    table.update({k: copies[id(v)] for k, v in table.items() if id(v) in copies})
                object.__setattr__(module, "__dict__", attributes)
            yield
        finally:
            for module, attributes in zip(self._modules, current, strict=True):
                object.__setattr__(module, "__dict__", attributes)

    def first_change(self) -> str | None:
        """Name an attribute or a buffer that is no longer as it was, if there is one."""
        for module, attributes in zip(self._modules, self._attributes, strict=True):
            before, now = (each | each[BUFFERS] for each in (attributes, vars(module)))
            for name in (name for name in now if name not in STANDARD_ATTRIBUTES):
                if not self._is_same(before.get(name), now[name]):
                    return f"{type(module).__name__}.{name}"
        return None

    def _is_same(self, before: Any, now: Any) -> bool:
        if isinstance(now, Tensor):
            saved = self._values.get(id(now))
            return now is before and (saved is None or torch.equal(now, saved[2]))
        if type(now) in (*_CONTAINERS, tuple) and type(before) is type(now):
            before, now = (each.values() if type(each) is dict else each for each in (before, now))
            return len(before) == len(now) and all(map(self._is_same, before, now))
        return now is before or (isinstance(now, int | float | str) and now == before)


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def _without_graphs(value: Any) -> Any:
    def detach(each: Any) -> Any:
        has_graph = isinstance(each, Tensor) and each.grad_fn is not None
        return each.detach().requires_grad_() if has_graph else each

    if type(value) is dict:
        return {key: detach(each) for key, each in value.items()}
    return type(value)(map(detach, value)) if type(value) in (list, tuple) else detach(value)


def _copy(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.copy()
        if name == BUFFERS or (type(value) in _CONTAINERS and name not in STANDARD_ATTRIBUTES)
        else value
        for name, value in attributes.items()
    }
