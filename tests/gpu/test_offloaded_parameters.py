"""Offloaded parameters on a GPU: their gradients' norms, hooks, and the memory that they take."""

import gc
import threading
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise.kernels import cpu, threads
from shardwise.parallel import downloads
from support.models import Untied, tokens
from support.training import SWAP, assert_close, assert_identical

pytestmark = pytest.mark.gpu


def build(params="cpu", model=None, **keywords):
    model = sw.shard(model or Untied(), params=params, path=SWAP if params == "disk" else None)
    return model, sw.AdamW(model.parameters(), model=model, **keywords)


def backward(model, step=0):
    model(tokens(step, device="cuda")).backward()


def change_nothing(model):
    assert all(param.grad is not None for param in model.parameters())


def add_a_backward(model):
    backward(model, 1)


def write_through_data(model):
    model.head.weight.grad.data.mul_(3)


def write_through_numpy(model):
    model.head.weight.grad.to_local().numpy()[:] = 1


def write_to_the_private_shard(model):
    model.head.weight.grad._local_tensor.mul_(3)


def keep_an_alias_over_a_backward(model):
    alias = model.head.weight.grad.to_local().numpy()
    backward(model, 1)
    alias *= 3


def replace_and_add_a_backward(model):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    backward(model, 1)


def clip(model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)


# With how many gradients the CPU must then measure again.
CHANGES = {
    change_nothing: 0,
    add_a_backward: 0,
    write_through_data: 1,
    write_through_numpy: 1,
    write_to_the_private_shard: 1,
    keep_an_alias_over_a_backward: 1,
    replace_and_add_a_backward: 1,
    clip: 7,
}


def check_norms(params):
    model, optimizer = build(params, max_grad_norm=0.1)
    for change, count in CHANGES.items():
        backward(model)
        change(model)
        with patch.object(cpu, "sum_squares", wraps=cpu.sum_squares) as on_cpu:
            optimizer.step()
        assert sum(len(call.args[0].values) for call in on_cpu.call_args_list) == count, change
        values = torch.cat([param.grad.to_local().flatten() for param in model.parameters()])
        assert optimizer.grad_norm == values.double().norm().float(), change
        optimizer.zero_grad()


@pytest.mark.parametrize("params", ["cpu", "disk"])
def test_the_gpus_norm_is_used_only_while_the_gradient_is_unchanged(gpu_ranks, params):
    gpu_ranks(1, check_norms, params)


def check_a_users_hook(params):
    model, seen = build(params)[0], {}
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda p: seen.update({p: p.grad.clone()}))
    for step in range(2):
        backward(model, step)
        assert all(seen[p].to_local().equal(p.grad.to_local()) for p in model.parameters())


@pytest.mark.parametrize("params", ["cpu", "disk"])
def test_a_users_hook_finds_the_gradient_on_the_host(gpu_ranks, params):
    gpu_ranks(1, check_a_users_hook, params)


def update_in_backward(params):
    def trained(**keywords):
        model, optimizer = build(params, Untied(blocks=3), **keywords)
        taken = []
        model.embed.weight.register_post_accumulate_grad_hook(
            lambda _: taken.append(len(optimizer.step_runner.gradients.in_backward.param_states))
        )
        for step in range(2):
            with optimizer.accumulate():
                backward(model, step)
            backward(model, step + 1)
            optimizer.step()
            optimizer.zero_grad()
        return taken[-1], sw.full_state_dict(model, optimizer)

    with patch.object(downloads, "LAG_BYTES", 1):
        _, expected = trained()
        for offload_grads in (False, True):
            taken, actual = trained(overlap="backward", offload_grads=offload_grads)
            assert taken >= 5  # the head's and the blocks', before the last gradient exists
            assert_identical(actual, expected)


@pytest.mark.parametrize(("size", "params"), [(1, "disk"), (2, "cpu")])
def test_updates_start_while_backward_goes_on(gpu_ranks, size, params):
    gpu_ranks(size, update_in_backward, params)


def fail_a_backward(model, optimizer):
    def fail(_):
        raise ZeroDivisionError

    hook = model.blocks[0].register_forward_hook(
        lambda *args: args[-1].register_hook(fail) and None
    )
    with hook, pytest.raises(ZeroDivisionError):
        backward(model, 5)
    optimizer.zero_grad()


