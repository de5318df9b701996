"""`shard(device_budget=)`: a model whose first blocks are on the GPU, and the rest on the host."""

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from support.battery import assert_follow_one_plain_process, sampled, ten_steps
from support.models import Awkward, Block, awkward, tokens, two_groups
from support.training import assert_close, assert_identical, build, run, train

pytestmark = pytest.mark.gpu

BLOCK_BYTES = 2 * sum(param.nbytes for param in Block().parameters())  # with its gradients


def one_block(size, params="cpu"):
    return {"params": params, "device_budget": BLOCK_BYTES * 3 // 2 // size}


def places(model):
    return [block.experts.device.type for block in model.blocks] + [model.embed.weight.device.type]


def check_places():
    def kept(model, budget):
        return places(sw.shard(model, params="cpu", device_budget=budget))

    assert kept(awkward(), BLOCK_BYTES - 1) == ["cpu", "cpu", "cpu"]
    assert kept(awkward(), BLOCK_BYTES) == ["cuda", "cpu", "cpu"]
    assert kept(awkward().requires_grad_(False), BLOCK_BYTES) == ["cuda", "cuda", "cpu"]
    assert kept(awkward(), "1GiB") == ["cuda", "cuda", "cpu"]


def test_the_first_blocks_that_fit_stay_on_the_gpu(gpu_ranks):
    gpu_ranks(1, check_places)


@pytest.mark.parametrize(("optimizer", "size", "params"), sampled([(1, "disk"), (2, "cpu")], 7))
def test_every_optimizer_follows_one_plain_process(gpu_ranks, optimizer, size, params):
    placement = one_block(size, params) | {"overlap": "forward"}
    results = gpu_ranks(size, ten_steps, optimizer, 3, **placement)
    assert_follow_one_plain_process(results, optimizer)


def compare_modes():
    common = {"steps": 2, "micro_batches": 2, "stage": 3, **one_block(dist.get_world_size())}
    expected = run(**common)
    assert_identical(run(**common, overlap="backward", storage=sw.Storage("cpu")), expected)
    assert_identical(run(**common, offload_grads=True), expected)


def test_gradients_may_be_taken_in_backward(gpu_ranks):
    gpu_ranks(2, compare_modes)


def resume_on_meta(path):
    size, keywords = dist.get_world_size(), {"max_grad_norm": 0.5, "overlap": "forward"}
    first = build(stage=3, **one_block(size), **keywords)
    train(*first, range(2))
    sw.save(path, *first)
    losses = train(*first, range(2, 4))

    with torch.device("meta"):
        model = Awkward()
    model = sw.shard(model, **one_block(size))
    optimizer = sw.AdamW(two_groups(model), model=model, **keywords)
    sw.load(path, model, optimizer)
    assert places(model) == ["cuda", "cpu", "cpu"]
    assert train(model, optimizer, range(2, 4)) == losses
    assert_identical(sw.full_state_dict(model, optimizer), sw.full_state_dict(*first))


def test_a_checkpoint_loads_into_a_meta_model_and_resumes_bit_for_bit(gpu_ranks, tmp_path):
    gpu_ranks(2, resume_on_meta, tmp_path / "checkpoint")


def with_torchs_optimizer(**placement):
    model = sw.shard(awkward(exotic=False), **placement)
    if placement:
        weights = {name: value.clone() for name, value in model.state_dict().items()}
        model.to_empty(device="cpu").load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        model(tokens(step, device="cuda")).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return places(model), sw.full_state_dict(model)


def test_torchs_optimizer_and_clipping_work_also_after_to_empty(gpu_ranks):
    ((found, actual),) = gpu_ranks(1, with_torchs_optimizer, **one_block(1))
    assert found == ["cuda", "cpu", "cpu"]
    assert_close(actual, gpu_ranks(1, with_torchs_optimizer)[0][1], 1e-5)


def give_different_budgets():
    with pytest.raises(ValueError, match="a device_budget of 0 bytes, where rank 1's has"):
        sw.shard(awkward(), params="cpu", device_budget=dist.get_rank())


def test_the_ranks_must_have_one_budget(gpu_ranks):
    gpu_ranks(2, give_different_budgets)
