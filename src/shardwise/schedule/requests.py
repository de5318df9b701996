"""What a parameter that has no slot yet will need, on each tier."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.parallel.layout import Layout
from shardwise.schedule.fields import Field, fields_of, row_width
from shardwise.schedule.rule import Home, Needs
from shardwise.schedule.settings import Settings
from shardwise.schedule.slots import Slot
from shardwise.storage.policy import Tier

GRAD_SUM = "grad_sum"


class Request:
    def __init__(
        self,
        param: Tensor,
        name: str,
        layout: Layout,
        needs: Needs,
        settings: Settings,
        *,
        priority: int,
        replaces: Slot | None,
    ) -> None:
        if param.dtype not in WEIGHT_DTYPES:
            raise TypeError(
                f"{name} is {param.dtype}; shardwise trains fp32, bf16 and fp16 weights"
            )
        self.param, self.name, self.layout, self.needs = param, name, layout, needs
        self.priority, self.replaces = priority, replaces
        self.tier: Tier = "device"  # of what is stored; the budgets have the last word
        self.fields = fields_of(needs, layout.shape, param.dtype, settings.storage.precision)
        self._held = dict(self.fields)
        self._offloads = settings.offload_grads
        if settings.offload_grads:
            dtype = settings.grad_dtype or param.dtype
            self._held[GRAD_SUM] = Field(dtype, row_width(layout.shape), "gradients", layout.shape)

    def tier_of(self, field: Field) -> Tier:
        tiers: Mapping[Home, Tier] = {
            "storage": self.tier,
            "gradients": "cpu" if self._offloads else "device",
        }
        return tiers.get(field.home, "device")

    def sizes_on(self, tier: Tier) -> dict[str, tuple[int, torch.dtype]]:
        return {
            name: (self._length(field), field.dtype)
            for name, field in self._held.items()
            if self.tier_of(field) == tier
        }

    def bytes_on(self, tier: Tier) -> int:
        return sum(length * dtype.itemsize for length, dtype in self.sizes_on(tier).values())

    @property
    def stored_bytes(self) -> int:
        stored = (field for field in self.fields.values() if field.home == "storage")
        return sum(self._length(field) * field.dtype.itemsize for field in stored)

    def _length(self, field: Field) -> int:
        return self.layout.like(field.of).local_shape.numel() // row_width(field.of) * field.columns
