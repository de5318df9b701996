"""What can be asked about a Hugging Face model without importing torch, unless it is needed."""

import re
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from shardwise.formats.arrays.arrays import Array
from shardwise.formats.io.json_files import read_json

_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_\w*layers?")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # Before 4.56, transformers reads only the second.


class Stored(NamedTuple):
    """A tensor of a model's files, and the weights in memory that it is made from."""

    array: Array
    inputs: frozenset[Array]

    @classmethod
    def of(cls, weight: Array) -> "Stored":
        return cls(weight, frozenset([weight]))


def is_pretrained(model: object) -> bool:
    """Whether `model` is a model of transformers 5, with no adapter in it."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return (
        modeling is not None
        and hasattr(modeling, "revert_weight_conversion")
        and isinstance(model, modeling.PreTrainedModel)
        and not getattr(model, "peft_config", None)
    )


def own_class(model: object) -> type:
    """The class that `model` had before FSDP2 swapped it for a generated subclass."""
    return next(c for c in type(model).__mro__ if not c.__module__.startswith("torch.distributed"))


def may_convert(config: dict[str, Any]) -> bool:
    """Whether transformers may give this model's weights other names in files than in memory.

    Importing its mappings takes seconds. They are keyed by model types and classes, so a model
    that has no submodels, and that their source does not mention, has none.
    """
    if not (config.get("model_type") and config.get("architectures")):
        return False
    spec = PathFinder.find_spec("transformers")
    mappings = (
        Path(spec.origin).with_name("conversion_mapping.py") if spec and spec.origin else None
    )
    has_submodels = any(isinstance(v, dict) and "model_type" in v for v in config.values())
    if has_submodels or not (mappings and mappings.is_file()):
        return True
    family = re.split("For[A-Z]|LMHead|Model", str(config["architectures"][0]))[0]
    kind = re.escape(str(config["model_type"]))
    mention = f'"({kind}"|{re.escape(family)}(For|LMHead|Model|Text))'
    return re.search(mention, mappings.read_text(encoding="utf-8")) is not None


def with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set the dtype in a config and in its submodels' configs, under the keys that they use."""

    def replaced(section: dict[str, Any]) -> dict[str, Any]:
        parts = {k: v for k, v in section.items() if k.endswith("_config") and isinstance(v, dict)}
        own = {key: dtype for key in _DTYPE_KEYS if section.get(key)}
        return section | own | {key: replaced(part) for key, part in parts.items()}

    return replaced(config) | ({} if any(map(config.get, _DTYPE_KEYS)) else {"dtype": dtype})


def meta_model(config_file: Path, weight_count: int, class_name: str | None = None) -> Any:
    """Build the model on the meta device, or return None if that fails.

    Its class is the one that the config names, unless `class_name` is given.
    """
    try:
        import torch
        import transformers

        # JSON has no infinity, so transformers writes one as an object.
        decoded = transformers.PreTrainedConfig._decode_special_floats(read_json(config_file))
        saved = _without_code(decoded, weight_count)
        kind = getattr(transformers, class_name or saved["architectures"][0])
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        config = transformers.AutoConfig.for_model(**saved)
        is_text_part = type(config.get_text_config()) is kind.config_class
        with torch.device("meta"):
            return kind(config.get_text_config() if is_text_part else config)
    except Exception:  # Each caller says what cannot be done without the model.
        return None


def model_order(config_file: Path, names: Collection[str]) -> list[str] | None:
    """List the model's state dict keys in order, which safetensors files do not keep."""
    model = meta_model(config_file, len(names))
    return None if model is None else list(model.state_dict())


def _without_code(section: Any, most_layers: int) -> Any:
    """Drop the config keys that could make transformers download a kernel or a class.

    Raise if any section has more layers than there are weights, since building it could take hours.
    """
    if isinstance(section, list):
        return [_without_code(item, most_layers) for item in section]
    if not isinstance(section, dict):
        return section
    for key, value in section.items():
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > most_layers:
            raise ValueError(f"{key} is {value}")
    return {
        key: _without_code(value, most_layers)
        for key, value in section.items()
        if not (key.startswith("_") or "implementation" in key or key == "auto_map")
    }
