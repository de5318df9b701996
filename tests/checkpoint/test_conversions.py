"""Weights whose names or layout in a model's files are not those that it has in memory."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers import core_model_loading as ops
from transformers.conversion_mapping import get_model_conversion_mapping

import shardwise as sw
from shardwise.checkpoint import plan
from shardwise.checkpoint.tensors import to_torch
from shardwise.formats.arrays.arrays import in_memory
from shardwise.formats.huggingface import conversions
from shardwise.formats.huggingface.lazy_tensors import LazyTensor
from shardwise.formats.huggingface.pretrained_models import may_convert
from shardwise.formats.io import work
from support.architectures import tiny_model
from support.training import assert_identical

FILE = "model.safetensors"
# With 11 experts, their order as text is not their order as numbers.
MODELS = {
    "mixtral": {"num_local_experts": 11},
    "qwen3_moe": {"num_experts": 11, "tie_word_embeddings": True},
    "gpt_neox": {},
    "nemotron_h": {"mamba_num_heads": 2, "n_groups": 1},  # Its config has an infinity.
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(plan, "RECORD_BYTES", 3000)
    monkeypatch.setattr(work, "CHUNK_BYTES", 700)


def publish(folder, kind):
    model = tiny_model(kind, **MODELS.get(kind, {}))
    model.save_pretrained(folder)
    return model


def skeleton(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def assert_same_files(first, second):
    assert_identical(*(dict(sorted(load_file(each / FILE).items())) for each in (first, second)))


@pytest.mark.parametrize("kind", MODELS)
def test_load_export_and_convert_agree_with_transformers(tmp_path, kind):
    expected = publish(source := tmp_path / "source", kind)
    assert not load_file(source / FILE).keys() <= expected.state_dict().keys()
    sw.load(source, model := skeleton(source))
    assert_identical(dict(model.state_dict()), dict(expected.state_dict()))
    sw.export(tmp_path / "loaded", model)
    sw.export(tmp_path / "built", expected)
    sw.save(tmp_path / "saved", model)
    sw.checkpoint.convert(tmp_path / "saved", tmp_path / "converted", "hf", config=source)
    sw.checkpoint.convert(source, tmp_path / "copied", "hf")
    for name in ("loaded", "built", "converted", "copied"):
        assert_same_files(tmp_path / name, source)


def load_and_export(folder, keywords):
    model = sw.shard(skeleton(folder / "source"), **keywords)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "RECORD_BYTES", 3000)
        sw.load(folder / "source", model)
        sw.export(folder / "out", model)
    return sw.full_state_dict(model).get("model")


@pytest.mark.parametrize(
    ("stage", "params"), [(2, "device"), (3, "device"), (3, "cpu"), (3, "disk")]
)
def test_experts_stream_into_shards_and_back(ranks, tmp_path, stage, params):
    keywords = {"stage": stage, "params": params, "path": tmp_path if params == "disk" else None}
    expected = publish(tmp_path / "source", "mixtral")
    assert_identical(ranks(2, load_and_export, tmp_path, keywords)[0], dict(expected.state_dict()))
    assert_same_files(tmp_path / "out", tmp_path / "source")


@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_with_the_names_in_memory_loads_and_converts(tmp_path, kind):
    expected = publish(source := tmp_path / "source", kind)
    expected.save_pretrained(old := tmp_path / "old", save_original_format=False)
    sw.load(old, model := skeleton(old))
    assert_identical(dict(model.state_dict()), dict(expected.state_dict()))
    sw.checkpoint.convert(old, tmp_path / "new", "hf")
    assert_same_files(tmp_path / "new", source)


@pytest.mark.parametrize(
    ("lost", "message"), [("w1", "cannot convert .*experts.0.w1"), ("w2", "down_proj has shape")]
)
def test_a_missing_expert_is_refused(tmp_path, lost, message):
    publish(tmp_path, "mixtral")
    saved = {key: value.clone() for key, value in load_file(tmp_path / FILE).items()}
    del saved[f"model.layers.1.block_sparse_moe.experts.3.{lost}.weight"]
    save_file(saved, tmp_path / FILE)
    with pytest.raises(sw.CheckpointError, match=message):
        sw.load(tmp_path, skeleton(tmp_path))


OPERATIONS = {
    "stack": lambda t: torch.stack([t, t.flip(0)], dim=-1),
    "cat": lambda t: torch.cat([t, t[1:3].double(), t.new_zeros(1, 6, 40)]),
    "chunk": lambda t: t.chunk(4, dim=2)[2],
    "split": lambda t: torch.split(t, [1, 5], 1)[1],
    "unbind": lambda t: torch.unbind(t, dim=1)[4],
    "transpose": lambda t: torch.transpose(t, dim0=0, dim1=-1).contiguous(),
    "interleave": lambda t: t.reshape(5, 3, 2, 40).transpose(1, 2).reshape(t.shape),
    "index": lambda t: t[:, [0, 3]].flatten(0, 1).to(torch.bfloat16),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_lazy_tensors_compute_what_torch_does(name):
    values = torch.randn(5, 6, 40, generator=torch.Generator().manual_seed(0))
    array = OPERATIONS[name](LazyTensor.of(in_memory(values.numpy()))).array
    expected = OPERATIONS[name](values)
    assert_identical(to_torch(array), expected.contiguous())
    pieces = [array.read(at, at + 37).tobytes() for at in range(0, array.numel, 37)]
    assert b"".join(pieces) == array.read().tobytes()


def test_a_transpose_that_depends_on_the_shape_is_undone(tmp_path, monkeypatch):
    expected = publish(source := tmp_path / "source", "llama")
    saved = {
        key: value.T.contiguous() if "up_proj" in key else value.clone()
        for key, value in load_file(source / FILE).items()
    }
    save_file(saved, source / FILE)
    transpose = [ops.Transpose(check_dims=True)]
    mapping = [ops.WeightConverter("up_proj.weight", "up_proj.weight", transpose)]
    monkeypatch.setattr(conversions, "get_model_conversion_mapping", lambda _: mapping)
    sw.load(source, model := skeleton(source))
    assert_identical(dict(model.state_dict()), dict(expected.state_dict()))
    sw.export(tmp_path / "out", model)
    assert_same_files(tmp_path / "out", source)


def test_a_weight_that_save_pretrained_leaves_out_keeps_its_value(tmp_path):
    model = tiny_model("llama")
    model._keys_to_ignore_on_save = {"model.norm.weight"}
    model.save_pretrained(tmp_path)
    assert "model.norm.weight" not in load_file(tmp_path / FILE)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    model.lm_head.weight.data.zero_()
    sw.load(tmp_path, model)
    assert_identical(dict(model.state_dict()), expected)
    with pytest.raises(sw.CheckpointError, match=r"lacks model\.norm\.weight"):
        sw.load(tmp_path, skeleton(tmp_path))


def test_tensors_that_only_the_configs_folder_has_are_named(tmp_path):
    sw.save(saved := tmp_path / "saved", publish(source := tmp_path / "source", "llama"))
    assert sw.checkpoint.convert(saved, tmp_path / "whole", "hf", config=source) == []
    save_file(load_file(tmp_path / "whole" / FILE) | {"mtp.weight": torch.ones(2)}, source / FILE)
    (note,) = sw.checkpoint.convert(saved, tmp_path / "part", "hf", config=source)
    assert "also has mtp.weight" in note
    assert sw.checkpoint.convert(saved, tmp_path / "a", "hf", config=source / "config.json") == []
    torch.save({}, (source / FILE).rename(source / "pytorch_model.bin"))
    assert sw.checkpoint.convert(saved, tmp_path / "b", "hf", config=source) == []


def test_a_model_without_conversions_converts_without_torch(tmp_path):
    sw.save(tmp_path / "saved", publish(tmp_path / "source", "llama"))
    code = (
        "import sys, shardwise.checkpoint as c; c.convert('saved', 'out', 'hf', config='source');"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same_files(tmp_path / "out", tmp_path / "source")


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
def test_no_conversion_is_overlooked_without_torch():
    checked = 0
    for (
        kind,
        name,
    ) in transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        try:
            config = AutoConfig.for_model(kind, architectures=[name])
            if may_convert(config.to_diff_dict()):
                continue
            with torch.device("meta"):
                model = getattr(transformers, name)(config)
        except Exception:  # Some default configs build no model.
            continue
        assert not get_model_conversion_mapping(model, add_legacy=False), kind
        checked += 1
    assert checked > 50
