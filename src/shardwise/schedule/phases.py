"""The phases of an update, for any batch of slots: offload, measure, reduce and apply."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardwise import kernels
from shardwise.kernels import SquaresBatch
from shardwise.parallel.collectives import sum_over_shards
from shardwise.parallel.layout import Sharding
from shardwise.schedule.batch import Batch, Run, Staged, submit
from shardwise.schedule.job import Job
from shardwise.schedule.pipeline import Pipeline
from shardwise.schedule.rule import Chunk, Rule
from shardwise.schedule.slots import Piece, Slot, as_rows
from shardwise.schedule.staging import Transfer
from shardwise.storage import paging

# Offloading frees device memory, so it goes before any update.
_OFFLOAD_PRIORITY = -1


def offload(batch: Batch) -> list[Job]:
    """Move the batch's gradients to their slots' sums on the host, and take the sums' squares."""
    moving = Batch()
    for slot, grad, update in batch:
        if grad is not None:
            moving.add(slot, grad, update)
    adding = frozenset(slot for slot in moving.slots if slot.has_grad_sum)

    def transfers(slot: Slot, piece: Piece, _: Tensor | None) -> Iterable[Transfer]:
        assert piece.grad_sum
        yield Transfer(piece.grad_sum, upload=slot in adding, download=True)

    def add_up(run: Run, staged: Staged) -> None:
        totals = [_grad_sum(piece, staged) for piece in run.pieces]
        for slot, total, grad in zip(run.slots, totals, _gradients(run, staged), strict=True):
            (total.add_ if slot in adding else total.copy_)(grad)
        tiles = [slot.tile for slot in run.slots]
        squares = SquaresBatch(totals, tiles, [piece.squares for piece in run.pieces])
        kernels.backend_for(run.slots[0].device).sum_squares(squares)

    for slot in moving.slots:
        slot.has_grad_sum = True
    batch.grads = [None] * len(batch.slots)
    return submit(moving, add_up, transfers, _OFFLOAD_PRIORITY)


def measure(rule: Rule, batch: Batch, *, norm: bool, guards: bool) -> Tensor | None:
    """Measure and reduce. Gives each update its `sums` and, if asked, its `guard`.

    With `norm` instead, returns the sum of the squares of all the gradients, on the host.
    """
    if norm or guards:
        _measure_squares(batch)
    partials: list[tuple[Tensor, Sharding | None]] = []
    measured = []
    if type(rule).measure is not Rule.measure:
        for index, (slot, grad, update) in enumerate(batch):
            if (sums := rule.measure(_whole_gradient(slot, grad), update)) is not None:
                partials.append((sums.double(), slot.layout.sharding))
                measured.append(index)
    if guards:
        partials += [(slot.squares.sum(), slot.layout.sharding) for slot in batch.slots]
    elif norm:
        squares = defaultdict(list)
        for slot in batch.slots:
            squares[slot.layout.sharding, slot.pipeline].append(slot.squares)
        partials += [(torch.cat(parts).sum(), key[0]) for key, parts in squares.items()]

    totals = sum_over_shards(partials)
    for index, total in zip(measured, totals, strict=False):
        batch.updates[index] = replace(batch.updates[index], sums=total)
    totals = totals[len(measured) :]
    if guards:
        batch.updates = [replace(u, guard=t) for u, t in zip(batch.updates, totals, strict=True)]
    return to_host(totals).sum() if norm else None


def apply(rule: Rule, batch: Batch, grad_scale: float = 1.0) -> None:
    """Start the updates. Each slot then knows what to wait for."""

    def transfers(slot: Slot, piece: Piece, grad: Tensor | None) -> Iterable[Transfer]:
        if slot.streamed:
            yield from (Transfer(extent, True, True) for extent in piece.extents.values())
        if grad is None and piece.grad_sum:
            yield Transfer(piece.grad_sum, upload=True, download=False)

    def update(run: Run, staged: Staged) -> None:
        states = [
            {name: as_rows(staged[extent], piece.shape) for name, extent in piece.extents.items()}
            if piece.state is None
            else piece.state
            for piece in run.pieces
        ]
        weights = [piece.weight for piece in run.pieces]
        strided = [index for index, slot in enumerate(run.slots) if not slot.is_contiguous]
        for index in strided:
            weights[index] = weights[index].contiguous().view(run.pieces[index].shape)
        extensions = [
            state[slot.extension] if slot.extension else None
            for slot, state in zip(run.slots, states, strict=True)
        ]
        state = {name: [state[name] for state in states] for name in run.slots[0].state_names}
        grads = _gradients(run, staged)
        for slot, weight, grad in zip(run.slots, weights, grads, strict=True):
            if slot.is_mapped:
                paging.fault_in(weight, writing=True)
                paging.fault_in(grad)
        origins = [piece.origin for piece in run.pieces]
        rule.apply(Chunk(weights, extensions, grads, state, origins, run.updates, grad_scale))
        for index in strided:
            original = run.pieces[index].weight
            original.copy_(weights[index].view(original.shape))

    # Kernels write by address; this lets autograd refuse a graph that saved the old weights.
    torch.autograd.graph.increment_version([slot.param for slot in batch.slots])
    submit(batch, update, transfers)


def to_host(scalars: Sequence[Tensor]) -> Tensor:
    """fp64 scalars as one vector on the host, with a single copy if they share a device."""
    if not scalars:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars]).cpu()


def _measure_squares(batch: Batch) -> None:
    by_pipeline: dict[Pipeline, SquaresBatch] = defaultdict(lambda: SquaresBatch([], [], []))
    for slot, grad, _ in batch:
        if grad is None:
            slot.hold_caller()  # offloading takes the squares
        else:
            if slot.is_mapped:
                paging.fault_in(grad)
            values, tiles, outs = by_pipeline[slot.pipeline]
            values.append(grad)
            tiles.append(slot.tile)
            outs.append(slot.squares)
    for pipeline, squares in by_pipeline.items():
        with pipeline.engine.activated():
            kernels.backend_for(pipeline.engine.device).sum_squares(squares)


def _whole_gradient(slot: Slot, grad: Tensor | None) -> Tensor:
    if grad is None:
        assert slot.grad_sum
        slot.wait_for_state()
        grad = slot.grad_sum.tensor().to(slot.device)
    return grad.view(slot.rows_shape(grad.numel()))


def _gradients(run: Run, staged: Staged) -> list[Tensor]:
    rows = []
    for piece, grad in zip(run.pieces, run.grads, strict=True):
        if grad is None:
            grad = _grad_sum(piece, staged)
        elif not piece.is_whole:
            grad = grad.view(-1)[piece.start : piece.stop].view(piece.shape)
        rows.append(grad)
    return rows


def _grad_sum(piece: Piece, staged: Staged) -> Tensor:
    extent = piece.grad_sum
    assert extent
    return (staged[extent] if extent in staged else extent.tensor()).view(piece.shape)
