"""The output has the names and the layout of `--model`, and what was not trained."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from shardwise.finetune import building, loop
from support.architectures import tiny_model
from support.training import assert_identical

FILE = "model.safetensors"
UNHELD = {
    "mtp.fc.weight": torch.linspace(0, 1, 7, dtype=torch.float64),
    "model.layers.2.mlp.experts.0.up_proj.weight": torch.linspace(0, 1, 6).half().view(2, 3),
}
SIDE_FILES = {"preprocessor_config.json": '{"size": 3}', "LICENSE": "Yours."}


@pytest.fixture
def source(model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "source")
    tiny_model("qwen3_moe", vocab_size=300).save_pretrained(folder)
    saved = {key: value.clone() for key, value in load_file(folder / FILE).items()}
    save_file(saved | UNHELD, folder / FILE, {"format": "pt"})
    for name, text in SIDE_FILES.items():
        (folder / name).write_text(text)
    (folder / "consolidated.safetensors").write_text("old weights")
    (folder / "pytorch_model.bin.index.json").write_text("{}")
    return folder


def read(folder):
    return dict(sorted(load_file(folder / FILE).items()))


def shapes(weights):
    return {key: value.shape for key, value in weights.items()}


@pytest.mark.parametrize("flags", [{}, {"stage": 0}, {"stage": 1}, {"params": "cpu"}], ids=str)
def test_the_output_and_a_converted_checkpoint_are_the_source_trained(
    finetune, source, tmp_path, flags
):
    run = finetune(model=source, steps=2, save_every=1, keep=1, **flags)
    assert run.checkpoints == [2], run.stderr
    assert "cannot be streamed" not in run.stdout
    before, after = read(source), read(run.out)
    assert shapes(after) == shapes(before)
    assert_identical({key: after[key] for key in UNHELD}, UNHELD)
    assert all(not after[key].equal(before[key]) for key in before.keys() - UNHELD.keys())

    shutil.rmtree(source)
    moved = shutil.move(run.out / "checkpoints" / "step-2", tmp_path / "moved")
    converted = tmp_path / "converted"
    assert sw.checkpoint.convert(moved, converted, "hf") == []
    assert_identical(read(converted), after)
    model = AutoModelForCausalLM.from_pretrained(converted)
    trained = tiny_model("qwen3_moe", vocab_size=300)
    sw.load(moved, trained)
    assert_identical(dict(model.state_dict()), dict(trained.state_dict()))
    assert len(AutoTokenizer.from_pretrained(converted)) == 300
    names = {file.name for file in converted.iterdir()}
    assert names == {file.name for file in run.out.iterdir()} - {
        *("checkpoints", "finetune.json", "metrics.jsonl")
    }
    assert not names & {"consolidated.safetensors", "pytorch_model.bin.index.json"}
    for folder in (run.out, converted):
        assert {name: (folder / name).read_text() for name in SIDE_FILES} == SIDE_FILES


@pytest.mark.parametrize("architectures", [["MixtralModel"], ["OwnMixtralForCausalLM"], None])
def test_a_base_model_keeps_its_names_whatever_class_its_config_names(
    finetune, source, tmp_path, architectures
):
    tiny_model("mixtral", vocab_size=300, tie_word_embeddings=True).model.save_pretrained(source)
    config = json.loads((source / "config.json").read_text()) | {"architectures": architectures}
    (source / "config.json").write_text(json.dumps(config))
    run = finetune(model=source, steps=1, save_every=1)
    assert shapes(run.weights) == shapes(read(source))
    sw.checkpoint.convert(run.out / "checkpoints", tmp_path / "hf", "hf")
    assert_identical(read(tmp_path / "hf"), read(run.out))


def test_frozen_weights_keep_their_own_dtype(finetune, source, tmp_path, monkeypatch):
    prepare = building._prepare

    def freeze(config, model):
        model.model.layers[0].requires_grad_(False)
        return prepare(config, model)

    monkeypatch.setattr(building, "_prepare", freeze)
    run = finetune(model=source, steps=1, save_every=1, dtype="bfloat16")
    assert run.status == 0, run.stderr
    sw.checkpoint.convert(run.out / "checkpoints", tmp_path / "hf", "hf", dtype="bfloat16")
    frozen = {key: value for key, value in read(source).items() if "layers.0." in key}
    for after in (read(run.out), read(tmp_path / "hf")):
        assert_identical({key: after[key] for key in frozen}, frozen)
        assert after["model.layers.1.mlp.experts.0.up_proj.weight"].dtype == torch.bfloat16


def test_the_trained_weights_outlive_a_deleted_source(finetune, source, monkeypatch):
    train = loop.TrainingLoop.train

    def delete_and_train(*arguments):
        (source / FILE).unlink()
        return train(*arguments)

    monkeypatch.setattr(loop.TrainingLoop, "train", delete_and_train)
    expected = read(source).keys() - UNHELD.keys()
    run = finetune(model=source, steps=1)
    assert "the files of --model have changed" in run.error
    (kept,) = run.out.glob(".unfinished-kept-*")
    assert read(kept).keys() == expected


def test_data_in_the_models_folder_is_not_published(finetune, source, documents):
    (data := source / "mine.json").write_text(json.dumps([{"text": text} for text in documents]))
    run = finetune(model=source, data=data, steps=1)
    assert run.status == 0, run.stderr
    assert not (run.out / data.name).exists()


@pytest.mark.parametrize(
    "flags",
    [
        {"stage": 2},
        {"params": "cpu", "micro_batch_size": 2, "forward_batch_size": 4, "overlap": "forward"},
    ],
)
def test_an_fp32_router_trains_in_fp32_at_every_stage(finetune, source, each_device, flags):
    model, name = tiny_model("deepseek_v3", vocab_size=300), "model.layers.1.mlp.gate.weight"
    model.save_pretrained(source)
    usual = {"model": source, "steps": 1, "dtype": "bfloat16", "lr": 1e-6, "weight_decay": 0}
    plain, sharded = finetune(**usual), finetune(**usual, **flags)
    start = model.get_parameter(name).detach()
    steps = [run.weights[name] - start for run in (plain, sharded)]
    assert 0.5e-6 < steps[1].abs().max() < 2e-6  # which bf16 could not hold
    assert (steps[0].sign() == steps[1].sign()).float().mean() > 0.9


def test_an_fp32_weight_that_is_too_large_to_keep_is_named(finetune, source, monkeypatch):
    monkeypatch.setattr(type(tiny_model("qwen3_moe")), "_keep_in_fp32_modules_strict", ["lm_head"])
    run = finetune(model=source, steps=1, dtype="bfloat16", stage=3)
    assert run.weights["lm_head.weight"].dtype == torch.bfloat16
    assert "keeps lm_head.weight in float32" in " ".join((run.stdout + run.stderr).split())
