"""The groups' hyperparameters, as a step sees them."""

from collections.abc import Collection, Sequence
from typing import Any

from shardwise.schedule.binding import Groups
from shardwise.schedule.rule import Options


def read_options(groups: Groups, names: Collection[str]) -> list[Options]:
    """A copy, because the user may change a group while its update is still running."""
    return [{name: _plain(group[name]) for name in names} for group in groups]


def first_change(before: Sequence[Options], now: Sequence[Options]) -> str | None:
    for index, (old, new) in enumerate(zip(before, now, strict=False)):
        for name, value in old.items():
            if value != new[name]:
                return f"param_groups[{index}][{name!r}]"
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if hasattr(value, "item") else value
