"""PEFT's adapters, whose files leave out the base model and part of each name."""

import re

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


def name_in_file(name: str) -> str:
    """Unchanged for a weight of the base model."""
    return _ADAPTER_NAME.sub("", name)
