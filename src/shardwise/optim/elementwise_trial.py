"""Finds out whether a torch optimizer gives the same run on pieces of a tensor as on all of it."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from shardwise.optim.wrapped_step import CPU, Rows, StateLayout, WrappedStep
from shardwise.parallel.internals import step_without_hooks
from shardwise.schedule.rule import Options
from shardwise.schedule.rule_checks import agree, check_state

# Some optimizers factor only large matrices, or treat convolutions apart. The pieces are multiples
# of 64 values, which torch's vector code rounds as it does the whole.
_SHAPES = ((4096,), (128, 128), (16, 8, 4, 4))
# Of each step's gradient, so that a threshold on a norm comes into play. RAdam and Lookahead first
# show all of their update at the sixth step.
_GRAD_SCALES = (1.0, 1e-4, 1e4, 1.0, 1e-2, 1.0, 1.0)
_LEAST_LR = 1e-2  # A tiny one, as in a warm-up, would hide all.


def require_elementwise(wrapped: WrappedStep, options: Options) -> None:
    """Raise `ValueError` unless the optimizer, with these options, can run on slices."""
    if isinstance(options.get("lr"), int | float):
        options = {**options, "lr": max(options["lr"], _LEAST_LR)}
    try:
        with CPU, torch.inference_mode(False), torch.no_grad():
            layout = wrapped.layout(options)
            check_state(wrapped.name, layout.tensors)
            for shape in _SHAPES:
                _compare(wrapped, layout, wrapped.unstepped(options), shape)
    except Exception as error:
        raise ValueError(
            f"{wrapped.name} cannot run as an element-wise optimizer, on slices of fp32 weights. "
            f"In a trial on the CPU: {error}"
        ) from error


def _compare(
    wrapped: WrappedStep, layout: StateLayout, options: Options, shape: tuple[int, ...]
) -> None:
    generator = torch.Generator().manual_seed(0)
    first, *drawn = torch.randn(
        (1 + len(_GRAD_SCALES), *shape), generator=generator, dtype=torch.float32
    )
    grads = [grad * scale for grad, scale in zip(drawn, _GRAD_SCALES, strict=True)]
    whole, entry = _train_whole(wrapped, options, first, grads)
    for name in entry.keys() - layout.tensors.keys() - layout.scalars.keys():
        if entry[name] is not None:
            raise ValueError(f"it keeps state[{name!r}] only for some shapes or steps")

    weights = list(_pieces(first))
    states = [
        {name: torch.zeros_like(weight, dtype=each.dtype) for name, each in layout.tensors.items()}
        for weight in weights
    ]
    aux_state, options = layout.aux_state, {**wrapped.defaults, **options}
    for step, grad in enumerate(grads, start=1):
        for rows in map(Rows, weights, _pieces(grad), states):
            wrapped.step([rows], options, step, aux_state)
        aux_state, written = wrapped.step_scalars(layout.tensors, options, step, aux_state)
        options = {**options, **written}

    pairs = [(whole - first, [w - start for w, start in zip(weights, _pieces(first), strict=True)])]
    pairs += [(entry[name], [state[name] for state in states]) for name in layout.tensors]
    if not all(all(map(agree, _pieces(expected), pieces)) for expected, pieces in pairs) or not all(
        math.isclose(value, entry[name], rel_tol=1e-4) for name, value in aux_state.items()
    ):
        raise ValueError(
            "it gives other results on pieces of a tensor than on the whole, so it uses a norm, a "
            "sum or a shape, or random numbers"
        )


def _train_whole(
    wrapped: WrappedStep, options: Options, first: Tensor, grads: list[Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """The weights and the state after the optimizer has run as its authors meant it to."""
    param = first.clone().requires_grad_()
    optimizer = wrapped.build([param], options)
    numbers = {name: v for name, v in vars(optimizer).items() if type(v) in (int, float)}
    for grad in grads:
        param.grad = grad.clone()
        step_without_hooks(optimizer)
    for name, value in numbers.items():
        if getattr(optimizer, name) != value:
            raise ValueError(f"it changes self.{name}, which is in no state dict")
    return param.detach(), optimizer.state[param]


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Copies of unequal parts of `tensor`, which split both its rows and its columns."""
    flat = tensor.flatten(1) if tensor.ndim > 1 else tensor
    top, bottom = flat.tensor_split([len(flat) // 4])
    for piece in (top, *bottom.chunk(2, dim=-1)):
        yield piece.clone(memory_format=torch.contiguous_format)
