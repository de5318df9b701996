"""Runs MLPs and norms on a tile of tokens at a time, so that one long sequence fits."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.streaming import slices, trial
from shardwise.streaming.calls import Call, apply_effects
from shardwise.streaming.override import ForwardOverride

#: The most elements of a module's input that one tile has: 8,192 tokens of width 4,096.
TILE_ELEMENTS = 1 << 25

# A class with such a name is only a candidate: a trial decides.
_TOKEN_WISE_NAMES = re.compile("mlp|feedforward|ffn|moe|layernorm|rmsnorm", re.IGNORECASE)
_TRIAL_SIZE = 16  # along each dimension but the last


def token_wise_modules(root: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the outermost modules below `root` that may treat each token alone, but no block."""
    for child in root.children():
        is_candidate = _TOKEN_WISE_NAMES.search(type(child).__name__)
        if is_candidate and blocks.isdisjoint(child.modules()):
            yield child
        else:
            yield from token_wise_modules(child, blocks)


class TiledForward(ForwardOverride):
    """Cuts an input of more than `TILE_ELEMENTS` into tiles, if a trial shows that to be right."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._trials: dict[Any, list[bool] | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(inputs, Tensor) and inputs.ndim > 1 and inputs.numel() > TILE_ELEMENTS:
            return self._run_in_tiles(inputs)
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_in_tiles(self, inputs: Tensor) -> Any:
        modules = list(self.module.modules())
        call, _ = Call.of(partial(_on_tokens, self.__wrapped__, inputs.ndim), (inputs,), {})
        if (outputs := self._try(modules, call, inputs)) is None:
            return self.__wrapped__(inputs)

        tokens = [inputs.flatten(0, -2)]
        count = math.ceil(len(tokens[0]) / _tile_tokens(inputs))
        slicing = slices.Slicing(math.ceil(len(tokens[0]) / count), [True], outputs)
        if torch.is_grad_enabled():
            load = slices.save_for_backward(tokens)
            effects = slices.checkpoint_in_slices(modules, call, tokens, slicing, load)
        else:
            effects = slices.run_in_slices(call, tokens, slicing)
        result = apply_effects(effects, (), {})
        return _map_first(lambda first: first.unflatten(0, inputs.shape[:-1]), result)

    def _try(self, modules: list[nn.Module], call: Call, inputs: Tensor) -> list[bool] | None:
        """Return `Slicing.outputs`, or None if the module is not token-wise."""
        sample = inputs[(slice(_TRIAL_SIZE),) * (inputs.ndim - 1)]
        key = trial.cache_key(modules, call, [sample]), tuple(size > 1 for size in sample.shape)
        try:
            trial.require_no_hooks(modules[1:])
            if key not in self._trials:
                self._trials[key] = None
                whole = trial.noise_like(sample)
                tokens = [whole.flatten(0, -2)]
                self._trials[key] = trial.try_slices(
                    modules, call, tokens, [True], [whole], repeats=_tile_tokens(inputs)
                )
        except trial.CannotSliceError:
            return None
        return self._trials[key]


def _tile_tokens(inputs: Tensor) -> int:
    return max(TILE_ELEMENTS // inputs.shape[-1], 1)


def _on_tokens(forward: Callable[[Tensor], Any], ndim: int, inputs: Tensor) -> Any:
    """Give a list of tokens to `forward` as one sequence, and return its output as a list."""
    inputs = inputs[(None,) * (ndim - inputs.ndim)]

    def flatten(output: Tensor) -> Tensor:
        if output.shape[:-1] != inputs.shape[:-1]:
            raise trial.CannotSliceError("returns no vector for each token")
        return output.flatten(0, -2)

    return _map_first(flatten, forward(inputs))


def _map_first(function: Callable[[Tensor], Tensor], result: Any) -> Any:
    """A mixture of experts may return its router's scores too, which are already flat."""
    return (function(result[0]), *result[1:]) if type(result) is tuple else function(result)
