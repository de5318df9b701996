"""The phases of an update, for any set of slots: offload, measure, reduce and apply."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise import kernels
from shardwise.kernels import SquaresTask
from shardwise.parallel.collectives import sum_over_shards
from shardwise.parallel.layout import Sharding
from shardwise.schedule import slots
from shardwise.schedule.pipeline import Job
from shardwise.schedule.rule import Rows, Rule, Update
from shardwise.schedule.slots import Piece, Slot
from shardwise.schedule.staging import Staging, Transfer
from shardwise.storage.arena import Extent

Staged = Mapping[Extent, Tensor]

# Offloading frees device memory, so it goes before any update.
_OFFLOAD_PRIORITY = -1


class Item(NamedTuple):
    """One parameter's part in a step."""

    slot: Slot
    grad: Tensor | None  # None if it is in the slot's offloaded sum
    update: Update


Chunk = Sequence[tuple[Piece, Item]]


def offload(items: Sequence[Item]) -> list[Job]:
    """Add each gradient to its slot's sum on the host, and take the new sum's squares."""
    adding = frozenset(item.slot for item in items if item.slot.has_grad_sum)

    def transfers(piece: Piece, item: Item) -> Iterable[Transfer]:
        assert piece.grad_sum
        yield Transfer(piece.grad_sum, upload=item.slot in adding, download=True)

    def add_up(chunk: Chunk, staged: Staged) -> None:
        tasks = []
        for piece, item in chunk:
            assert item.grad is not None
            total, grad = _grad_sum(piece, staged), _rows_of(item.grad, piece)
            (total.add_ if item.slot in adding else total.copy_)(grad)
            tasks.append(SquaresTask(total, item.slot.tile, piece.squares))
        kernels.sum_squares(tasks)

    for item in items:
        item.slot.has_grad_sum = True
    return _submit(items, add_up, transfers, _OFFLOAD_PRIORITY)


def measure(rule: Rule, items: Sequence[Item], *, norm: bool, guards: bool) -> Tensor | None:
    """Measure and reduce. Fills in each update's `sums` and, if asked, its `guard`.

    With `norm`, returns the sum of the squares of all the gradients, on the host.
    """
    if norm or guards:
        _measure_squares(items)
    partials: list[tuple[Tensor, Sharding | None]] = []
    measured = []
    if type(rule).measure is not Rule.measure:
        for item in items:
            if (sums := rule.measure(_gradient_matrix(item), item.update)) is not None:
                partials.append((sums.double(), item.slot.layout.sharding))
                measured.append(item)
    if guards:
        partials += [(item.slot.squares.sum(), item.slot.layout.sharding) for item in items]
    elif norm:
        squares = defaultdict(list)
        for slot, _, _ in items:
            squares[slot.layout.sharding, slot.pipeline].append(slot.squares)
        partials += [(torch.cat(parts).sum(), key[0]) for key, parts in squares.items()]

    totals = sum_over_shards(partials)
    for item, total in zip(measured, totals, strict=False):
        item.update.sums = total
    totals = totals[len(measured) :]
    if guards:
        for item, total in zip(items, totals, strict=True):
            item.update.guard = total
    return to_host(totals).sum() if norm else None


def apply(rule: Rule, items: Sequence[Item]) -> None:
    """Start the updates. Each slot's `pending` tells when its weights are current."""

    def transfers(piece: Piece, item: Item) -> Iterable[Transfer]:
        if item.slot.streamed:
            yield from (Transfer(extent, True, True) for extent in piece.extents.values())
        if item.grad is None and piece.grad_sum:
            yield Transfer(piece.grad_sum, upload=True, download=False)

    def update(chunk: Chunk, staged: Staged) -> None:
        rows, copied = [], []
        for piece, (slot, grad, common) in chunk:
            weight, state = piece.weight, piece.state
            if not slot.is_contiguous:
                weight = weight.contiguous().view(piece.shape)
                copied.append((piece.weight, weight))
            if state is None:
                state = {name: staged[e].view(piece.shape) for name, e in piece.extents.items()}
            grad = _grad_sum(piece, staged) if grad is None else _rows_of(grad, piece)
            extension = state[slot.extension] if slot.extension else None
            rows.append(Rows(weight, extension, grad, state, common))
        rule.apply(rows)
        for strided, weight in copied:
            strided.copy_(weight.view(strided.shape))

    # Kernels write by address; this lets autograd refuse a graph that saved the old weights.
    torch.autograd.graph.increment_version([item.slot.param for item in items])
    # Streamed jobs first: the link can be busy while the others run.
    order = sorted(items, key=lambda item: (not item.slot.streamed, item.slot.priority))
    _submit(order, update, transfers)


def to_host(scalars: Sequence[Tensor]) -> Tensor:
    """fp64 scalars as one vector on the host, with a single copy if they share a device."""
    if not scalars:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).cpu()


def _measure_squares(items: Sequence[Item]) -> None:
    tasks = defaultdict(list)
    for slot, grad, _ in items:
        if grad is None:
            slot.hold_caller()  # offloading takes the squares
        else:
            tasks[slot.pipeline].append(SquaresTask(grad, slot.tile, slot.squares))
    for pipeline, batch in tasks.items():
        with pipeline.engine.activated():
            kernels.sum_squares(batch)


def _gradient_matrix(item: Item) -> Tensor:
    slot, grad, _ = item
    if grad is None:
        assert slot.grad_sum
        slot.wait_for_state()
        grad = slot.grad_sum.tensor().to(slot.weight.device)
    return grad.view(-1, slot.width)


def _rows_of(grad: Tensor, piece: Piece) -> Tensor:
    if grad.numel() != piece.stop - piece.start:
        grad = grad.view(-1)[piece.start : piece.stop]
    return grad if grad.shape == piece.shape else grad.view(*piece.shape)


def _grad_sum(piece: Piece, staged: Staged) -> Tensor:
    extent = piece.grad_sum
    assert extent
    return (staged[extent] if extent in staged else extent.tensor()).view(piece.shape)


def _pack(items: Sequence[Item]) -> list[Chunk]:
    """Runs of pieces that fit a chunk, and share a device, a tier and a block."""
    alike = defaultdict(list)
    for item in items:
        alike[item.slot.pipeline, item.slot.streamed, item.slot.priority].append(item)
    chunks: list[Chunk] = []
    for run in alike.values():
        chunk: list[tuple[Piece, Item]] = []
        room = 0
        for item in run:
            for piece in item.slot.pieces:
                if not chunk or piece.nbytes > room:
                    chunk, room = [], slots.CHUNK_BYTES
                    chunks.append(chunk)
                chunk.append((piece, item))
                room -= piece.nbytes
    return chunks


def _submit(
    items: Sequence[Item],
    work: Callable[[Chunk, Staged], None],
    transfers: Callable[[Piece, Item], Iterable[Transfer]],
    priority: int | None = None,
) -> list[Job]:
    jobs = []
    pending: dict[Slot, list[Job]] = defaultdict(list)
    for chunk in _pack(items):
        first = chunk[0][1].slot
        engine = first.pipeline.engine
        moved = (t for pair in chunk for t in transfers(*pair)) if engine.is_accelerator else ()
        job = Job(
            engine,
            partial(work, chunk),
            Staging(moved),
            first.priority if priority is None else priority,
            {piece.last_job for piece, _ in chunk if piece.last_job},
        )
        first.pipeline.submit(job)
        jobs.append(job)
        for piece, item in chunk:
            piece.last_job = job
            pending[item.slot].append(job)
    for slot, own in pending.items():
        slot.expect(own)
    return jobs
