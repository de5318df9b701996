"""Take typed values out of a record. Each is removed as it is read, so the rest is unused."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from shardwise.finetune.data.readers import limits

Fields = dict[str, Any]

#: The fields in which data sets attach something other than text to a record or a turn.
MEDIA = tuple(
    kind + ending
    for kind in ("image", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths")
)

# A JSON escape can spell one, and tokenizers reject it without saying where it is.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# A string literal, or a gap between objects, where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=\})\s+(?=\{)""")


def casefolded(fields: Mapping[str, Any]) -> Fields:
    folded = {str(name).strip().casefold(): value for name, value in fields.items()}
    if len(folded) < len(fields):
        ((repeated, _),) = Counter(str(name).strip().casefold() for name in fields).most_common(1)
        raise ValueError(f'two fields are called "{repeated}", ignoring case')
    return folded


def listed(names: Iterable[str]) -> str:
    """Return the names of fields, for a message."""
    return f"{', '.join(str(name).strip() for name in names) or 'none':.200}"


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, list | dict) and not value)


def require_unicode(text: str, what: str) -> None:
    if not text.isascii() and _LONE_SURROGATE.search(text):
        raise ValueError(f"{what} has an unpaired surrogate, which is not valid Unicode")


def parsed(value: Any) -> Any:
    """Return what a string spells as JSON, or in Python as pandas does; otherwise the value."""
    if not isinstance(value, str):
        return value
    try:
        for parse in (json.loads, ast.literal_eval, _parse_array):
            with suppress(SyntaxError, ValueError, TypeError, MemoryError):
                value = parse(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError(limits.TOO_DEEP) from None
    if limits.is_too_deep(value):
        raise ValueError(limits.TOO_DEEP)
    return value


def _parse_array(text: str) -> Any:
    """Read a NumPy array of objects, which is how `datasets` writes a list into a CSV cell."""
    if not text.startswith("[{"):
        return text
    return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or ",", text))


def pop_string(fields: Fields, name: str, *, optional: bool = False) -> str:
    value = fields.pop(name, None)
    if value is None:
        if optional:
            return ""
        raise ValueError(f'"{name}" must be a string, but is missing or null')
    if type(value) in (int, float) and value == value:  # as it would be in a CSV file
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f'"{name}" must be a string, not {json.dumps(value, default=str):.40}')
    require_unicode(value, f'"{name}"')
    return value


def pop_list(fields: Fields, name: str) -> list[Any]:
    """Return a list field, which a CSV cell spells as a string."""
    value = parsed(fields.pop(name, None) or [])
    if not isinstance(value, list):
        raise ValueError(f'"{name}" must be a list, not {value!r:.40}')
    return value


def pop_flag(fields: Fields, name: str) -> bool | None:
    """Return a field that is true or false. A field with any other value stays, and gives None."""
    value = fields.get(name)
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().casefold())
    if not isinstance(value, bool):
        return None
    del fields[name]
    return value


def as_number(value: Any) -> float | None:
    """Return a number, which a CSV cell spells as a string; None for any other value."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def without_nulls(value: Any) -> Any:
    """Remove the null members of objects, at any depth.

    A table with a schema, such as Parquet, gives each object the members of all the others in its
    column, as nulls.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
