"""Finds out whether a torch optimizer gives the same run on pieces of a tensor as on all of it."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwise.optim.wrapped_step import CPU, Rows, StateLayout, WrappedStep
from shardwise.parallel.internals import step_without_hooks
from shardwise.schedule.rule import Options
from shardwise.schedule.rule_checks import agree, check_state

# Some optimizers factor only large matrices, or treat experts or convolutions apart. The pieces
# are multiples of 64 values, which torch's vector code rounds as it does the whole.
_SHAPES = ((128, 128), (16, 128), (4096,), (8, 8, 16), (16, 8, 4, 4))
# Of each step's gradient, so that a threshold on a norm comes into play. RAdam and Lookahead first
# show all of their update at the sixth step.
_GRAD_SCALES = (1.0, 1e-4, 1e4, 1.0, 1e-2, 1.0, 1.0)
_RANDOM = re.compile(r"rand\w*|(normal|uniform|bernoulli|dropout|multinomial|poisson)_?")
_LEAST_LR = 1e-2  # A tiny one, as in a warm-up, would hide all.


def require_elementwise(wrapped: WrappedStep, options: Options) -> None:
    """Raise `ValueError` unless the optimizer, with these options, can run on slices."""
    if isinstance(options.get("lr"), int | float):
        options = {**options, "lr": max(options["lr"], _LEAST_LR)}
    try:
        with CPU, torch.inference_mode(False), torch.no_grad():
            layout = wrapped.layout(options)
            check_state(wrapped.name, layout.tensors)
            _compare(wrapped, layout, wrapped.unstepped(options))
    except Exception as error:
        raise ValueError(
            f"{wrapped.name} cannot run as an element-wise optimizer, on slices of fp32 weights. "
            f"In a trial on the CPU: {error}"
        ) from error


class _RefusingOperations(TorchFunctionMode):
    """Results need not show a norm that only chooses a rare branch, or a little noise."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", str(func))
        if _RANDOM.fullmatch(name):
            raise ValueError(f"it calls {name}(), and random numbers depend on the slicing")
        may_be_smaller = name.startswith(("new_", "unbind"))
        if args and 0 < _numel(result) < _numel(args[0]) and not may_be_smaller:
            raise ValueError(f"it calls {name}(), whose result depends on how a tensor is sliced")
        return result


def _numel(value: object) -> int:
    """The size of a tensor, or of the largest in a list."""
    if isinstance(value, list | tuple):
        return max(map(_numel, value), default=0)
    return value.numel() if isinstance(value, Tensor) else 0


def _compare(wrapped: WrappedStep, layout: StateLayout, options: Options) -> None:
    generator = torch.Generator().manual_seed(0)
    firsts = [_draw(shape, generator, 0) for shape in _SHAPES]
    grads = [
        [_draw(shape, generator, step) * scale for shape in _SHAPES]
        for step, scale in enumerate(_GRAD_SCALES)
    ]
    whole = _train_whole(wrapped, options, firsts, grads)
    group = whole.param_groups[0]
    entries = [whole.state[param] for param in group["params"]]
    for name in {name for entry in entries for name, value in entry.items() if value is not None}:
        if name not in layout.tensors and name not in layout.scalars:
            raise ValueError(f"it keeps state[{name!r}] only for some shapes or steps")

    weights = _pieces(firsts)
    states = [
        {name: torch.zeros_like(weight, dtype=each.dtype) for name, each in layout.tensors.items()}
        for weight in weights
    ]
    aux_state, options = layout.aux_state, {**wrapped.defaults, **options}
    for step, drawn in enumerate(grads, start=1):
        for rows in map(Rows, weights, _pieces(drawn), states):
            wrapped.step([rows], options, step, aux_state)
        aux_state, written = wrapped.step_scalars(layout.tensors, options, step, aux_state)
        options = {**options, **written}

    for name in group.keys() - {"params"}:
        if isinstance(group[name], Tensor) or group[name] != options.get(name):
            raise ValueError(f"it keeps group[{name!r}], which depends on more than the step")
    starts = _pieces(firsts)
    expected = list(map(torch.sub, _pieces(group["params"]), starts))
    actual = list(map(torch.sub, weights, starts))
    for name in layout.tensors:
        expected += _pieces([entry[name] for entry in entries])
        actual += [state[name] for state in states]
    scalars = [(value, entry[name]) for name, value in aux_state.items() for entry in entries]
    if not (
        all(map(agree, expected, actual))
        and all(math.isclose(*pair, rel_tol=1e-6) for pair in scalars)
    ):
        raise ValueError(
            "it gives other results on pieces of a tensor than on the whole, so it uses a shape, "
            "other weights' values or random numbers"
        )


def _draw(shape: tuple[int, ...], generator: torch.Generator, step: int) -> Tensor:
    """Random values whose size rises or falls along the tensor, so that pieces' means differ."""
    values = torch.randn(shape, generator=generator, dtype=torch.float32)
    ends = (-2, 0) if step % 2 else (0, -2)
    return values * torch.logspace(*ends, values.numel(), dtype=torch.float32).view(shape)


def _train_whole(
    wrapped: WrappedStep, options: Options, firsts: list[Tensor], grads: list[list[Tensor]]
) -> torch.optim.Optimizer:
    """The optimizer, after it has run as its authors meant it to."""
    params = [first.clone().requires_grad_() for first in firsts]
    optimizer = wrapped.build(params, options)
    before = _attributes(optimizer)
    for drawn in grads:
        for param, grad in zip(params, drawn, strict=True):
            param.grad = grad.clone()
        with _RefusingOperations():
            step_without_hooks(optimizer)
    for name, value in _attributes(optimizer).items():
        if value != before.get(name):
            raise ValueError(f"it changes self.{name}, which is in no state dict")
    for key in optimizer.state:
        if not isinstance(key, Tensor):
            raise ValueError(f"it keeps self.state[{key!r}], which belongs to no parameter")
    return optimizer


def _attributes(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """A description of each attribute that could carry something from one step to the next."""
    return {
        name: repr(value.tolist() if isinstance(value, Tensor) else value)
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups") and isinstance(value, int | float | Collection)
    }


def _pieces(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of unequal parts of each tensor, which split both its rows and its columns."""
    pieces = []
    for tensor in tensors:
        flat = tensor.flatten(1) if tensor.ndim > 1 else tensor
        top, bottom = flat.tensor_split([len(flat) // 4])
        pieces += [top, *bottom.chunk(2, dim=-1)]
    return [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]
