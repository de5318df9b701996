"""Keeps the ranks of an FSDP2 model in step, although each may use other parameters.

FSDP2 pairs the ranks' collectives by their order alone, and reduces whichever gradients a rank
happens to have. Ranks that route to different experts would thus add unrelated gradients, and ranks
that skip different blocks would gather unrelated weights. So before each collective the ranks
exchange a few integers on the host: what they are about to do, and which gradients they have.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from shardwise.parallel.internals.fsdp import Unit, reset_after_error
from shardwise.parallel.ranks import side_group

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Lockstep:
    """Checks the collectives of one model's `units`. Every rank of `mesh` must build it.

    Args:
        names: Of each unit's module, for error messages.
    """

    def __init__(self, mesh: "DeviceMesh", units: Sequence[Unit], names: Sequence[str]) -> None:
        groups = (group for group in mesh.get_all_groups() if group.size() > 1)
        self._groups = [side_group("lockstep", group, "gloo") for group in groups]
        self._most_flags = max([len(units), *(len(unit.shards) for unit in units)])
        self._actions: list[str] = []
        self._end_of_forward = self.add_action("end its forward")
        self._has_gathered = False
        for unit, name in zip(units, names, strict=True):
            gather = self.add_action(f"gather the weights of {name}")
            reduce = self.add_action(f"reduce the gradients of {name}")
            unit.observe(partial(self._before_gather, gather), partial(self._fill, unit, reduce))

    def add_action(self, description: str) -> int:
        """Number an action for `agree`. Every rank must add the same ones in the same order."""
        self._actions.append(description)
        return len(self._actions) - 1

    def agree(self, action: int, flags: Sequence[bool] = ()) -> list[bool]:
        """Raise on every rank unless all are at `action`. Returns the `flags` set on any rank."""
        if not self._groups:
            return list(flags)
        padding = [0] * (self._most_flags - len(flags))
        message = torch.tensor([action, -action, *flags, *padding], dtype=torch.int32, device="cpu")
        for group in self._groups:
            dist.all_reduce(message, dist.ReduceOp.MAX, group=group)
        highest, minus_lowest, *merged = message.tolist()
        if highest != -minus_lowest:
            other = highest if highest != action else -minus_lowest
            described = self._actions[other] if other < len(self._actions) else "run another model"
            raise RuntimeError(
                f"the ranks have taken different paths through the model: this one is about to "
                f"{self._actions[action]}, and another to {described}. At stages 2 and 3 every "
                "rank must call the same blocks in the same order. Pass shard() blocks= that every "
                "rank calls, within which each may use other parameters; or use stage 0 or 1"
            )
        return [bool(flag) for flag in merged[: len(flags)]]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, model: nn.Module, *_: object) -> None:
        """Meet a rank that goes on to further blocks, which would otherwise wait for ever."""
        has_gathered, self._has_gathered = self._has_gathered, False
        try:
            if has_gathered:
                self.agree(self._end_of_forward)
        except RuntimeError:
            reset_after_error(model)  # as the other ranks do, whose forward has raised earlier
            raise

    def _before_gather(self, action: int) -> None:
        self._has_gathered = True
        self.agree(action)

    def _fill(self, unit: Unit, action: int) -> None:
        """Give zero gradients to the parameters that only other ranks have used."""
        own = [shard.has_gathered_gradient for shard in unit.shards]
        for shard, here, anywhere in zip(unit.shards, own, self.agree(action, own), strict=True):
            if anywhere and not here:
                shard.zero_gathered_gradient()
