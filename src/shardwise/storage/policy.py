"""The user's choice of where optimizer state lives."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from shardwise.storage.sizes import parse_bytes

Tier = Literal["device", "cpu"]
TIERS: tuple[Tier, ...] = ("device", "cpu")


@dataclass(frozen=True)
class Storage:
    """Where an optimizer keeps its state. No choice made here changes the result.

    Args:
        tier: "device" is beside the parameters; "cpu" is host memory, from which the state is
            streamed through the GPU at each step.
        path: Reserved for a tier that uses files.
        precision: "exact" is fp32 state and fp32 master weights.
        device_budget: With the "cpu" tier, keep up to this much state on the device all the same.
            Per process; bytes, or a text such as "8GiB".
        host_budget: Reserved for a tier slower than host memory.
    """

    tier: Tier = "device"
    _: KW_ONLY
    path: str | os.PathLike[str] | None = None
    precision: Literal["exact"] = "exact"
    device_budget: int | str = 0
    host_budget: int | str = 0

    def __post_init__(self) -> None:
        if self.tier not in TIERS:
            raise ValueError(f"Storage tier must be 'device' or 'cpu', not {self.tier!r}")
        if self.precision != "exact":
            raise ValueError(f"Storage precision must be 'exact', not {self.precision!r}")
        for name in ("device_budget", "host_budget"):
            try:
                object.__setattr__(self, name, parse_bytes(getattr(self, name)))
            except ValueError as error:
                raise ValueError(f"Storage {name}: {error}") from None
        for name in ("path", "host_budget"):
            if getattr(self, name):
                raise ValueError(f"Storage {name} has no meaning on the {self.tier!r} tier")
        if self.device_budget and self.tier == "device":
            raise ValueError(
                "Storage device_budget has no meaning on the 'device' tier, which keeps all the "
                "state there; use it with Storage('cpu')"
            )

    def assign_tiers(self, sizes: Sequence[int], device_used: int = 0) -> list[Tier]:
        """A tier for the state of each parameter. Earlier ones have first claim on the budget."""
        left = int(self.device_budget) - device_used
        tiers: list[Tier] = []
        for size in sizes:
            fits = 0 < size <= left
            left -= size if fits else 0
            tiers.append("device" if fits else self.tier)
        return tiers
