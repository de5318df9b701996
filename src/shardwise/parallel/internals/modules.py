"""The private tables in which a module keeps its parameters, buffers and hooks."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

#: The attribute that holds a module's own buffers.
BUFFERS = "_buffers"
#: The attributes that every module has.
STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after the module's own forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def input_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before the module's own forward."""
    return list(module._forward_pre_hooks.values())


def output_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that are given the module's output, or that output's gradient."""
    tables = module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for table in tables for hook in table.values()]


def is_foreign(hook: Callable[..., Any]) -> bool:
    """Whether a module's hook is neither FSDP2's nor one of shardwise."""
    source = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return not source.startswith(("torch.distributed.fsdp.", "shardwise."))


@contextmanager
def parameters_replaced(
    modules: Iterable[nn.Module], replacements: Mapping[int, Tensor]
) -> Iterator[None]:
    """Put tensors in the places of parameters, which `replacements` names by their `id`."""
    places = [
        (module._parameters, name, param)
        for module in modules
        for name, param in module._parameters.items()
        if id(param) in replacements
    ]
    try:
        for table, name, param in places:
            table[name] = replacements[id(param)]  # type: ignore[assignment]
        yield
    finally:
        for table, name, param in places:
            table[name] = param
