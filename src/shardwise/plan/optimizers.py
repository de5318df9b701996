"""Builds the optimizer that `--optimizer` and `--optimizer-args` describe."""

import ast
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import shardwise as sw
from shardwise.optim.registry import NAMED_OPTIMIZERS

if TYPE_CHECKING:
    from torch import nn

    from shardwise.optim.base import Optimizer

_SET_BY_FLAGS = {"lr", "weight_decay", "max_grad_norm", "overlap", "offload_grads"}
_SET_BY_US = {"params", "model", "storage", "loss_scaling"}


def parse_arguments(text: str | None) -> dict[str, Any]:
    """`name=value` pairs between commas. A value is a Python literal, or else a word."""
    arguments = {}
    for pair in re.split(r",\s*(?=\w+\s*=)", text) if text else ():
        name, _, value = map(str.strip, pair.partition("="))
        if not (name.isidentifier() and value):
            raise ValueError(
                f"--optimizer-args takes name=value pairs between commas, not {pair!r}"
            )
        if name in _SET_BY_FLAGS:
            raise ValueError(f"--optimizer-args cannot set {name}: pass --{name.replace('_', '-')}")
        if name in _SET_BY_US:
            raise ValueError(f"--optimizer-args cannot set {name}")
        if name in arguments:
            raise ValueError(f"--optimizer-args sets {name} twice")
        arguments[name] = parse_value(value)
    return arguments


def parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return {"true": True, "false": False, "none": None, "null": None}.get(text.lower(), text)


def build_named(
    name: str,
    arguments: str | None,
    model: "nn.Module",
    *,
    decay_vectors: bool = False,
    **keywords: Any,
) -> "Optimizer":
    """Build the registry's optimizer `name` for `model`. A wrapper, such as SAM, wraps AdamW."""
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors}]
    if not decay_vectors:
        groups[1]["weight_decay"] = 0.0
    algorithm, keywords = NAMED_OPTIMIZERS[name], keywords | parse_arguments(arguments)
    build: Callable[..., Optimizer] = getattr(sw, algorithm.class_name)
    if algorithm.traits.wraps_optimizer:
        own = {
            key: keywords.pop(key) for key in algorithm.traits.wrapper_options if key in keywords
        }
        return build(sw.AdamW(groups, model=model, **keywords), model=model, **own)
    if algorithm.torch_class:
        import torch

        build = partial(build, getattr(torch.optim, algorithm.torch_class))
    if not algorithm.has_weight_decay:
        keywords.pop("weight_decay", None)
        groups = [group | {"weight_decay": 0.0} for group in groups]
    if not algorithm.traits.uses_gradients:
        keywords.pop("max_grad_norm", None)
    return build(groups, model=model, **{"lr": algorithm.lr, **algorithm.options} | keywords)
