"""Methods of a model that use its weights outside a forward, where FSDP2 has not gathered them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import torch
from torch import nn

from shardwise.parallel.internals.forward_hooks import as_if_in_forward
from shardwise.parallel.internals.fsdp import is_in_forward, managed_parameters, units_of


def adapt_methods(root: nn.Module) -> None:
    """Make each such method of a model at stage 2 or 3 work, or raise an error that names it."""
    for module in root.modules():
        if _has_library_generate(type(module)):
            _override(module, "generate", lambda method: _gathering(root, method))
        if hasattr(type(module), "resize_token_embeddings"):
            _override(module, "resize_token_embeddings", _keeping_size)
    for module in {m for managed in managed_parameters(root) for m in managed.gathered_by} | {root}:
        vars(module).update(__deepcopy__=_refuse_copy, __reduce_ex__=_refuse_copy)


def _has_library_generate(kind: type) -> bool:
    """Whether its `generate` is that of transformers or PEFT. A user's own may need gradients."""
    source = getattr(getattr(kind, "generate", None), "__module__", None) or ""
    return source.startswith(("transformers.", "peft."))


def _override(module: nn.Module, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    method = getattr(module, name)
    vars(module)[name] = wraps(method)(wrap(method))


def _gathering(root: nn.Module, generate: Callable[..., Any]) -> Callable[..., Any]:
    """`generate` calls modules below the root: the model inside PEFT's wrapper, or an encoder."""

    def gathered(*args: Any, **kwargs: Any) -> Any:
        if is_in_forward(root):
            return generate(*args, **kwargs)
        # FSDP2 moves a forward's inputs, and offloaded weights make `model.device` the CPU.
        device = units_of(root)[0].device
        args = tuple(_moved(value, device) for value in args)
        kwargs = {name: _moved(value, device) for name, value in kwargs.items()}
        with torch.no_grad(), as_if_in_forward(root):
            return generate(*args, **kwargs)

    return gathered


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _keeping_size(resize: Any) -> Callable[..., Any]:
    """Scripts often resize to the size that the embeddings already have."""

    def checked(
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        rows = resize.__self__.get_input_embeddings().weight.shape[0]
        wanted = rows if new_num_tokens is None else new_num_tokens
        wanted += -wanted % (pad_to_multiple_of or 1)
        if wanted != rows:
            raise ValueError(
                f"resize_token_embeddings cannot take sharded embeddings from {rows} to {wanted} "
                "rows; resize them before shard()"
            )
        return resize.__self__.get_input_embeddings()

    return checked


def _refuse_copy(*_: object) -> NoReturn:
    raise ValueError(
        "a model at stage 2 or 3 cannot be copied or pickled, since each rank holds only a part; "
        "copy it before shard(), or take its weights with shardwise.save, export or full_state_dict"
    )
