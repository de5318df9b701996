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


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.many, self.few = (
            nn.Parameter(torch.randn(count, 12, 8, generator=generator)) for count in (7, 2)
        )

    def forward(self, x):
        return (x * self.many[1:].square()).sum() + (x * self.few.square()).sum()


def step_on_experts(params):
    """Three experts fit a call. Every rank has the same gradient, and one expert has none."""
    model = sw.shard(Experts(), 3, params=params)
    with patch.object(slices, "CHUNK_BYTES", 8 * 3 * 2 * 12 * 8):
        optimizer = sw.Muon([{"params": model.parameters(), "use_muon": True}], model=model)
        model(torch.ones((), device="cuda")).backward()
        with patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as spy:
            optimizer.step()
    counts = [len(call.args[0]) for call in spy.call_args_list]
    return sw.full_state_dict(model).get("model"), counts


@pytest.mark.parametrize("params", ["device", "cpu"])
def test_experts_share_calls_of_one_shape_under_any_sharding(gpu_ranks, params):
    [(expected, counts)] = gpu_ranks(1, step_on_experts, params)
    (actual, first), (_, second) = gpu_ranks(2, step_on_experts, params)
    assert (counts, first, second) == ([3, 3, 3, 2], [3, 3, 2], [3, 2])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    torch.testing.assert_close(actual["many"][0], Experts().many[0] * (1 - 1e-3 * 0.1))


def test_offloaded_state_crosses_once_each_way(machine):
    optimizer = ready_to_step(4, "cpu")
    optimizer.synchronize()
    simulated_gpu.machine.counters.clear()
    optimizer.step()
    optimizer.synchronize()
    moved = [machine.counters[f"{way} pinned"] for way in ("up", "down")]
    assert moved == [(4 + 2) * 4 * WIDTH**2] * 2
