"""Measure a mixture of experts by its weights, which transformers stacks in three dimensions."""

from typing import NamedTuple

from torch import Tensor, nn


class Mixture(NamedTuple):
    """The values that a block's mixture of experts computes for one token."""

    inner: int  # the intermediate sizes of the token's experts and of any shared MLP, summed
    routed: int  # the copies of the token that its experts get, and their outputs


def measure_mixture(block: nn.Module, width: int, experts_used: int) -> Mixture | None:
    """Return the sizes of the block's mixture, or None if it has none. MLPs are taken as gated."""
    if not (stacks := _stacks(block)):
        return None
    shared = sum(
        parameter.numel()
        for name, parameter in block.named_parameters()
        if parameter.ndim == 2 and ("shared" in name or name.startswith("mlp."))
    )
    used = sum(stack[:experts_used].numel() for stack in stacks)
    return Mixture((used + shared) // (3 * width), 2 * experts_used * width)


def idle_count(model: nn.Module, experts_used: int) -> int:
    """Count the parameters of the experts that a token skips."""
    return sum(stack[experts_used:].numel() for stack in _stacks(model))


def _stacks(module: nn.Module) -> list[Tensor]:
    return [p for name, p in module.named_parameters() if "experts" in name and p.ndim == 3]
