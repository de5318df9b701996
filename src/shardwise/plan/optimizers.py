"""The optimizers that `plan` and `finetune` offer. A new one is one entry."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import shardwise as sw

if TYPE_CHECKING:
    from torch import nn

    from shardwise.optim.base import Optimizer

_SET_BY_FLAGS = {"lr", "weight_decay", "max_grad_norm", "overlap", "offload_grads"}
_ASSUMED_AUTO_INTERVAL = 2


@dataclass(frozen=True)
class Algorithm:
    """The size of its state is not here: the planner builds it on a meta model, and asks."""

    class_name: str  # in `shardwise`; the class itself would make `--help` import torch
    #: From its options, the share of stored state that an average step reads and writes back.
    moved_share: Callable[[Mapping[str, Any]], float] = lambda _: 1.0


def _once_a_window(options: Mapping[str, Any]) -> float:
    interval = options["update_interval"]
    window = 1 / (_ASSUMED_AUTO_INTERVAL if interval == "auto" else int(interval))
    selection = 1 / int(options["select_interval"]) if options["topk_ratio"] else 0
    return window + selection * (1 - window)


OPTIMIZERS = {
    "adamw": Algorithm("AdamW"),
    "zenflow": Algorithm("ZenFlow", _once_a_window),
    "apollo": Algorithm("Apollo"),
    "apollo-mini": Algorithm("ApolloMini"),
    "galore": Algorithm("GaLore"),
}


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
        try:
            arguments[name] = ast.literal_eval(value)
        except (SyntaxError, ValueError):
            arguments[name] = {"true": True, "false": False, "none": None}.get(value.lower(), value)
    return arguments


def build_named(
    name: str, arguments: str | None, model: "nn.Module", **keywords: Any
) -> "Optimizer":
    matrices = [parameter for parameter in model.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.ndim <= 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    build: Callable[..., Optimizer] = getattr(sw, OPTIMIZERS[name].class_name)
    return build(groups, model=model, **keywords, **parse_arguments(arguments))
