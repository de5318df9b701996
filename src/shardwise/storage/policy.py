"""The user's choice of where optimizer state lives."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from shardwise.storage.sizes import parse_bytes

Tier = Literal["device", "cpu", "disk"]
TIERS: tuple[Tier, ...] = ("device", "cpu", "disk")  # the fastest first
Precision = Literal["exact", "compact"]


@dataclass(frozen=True)
class Storage:
    """Where an optimizer keeps its state. Only `precision` changes the result.

    Args:
        tier: "device" is beside the parameters; "cpu" is host memory, and "disk" files, from which
            the state is streamed to the parameters' device at each step.
        path: For the "disk" tier, the folder in which each process makes one of its own.
        precision: "exact" is fp32 state and fp32 master weights. "compact" has 8 bits for each
            moment, and 8 more than bf16 for a master weight.
        device_budget: With a slower tier, keep up to this much state on the device all the same.
            Per process; bytes, or a text such as "8GiB".
        host_budget: With the "disk" tier, the same for host memory.
    """

    tier: Tier = "device"
    _: KW_ONLY
    path: str | os.PathLike[str] | None = None
    precision: Precision = "exact"
    device_budget: int | str = 0
    host_budget: int | str = 0

    def __post_init__(self) -> None:
        if self.tier not in TIERS:
            raise ValueError(f"Storage tier must be 'device', 'cpu' or 'disk', not {self.tier!r}")
        if self.precision not in ("exact", "compact"):
            raise ValueError(
                f"Storage precision must be 'exact' or 'compact', not {self.precision!r}"
            )
        for name in ("device_budget", "host_budget"):
            try:
                object.__setattr__(self, name, parse_bytes(getattr(self, name)))
            except ValueError as error:
                raise ValueError(f"Storage {name}: {error}") from None
        if self.tier == "disk":
            if not (self.path and isinstance(self.path, str | os.PathLike)):
                raise ValueError(f"Storage('disk') needs a folder as its path, not {self.path!r}")
        elif given := [name for name in ("path", "host_budget") if getattr(self, name)]:
            raise ValueError(
                f"Storage {given[0]} has no meaning on the {self.tier!r} tier, only on 'disk'"
            )
        if self.device_budget and self.tier == "device":
            raise ValueError(
                "Storage device_budget has no meaning on the 'device' tier, which keeps all the "
                "state there; use it with Storage('cpu')"
            )

    def assign_tiers(self, sizes: Sequence[int], used: Mapping[Tier, int]) -> list[Tier]:
        """A tier for the state of each parameter. Earlier ones have first claim on the budgets."""
        budgets: dict[Tier, int | str] = {"device": self.device_budget, "cpu": self.host_budget}
        left = {tier: int(budget) - used.get(tier, 0) for tier, budget in budgets.items()}
        tiers: list[Tier] = []
        for size in sizes:
            tier = next((tier for tier, room in left.items() if 0 < size <= room), self.tier)
            left[tier] = left.get(tier, 0) - size
            tiers.append(tier)
        return tiers
