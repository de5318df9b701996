"""Checking that a checkpoint's entries match a live model and optimizer."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwise.checkpoint.live import LiveState
from shardwise.checkpoint.tensors import torch_dtype
from shardwise.formats.arrays.arrays import Array
from shardwise.formats.contents import Contents
from shardwise.formats.errors import CheckpointError, some
from shardwise.formats.huggingface.pretrained_models import is_pretrained
from shardwise.formats.values import Address, dotted, have_same_values
from shardwise.parallel.structure import is_peft, plain_name, unwrap

# Older Hugging Face checkpoints hold these buffers, which models now compute themselves.
_OUTDATED = r"rotary_emb\.inv_freq$|position_ids$|\.attn\.(masked_)?bias$"


def follow_names(contents: Contents, model: nn.Module, live: LiveState) -> Contents:
    """Rename the checkpoint's weights to the names that `model` uses.

    Wrapper prefixes are dropped. As in `from_pretrained`, a base model's prefix is added or
    removed, and outdated buffers are ignored.
    """
    own = {*live.model_names, *live.ties}
    if not contents.is_ours:
        model = unwrap(model)
        prefix = f"{getattr(model, 'base_model_prefix', '')}."
        ignored = [_OUTDATED, *(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        contents = contents.without_wrappers(own).renamed(
            lambda n: next((m for m in (n, prefix + n, n.removeprefix(prefix)) if m in own), n)
        )
        weights = contents.weights()
        kept = [n for n in weights if n in own or not any(re.search(p, n) for p in ignored)]
        contents = replace(contents, model={name: weights[name] for name in kept}, ties={})
    weights = contents.weights()
    first = {name: weights[alias] for alias, name in live.ties.items() if alias in weights}
    return replace(contents, model=first | weights, ties={})


def convert_weights(
    contents: Contents, model: nn.Module, live: LiveState
) -> tuple[Contents, list[Any] | None]:
    """Stack, split and rename the weights in a Hugging Face model's files as transformers does.

    Also return the transforms that this took, or None if `contents` are no such files.
    """
    model, own = unwrap(model), {*live.model_names, *live.ties}
    if contents.is_ours or contents.state or not is_pretrained(model):
        return contents, None
    saved = contents.without_wrappers(own).weights()
    if contents.format != "hf" and live.model_names <= saved.keys():
        return contents, None
    from shardwise.formats.huggingface.conversions import from_files

    try:
        found = from_files(model, saved, own)
    except CheckpointError as error:
        raise CheckpointError(f"{contents.path} does not suit the model: {error}") from error
    return replace(contents, model=found.weights, ties={}), found.transforms


def without_unexpected(contents: Contents, live: LiveState) -> Contents:
    """Drop the weights that the model does not hold, if the checkpoint has all that it does."""
    if not live.model_names <= contents.model.keys():
        return contents
    own = {*live.model_names, *live.ties}
    return replace(contents, model={n: w for n, w in contents.model.items() if n in own})


def optional_weights(model: nn.Module) -> set[str]:
    """The names of the weights and buffers that have values, and that a checkpoint may omit.

    They are a PEFT model's frozen ones, and those that `save_pretrained` leaves out.
    """
    unsaved, has_adapter = getattr(unwrap(model), "_keys_to_ignore_on_save", None), is_peft(model)
    if not (unsaved or has_adapter):
        return set()
    tensors = (*model.named_parameters(), *model.named_buffers())
    named = {plain_name(model, name): t for name, t in tensors if not t.is_meta}
    frozen = {name for name, t in named.items() if has_adapter and not t.requires_grad}
    return frozen | (named.keys() & set(unsaved or ()))


def check_model(contents: Contents, live: LiveState, optional: Collection[str]) -> None:
    """Raise unless the checkpoint has the model's names, shapes and ties, except `optional`."""
    saved, own = contents.model, live.model_names
    unexpected = saved.keys() - own - live.ties.keys()
    if missing := own - saved.keys() - set(optional):
        instead = f", and has {some(unexpected)}" if unexpected else ""
        if unexpected and not contents.is_ours:
            instead += ". If those are the same weights, rename them, as from_pretrained does"
        raise CheckpointError(
            f"{contents.path} is from another model: it lacks {some(missing)}{instead}"
        )
    if unexpected:
        raise CheckpointError(
            f"{contents.path} is from another model: this one has no {some(unexpected)}"
        )
    for (part, name, *_), tensor in live.tensors.items():
        if part == "model" and name in saved and name not in live.computed:
            check_tensor(contents, (part, name), saved[str(name)], tensor.shape, tensor.dtype)
    for alias, name in live.ties.items():
        if alias in saved and not have_same_values(saved[alias], saved[name]):
            raise CheckpointError(
                f"{alias} and {name} are tied in this model, but differ in {contents.path}"
            )


def check_tensor(
    contents: Contents, address: Address, saved: object, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    """Raise unless `saved` is an array of this shape, whose dtype can be cast to `dtype`."""
    name = dotted(address)
    if not isinstance(saved, Array):
        raise CheckpointError(f"{contents.path} lacks the tensor {name}")
    if saved.shape != tuple(shape):
        raise CheckpointError(
            f"{contents.path} is from another model: {name} has shape {saved.shape} in the "
            f"checkpoint, but should have {tuple(shape)}"
        )
    there = torch_dtype(saved.dtype)
    is_packed = torch.float4_e2m1fn_x2 in (there, dtype)  # Torch has no cast for it.
    if there != dtype and (is_packed or not (there.is_floating_point and dtype.is_floating_point)):
        raise CheckpointError(f"{name} is {there} in {contents.path}, but should be {dtype}")


def match_groups(contents: Contents, live: LiveState) -> list[dict[str, Any]]:
    """Return the saved parameter group that matches each of the optimizer's groups.

    Every parameter that has optimizer state, saved or live, must be in the same group on both
    sides.
    """
    saved = contents.require_optimizer()
    if len(saved) != len(live.groups):  # DeepSpeed drops empty groups.
        filled = [group for group in saved if group["params"]]
        if len(filled) != sum(bool(group["params"]) for group in live.groups):
            raise CheckpointError(
                f"{contents.path} has {len(saved)} parameter groups; "
                f"the optimizer has {len(live.groups)}"
            )
        saved = [filled.pop(0) if own["params"] else {"params": []} for own in live.groups]
    there, here = (_group_of(groups, live.ties) for groups in (saved, live.groups))
    for name in sorted({*contents.state, *live.param_states}):
        if name not in here or there.get(name) != here[name]:
            was, now = (f"group {g[name]}" if name in g else "no group" for g in (there, here))
            raise CheckpointError(
                f"{name} is in {was} in {contents.path}, but in {now} of the optimizer"
            )
    return saved


def _group_of(groups: Collection[dict[str, Any]], ties: Mapping[str, str]) -> dict[str, int]:
    return {ties.get(name, name): i for i, group in enumerate(groups) for name in group["params"]}
