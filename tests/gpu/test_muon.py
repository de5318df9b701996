"""Where Muon's products run, and the memory and traffic of its step."""

import gc
from unittest.mock import patch

import pytest
import torch
from torch import nn

import shardwise as sw
import simulated_gpu
from shardwise.optim import muon
from shardwise.schedule.state import slices
from support.training import SWAP

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("machine")]

WIDTH = 64
MATRIX_BYTES = 2 * WIDTH**2


class Layers(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))

    def forward(self, x):
        return sum(layer(x) for layer in self.layers).float().square().mean()


def ready_to_step(layers, tier, stage=None, params="device"):
    model = Layers(layers).bfloat16()
    model = model.cuda() if stage is None else sw.shard(model, stage, params=params)
    storage = sw.Storage(tier, path=SWAP if tier == "disk" else None)
    groups = [{"params": model.parameters(), "use_muon": True}]
    optimizer = sw.Muon(groups, ns_steps=1, model=model, storage=storage)
    model(torch.ones(1, WIDTH, dtype=torch.bfloat16, device="cuda")).backward()
    return optimizer


def extra_bytes(layers, *placement):
    """A step's peak beyond what was allocated before it, with batches of two matrices a rank."""
    with patch.object(slices, "CHUNK_BYTES", 4 * MATRIX_BYTES):
        optimizer = ready_to_step(layers, *placement)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with patch.object(muon, "orthogonalize", on_the_gpu_only(muon.orthogonalize)):
            optimizer.step()
        optimizer.synchronize()
    return torch.cuda.max_memory_allocated() - before


def on_the_gpu_only(function):
    def checked(matrix, *arguments):
        assert matrix.is_cuda
        return function(matrix, *arguments)

    return checked


@pytest.mark.parametrize(
    ("size", "placement"),
    [
        (1, ("device",)),
        (1, ("disk",)),
        (1, ("cpu", 3, "cpu")),
        (2, ("cpu", 3)),
        (2, ("cpu", 3, "cpu")),
    ],
    ids=str,
)
def test_a_steps_extra_memory_does_not_grow_with_the_layers(gpu_ranks, size, placement):
    few, many = (max(gpu_ranks(size, extra_bytes, n * size, *placement)) for n in (8, 48))
    # Threads decide whether a slice's temporaries meet a matrix's. All directions would add 40.
    assert 0 < many <= few + 10 * MATRIX_BYTES


def test_offloaded_state_crosses_once_each_way(machine):
    optimizer = ready_to_step(4, "cpu")
    optimizer.synchronize()
    simulated_gpu.machine.counters.clear()
    optimizer.step()
    optimizer.synchronize()
    moved = [machine.counters[f"{way} pinned"] for way in ("up", "down")]
    assert moved == [(4 + 2) * 4 * WIDTH**2] * 2
