"""How the command uses the planner, and how it gets its weights."""

import json
import shlex
import shutil
from bisect import bisect_left
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DeepseekV3Config, GenerationConfig

from shardwise.cli import main
from shardwise.finetune import config as run_config
from shardwise.finetune.options import Options
from shardwise.finetune.planning import choose_plan, fits_in_memory
from shardwise.finetune.pretrained import Pretrained
from shardwise.plan.footprint import measure_footprint
from shardwise.plan.machine import measure_machine
from shardwise.plan.placement import Workload
from shardwise.plan.request import Dtype, Precision

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these choices are a CPU's")


def with_config(model_dir, folder, config, **saving):
    shutil.copytree(model_dir, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_config(config).save_pretrained(folder, **saving)
    return folder


@pytest.fixture
def wide_model(model_dir, tmp_path):
    """Large enough for compact state, and in several files."""
    config = AutoModelForCausalLM.from_pretrained(model_dir).config
    config.update({"intermediate_size": 4096, "vocab_size": 4096})
    return with_config(model_dir, tmp_path / "wide", config, max_shard_size="1MB")


@pytest.fixture
def host_memory(monkeypatch):
    def limit(nbytes):
        def measure(folder):
            return replace(measure_machine(folder), host_bytes=int(nbytes), disk_is_in_memory=False)

        monkeypatch.setattr(run_config, "measure_machine", measure)

    return limit


def test_short_of_memory_it_says_compact_and_takes_no_disk_unasked(
    finetune, wide_model, host_memory, tmp_path
):
    flags = {"model": wide_model, "steps": 2}
    roomy = finetune(offload_dir=tmp_path / "disk", save_every=1, **flags)
    assert "precision exact, params device, tier device" in roomy.stdout
    state = roomy.summary["state_bytes"]["device"]  # as much as weights and gradients

    host_memory(1.5 * state)
    tight = finetune(**flags)
    assert "precision compact" in tight.stdout
    assert "rounded to 8 bits" in tight.stdout
    assert "may run out of host memory" in tight.stdout
    assert tight.summary["state_bytes"]["device"] < 0.3 * state
    resumed = finetune(resume_from=roomy.out / "checkpoints" / "step-1", **flags)
    assert "--precision exact" in resumed.error

    host_memory(state)
    assert "of host memory" in finetune(**flags).error
    assert "to disk every step" in finetune(offload_dir=tmp_path / "disk", **flags).stdout


def test_a_long_example_does_not_make_the_state_compact(wide_model, tmp_path):
    options, dtype = Options(str(wide_model), (), tmp_path), Dtype("float32")
    footprint = measure_footprint(Pretrained(options.model).meta_model(dtype), options)
    roomy = Workload(options, footprint, replace(measure_machine(None), host_bytes=2**40), 4096)
    assert fits_in_memory(roomy, dtype)

    def with_room(nbytes, **flags):
        machine = replace(roomy.machine, host_bytes=nbytes)
        return replace(roomy, machine=machine, request=replace(options, **flags))

    def fits_exactly(nbytes):
        return choose_plan(with_room(nbytes, precision=Precision.EXACT), dtype).fits

    room = 2**24 + bisect_left(range(2**24, 2**36), True, key=fits_exactly) - 2**10
    plan = choose_plan(with_room(room), dtype)
    assert (plan.fits, plan.placement.precision) == (True, Precision.COMPACT)
    assert not fits_in_memory(with_room(room), dtype)
    assert fits_in_memory(with_room(room, precision=Precision.COMPACT), dtype)


def test_a_disk_of_unknown_size_is_used(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.plan.machine.free_bytes", lambda _: None)
    outcome = finetune(tier="disk", offload_dir=tmp_path / "disk", steps=1)
    assert outcome.summary["state_bytes"]["disk"] > 0


def test_a_resumed_run_keeps_its_precision(finetune, wide_model):
    whole = finetune(model=wide_model, precision="compact", save_every=2)
    start = whole.out / "checkpoints" / "step-2"
    resumed = finetune(model=wide_model, resume_from=start)
    torch.testing.assert_close(resumed.weights, whole.weights, atol=0, rtol=0)
    changed = finetune(model=wide_model, resume_from=start, precision="exact")
    assert "--precision was compact and is now exact" in changed.stdout


def test_a_resumed_run_keeps_its_resident_blocks(finetune):
    whole = finetune(params="cpu", device_budget="1MiB", save_every=2)
    resumed = finetune(resume_from=whole.out / "checkpoints" / "step-2")
    assert resumed.summary["options"]["device_budget"] == 2**20
    assert "to fit" not in resumed.stdout


def test_the_command_that_plan_prints_runs_as_planned(
    finetune, model_dir, data_file, tmp_path, capsys
):
    flags = ["--seq-len=16", "--batch-size=4", "--host-budget=64KiB", f"--offload-dir={tmp_path}"]
    assert main(["plan", "--json", "--optimizer=adamw", f"--model={model_dir}", *flags]) == 0
    planned = json.loads(capsys.readouterr().out)["recommended"]
    blanks = {"FILE": str(data_file), "DIR": str(tmp_path / "out")}
    _, *arguments = (blanks.get(word, word) for word in shlex.split(planned["command"]))
    assert main([*arguments, "--steps=1"]) == 0
    summary = json.loads((tmp_path / "out" / "finetune.json").read_text())
    assert summary["estimated_bytes"]["host"] == planned["host_bytes"]
    assert summary["state_bytes"]["disk"] == pytest.approx(planned["disk_bytes"], rel=0.05)


@pytest.mark.parametrize("flags", [{}, {"stage": 1}, {"params": "cpu"}])
def test_safetensors_are_streamed(finetune, wide_model, monkeypatch, flags):
    GenerationConfig(eos_token_id=[1, 7]).save_pretrained(wide_model)
    start = AutoModelForCausalLM.from_pretrained(wide_model).state_dict()
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    outcome = finetune(model=wide_model, steps=1, lr=1e-30, held_out=0, **flags)
    assert all(torch.equal(weight, start[name]) for name, weight in outcome.weights.items())
    assert GenerationConfig.from_pretrained(outcome.out).eos_token_id == [1, 7]


def test_streaming_keeps_in_fp32_what_from_pretrained_does(finetune, model_dir, tmp_path):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16)
    sizes |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "v_head_dim"), 8)
    sizes |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "n_routed_experts"), 4)
    sizes |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2)
    sizes |= dict.fromkeys(("num_hidden_layers", "n_group", "topk_group"), 1)
    config = DeepseekV3Config(vocab_size=300, first_k_dense_replace=0, **sizes)
    folder = with_config(model_dir, tmp_path / "experts", config, save_original_format=False)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    outcome = finetune(model=folder, dtype="bfloat16", steps=1, lr=1e-30, held_out=0)
    assert "loads the full model" not in outcome.stdout
    assert {weight.dtype for weight in expected.values()} == {torch.float32, torch.bfloat16}
    torch.testing.assert_close(outcome.weights, dict(expected), atol=0, rtol=0)


def test_other_files_are_opened_whole_and_it_says_so(finetune, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    whole = finetune(model=folder)
    assert "loads the full model: they are not in safetensors files" in whole.stdout
    torch.testing.assert_close(whole.weights, finetune().weights, atol=0, rtol=0)


def test_the_weights_that_the_config_names_are_the_ones_trained(finetune, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "named")
    named = {name: 2 * weight for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(named, folder / "ema.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "ema.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    outcome = finetune(model=folder, steps=1, lr=1e-30, held_out=0)
    trained = AutoModelForCausalLM.from_pretrained(outcome.out).state_dict()
    assert all(torch.equal(trained[name], weight) for name, weight in named.items())


def test_a_head_that_transformers_unties_is_opened_whole(finetune, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "untied")
    saved = load_file(model_dir / "model.safetensors")
    saved["lm_head.weight"] = 2 * saved["model.embed_tokens.weight"]
    save_file(saved, folder / "model.safetensors")
    outcome = finetune(model=folder, params="cpu", steps=1, lr=1e-30)
    assert "loads the full model" in outcome.stdout
    torch.testing.assert_close(outcome.weights, saved, atol=0, rtol=0)
