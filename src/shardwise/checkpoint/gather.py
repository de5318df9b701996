"""The whole of a model and its optimizer, on one rank."""

from copy import deepcopy
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.checkpoint.boxes import Box
from shardwise.checkpoint.live import Path, Picture, take_picture
from shardwise.checkpoint.plan import Assignment, assign, holdings
from shardwise.optim.base import Optimizer
from shardwise.parallel.ranks import host_group, on_every_rank, rank, together


def full_state_dict(model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Copies of all weights and state, by parameter name, on rank 0; elsewhere an empty dict.

    Every rank must call this. The result is `{"model": {name: tensor}, "optimizer": {"state":
    {name: {...}}, "param_groups": [...]}}`. Every tensor is on the CPU, and trained weights are
    their fp32 masters.
    """
    picture = together(lambda: take_picture(model, optimizer))
    whole: dict[Path, Tensor] = {}
    for assignment in assign(on_every_rank(lambda: holdings(picture))):
        if (part := bring_to_first_rank(picture, assignment)) is not None:
            path, shape, dtype, box, _ = assignment
            if path not in whole:
                whole[path] = torch.empty(shape, dtype=dtype, device="cpu")
            whole[path][box.index_in(Box.whole(shape))] = part
    if rank() != 0:
        return {}

    result: dict[str, Any] = {"model": {}}
    if optimizer is not None:
        groups = [{k: _host_copy(v) for k, v in group.items()} for group in picture.groups]
        result["optimizer"] = {"state": {}, "param_groups": groups}
    for path, value in (whole | deepcopy(picture.values)).items():
        level = result
        for key in path[:-1]:
            level = level.setdefault(str(key), {})
        level[str(path[-1])] = value
    for alias, name in picture.ties.items():
        result["model"][alias] = result["model"][name]
    return result


def bring_to_first_rank(picture: Picture, assignment: Assignment) -> Tensor | None:
    """One part, on rank 0. Every rank must go through the same assignments in the same order."""
    path, _, dtype, box, owner = assignment
    if rank() == 0 and owner == 0:
        return picture.tensors[path].read(box)
    if rank() == 0:
        part = torch.empty(box.sizes, dtype=dtype, device="cpu")
        dist.recv(part.view(-1).view(torch.uint8), owner, group=host_group())
        return part
    if rank() == owner:
        part = picture.tensors[path].read(box)
        dist.send(part.view(-1).view(torch.uint8), 0, group=host_group())
    return None


def _host_copy(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else deepcopy(value)
