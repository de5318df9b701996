"""Finding parameter names for optimizer state saved by index, as `state_dict()` saves it."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.contents import Contents, Hints, step_array
from shardwise.formats.huggingface.pretrained_models import model_order

#: For each group and position, what is known of the parameter, such as its shape. None matches any.
Signatures = Sequence[Sequence[Hashable | None]]

# Trainer, and most scripts, put these in a second group without weight decay.
_UNDECAYED = re.compile(r"bias|norm|(^|[._])ln(_\w+|\d*)\.", re.IGNORECASE)
_USUAL_BUFFERS = ("running_mean", "running_var", "inv_freq")


def take_optimizer(
    contents: Contents, saved: Mapping[str, Any], names: Sequence[Sequence[str]]
) -> None:
    """Set `contents.state` and `.groups` from an optimizer state dict and its groups' names."""
    state, contents.groups = dict(saved.get("state") or {}), []
    for group, own in zip(saved["param_groups"], names, strict=True):
        contents.groups.append({**group, "params": list(own)})
        for key, name in zip(group["params"], own, strict=True):
            # A distributed checkpoint turns every key into a string.
            if entry := state.pop(key, None) or state.pop(str(key), None):
                contents.state[name] = with_step(entry, group)
    if left := [key for key, entry in state.items() if entry]:
        raise ValueError(f"it has optimizer state for {left[0]!r}, which is in no group")


def with_step(entry: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parameter's state with its step count as an array, as torch stores it.

    Apex's FusedAdam keeps the count in the group, and DeepSpeed's CPUAdam as a plain integer.
    """
    step = entry.get("step", group.get("step"))
    return {**entry, "step": step_array(step)} if isinstance(step, int | float) else dict(entry)


def shapes_by_position(saved: Mapping[str, Any]) -> Signatures:
    def shape(key: Any) -> tuple[int, ...] | None:
        state = saved.get("state") or {}
        entry = state.get(key) or state.get(str(key)) or {}
        arrays = [v for name, v in entry.items() if isinstance(v, Array) and name != "step"]
        fullest = max(arrays, key=lambda array: len(array.shape), default=None)  # not a scalar
        return getattr(entry.get("exp_avg", fullest), "shape", None)

    return [[shape(key) for key in group["params"]] for group in saved["param_groups"]]


def find_names(
    contents: Contents,
    file: Path,
    signatures: Signatures,
    hints: Hints,
    signature_of: Callable[[Array], Hashable] = lambda array: array.shape,
) -> list[list[str]] | None:
    """Name the parameter at each position of each group.

    The groups in `hints` are used if they match `signatures`. Otherwise only one assignment may
    match. If there is no such assignment, return None and give the reason in `contents.unreadable`.
    """
    buffers = set(contents.buffers or ())
    candidates = {
        name: signature_of(value)
        for name, value in contents.model.items()
        if isinstance(value, Array) and value.dtype.is_float
        if name not in buffers and not name.endswith(_USUAL_BUFFERS)
    }
    filled = [list(group) for group in hints.groups or () if group]
    if list(map(len, filled)) == [len(group) for group in signatures if group]:
        given = [filled.pop(0) if group else [] for group in signatures]
        pairs = zip(chain(*given), chain(*signatures), strict=True)
        if all(name in candidates and wanted in (None, candidates[name]) for name, wanted in pairs):
            if contents.is_in_order and _infer(candidates, signatures) not in (None, given):
                contents.notes.append(
                    f"{file.name} has optimizer state by position, which is taken to be in the "
                    "given groups' order, and not in the model's"
                )
            return given
    names = _match_unique(candidates, signatures)
    if names is not None:
        return names
    if not contents.is_in_order:
        order = hints.names or model_order(contents.path / "config.json", candidates) or ()
        known = candidates.keys() <= set(order)
        candidates = {name: candidates[name] for name in order if known and name in candidates}
    if (names := _infer(candidates, signatures)) is None:
        contents.unreadable = (
            f"{file} has optimizer state by position, and the shapes do not show which parameter "
            "each entry belongs to: convert it with --groups, or sw.load it into an optimizer "
            "with the same groups"
        )
    else:
        contents.notes.append(
            f"{file.name} has optimizer state by position; each group is taken to list its "
            "parameters in the model's order"
        )
    return names


def _match_unique(
    candidates: Mapping[str, Hashable], signatures: Signatures
) -> list[list[str]] | None:
    """Match positions to parameters if every signature is unique, so order does not matter."""
    counts, names = Counter(candidates.values()), {own: name for name, own in candidates.items()}
    wanted = list(chain(*signatures))
    if len(set(wanted)) < len(wanted) or any(counts[own] != 1 for own in wanted):
        return None
    return [[names[own] for own in group] for group in signatures]


def _infer(candidates: Mapping[str, Hashable], signatures: Signatures) -> list[list[str]] | None:
    """Match in the model's order, if necessary assuming a decay group and a no-decay group."""
    names = _only_fit(candidates, signatures)
    if names is None and len(signatures) == 2:
        decayed = {n: s for n, s in candidates.items() if not _UNDECAYED.search(n)}
        others = {n: s for n, s in candidates.items() if n not in decayed}
        first, second = _only_fit(decayed, signatures[:1]), _only_fit(others, signatures[1:])
        names = first and second and first + second
    return names


def _only_fit(candidates: Mapping[str, Hashable], signatures: Signatures) -> list[list[str]] | None:
    """Find the only assignment that keeps each group in the model's order, or return None.

    A position is decided when matching from the front and from the back gives it the same
    parameter. That takes the parameter from the other groups, which may decide more positions.
    """
    found: list[list[str | None]] = [[None] * len(group) for group in signatures]
    owners: dict[str, int] = {}
    items = list(candidates.items())
    forwards, backwards = _Order(items), _Order(items[::-1])
    while any(None in group for group in found):
        settled = len(owners)
        for index, wanted in enumerate(signatures):
            earliest = forwards.earliest(wanted, owners, index)
            latest = backwards.earliest(wanted[::-1], owners, index)[::-1]
            if len(earliest) < len(wanted):
                return None
            for position, (name, other) in enumerate(zip(earliest, latest, strict=True)):
                if name == other:
                    found[index][position], owners[name] = name, index
        if len(owners) == settled:
            return None
    return [list(map(str, group)) for group in found]


class _Order:
    """Parameters in one order, indexed by signature so that a group need not visit them all."""

    def __init__(self, items: Sequence[tuple[str, Hashable]]) -> None:
        self._names = [name for name, _ in items]
        self._places: dict[Hashable | None, list[int]] = {None: list(range(len(items)))}
        for place, (_, signature) in enumerate(items):
            self._places.setdefault(signature, []).append(place)

    def earliest(
        self, wanted: Sequence[Hashable | None], owners: Mapping[str, int], group: int
    ) -> list[str]:
        """Give each of `wanted` the next match that no other group owns, until there is none."""
        names, place = [], -1
        for signature in wanted:
            places = self._places.get(signature, [])
            later = (places[at] for at in range(bisect_right(places, place), len(places)))
            place = next((p for p in later if owners.get(self._names[p], group) == group), -1)
            if place < 0:
                break
            names.append(self._names[place])
        return names