def compare_unusual_passes(params, replicas):
    def trained(is_offloaded):
        mesh = init_device_mesh("cuda", (replicas, dist.get_world_size() // replicas))
        placement = {"params": params, "path": SWAP if params == "disk" else None}
        model = sw.shard(Untied("both"), mesh=mesh, **placement if is_offloaded else {})
        keywords = {"max_grad_norm": 0.1, "overlap": "forward", "offload_grads": True}
        optimizer = sw.AdamW(model.parameters(), model=model, **keywords)
        for step in range(2):
            with torch.inference_mode():
                model(tokens(step, device="cuda"))
            fail_a_backward(model, optimizer)
            for is_last in (False, True):
                model.set_requires_gradient_sync(is_last)
                model.set_is_last_backward(is_last)
                backward(model, step + is_last + dist.get_rank())
            optimizer.step()
        return sw.full_state_dict(model, optimizer)

    assert_close(trained(True), trained(False), 1e-5)


@pytest.mark.parametrize(("size", "params", "replicas"), [(1, "disk", 1), (2, "cpu", 2)])
def test_evaluations_failures_and_unreduced_passes_change_nothing(
    gpu_ranks, size, params, replicas
):
    gpu_ranks(size, compare_unusual_passes, params, replicas)


def change_weights_after_a_forward():
    """The simulated GPU reports a race if the CPU writes weights that are still being uploaded."""
    model, plain = sw.shard(Untied(), params="cpu"), Untied().cuda()
    batch, losses = tokens(0, device="cuda"), []
    for each in (model, plain):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        backward(each)
        with torch.no_grad():
            for call in (each, each.embed):
                losses.append(call(batch))
                optimizer.step()
    torch.testing.assert_close(losses[:2], losses[2:])


@pytest.mark.parametrize("size", [1, 2])
def test_the_cpu_may_change_weights_as_soon_as_a_forward_returns(gpu_ranks, size):
    gpu_ranks(size, change_weights_after_a_forward)


WIDTH = 256
BLOCK = 4 * WIDTH**2


def peak_in_blocks(params, blocks):
    gc.collect()
    before = torch.cuda.memory_allocated()
    model = Untied(blocks=blocks, width=WIDTH, vocabulary=4 * WIDTH)
    model, optimizer = build(params, model, max_grad_norm=1.0, overlap="forward")
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        model(tokens(0, device="cuda")[:1]).backward()
        optimizer.step()
    optimizer.synchronize()
    return (torch.cuda.max_memory_allocated() - before) / BLOCK


@pytest.mark.parametrize("blocks", [2, 6])
def test_the_peak_is_the_head_its_gradient_and_one_block(gpu_ranks, blocks):
    assert gpu_ranks(1, peak_in_blocks, "cpu", blocks) == [pytest.approx(4 + 4 + 1, abs=0.25)]


def run_a_block_while_the_next_is_updated():
    """Each parameter's update may end only after the module before it has run."""

    class Gated(sw.Rule):
        state = {}

        def update(self, param, grad, state, group, step):
            assert group["after"].wait(20)
            param -= grad

    model = sw.shard(Untied(blocks=3), params="cpu")
    modules = model.norm, model.embed, *model.blocks, model.head
    gates = [threading.Event() for _ in modules]
    pairs = zip(modules, gates, strict=True)
    groups = [{"params": list(module.parameters()), "after": gate} for module, gate in pairs]
    for module, gate in zip(modules[1:], gates[2:], strict=False):
        module.register_forward_hook(lambda *_, gate=gate: gate.set())
    optimizer = sw.Optimizer(groups[::-1], Gated(), {}, model=model, overlap="forward")
    for gate in gates:
        gate.set()
    backward(model)
    for gate in gates[2:]:
        gate.clear()
    optimizer.step()
    backward(model)
    optimizer.synchronize()


def test_a_forward_waits_for_no_update_before_it_needs_those_weights(gpu_ranks):
    gpu_ranks(1, run_a_block_while_the_next_is_updated)


def threads_of_an_update(overlap):
    class Counting(sw.Rule):
        state = {}

        def update(self, param, grad, state, group, step):
            counts.append(threads.thread_count())

    model, counts = sw.shard(Untied(), params="cpu"), []
    optimizer = sw.Optimizer(model.parameters(), Counting(), {}, model=model, overlap=overlap)
    backward(model)
    with patch.object(torch, "get_num_threads", lambda: 4):
        optimizer.step()
        optimizer.synchronize()
    return counts[-1]


def test_an_overlapped_update_leaves_a_core_to_the_training_thread(gpu_ranks):
    assert [gpu_ranks(1, threads_of_an_update, each) for each in (None, "forward")] == [[4], [3]]
