"""Block inputs in host memory, on a GPU."""

import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import shardwise as sw
from support.architectures import VOCABULARY, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:shardwise.recompute")]

WIDTH, BLOCKS = 64, 4


def stack(**keywords):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(BLOCKS))
    return sw.recompute(nn.Sequential(*blocks).cuda(), micro_batch_size=16, **keywords)


def batch(rows):
    return torch.linspace(-1, 1, rows * WIDTH, device="cuda").view(WIDTH, rows).T


def gradients(model, *sizes):
    model.zero_grad()
    sum(model(batch(rows)).square().sum() for rows in sizes).backward()
    return [param.grad for param in model.parameters()]


def pinned_bytes(model):
    (memory,) = model[0].forward._settings.host_inputs.values()
    return memory.nbytes


def test_offloading_changes_no_gradient_as_batches_grow_and_overlap():
    model, resident = stack(offload=True), stack()
    for sizes in ([17], [40], [23], [33, 64, 5], [40]):
        assert_close(gradients(model, *sizes), gradients(resident, *sizes))


def test_host_memory_is_pinned_once_and_reused():
    model = stack(offload=True)
    gc.disable()
    try:
        for rows in (32, 64, 48, 64):
            gradients(model, rows)
        assert pinned_bytes(model) == BLOCKS * batch(64).nbytes
        for _ in range(5):  # an evaluation that forgot no_grad holds two graphs at a time
            output = model(batch(64))
        assert output.requires_grad
        assert pinned_bytes(model) == 2 * BLOCKS * batch(64).nbytes
    finally:
        gc.enable()


def test_each_input_goes_down_and_up_once_with_no_wait(machine):
    model, x = stack(offload=True), batch(64)
    model(x).sum().backward()
    gc.collect()  # an earlier model waits for the device when it unpins its memory
    machine.counters.clear()
    model(x).sum().backward()
    moved = {key: count for key, count in machine.counters.items() if " p" in key and count}
    assert moved == {"down pinned": BLOCKS * x.nbytes, "up pinned": BLOCKS * x.nbytes}
    assert not machine.counters["syncs"]


def test_a_backward_that_stops_halfway_leaves_no_race():
    model, x = stack(offload=True), batch(40)
    torch.autograd.grad(model(x).sum(), model[2][0].weight)
    assert_close(gradients(model, 40), gradients(stack(), 40))
    torch.autograd.grad(model(x).sum(), model[2][0].weight)
    del model
    assert torch.ones_like(x).sum() == x.numel()


def test_data_parallel_is_refused():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    with pytest.raises(RuntimeError, match=r"does not work under nn\.DataParallel"):
        nn.DataParallel(stack())(batch(40))


@pytest.mark.parametrize("model_type", ["llama", "gemma4_text"])
def test_a_language_model_matches_the_plain_one(model_type):
    tokens = torch.arange(5 * 12, device="cuda").view(5, 12) * 7 % (VOCABULARY - 3) + 3
    results = []
    plain = tiny_model(model_type).cuda()
    model = sw.recompute(tiny_model(model_type).cuda(), micro_batch_size=2, offload=True)
    for each in (model, plain):
        each(input_ids=tokens, labels=tokens).loss.backward()
        results.append([param.grad for param in each.parameters()])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
