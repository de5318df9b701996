"""Guards a parameter against outside code while the optimizer has its weights or its gradient.

Torch has no hook for reading a tensor, so for that time the parameter's class is swapped for a
subclass. The object, its memory and its place in the model stay the same.
"""

import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from shardwise.kernels.threads import is_worker_thread
from shardwise.parallel.internals import tensors_in, without_torch_function

#: Is given the frame that reads `.grad`, or None if `.grad` is being set to None.
GradListener = Callable[[FrameType | None], None]

# Attributes and methods that do not depend on a tensor's values.
_METADATA = {
    *("device", "dtype", "grad", "grad_fn", "itemsize", "layout", "nbytes", "ndim", "shape"),
    *("is_complex", "is_contiguous", "is_cpu", "is_cuda", "is_floating_point", "is_leaf"),
    *("dim", "element_size", "get_device", "is_meta", "is_sparse", "nelement", "numel"),
    *("requires_grad", "size", "stride", "_version", "__len__"),
}
# These read a parameter's values, or its class, without going through `__torch_function__`.
_PYTHON_METHODS = ("__deepcopy__", "__reduce_ex__", "full_tensor", "redistribute", "to_local")


class _Guard(NamedTuple):
    param: Tensor  # which keeps its `id` from being reused
    original_class: type[Tensor]
    wait: Callable[[], None] | None
    listener: GradListener | None


_guards: dict[int, _Guard] = {}


def guard_weights(param: Tensor, wait: Callable[[], None]) -> None:
    """Call `wait` before the next use of the parameter's values, unless it is released first."""
    _install(param, _waiting_class, wait, None)


def guard_gradient(param: Tensor, listener: GradListener) -> None:
    """Tell `listener` whenever `.grad` is read or cleared, until the parameter is released."""
    _install(param, _listening_class, None, listener)


def release_weights(param: Tensor) -> None:
    if (guard := _guards.get(id(param))) and guard.wait:
        _remove(guard)


def release_gradient(param: Tensor) -> None:
    if (guard := _guards.get(id(param))) and guard.listener:
        _remove(guard)


def clear_gradient(param: Tensor) -> None:
    """Set `.grad` to None without telling a listener."""
    Tensor.grad.__set__(param, None)  # type: ignore[union-attr]


def watch(tensor: Tensor) -> None:
    """Make `is_untouched` true of `tensor`, until anything uses its values or makes an alias."""
    tensor.__class__ = _watched_class(type(tensor))


def is_untouched(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "_is_watched")


def _install(
    param: Tensor,
    subclass_of: Callable[[type[Tensor]], type[Tensor]],
    wait: Callable[[], None] | None,
    listener: GradListener | None,
) -> None:
    _settle(param)
    _guards[id(param)] = _Guard(param, type(param), wait, listener)
    param.__class__ = subclass_of(type(param))


def _remove(guard: _Guard) -> None:
    guard.param.__class__ = guard.original_class
    _guards.pop(id(guard.param), None)


def _settle(param: Tensor) -> None:
    """Remove any guard, after waiting if it is one on the weights."""
    # A rule that looks at a parameter during its update must not wait for that update.
    if (guard := _guards.get(id(param))) and not is_worker_thread():
        try:
            if guard.wait:
                guard.wait()
        except Exception:  # but not an interrupt, after which the update is still running
            _remove(guard)
            raise
        _remove(guard)


@cache
def _waiting_class(base: type[Tensor]) -> type[Tensor]:
    return _intercepting_class(base, _settle)


@cache
def _watched_class(base: type[Tensor]) -> type[Tensor]:
    watched = _intercepting_class(base, lambda tensor: setattr(tensor, "__class__", base))
    return _subclass(watched, {"_is_watched": True})


def _intercepting_class(base: type[Tensor], before_use: Callable[[Tensor], None]) -> type[Tensor]:
    """A subclass that calls `before_use` ahead of any operation on a tensor's values."""

    def torch_function(cls: type, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = getattr(func, "__name__", None) in ("__get__", "__set__")
        if getattr(func.__self__ if is_property else func, "__name__", None) not in _METADATA:
            tensors = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            for tensor in tensors:
                before_use(tensor)
            if tensors and not any(isinstance(tensor, cls) for tensor in tensors):
                return func(*args, **kwargs or {})
        with without_torch_function():
            return func(*args, **kwargs or {})

    def intercepting(name: str) -> Callable[..., Any]:
        def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            before_use(self)
            return getattr(base, name)(self, *args, **kwargs)

        return method

    methods = {name: intercepting(name) for name in _PYTHON_METHODS if hasattr(base, name)}
    return _subclass(base, {**methods, "__torch_function__": classmethod(torch_function)})


@cache
def _listening_class(base: type[Tensor]) -> type[Tensor]:
    inherited: Any = base.grad

    def tell(param: Tensor, frame: FrameType | None) -> None:
        if (guard := _guards.get(id(param))) and guard.listener:
            guard.listener(frame)

    def get_grad(self: Tensor) -> Any:
        tell(self, sys._getframe(1))
        return inherited.__get__(self)

    def set_grad(self: Tensor, grad: Tensor | None) -> None:
        if grad is None:
            tell(self, None)
        inherited.__set__(self, grad)

    def as_original(name: str) -> Callable[..., Any]:
        def method(self: Tensor, *args: Any) -> Any:
            own, self.__class__ = self.__class__, base
            try:
                return getattr(self, name)(*args)
            finally:
                self.__class__ = own

        return method

    methods = {name: as_original(name) for name in ("__deepcopy__", "__reduce_ex__")}
    return _subclass(base, {**methods, "grad": property(get_grad, set_grad, inherited.__delete__)})


def _subclass(base: type[Tensor], members: dict[str, Any]) -> type[Tensor]:
    metaclass: Any = type(base)
    subclass: type[Tensor] = metaclass(base.__name__, (base,), {"__slots__": (), **members})
    return subclass
