"""Bad input gets one line, before training, and costs the user nothing."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, OPTConfig


def assert_refused(outcome, cause):
    assert cause in outcome.error
    assert "loss" not in outcome.stdout
    assert not outcome.out.exists()


@pytest.fixture
def model_copy(model_dir, tmp_path):
    return shutil.copytree(model_dir, tmp_path / "copy")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"colour": "red"}, "--colour"),
        ({"data": None}, "--data"),
        ({"steps": "many"}, "--steps"),
        ({"steps": 0}, "--steps must be at least 1"),
        ({"optimizer": "lamb"}, "adamw"),
        ({"lr": "nan"}, "--lr must be a positive number"),
        ({"held_out": 1}, "--held-out must be at least 0 and below 1"),
        ({"micro_batch_size": 5}, "exceeds --batch-size"),
        ({"warmup_steps": 5}, "exceeds the run's 4 steps"),
        ({"overlap": "backward"}, "--max-grad-norm 0"),
        ({"tier": "device", "device_budget": "1GiB"}, "needs --tier cpu"),
        ({"device_budget": "plenty"}, "--device-budget"),
        ({"tier": "disk"}, "--tier disk needs --offload-dir"),
        ({"params": "disk"}, "--params disk needs --offload-dir"),
        ({"host_budget": "1GiB"}, "--host-budget needs --offload-dir"),
        ({"offload_dir": "absent/absent"}, "absent is not a folder"),
        ({"stage": 4}, "--stage must be at least 0 and below 4"),
        ({"save_every": -1}, "--save-every must be at least 0"),
        ({"keep": 0}, "--keep must be at least 1"),
        ({"resume_from": "absent"}, "absent is not a checkpoint"),
        ({"seq_len": 65}, "limit of 64"),
        ({"batch_size": 500}, "too little data"),
        ({"data": "absent.txt"}, "absent.txt: no such file"),
        ({"split": "test"}, "--split needs a folder or a data set"),
        ({"model": "./absent"}, "./absent: no such folder"),
    ],
)
def test_wrong_options(finetune, flags, cause):
    assert_refused(finetune(**flags), cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "holds no text"), ('{"text": "a"}\n' * 99 + "{oops\n", "bad.jsonl, line 100: malformed")],
    ids=["empty", "malformed"],
)
def test_bad_data(finetune, tmp_path, content, cause):
    (tmp_path / "bad.jsonl").write_text(content)
    assert_refused(finetune(data=tmp_path / "bad.jsonl"), cause)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("config.json", "no config.json"), ("tokenizer*", "tokenizer"), ("model.*", "its weights")],
)
def test_model_folder_lacks_a_file(finetune, model_copy, pattern, cause):
    for file in model_copy.glob(pattern):
        file.unlink()
    assert_refused(finetune(model=model_copy), cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 2**20, "intermediate_size": 2**22}, "optimizer state"),
        ({"vocab_size": 10}, "only 10 embeddings"),
        ({"intermediate_size": 40}, "not of the shape"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
    ],
)
def test_unusable_config(finetune, model_copy, change, cause):
    config = model_copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_refused(finetune(model=model_copy), cause)


def test_a_cause_that_transformers_only_logs_is_shown(finetune, model_copy):
    (model_copy / "tokenizer.json").unlink()
    (model_copy / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
    (model_copy / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert_refused(finetune(model=model_copy), "SentencePiece")


def test_a_missing_weight_is_not_replaced_by_noise(finetune, model_copy):
    weights = load_file(model_copy / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if name != "model.norm.weight"}
    save_file(kept, model_copy / "model.safetensors")
    assert_refused(finetune(model=model_copy), "model.norm.weight")


def test_blocks_skipped_at_random_cannot_be_sharded(finetune, model_copy):
    OPTConfig(num_hidden_layers=2, layerdrop=0.1).save_pretrained(model_copy)
    assert_refused(finetune(model=model_copy, stage=3), "layerdrop")


def test_output_under_a_file(finetune, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert_refused(finetune(out=tmp_path / "file" / "out"), "is not a folder")
    assert "is not a folder" in finetune("--overwrite", out=tmp_path / "file").error
    assert (tmp_path / "file").read_text() == "mine"


def test_output_is_never_the_starting_model(finetune, model_copy):
    assert (
        "is the --model folder" in finetune("--overwrite", model=model_copy, out=model_copy).error
    )


@pytest.mark.filterwarnings("ignore")
def test_overwrite_replaces_only_the_model_and_only_on_success(finetune):
    out = finetune().out
    (out / "notes.txt").write_text("mine")
    (out / "model.safetensors.index.json").write_text("{}")
    earlier = {file.name: file.read_bytes() for file in out.iterdir()}

    assert "--overwrite" in finetune(out=out).error
    assert "no model was written" in finetune("--overwrite", out=out, lr=1e30).error
    earlier["metrics.jsonl"] = (out / "metrics.jsonl").read_bytes()  # which follows the run
    assert {file.name: file.read_bytes() for file in out.iterdir()} == earlier

    assert finetune("--overwrite", out=out, seed=1).summary["options"]["seed"] == 1
    assert {file.name for file in out.iterdir()} == set(earlier) - {"model.safetensors.index.json"}
    assert (out / "notes.txt").read_text() == "mine"
    AutoModelForCausalLM.from_pretrained(out)
