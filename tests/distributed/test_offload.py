"""Parameters that rest on the host or in files."""

import gc
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwise as sw
from shardwise.parallel.internals.fsdp import units_of
from shardwise.storage import paging
from support.engines import slow_streams
from support.models import awkward, tokens
from support.ranks import Ranks
from support.training import assert_close, assert_identical, run, train


def stack(layers, width):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))


def shards_are_mapped(model, what=lambda param: param):
    shards = (what(p).to_local() for p in model.parameters() if p.ndim and what(p) is not None)
    return {paging.is_mapped(shard) for shard in shards if shard.numel()}


def check_where_shards_rest(path):
    model = sw.shard(awkward(), params="disk", path=path)
    assert shards_are_mapped(model) == {True}
    model.bfloat16()
    assert shards_are_mapped(model) == {False}
    model(tokens(0)).backward()
    assert shards_are_mapped(model) == shards_are_mapped(model, lambda p: p.grad) == {True}

    dist.barrier()
    assert len(list(path.iterdir())) == dist.get_world_size()
    dist.barrier()
    del model
    gc.collect()


def test_weights_and_gradients_rest_in_files_even_after_a_conversion(ranks, tmp_path):
    ranks(3, check_where_shards_rest, tmp_path)
    assert not list(tmp_path.iterdir())


def with_torchs_optimizer(params):
    model = sw.shard(awkward(exotic=False), params=params)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        for index in range(2):
            model(tokens(step, index)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step == 0)
    return sw.full_state_dict(model)


def test_any_optimizer_works_on_them(ranks):
    assert_identical(*(ranks(2, with_torchs_optimizer, params)[0] for params in ("cpu", "device")))


class Reordered(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.blocks = order, nn.ModuleList(stack(len(order), 8))

    def forward(self, x):
        for index in self.order:
            x = self.blocks[int(index)](x).tanh()
        return x


def blocks_on_the_device(order):
    """For each pass, the blocks that had memory on the device as each block began."""

    def look(*_):
        passes[-1].append("".join(str(n) for n, block in enumerate(blocks) if has_memory(block)))

    def look_in_backward(_, __, output):
        if output.requires_grad:
            output.register_hook(look)

    def has_memory(block):
        return units_of(block)[0].shards[0].gathered.untyped_storage().nbytes()

    passes = []
    with slow_streams():
        model = Reordered(order)
        blocks = sw.shard(model, params="cpu").blocks
        for block in blocks:
            block.register_forward_pre_hook(look)
            block.register_forward_hook(look_in_backward)
        for _ in range(2):
            passes.append([])
            model(torch.ones(8)).sum().backward()
        passes.append([])
        with torch.inference_mode():
            assert torch.equal(model(torch.ones(8)), Reordered(order)(torch.ones(8)))
    assert not any(map(has_memory, blocks))
    return passes


def test_one_process_holds_the_current_block_and_the_next_from_the_first_step(ranks):
    training = ["01", "12", "23", "23", "23", "12", "01", "0"]
    assert ranks(1, blocks_on_the_device, "0123") == [[training, training, [*training[:3], "3"]]]


def test_another_order_than_the_modules_is_learned(ranks):
    ((_, second, _),) = ranks(1, blocks_on_the_device, "1023")
    assert second == ["01", "02", "23", "23", "23", "02", "01", "1"]


def unreclaimable_growth(layers, path):
    def anonymous_bytes():
        return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    with torch.device("meta"):
        model = stack(layers, 1024)
    before, seen = anonymous_bytes(), []
    model = sw.shard(model, params="disk", path=path)
    sw.load(path / str(layers), model)
    storage = sw.Storage("disk", path=path)
    optimizer = sw.AdamW(model.parameters(), storage=storage, max_grad_norm=1.0)
    for _ in range(2):
        model(torch.ones(1024)).sum().backward()
        seen.append(anonymous_bytes())
        optimizer.step()
        optimizer.zero_grad()
    return max(seen) - before


def test_memory_does_not_grow_with_the_number_of_layers(tmp_path):
    growth = []
    for layers in (26, 52):  # both have enough state to fill the ring
        sw.export(tmp_path / str(layers), stack(layers, 1024))
        with Ranks(1, backend=None) as alone:
            growth += alone(unreclaimable_growth, layers, tmp_path)
    assert growth[1] - growth[0] < 26 * 1024**2 * 4 / 3


def lose_a_file(path):
    model = sw.shard(awkward(), params="disk", path=path)
    optimizer = sw.AdamW(model.parameters())
    train(model, optimizer, range(1))
    model(tokens(1)).backward()
    os.truncate(max(path.glob("*/offloaded-weights-*"), key=os.path.getsize), 0)
    for refused in (optimizer.step, lambda: sw.save(path / "checkpoint", model, optimizer)):
        with pytest.raises(RuntimeError, match=f"offloaded weights in {path}.*cut short"):
            refused()
    with pytest.raises(OSError, match=f"cannot read offloaded weights in {path}"):
        model(tokens(1))


def lose_a_gradient(path):
    model = sw.shard(awkward(), params="disk", path=path)
    files = list(path.glob("*/offloaded-gradients-*"))
    model(tokens(0)).backward()
    os.truncate(max(files, key=os.path.getsize), 0)
    with pytest.raises(OSError, match=f"cannot write offloaded gradients in {path}"):
        model(tokens(1)).backward()


def want_too_much(path):
    model = nn.Linear(1 << 25, 1 << 25, bias=False, device="meta")
    with pytest.raises(OSError, match=f"reserve 8192.0 TiB for offloaded .* in {path}"):
        sw.shard(model, params="disk", path=path)
    sw.shard(model)


@pytest.mark.parametrize("fault", [lose_a_file, lose_a_gradient, want_too_much])
def test_a_disk_fault_is_an_error_and_not_a_bus_error(tmp_path, fault):
    with Ranks(1, backend=None) as alone:
        alone(fault, tmp_path)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"params": "cpu", "stage": 1}, "needs stage 2 or 3"),
        ({"params": "disk"}, "needs a folder"),
        ({"params": "cpu", "path": "swap"}, "nothing else takes"),
        ({"device_budget": "1GiB"}, "no meaning with params='device'"),
        ({"params": "cpu", "device_budget": "plenty"}, "device_budget: 'plenty' is not a size"),
    ],
)
def test_bad_options(keywords, message):
    with pytest.raises(ValueError, match=message):
        sw.shard(awkward(), **keywords)


def on_a_gpu(params, overlap):
    result = run(device="cuda", stage=3, params=params, overlap=overlap, micro_batches=2)
    return result["model"]


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [None, "forward", "backward"])
def test_offloaded_parameters_visit_a_gpu(overlap):
    with Ranks(1, backend=None) as alone:
        (expected,) = alone(on_a_gpu, "device", overlap)
        for params in ("cpu", "disk"):
            assert_close(alone(on_a_gpu, params, overlap)[0], expected, 1e-4)
