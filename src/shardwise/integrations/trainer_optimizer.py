"""Builds a shardwise optimizer from `TrainingArguments`."""

import inspect
import math
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from shardwise.optim.adamw import AdamW
from shardwise.optim.base import Optimizer
from shardwise.optim.elementwise import Elementwise
from shardwise.optim.registry import named_for_muon
from shardwise.optim.wrapper import AnyOptimizer, Wrapper

# TrainingArguments has these, so a second value could only disagree.
_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "max_grad_norm": "max_grad_norm",
}


def check_choice(kind: Any, keywords: Mapping[str, Any]) -> None:
    """Raise for an `optimizer_cls_and_kwargs` that this Trainer could not build."""
    is_wrapper = isinstance(kind, type) and issubclass(kind, Wrapper)
    base = keywords.get("base_optimizer", AdamW) if is_wrapper else kind
    if not (isinstance(base, type) and issubclass(base, Optimizer)):
        raise TypeError(
            f"this Trainer takes one of shardwise's optimizer classes, not {base!r}; for one of "
            "torch's, pass (sw.Elementwise, {'optimizer_class': ...})"
        )
    if issubclass(base, Elementwise) and not isinstance(keywords.get("optimizer_class"), type):
        raise TypeError("Elementwise needs a class, as in {'optimizer_class': torch.optim.NAdam}")
    if "model" in keywords:
        raise ValueError("leave model out of the optimizer's keywords: the Trainer supplies it")


def build_optimizer(
    kind: Any, keywords: Mapping[str, Any], model: nn.Module, args: Any, decayed: Collection[str]
) -> AnyOptimizer:
    """Build the optimizer with the stock Trainer's two groups, so its checkpoints load too."""
    own = dict(keywords)
    if kind.traits.wraps_optimizer:
        outer = {key: own.pop(key) for key in kind.traits.wrapper_options if key in own}
        base = build_optimizer(own.pop("base_optimizer", AdamW), own, model, args, decayed)
        wrapper: AnyOptimizer = kind(base, model=model, **outer)
        return wrapper
    for keyword, argument in _ARGUMENTS.items():
        if own.pop(keyword, getattr(args, argument)) != getattr(args, argument):
            raise ValueError(
                f"{keyword}={keywords[keyword]} disagrees with {argument}="
                f"{getattr(args, argument)} in the TrainingArguments: set only that"
            )
    if own.get("overlap") == "backward":
        if args.max_grad_norm:
            raise ValueError(
                "overlap='backward' updates weights before the gradient norm is known, so it "
                "cannot clip: set max_grad_norm=0 in the TrainingArguments, or use 'forward'"
            )
    elif kind.traits.uses_gradients:
        own["max_grad_norm"] = args.max_grad_norm or math.inf  # inf measures without clipping
    trained = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    groups = [
        {"params": [param for name, param in trained if name in decayed]},
        {"params": [param for name, param in trained if name not in decayed], "weight_decay": 0.0},
    ]
    wrapped = [own.pop("optimizer_class")] if issubclass(kind, Elementwise) else []
    accepted = _wrapped_keywords(*wrapped) if wrapped else _keywords_of(kind)
    usual, name = {"lr": args.learning_rate}, (*wrapped, kind)[0].__name__
    if "weight_decay" in accepted:
        usual["weight_decay"] = args.weight_decay
    elif args.weight_decay:
        raise ValueError(f"{name} takes no weight_decay: set the TrainingArguments' to 0")
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    for named in (adam, named_for_muon(adam)):
        if named.keys() <= accepted:  # Adam's betas would not suit a class such as Lion.
            usual |= named
    optimizer: Optimizer = kind(*wrapped, groups, model=model, **usual | own)
    return optimizer


def _wrapped_keywords(wrapped: type) -> set[str]:
    """The names that a torch optimizer takes, less betas and epsilon if they are not Adam's."""
    defaults = {name: p.default for name, p in inspect.signature(wrapped).parameters.items()}
    is_like_adam = (defaults.get("betas"), defaults.get("eps")) == ((0.9, 0.999), 1e-8)
    return set(defaults) if is_like_adam else defaults.keys() - {"betas", "eps"}


def _keywords_of(kind: type) -> set[str]:
    """The names that a class's constructor takes, with those that it passes on to its bases."""
    names: set[str] = set()
    for base in kind.__mro__[: kind.__mro__.index(Optimizer)]:
        if "__init__" in vars(base):
            parameters = inspect.signature(vars(base)["__init__"]).parameters
            names.update(parameters)
            if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
                break
    return names
