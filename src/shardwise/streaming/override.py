"""Replaces the `forward` of one module, beneath the hooks that FSDP2 and others put on it."""

import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


class ForwardOverride:
    """An object that is a module's `forward`, and follows it into copies and pickles."""

    def __init__(self, module: nn.Module) -> None:
        # Weak, so that `del model` frees the weights without the garbage collector.
        self._module = weakref.ref(module)
        self._replaced: Callable[..., Any] | None = vars(module).get("forward")
        vars(module)["forward"] = self

    @classmethod
    def remove_from(cls, module: nn.Module) -> None:
        if isinstance(override := vars(module).get("forward"), cls):
            del vars(module)["forward"]
            if override._replaced is not None:
                vars(module)["forward"] = override._replaced

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError("the module of this forward has been deleted")
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward. `inspect.signature` looks for it under this name."""
        return self._replaced or MethodType(type(self.module).forward, self.module)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))
