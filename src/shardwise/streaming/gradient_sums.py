"""Adds up in fp32 the gradients that a 16-bit weight gets from several slices of a batch.

Autograd would add them in the weight's dtype, which errs by 0.8% over 64 slices in bf16.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class _Sum:
    total: Tensor | None = None


class GradientSums:
    """Makes aliases of parameters. Each parameter gets the sum of its aliases' gradients, once."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._sources: dict[int, tuple[Tensor, _Sum]] = {}
        for param in params:
            if param.requires_grad and param.dtype in (torch.bfloat16, torch.float16):
                total = _Sum()
                self._sources[id(param)] = _HandOnSum.apply(param, total), total

    def aliases(self) -> dict[int, Tensor]:
        """Return a new alias of each 16-bit parameter that is trained, by the parameter's `id`."""
        return {key: _AddToSum.apply(*source) for key, source in self._sources.items()}


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: _Sum) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.sum, ctx.dtype = total, weight.dtype
        return weight.view_as(weight)


class _AddToSum(_Alias):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            ctx.sum.total = grad.float() if ctx.sum.total is None else ctx.sum.total.add_(grad)
        return None, None


class _HandOnSum(_Alias):
    """Autograd runs this after every `_AddToSum` of its output, although they pass it nothing."""

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None]:
        total, ctx.sum.total = ctx.sum.total, None
        return None if total is None else total.to(ctx.dtype), None
