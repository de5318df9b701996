"""The order of a Hugging Face model's weights, which safetensors files do not keep."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardwise.formats.io.json_files import read_json

_LAYER_COUNT = re.compile(r"(n|num|encoder|decoder)_\w*layers?")


def model_order(config_file: Path, names: Collection[str]) -> list[str] | None:
    """List the state dict keys of the model built on the meta device, or None if that fails."""
    try:
        import torch
        import transformers

        saved = _without_code(read_json(config_file), len(names))
        kind = getattr(transformers, saved["architectures"][0])
        if not issubclass(kind, transformers.PreTrainedModel):
            return None
        with torch.device("meta"):
            return list(kind(transformers.AutoConfig.for_model(**saved)).state_dict())
    except Exception:  # Without the order, `find_names` asks the user for --groups.
        return None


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
