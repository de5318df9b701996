"""Freeze the parameters that `--freeze` and `--train-only` say are not to be trained."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from shardwise.plan.request import Request
from shardwise.plan.towers import LeftOut, left_out

# A whole part such as `[8-15]` or `[0,30-31]`, which the shell's rules would read digit by digit.
_NUMBERS = re.compile(r"(?<![^.])\[(\d+(?:-\d+)?(?:, ?\d+(?:-\d+)?)+|\d+-\d+)\](?![^.])")
_DIGITS_IN_BRACKETS = re.compile(r"\[[^\]]*\d\d[^\]]*\]")


def freeze(model: nn.Module, request: Request) -> None:
    """Clear `requires_grad` as the flags say. A tied parameter is matched by any of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    towers = [module.name for module in model.modules() if isinstance(module, LeftOut)]

    def matched(flag: str, patterns: Iterable[str]) -> set[nn.Parameter]:
        found: set[nn.Parameter] = set()
        for pattern in patterns:
            if unclear := _DIGITS_IN_BRACKETS.search(_NUMBERS.sub("", pattern)):
                raise ValueError(
                    f"{flag} {pattern!r}: {unclear[0]} could be one number or several digits. "
                    "Name blocks as in layers.12, layers.[1,2] or layers.[8-15]"
                )
            names = [name for name in parameters if _matches(name, pattern)]
            # Asking to freeze a tower is harmless. But `attn` is meant for the text's `self_attn`.
            freezes_tower = flag == "--freeze" and any(_matches(each, pattern) for each in towers)
            if not names and not freezes_tower:
                raise ValueError(f"{flag} {pattern!r} {_why_unmatched(model, pattern)}")
            found.update(parameters[name] for name in names)
        return found

    frozen = matched("--freeze", request.freeze)
    if request.train_only:
        frozen |= set(parameters.values()) - matched("--train-only", request.train_only)
    for parameter in frozen:
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ValueError("--freeze and --train-only leave no parameter to train")


def _matches(name: str, pattern: str) -> bool:
    """Match whole parts between dots, so that `layers.1` is not also `layers.10`."""
    if listed := _NUMBERS.search(pattern):
        return any(
            _matches(name, _NUMBERS.sub(part, pattern, count=1))
            for part in name.split(".")
            if part.isdecimal() and _is_listed(int(part), listed[1])
        )
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _is_listed(number: int, ranges: str) -> bool:
    ends = (each.split("-") for each in ranges.split(","))
    return any(int(each[0]) <= number <= int(each[-1]) for each in ends)


def _why_unmatched(model: nn.Module, pattern: str) -> str:
    cause = "matches no parameter"
    if name := next((name for name in left_out(model) if _matches(name, pattern)), None):
        cause = f"matches only parameters that text cannot train, such as {name}"
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    close = get_close_matches(pattern, {part for name in names for part in name.split(".")}, n=1)
    guess = f"did you mean {close[0]}? " if close else ""
    return (
        f"{cause}: {guess}A pattern is one or more whole parts of a name such as "
        f"{names[len(names) // 2]}, with the wildcards *, ? and [0-9]"
    )
