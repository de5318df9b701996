"""Replaces matrices that are sharded by rows with a function of each, which one rank computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.parallel.layout import Sharding, rows_of_rank

Transform = Callable[[Tensor], Tensor]


class Matrices(NamedTuple):
    """A logical tensor as one matrix or a stack of them. Its first dimension may be sharded."""

    shape: torch.Size
    sharding: Sharding | None

    @property
    def group(self) -> "dist.ProcessGroup | None":
        """The ranks that each have some rows of a matrix. None if matrices are whole here."""
        sharding = self.sharding
        if len(self.shape) > 2 or not sharding or sharding.dim is None:
            return None
        is_cut = sharding.mesh.size(sharding.dim) > 1
        return sharding.mesh.get_group(sharding.dim) if is_cut else None

    @property
    def cost(self) -> int:
        """About proportional to the time of a product or a decomposition."""
        return self.shape.numel() * min(self.shape[-2:])

    def count_within(self, values: int) -> int:
        """How many of the matrices have no more than so many values together. At least one."""
        return max(1, min(self.shape[:-2].numel(), values // self.shape[-2:].numel()))


def share_out(every: Sequence[Matrices], most_values: int) -> Iterator[dict[int, int]]:
    """Yield batches, each of which maps indices in `every` to the rank that transforms it.

    In a batch a rank gets at most `most_values`, or else one tensor. Only logical shapes count, so
    all ranks get the same batches.
    """
    by_group = defaultdict(list)
    for index, matrices in enumerate(every):
        by_group[matrices.group].append(index)
    for group, indices in by_group.items():
        ranks = group.size() if group else 1
        owners: dict[int, int] = {}
        costs, values = [0] * ranks, [0] * ranks
        # Matrices of similar cost run together, so that no rank waits long for another.
        for index in sorted(indices, key=lambda index: -every[index].cost):
            owner, size = costs.index(min(costs)), every[index].shape.numel()
            if values[owner] and values[owner] + size > most_values:
                yield owners
                owners, owner, costs, values = {}, 0, [0] * ranks, [0] * ranks
            owners[index] = owner
            costs[owner] += every[index].cost
            values[owner] += size
        yield owners


def transform_on_owners(
    batch: Sequence[Matrices],
    rows: Sequence[Tensor],
    transforms: Sequence[Transform],
    owners: Sequence[int],
    stack_values: int = 0,
) -> None:
    """Overwrite this rank's contiguous `rows` of each matrix with those of its transform.

    The batch is one of `share_out`. Transforms run on the mesh's device, which for offloaded
    parameters is not the one where their rows are. On a GPU they get as many of a stack's matrices
    at once as `stack_values` hold, since one at a time would leave it waiting for the host.
    """
    if group := batch[0].group:
        _exchange_and_transform(batch, rows, transforms, owners, group)
        return
    for matrices, local, transform in zip(batch, rows, transforms, strict=True):
        stack, sharding = local.view(-1, *matrices.shape[-2:]), matrices.sharding
        on_gpu = _on_mesh(stack[:0], sharding).is_cuda
        if on_gpu and (count := matrices.count_within(stack_values)) > 1:
            parts, transform = stack.split(count), partial(_padded, transform, count)
        else:
            parts = stack.unbind()
        for part in parts if len(stack) else ():
            part.copy_(transform(_on_mesh(part, sharding)).to(part).contiguous())


def _padded(transform: Transform, count: int, stack: Tensor) -> Tensor:
    """Transform `count` matrices always, since BLAS may round by how many it is given."""
    if len(stack) == count:
        return transform(stack)
    return transform(torch.cat([stack, stack[:1].expand(count - len(stack), -1, -1)]))[: len(stack)]


def _on_mesh(tensor: Tensor, sharding: Sharding | None) -> Tensor:
    return tensor.to(sharding.mesh.device_type) if sharding and tensor.is_cpu else tensor


def _exchange_and_transform(
    batch: Sequence[Matrices],
    rows: Sequence[Tensor],
    transforms: Sequence[Transform],
    owners: Sequence[int],
    group: "dist.ProcessGroup",
) -> None:
    ranks = range(group.size())
    owned = [[index for index, owner in enumerate(owners) if owner == rank] for rank in ranks]
    own, in_order = owned[group.rank()], [rows[index] for indices in owned for index in indices]

    def values_on(rank: int, index: int) -> int:
        height, width = batch[index].shape
        return len(rows_of_rank(height, rank, len(ranks))) * width

    sent = torch.cat([_on_mesh(local, batch[0].sharding).view(-1) for local in in_order])
    sent_sizes = [sum(rows[index].numel() for index in indices) for indices in owned]
    part_sizes = [[values_on(rank, index) for index in own] for rank in ranks]
    received_sizes = list(map(sum, part_sizes))
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group)

    parts = received.split([size for sizes in part_sizes for size in sizes]) if own else ()
    for position, index in enumerate(own):
        pieces = parts[position :: len(own)]
        result = transforms[index](torch.cat(pieces).view(batch[index].shape))
        _copy_out(result.reshape(-1), pieces)
        del result

    dist.all_to_all_single(sent, received, sent_sizes, received_sizes, group=group)
    _copy_out(sent, in_order)


def _copy_out(flat: Tensor, targets: Sequence[Tensor]) -> None:
    for target, values in zip(targets, flat.split([t.numel() for t in targets]), strict=True):
        target.view(-1).copy_(values)
