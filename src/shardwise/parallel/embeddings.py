"""Gathers an offloaded model's embedding and head on their own, and not with the root module.

They are the largest weights. Apart from the root, they leave the device while the blocks run, and
the first block does not wait for the head's update.

Unlike a block's, their weights are often read from outside, as by a fused loss. So during the
model's forward their modules show the whole parameters, which have no memory until they are used.
Any use but a single call of the module holds them as the root's are held, until backward ends.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import (
    as_no_view,
    is_in_backward,
    is_view_of,
    register_early_pre_hook,
    tensors_in,
)
from shardwise.parallel.internals.fsdp import Unit, initialize, is_in_forward, units_of
from shardwise.parallel.internals.modules import input_hooks_of, is_foreign, output_hooks_of
from shardwise.parallel.layout import can_be_sharded
from shardwise.parallel.lockstep import Lockstep


def find_embedding_and_head(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Outside `blocks`, the largest embedding, and the last layer with an output for each token."""
    skipped = {model, *(module for block in blocks for module in block.modules())}
    leaves = [
        module
        for module in model.modules()
        if module not in skipped
        and next(module.children(), None) is None
        and any(map(can_be_sharded, module.parameters()))
    ]
    embeddings = [module for module in leaves if isinstance(module, nn.Embedding)]
    if not embeddings:
        return []
    sizes = {module.num_embeddings for module in embeddings}
    heads = [m for m in leaves if isinstance(m, nn.Linear) and m.out_features in sizes]
    return [max(embeddings, key=lambda m: m.num_embeddings * m.embedding_dim), *heads[-1:]]


class GatherOnUse:
    """Hooks `model`, whose embedding and head are the sharded `modules`."""

    prepares_weights = True  # see `register_early_pre_hook`

    def __init__(self, model: nn.Module, modules: Sequence[nn.Module], lockstep: Lockstep) -> None:
        self._model, self._lockstep = model, lockstep
        self._units = [units_of(module)[0] for module in modules]
        self._called: set[Unit] = set()
        self._action = lockstep.add_action("end its forward")
        register_early_pre_hook(model, self)
        model.register_forward_hook(self._after_forward)
        for unit in self._units:
            unit.gathers_in_backward = not _has_forward_of(nn.Embedding, unit.module)
            unit.module.register_forward_pre_hook(self._before_call, prepend=True)
            # Ahead of the user's hooks, and again after FSDP2's, which puts the shards back.
            unit.module.register_forward_hook(self._after_call, prepend=True)
            unit.module.register_forward_hook(self._after_call)
            if _has_forward_of(nn.Linear, unit.module):
                unit.module.register_forward_hook(_without_view, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: object) -> None:
        """The model's forward pre-hook."""
        if is_in_forward(self._model):  # and not in its recomputation
            self._called.clear()
            for unit in self._units:
                unit.is_held = False
                unit.guard(partial(_hold, unit))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_call(self, module: nn.Module, *_: object) -> None:
        (unit,) = units_of(module)
        initialize(self._model)  # in case the embedding is called first, on its own
        unit.release_guard()
        # A pre-hook, such as weight norm's, may use the weights unseen.
        is_hooked = any(map(is_foreign, input_hooks_of(module)))
        if is_in_forward(self._model):
            unit.is_held |= unit in self._called or (is_hooked and not unit.gathers_in_backward)
            self._called.add(unit)
        elif is_in_backward():
            unit.gather()
        elif is_hooked or any(map(is_foreign, output_hooks_of(module))):
            unit.gathers_in_backward = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_call(self, module: nn.Module, _: object, output: object) -> None:
        (unit,) = units_of(module)
        if is_in_forward(self._model):
            _hold_if_returned(unit, output)
            if not unit.is_held:
                unit.guard(partial(_hold, unit))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, _: nn.Module, __: object, output: Any) -> None:
        for unit in self._units:
            _hold_if_returned(unit, output)
            unit.release_guard()
        here = [unit.is_held for unit in self._units]
        if not torch.is_grad_enabled():
            for unit in self._units:
                unit.is_held = False
            return
        # The ranks must reduce a gradient at the same point, however each has used the weights.
        anywhere = self._lockstep.agree(self._action, here)
        for unit, is_used, is_held in zip(self._units, here, anywhere, strict=True):
            unit.is_held |= is_held
            for tensor in tensors_in(output) if is_held else ():
                if tensor.grad_fn is not None:
                    tensor.register_hook(partial(_hold_in_backward, unit, is_used))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hold(unit: Unit) -> None:
    unit.release_guard()
    unit.is_held = True
    unit.gather()


def _hold_if_returned(unit: Unit, output: object) -> None:
    if any(is_view_of(t, shard.gathered) for t in tensors_in(output) for shard in unit.shards):
        _hold(unit)


def _hold_in_backward(unit: Unit, needs_weights: bool, _: Tensor) -> None:
    """Another pass may have come between a forward and its backward, and released the unit."""
    unit.is_held = True
    if needs_weights:
        unit.gather()


def _has_forward_of(kind: type[nn.Module], module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is kind.forward


def _without_view(_: nn.Module, __: object, output: object) -> object:
    """A layer with a bias returns a view, on which an in-place change would drop FSDP2's hook."""
    return as_no_view(output) if isinstance(output, Tensor) else output
