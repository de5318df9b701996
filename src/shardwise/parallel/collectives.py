"""Collectives that serve many parameters at once."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.layout import Sharding, rows_of_rank
from shardwise.storage.arena import aligned


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def sum_over_shards(partials: Sequence[tuple[Tensor, Sharding | None]]) -> list[Tensor]:
    """Add each fp64 tensor up over the ranks that hold the other rows: one collective a group."""
    totals = [partial for partial, _ in partials]
    batches: dict[tuple[dist.ProcessGroup, str], list[int]] = defaultdict(list)
    for index, (_, sharding) in enumerate(partials):
        if sharding and sharding.dim is not None and sharding.mesh.size(sharding.dim) > 1:
            batches[sharding.mesh.get_group(sharding.dim), sharding.mesh.device_type].append(index)
    for (group, device_type), indices in batches.items():
        # Shards may rest on the host while the group speaks only NCCL.
        flat = torch.cat([totals[index].reshape(-1).to(device_type) for index in indices])
        dist.all_reduce(flat, group=group)
        parts = flat.split([totals[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            totals[index] = part.view_as(totals[index]).to(totals[index].device)
    return totals


def share_rows(tensors: Sequence[Tensor], group: "dist.ProcessGroup") -> None:
    """Every rank holds these tensors whole, and has changed its own rows: exchange those."""
    ranks = group.size()
    padded = [-(-len(t) // ranks) * (t.numel() // len(t)) * t.element_size() for t in tensors]
    sizes = [aligned(size) for size in padded]
    received = tensors[0].new_empty((ranks, sum(sizes)), dtype=torch.uint8)
    regions = received.split(sizes, dim=1)

    def rows_and_place(tensor: Tensor, region: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        owned = rows_of_rank(len(tensor), rank, ranks)
        rows = tensor[owned.start : owned.stop]
        return rows, region[rank, : rows.nbytes].view(tensor.dtype).view(rows.shape)

    own_rank = group.rank()
    for tensor, region in zip(tensors, regions, strict=True):
        rows, place = rows_and_place(tensor, region, own_rank)
        place.copy_(rows)
    dist.all_gather(list(received), received[own_rank].clone(), group=group)
    for tensor, region in zip(tensors, regions, strict=True):
        for rank in set(range(ranks)) - {own_rank}:
            rows, place = rows_and_place(tensor, region, rank)
            rows.copy_(place)
