"""Transformers' conversions between the weights in a model's files and those that it has in memory.

A mixture of experts, for one, has a tensor for each expert in its files and one for all of them in
memory. The conversions run on lazy arrays here, so no weight is read. This imports torch.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.errors import CheckpointError
from shardwise.formats.huggingface.lazy_tensors import LazyTensor
from shardwise.formats.huggingface.pretrained_models import Stored, own_class


@dataclass
class Converted:
    """A model's files as `from_pretrained` reads them. Keys are in files, and names in memory."""

    #: By name. It includes what the model does not hold, renamed but not converted.
    weights: dict[str, Any] = field(default_factory=dict)
    #: The name of each key that the model holds with no other change.
    renamed: dict[str, str] = field(default_factory=dict)
    #: The keys and the names of each conversion that stacks, splits or permutes values.
    rearranged: list[tuple[list[str], list[str]]] = field(default_factory=list)
    #: Those of transformers' transforms that matched a key.
    transforms: list[Any] = field(default_factory=list)


def has_conversions(model: Any) -> bool:
    return bool(
        getattr(model, "_weight_conversions", None)
        or get_model_conversion_mapping(_as_built(model), add_legacy=False)
    )


def from_files(model: Any, saved: Mapping[str, Any], names: Collection[str]) -> Converted:
    """Convert `saved` as `from_pretrained` does, for a model whose state dict has `names`."""
    model, own, result = _as_built(model), dict.fromkeys(names, True), Converted()
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # by first name, each key's pattern
    prefix = model.base_model_prefix
    for key in sorted(saved, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own and pattern is not None:
            groups[name][key] = pattern
            continue
        result.weights[name] = saved[key]
        if name in own:
            result.renamed[key] = name
    for first, patterns in groups.items():
        shared = by_pattern[next(iter(patterns.values()))]
        converter = deepcopy(shared)
        with _explaining(f"{min(patterns)} to {first}"):
            for key, pattern in patterns.items():
                converter.add_tensor(first, key, pattern, LazyTensor.of(saved[key]))  # type: ignore[arg-type]
            outputs = converter.convert(first, model=model, config=model.config)
            arrays = {name: _stored(value).array for name, value in outputs.items()}
        result.weights |= arrays
        result.rearranged.append((list(patterns), list(arrays)))
        if len(patterns) == len(arrays) == 1 and saved[min(patterns)] is not arrays.get(first):
            _always_transpose(shared)
    result.transforms = [each for each in transforms if each.was_used()]
    return result


def to_files(
    model: Any, weights: Mapping[str, Array], transforms: list[Any] | None = None
) -> dict[str, Stored]:
    """Convert `weights` as `save_pretrained` does, by `transforms` if they are given."""
    model = _as_built(model)
    if transforms is not None:
        model._weight_conversions = transforms
    with _explaining(f"the weights of {type(model).__name__} to the layout of its files"):
        lazy: dict[str, Any] = {name: LazyTensor.of(array) for name, array in weights.items()}
        return {key: _stored(value) for key, value in revert_weight_conversion(model, lazy).items()}


def _always_transpose(converter: Any) -> None:
    """A transpose that looks at the shape first would not be undone on the way back."""
    for operation in converter.operations:
        if getattr(operation, "check_dims", False):
            operation.check_dims = False


def _as_built(model: Any) -> Any:
    """A shallow copy of `model` without FSDP2's class, for which transformers has no mapping."""
    copy: Any = object.__new__(own_class(model))
    vars(copy).update(vars(model))
    return copy


def _stored(value: Any) -> Stored:
    tensor = value[0] if isinstance(value, list) else value
    return Stored(tensor.array, tensor.inputs)


@contextmanager
def _explaining(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A conversion is any code, given any shapes.
        raise CheckpointError(f"transformers cannot convert {what}: {error}") from error
