"""Tensors that stand for arrays, so that transformers' conversions run without reading a value.

Stacking 128 experts then gives an array whose rows are read straight from the experts' files.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.formats.arrays import rearranging
from shardwise.formats.arrays.arrays import Array, Computed, zeros
from shardwise.formats.arrays.dtypes import DTYPES, Bytes

_RESHAPES = {"clone", "contiguous", "flatten", "reshape", "squeeze", "unflatten", "unsqueeze"}


class LazyTensor(Tensor):
    """A tensor on the meta device, whose values are those of `array`."""

    array: Array
    inputs: frozenset[Array]  # the arrays that `array` is computed from

    @classmethod
    def of(cls, array: Array, inputs: Iterable[Array] | None = None) -> "LazyTensor":
        dtype = getattr(torch, array.dtype.name)
        tensor = torch.empty(array.shape, dtype=dtype, device="meta").as_subclass(cls)
        tensor.array, tensor.inputs = array, frozenset([array] if inputs is None else inputs)
        return tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            raise NotImplementedError(f"{name} changes a tensor in place")
        result = Tensor.__torch_function__(func, (Tensor,), args, kwargs)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not (results and isinstance(results[0], Tensor)):
            return result  # such as a shape
        lazy = list(_lazy_in([*args, *kwargs.values()]))
        inputs = frozenset[Array]().union(*(tensor.inputs for tensor in lazy))
        shaped = [_zeros_like(tensor) for tensor in results]
        arrays = _rearranged(name, [tensor.array for tensor in lazy], args, kwargs, shaped) or [
            _recomputed(func, args, kwargs, index, like) for index, like in enumerate(shaped)
        ]
        outputs = [cls.of(array, inputs) for array in arrays]
        return outputs[0] if isinstance(result, Tensor) else tuple(outputs)


def _lazy_in(values: Iterable[object]) -> Iterator[LazyTensor]:
    for value in values:
        if isinstance(value, LazyTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _lazy_in(value)


def _zeros_like(tensor: Tensor) -> Array:
    return zeros(tensor.shape, DTYPES[str(tensor.dtype).removeprefix("torch.")])


def _rearranged(
    name: str,
    arrays: list[Array],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    shaped: list[Array],
) -> list[Array] | None:
    """The results of torch's function `name`, or None if it is not known to only move values.

    Args:
        arrays: The arrays of the tensors among `args`.
        shaped: Arrays that have the shapes and dtypes of the results.
    """
    first, like = arrays[0], shaped[0]

    def dimension(position: int, keyword: str = "dim", of: Array = first) -> int:
        given: int = args[position] if len(args) > position else kwargs.get(keyword, 0)
        return given % len(of.shape)

    if name in _RESHAPES or (name == "view" and like.dtype == first.dtype):
        return [first if like.shape == first.shape else first.part(0, like.shape)]
    if name == "to" and like.dtype == first.dtype:
        return [first]
    if name == "new_zeros":
        return shaped
    if name == "transpose":
        return [rearranging.transpose(first, dimension(1, "dim0"), dimension(2, "dim1"))]
    if name == "cat":
        return [rearranging.cat(arrays, dimension(1), like.dtype)]
    if name == "stack":
        dim = dimension(1, of=like)
        slices = [array.part(0, (*first.shape[:dim], 1, *first.shape[dim:])) for array in arrays]
        return [rearranging.cat(slices, dim, like.dtype)]
    if name == "unbind":
        dim = dimension(1)
        slices = [rearranging.narrow(first, dim, at, 1) for at in range(len(shaped))]
        return [array.part(0, like.shape) for array in slices]
    if name in ("chunk", "split"):
        dim, start, parts = dimension(2), 0, []
        for part in shaped:
            parts.append(rearranging.narrow(first, dim, start, part.shape[dim]))
            start += part.shape[dim]
        return parts
    if name == "__getitem__" and isinstance(args[1], slice) and args[1].step is None:
        return [rearranging.narrow(first, 0, args[1].indices(first.shape[0])[0], like.shape[0])]
    return None


def _recomputed(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    index: int,
    like: Array,
) -> Array:
    """An array that runs `func` on its whole arguments whenever it is read."""

    def real(value: Any) -> Any:
        if isinstance(value, LazyTensor):
            return torch.from_numpy(value.array.read()).view(value.dtype).view(value.shape)
        return type(value)(map(real, value)) if type(value) in (list, tuple) else value

    def fill(start: int, stop: int, out: Bytes) -> None:
        result = func(*real(args), **{key: real(value) for key, value in kwargs.items()})
        values = result if isinstance(result, Tensor) else result[index]
        out[:] = values.contiguous().view(-1)[start:stop].view(torch.uint8).numpy()

    return Computed(like.shape, like.dtype, fill)
