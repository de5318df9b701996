"""Plain torch reads our checkpoints, we read its, and its state dict helpers work on ours."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shardwise as sw
from shardwise.checkpoint import plan
from support.models import awkward, tokens, two_groups
from support.training import assert_close, assert_identical, build, train


def with_torchs_adamw(stage, seed=0):
    model = awkward(exotic=False, seed=seed)
    model.unused.requires_grad_(False)
    model = sw.shard(model, stage)
    return model, torch.optim.AdamW(two_groups(model))


def with_ours(stage, seed=0):
    model, _ = with_torchs_adamw(stage, seed)
    return model, sw.AdamW(two_groups(model), storage=sw.Storage("cpu"))


def step(model, optimizer, steps):
    for index in steps:
        model(tokens(index).chunk(dist.get_world_size())[dist.get_rank()]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sw.full_state_dict(model)


def torch_saves(path):
    pair = with_torchs_adamw(3)
    pair[1].param_groups[0]["lr"] = 5e-3
    step(*pair, range(2))
    weights, state = get_state_dict(*pair)
    everything = {"app": {"model": weights, "optim": state}, "loop": {"seen": [torch.ones(2), 7]}}
    dcp.save(everything, checkpoint_id=path)
    return step(*pair, range(2, 4))


def we_resume(path, stage):
    pair = with_ours(stage, seed=1)
    extra = sw.load(path, *pair)
    assert extra["loop"]["seen"][0].tolist() == [1, 1]
    assert extra["loop"]["seen"][1] == 7
    return step(*pair, range(2, 4))


@pytest.mark.parametrize("stage", [1, 3])
def test_we_resume_from_fsdp2_with_torchs_adamw(ranks, tmp_path, stage):
    expected = ranks(3, torch_saves, tmp_path)[0]
    assert_close(ranks(2, we_resume, tmp_path, stage)[0], expected, 1e-5)


def we_save(path):
    pair = with_ours(1)
    pair[1].param_groups[0]["lr"] = 5e-3
    step(*pair, range(2))
    sw.save(path, *pair)
    return step(*pair, range(2, 4))


def torch_resumes(path):
    pair = with_torchs_adamw(3, seed=1)
    weights, state = get_state_dict(*pair)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
    set_state_dict(*pair, model_state_dict=weights, optim_state_dict=state)
    return step(*pair, range(2, 4))


def test_fsdp2_with_torchs_adamw_resumes_from_us(ranks, tmp_path):
    expected = ranks(3, we_save, tmp_path)[0]
    assert_close(ranks(2, torch_resumes, tmp_path)[0], expected, 1e-5)


def test_torchs_converter_sees_the_masters_even_in_tiny_records(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "RECORD_BYTES", 6000)  # less than a row of the 3-D weights
    pair = build(torch.bfloat16)
    train(*pair, range(2))
    sw.save(tmp_path / "ours", *pair, extra={"step": 2})
    dcp_to_torch_save(tmp_path / "ours", tmp_path / "whole.pt")
    whole, expected = torch.load(tmp_path / "whole.pt"), sw.full_state_dict(*pair)
    assert_identical(whole["model"], expected["model"])
    assert_identical(whole["optimizer"]["state"], expected["optimizer"]["state"])
    assert whole["extra"] == {"step": 2}
    other = build(torch.bfloat16, seed=1)
    sw.load(tmp_path / "ours", *other)
    assert_identical(sw.full_state_dict(*other), expected)


KEYWORDS = {"storage": sw.Storage("cpu"), "overlap": "backward", "offload_grads": True}


def through_torchs_helpers(path, stage, options, saving):
    pair = build(torch.bfloat16, stage=stage, seed=int(saving), **KEYWORDS)
    options = StateDictOptions(**options)
    weights, state = get_state_dict(*pair, options=options)
    assert {entry["step"] for entry in pair[1].state.values()} == {0}
    if saving:
        train(*pair, range(2))
        weights, state = get_state_dict(*pair, options=options)
        if not options.full_state_dict:
            dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path)
        elif dist.get_rank() == 0:
            torch.save([weights, state], path / "full.pt")
    else:
        if options.full_state_dict:
            weights, state = torch.load(path / "full.pt")
        else:
            dcp.load({"model": weights, "optimizer": state}, checkpoint_id=path)
        set_state_dict(*pair, model_state_dict=weights, optim_state_dict=state, options=options)
    return sw.full_state_dict(*pair)


@pytest.mark.parametrize(
    "options", [{}, {"flatten_optimizer_state_dict": True}, {"full_state_dict": True}], ids=str
)
@pytest.mark.parametrize("stages", [(3, 1), (1, 0), (0, 2)], ids=str)
def test_get_and_set_state_dict_across_stages_and_world_sizes(ranks, tmp_path, stages, options):
    saved = ranks(3, through_torchs_helpers, tmp_path, stages[0], options, True)[0]
    assert_identical(
        ranks(2, through_torchs_helpers, tmp_path, stages[1], options, False)[0], saved
    )


def we_load(path):
    pair = build(torch.bfloat16, stage=3, seed=2)
    sw.load(path, *pair)
    return sw.full_state_dict(*pair)


def test_we_load_what_torch_saved_of_our_optimizer(ranks, tmp_path):
    saved = ranks(3, through_torchs_helpers, tmp_path, 3, {}, True)[0]
    assert_identical(ranks(2, we_load, tmp_path)[0], saved)


def test_a_deeper_model_that_torch_saved_alone_is_refused(tmp_path):
    def layers(count):
        return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))

    with pytest.warns(UserWarning, match="single process"):
        dcp.save(layers(3).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(sw.CheckpointError, match=r"this one has no 2\.bias"):
        sw.load(tmp_path, layers(2))
