"""Our low-rank optimizers and the packages of their papers, with the same options."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

import shardwise as sw


class Pair(NamedTuple):
    ours: type
    package: str
    module: str
    options: dict[str, Any]

    def peer(self, matrices: Iterable, others: Iterable, **adamw: Any) -> torch.optim.Optimizer:
        """As in our benchmarks, 1-D parameters do not decay."""
        others = list(others)
        groups = [
            {"params": list(matrices), **self.options},
            {"params": [param for param in others if param.ndim > 1]},
            {"params": [param for param in others if param.ndim <= 1], "weight_decay": 0.0},
        ]
        return peer_class(self.package, self.module)(groups, **adamw, no_deprecation_warning=True)

    def peer_for(
        self, model: torch.nn.Module, max_grad_norm: float, **adamw: Any
    ) -> torch.optim.Optimizer:
        """It projects the same matrices of a Llama as ours does, and clips in its step."""
        inner = [p for p in model.model.layers.parameters() if p.ndim == 2]
        inner = dict.fromkeys(p for p in inner if min(p.shape) >= self.options["rank"])
        optimizer = self.peer(inner, (p for p in model.parameters() if p not in inner), **adamw)

        def clip(*_: object) -> None:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm, foreach=True)

        optimizer.register_step_pre_hook(clip)
        return optimizer

    def at_most(self, **limits: int) -> "Pair":
        lowered = {name: min(limit, self.options[name]) for name, limit in limits.items()}
        return self._replace(options=self.options | lowered)


def peer_class(package: str, module: str) -> type:
    """Without running the package's `__init__`, which imports bitsandbytes."""
    if package not in sys.modules:
        if (spec := importlib.util.find_spec(package)) is None:
            raise ModuleNotFoundError(f"{package} is not installed")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{package}.{module}").AdamW


_COMMON = {"update_proj_gap": 200, "proj_type": "std"}
_APOLLO = {**_COMMON, "rank": 256, "scale": 1.0, "scale_type": "channel", "proj": "random"}
_MINI = {**_APOLLO, "rank": 1, "scale": 128.0, "scale_type": "tensor"}
PAIRS = {
    "apollo": Pair(sw.Apollo, "apollo_torch", "apollo", _APOLLO),
    "apollo-mini": Pair(sw.ApolloMini, "apollo_torch", "apollo", _MINI),
    "galore": Pair(sw.GaLore, "galore_torch", "adamw", {**_COMMON, "rank": 128, "scale": 0.25}),
}
