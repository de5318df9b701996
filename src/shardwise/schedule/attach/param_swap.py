"""Runs a model on temporary replacements for its weights, a block at a time, for ZeroFlow.

A module has every parameter below it replaced for as long as it runs, except those of blocks,
which replace their own. The hooks come after FSDP2's, and so find the gathered weights.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from shardwise.parallel.ddp import forward_only
from shardwise.parallel.internals import parameters_by_name, register_early_pre_hook
from shardwise.parallel.internals.fsdp import reset_after_error, shards_behind_gathered
from shardwise.parallel.layout import is_dtensor
from shardwise.parallel.recovery import recover_all
from shardwise.parallel.structure import blocks_of

#: From a parameter's `id` and its whole value, the tensor to use in its place.
Substitute = Callable[[int, Tensor], Tensor]
_Use = tuple[nn.Module, str]  # a tied parameter has several


def _sequence_elements(model: nn.Module) -> list[nn.Module]:
    return [
        child for module in model.modules() if isinstance(module, nn.Sequential) for child in module
    ]


class ParamSwap:
    def __init__(self, model: nn.Module, param_ids: Collection[int]) -> None:
        self._model = model
        self._substitute: Substitute | None = None
        self._uses: dict[nn.Module, dict[_Use, int]] = {}
        self._originals: dict[_Use, Tensor] = {}
        self._replaced_by: dict[nn.Module, list[_Use]] = {}
        self.unseen = set(param_ids)  # that no module has run on

        blocks = set(blocks_of(model) or _sequence_elements(model))
        shards = shards_behind_gathered(model)

        def survey(module: nn.Module) -> dict[_Use, int]:
            own = {n: id(shards.get(id(p), p)) for n, p in parameters_by_name(module).items()}
            uses = {(module, name): key for name, key in own.items() if key in param_ids}
            for child in module.children():
                below = survey(child)
                uses |= {} if child in blocks else below
            self._uses[module] = uses
            return uses

        survey(model)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Keep the hooks on the model, which do nothing outside `using`."""
        with ExitStack() as stack:
            stack.enter_context(forward_only(self._model))
            # Compiled code would not see the hooks.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for module in filter(self._uses.get, self._uses):
                stack.enter_context(register_early_pre_hook(module, self._enter))
                stack.enter_context(
                    module.register_forward_hook(self._leave, prepend=True, always_call=True)
                )
            yield

    @contextmanager
    def using(self, substitute: Substitute | None) -> Iterator[None]:
        """Swap weights during forwards in here, inside `hooked`. An error leaves none swapped."""
        self._substitute = substitute
        try:
            yield
        except BaseException:
            self._leave_all()
            recover_all()
            reset_after_error(self._model)
            raise
        finally:
            self._leave_all()
            self._substitute = None

    def _leave_all(self) -> None:
        for module in list(self._replaced_by):
            self._leave(module)

    def _enter(self, module: nn.Module, *_: object) -> None:
        if self._substitute is None:
            return
        made: dict[int, Tensor] = {}
        for use, key in self._uses[module].items():
            parameters, name = parameters_by_name(use[0]), use[1]
            # A shard is gathered by some module further in.
            if use not in self._originals and not is_dtensor(original := parameters[name]):
                if key not in made:
                    made[key] = self._substitute(key, original.detach())
                self._replaced_by.setdefault(module, []).append(use)
                self._originals[use], parameters[name] = original, made[key]
        self.unseen.difference_update(made)

    def _leave(self, module: nn.Module, *_: object) -> None:
        for owner, name in self._replaced_by.pop(module, ()):
            parameters_by_name(owner)[name] = self._originals.pop((owner, name))
