"""PyTorch optimizers for training every weight of a model that does not fit its GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise.extras import require

__version__ = "0.1.0"

if TYPE_CHECKING:
    from shardwise import checkpoint as checkpoint
    from shardwise.checkpoint.exporting import export as export
    from shardwise.checkpoint.gather import full_state_dict as full_state_dict
    from shardwise.checkpoint.loading import load as load
    from shardwise.checkpoint.saving import save as save
    from shardwise.formats.errors import CheckpointError as CheckpointError
    from shardwise.integrations.deepspeed_setup import (
        from_deepspeed_config as from_deepspeed_config,
    )
    from shardwise.integrations.trainer import Trainer as Trainer
    from shardwise.integrations.trainer import TrainerMixin as TrainerMixin
    from shardwise.optim.adamw import AdamW as AdamW
    from shardwise.optim.apollo import Apollo as Apollo
    from shardwise.optim.apollo import ApolloMini as ApolloMini
    from shardwise.optim.base import Optimizer as Optimizer
    from shardwise.optim.cagrad import CAGrad as CAGrad
    from shardwise.optim.cflat import CFlat as CFlat
    from shardwise.optim.elementwise import Elementwise as Elementwise
    from shardwise.optim.galore import GaLore as GaLore
    from shardwise.optim.gam import GAM as GAM
    from shardwise.optim.gradvac import GradVac as GradVac
    from shardwise.optim.gsam import GSAM as GSAM
    from shardwise.optim.lion import Lion as Lion
    from shardwise.optim.looksam import LookSAM as LookSAM
    from shardwise.optim.muon import Muon as Muon
    from shardwise.optim.pcgrad import PCGrad as PCGrad
    from shardwise.optim.sam import SAM as SAM
    from shardwise.optim.zenflow import ZenFlow as ZenFlow
    from shardwise.optim.zeroflow import ZeroFlow as ZeroFlow
    from shardwise.parallel.engines import shard as shard
    from shardwise.schedule.loss_scaling import LossScaling as LossScaling
    from shardwise.schedule.rule import Rule as Rule
    from shardwise.schedule.rule import State as State
    from shardwise.storage.policy import Storage as Storage
    from shardwise.streaming.recompute import recompute as recompute

# Each name's module, which is imported on first use so that the command line starts without torch.
_MODULES = {
    "AdamW": "optim.adamw",
    "Apollo": "optim.apollo",
    "ApolloMini": "optim.apollo",
    "CheckpointError": "formats.errors",
    "Elementwise": "optim.elementwise",
    "GaLore": "optim.galore",
    "Lion": "optim.lion",
    "LossScaling": "schedule.loss_scaling",
    "Muon": "optim.muon",
    "Optimizer": "optim.base",
    "Rule": "schedule.rule",
    "SAM": "optim.sam",
    "GSAM": "optim.gsam",
    "LookSAM": "optim.looksam",
    "CFlat": "optim.cflat",
    "GAM": "optim.gam",
    "PCGrad": "optim.pcgrad",
    "GradVac": "optim.gradvac",
    "CAGrad": "optim.cagrad",
    "State": "schedule.rule",
    "Storage": "storage.policy",
    "Trainer": "integrations.trainer",
    "TrainerMixin": "integrations.trainer",
    "ZenFlow": "optim.zenflow",
    "ZeroFlow": "optim.zeroflow",
    "export": "checkpoint.exporting",
    "from_deepspeed_config": "integrations.deepspeed_setup",
    "full_state_dict": "checkpoint.gather",
    "load": "checkpoint.loading",
    "recompute": "streaming.recompute",
    "save": "checkpoint.saving",
    "shard": "parallel.engines",
}
if not TYPE_CHECKING:
    # Without the trainers, so that a star import needs no extra.
    __all__ = ["checkpoint", *(name for name in _MODULES if not name.startswith("Trainer"))]


def __getattr__(name: str) -> Any:
    if name == "checkpoint":
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.startswith("Trainer"):
        require("trainer", "transformers", "accelerate", purpose=f"shardwise.{name}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *globals()["__all__"]})
