"""What a streamed step of a plain loop moves and holds, on the simulated GPU."""

import functools
import gc

import pytest
import torch

import shardwise as sw
import simulated_gpu
from support.architectures import tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("machine")]

WIDTH = 64


@functools.cache
def steady_step(layers, rows, tokens):
    """Bytes for each parameter beside the block inputs, pageable bytes, and the peak."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "max_position_embeddings": 256}
    model = tiny_model("llama", num_hidden_layers=layers, **sizes).bfloat16()
    count = sum(param.numel() for param in model.parameters())
    sw.recompute(sw.shard(model, params="cpu"), micro_batch_size=1, offload=True)
    optimizer = sw.AdamW(model.parameters(), max_grad_norm=1.0, model=model, overlap="forward")
    batch, counters = torch.full((rows, tokens), 5, device="cuda"), simulated_gpu.machine.counters
    for _ in range(2):
        counters.clear()
        torch.cuda.reset_peak_memory_stats()
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.synchronize()
    inputs = layers * batch.numel() * WIDTH * 2
    return {
        "up": (counters["up pinned"] - inputs) / count,
        "down": (counters["down pinned"] - inputs) / count,
        "pageable": counters["up pageable"] + counters["down pageable"],
        "peak": torch.cuda.max_memory_allocated() - before,
    }


@pytest.mark.parametrize("rows", [1, 8])
def test_a_parameter_moves_4_bytes_up_and_2_down(rows):
    step = steady_step(8, rows, 16)
    assert (step["up"], step["down"]) == pytest.approx((4, 2), rel=0.05)
    assert step["pageable"] < 64  # a few scalars


def test_doubling_the_layers_adds_under_5_percent():
    assert steady_step(8, 8, 16)["peak"] < 1.05 * steady_step(4, 8, 16)["peak"]


def test_doubling_a_sequence_at_most_doubles_the_peak():
    short, long = (steady_step(4, 1, tokens)["peak"] for tokens in (512, 1024))
    assert 1.5 * short < long <= 2 * short  # at this length, activations are most of it
