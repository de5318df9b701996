"""Finding a model's and an optimizer's entries in a checkpoint, and checking that they fit."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch

from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.live import Address, Picture, dotted
from shardwise.checkpoint.metadata import TensorEntry
from shardwise.checkpoint.stored import Stored


def model_prefix(stored: Stored, picture: Picture) -> Address:
    """Where the weights are. In plain torch's checkpoints, the top-level names are the user's."""
    names = picture.model_names
    found = Counter(address[:-1] for address in stored.entries if address[-1] in names)
    if stored.manifest or not found:
        return ("model",)
    best = [prefix for prefix, count in found.items() if count == max(found.values())]
    return _only(stored, [prefix for prefix in best if prefix[-1:] == ("model",)] or best, "model")


def optimizer_prefix(stored: Stored) -> Address | None:
    found = {address[:-3] for address in stored.entries if address[-3:-1] == ("param_groups", 0)}
    return _only(stored, found, "optimizer") if found else None


def refuse_missing_optimizer(stored: Stored) -> NoReturn:
    if any("param_groups." in str(key) for address in stored.entries for key in address):
        raise CheckpointError(
            f"{stored.folder} has flattened optimizer state; load it with torch's set_state_dict"
        )
    raise CheckpointError(
        f"{stored.folder} has no optimizer state; to load only the weights, leave the optimizer out"
    )


def _only(stored: Stored, prefixes: Collection[Address], what: str) -> Address:
    if len(prefixes) > 1:
        raise CheckpointError(
            f"{stored.folder} has more than one {what}: {', '.join(sorted(map(dotted, prefixes)))}"
        )
    return next(iter(prefixes))


def saved_names(stored: Stored, prefix: Address) -> dict[str, list[Address]]:
    """The entries below `prefix`, by their next key."""
    names: dict[str, list[Address]] = {}
    for address in stored.below(prefix):
        names.setdefault(str(address[len(prefix)]), []).append(address)
    return names


def check_model(stored: Stored, prefix: Address, picture: Picture) -> None:
    saved = saved_names(stored, prefix).keys()
    own = picture.model_names
    unexpected = saved - own - picture.ties.keys()
    if missing := own - saved:
        instead = f", and has {_some(unexpected)}" if unexpected else ""
        if unexpected and not stored.manifest:
            instead += ". If those are the same weights, rename them, as from_pretrained does"
        raise CheckpointError(
            f"{stored.folder} is of another model: it lacks {_some(missing)}{instead}"
        )
    if not prefix:  # a model that was saved alone shares the top level with all else that was
        unexpected = {name for name in unexpected if "." in name}
    if unexpected:
        raise CheckpointError(
            f"{stored.folder} is of another model: this one has no {_some(unexpected)}"
        )
    for (part, name, *_), tensor in picture.tensors.items():
        if part == "model" and name not in picture.computed:
            check_tensor(stored, (*prefix, name), tensor.shape, tensor.dtype)
    for alias, name in picture.ties.items():
        if alias in saved and not stored.has_same_values((*prefix, alias), (*prefix, name)):
            raise CheckpointError(
                f"{alias} and {name} are tied in this model, but differ in {stored.folder}"
            )


def check_tensor(
    stored: Stored, address: Address, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    entry, name = stored.entries.get(address), dotted(address)
    if not isinstance(entry, TensorEntry):
        raise CheckpointError(f"{stored.folder} lacks the tensor {name}")
    if entry.shape != tuple(shape):
        raise CheckpointError(
            f"{stored.folder} is of another model: {name} has shape {entry.shape} there, "
            f"and {tuple(shape)} here"
        )
    floats = entry.dtype.is_floating_point and dtype.is_floating_point
    if not floats and entry.dtype != dtype:
        raise CheckpointError(f"{name} is {entry.dtype} in {stored.folder}, and {dtype} here")


def check_groups(
    stored: Stored, saved: list[dict[str, Any]], stateful: Collection[str], picture: Picture
) -> None:
    """Each parameter that is trained, or was, must be in the same group on both sides."""
    if len(saved) != len(picture.groups):
        raise CheckpointError(
            f"{stored.folder} has {len(saved)} parameter groups; "
            f"the optimizer has {len(picture.groups)}"
        )
    there, here = (_group_of(groups, picture.ties) for groups in (saved, picture.groups))
    for name in sorted({*stateful, *picture.slots}):
        if name not in here or there.get(name) != here[name]:
            was, now = (f"group {g[name]}" if name in g else "no group" for g in (there, here))
            raise CheckpointError(
                f"{name} is in {was} in {stored.folder}, but in {now} of the optimizer"
            )


def _group_of(groups: list[dict[str, Any]], ties: Mapping[str, str]) -> dict[str, int]:
    return {ties.get(name, name): i for i, group in enumerate(groups) for name in group["params"]}


def _some(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
