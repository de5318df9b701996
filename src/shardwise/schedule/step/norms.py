"""Measures squared gradient norms, in fp64 and without a host sync."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardwise import kernels
from shardwise.kernels import SquaresBatch
from shardwise.parallel.collectives import sum_over_shards
from shardwise.parallel.downloads import download_of
from shardwise.schedule.step.batch import Batch
from shardwise.schedule.transfer.pipeline import Pipeline
from shardwise.storage import paging


def measure(
    batch: Batch, reweigh: Callable[[Tensor, Tensor], Tensor] | None = None
) -> list[Tensor]:
    """Scalars on the devices, which add up to the gradients' squared norm over all ranks."""
    if reweigh is None:
        measured = _measure_tiles(batch)
    else:
        measured = []
        for state, grad, update in batch:
            alone = Batch()  # so that only one reweighed copy exists at a time
            alone.add(state, reweigh(state.on_device(grad), state.weight).contiguous(), update)
            measured += _measure_tiles(alone)
    squares = defaultdict(list)
    for state, tiles in zip(batch.param_states, measured, strict=True):
        squares[state.spec.layout.sharding, state.pipeline].append(tiles)
    partials = [(torch.cat(parts).sum(), key[0]) for key, parts in squares.items()]
    return sum_over_shards(partials)


def measure_each(batch: Batch) -> None:
    """Set each update's `grad_sq_norm` to its own gradient's squared norm over all ranks."""
    pairs = zip(batch.param_states, _measure_tiles(batch), strict=True)
    partials = [(tiles.sum(), state.spec.layout.sharding) for state, tiles in pairs]
    totals = sum_over_shards(partials)
    batch.updates = [replace(u, grad_sq_norm=t) for u, t in zip(batch.updates, totals, strict=True)]


def to_host(scalars: Sequence[Tensor]) -> Tensor:
    """Copy fp64 scalars into one vector on the host, in one transfer for each device."""
    by_device = defaultdict(list)
    for index, scalar in enumerate(scalars):
        by_device[scalar.device].append(index)
    vector = torch.zeros(len(scalars), dtype=torch.float64, device="cpu")
    for indices in by_device.values():
        vector[indices] = torch.stack([scalars[index] for index in indices]).cpu()
    return vector


def _measure_tiles(batch: Batch) -> list[Tensor]:
    """For each parameter, values that add up to the sum of its local gradient's squares."""
    measured = [state.squares for state in batch.param_states]
    by_pipeline: dict[Pipeline, SquaresBatch] = defaultdict(lambda: SquaresBatch([], [], []))
    for index, (state, grad, _) in enumerate(batch):
        if grad is None:
            state.pending.wait_on_stream()  # the task that offloads a gradient also measures it
        elif (sent := download_of(state.param)) and (known := sent.squares_of(grad)) is not None:
            measured[index] = known
        else:
            if state.is_mapped:
                paging.fault_in(grad)
            values, tiles, outs = by_pipeline[state.pipeline]
            values.append(grad)
            tiles.append(state.tile)
            outs.append(state.squares)
    for pipeline, squares in by_pipeline.items():
        kernels.backend_for(pipeline.runtime.device).sum_squares(squares)
    return measured
