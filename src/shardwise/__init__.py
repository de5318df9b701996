"""PyTorch optimizers for training every weight of a model that does not fit its GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardwise.checkpoint.gather import full_state_dict
    from shardwise.optim.adamw import AdamW
    from shardwise.storage.policy import Storage

__all__ = ["AdamW", "Storage", "full_state_dict"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "AdamW": "optim.adamw",
    "Storage": "storage.policy",
    "full_state_dict": "checkpoint.gather",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
