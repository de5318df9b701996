"""The output's config, tokenizer and code are the files of `--model`, and not rewritten ones."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
PROMPT = "{{ 'a' if add_generation_prompt }}"
CODE = {
    "modeling_own.py": "from .layers import Own\n",
    "layers.py": "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): ...\n",
}


def read(file):
    return json.loads(file.read_text())


def edit(file, without=(), **changes):
    file.write_text(json.dumps({k: v for k, v in read(file).items() if k not in without} | changes))


@pytest.fixture
def source(model_dir, tmp_path):
    """A model as transformers 4 wrote it."""
    folder = shutil.copytree(model_dir, tmp_path / "source")
    old = {"rope_theta": 5e5, "torch_dtype": "float32", "eos_token_id": 1}
    auto_map = {"AutoModelForCausalLM": "modeling_own.Own", "AutoModel": "../private.Own"}
    edit(folder / "config.json", ("rope_parameters", "dtype"), auto_map=auto_map, **old)
    edit(folder / "generation_config.json", eos_token_id=[1])
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE + PROMPT}
    edit(folder / "tokenizer_config.json", **old)
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    (folder / "processor_config.json").write_text("damaged")
    for name, text in CODE.items():
        (folder / name).write_text(text)
    return folder


def side_files(folder):
    own = ("model.safetensors", "finetune.json", "metrics.jsonl", "checkpoints")
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in own}


def test_they_are_copied_byte_for_byte(finetune, source, tmp_path):
    expected = side_files(source)
    (source / "private.py").write_text("")
    run = finetune(model=source, steps=1, save_every=1)
    assert run.status == 0, run.stderr
    sw.checkpoint.convert(run.out / "checkpoints", tmp_path / "hf", "hf")
    assert side_files(run.out) == side_files(tmp_path / "hf") == expected


def test_only_what_the_run_changed_is_edited(finetune, source, tmp_path):
    (template := tmp_path / "new.jinja").write_text(TEMPLATE.replace("</s>", "<s>") + PROMPT)
    (data := tmp_path / "qa.jsonl").write_text('{"question": "fog", "answer": "oil"}\n' * 16)
    flags = {"chat_template": template, "dtype": "bfloat16", "steps": 1, "save_every": 1}
    run = finetune(model=source, data=data, **flags)
    assert run.status == 0, run.stderr
    sw.checkpoint.convert(run.out / "checkpoints", tmp_path / "hf", "hf")
    edits = {
        "config.json": {"torch_dtype": "bfloat16"},
        "generation_config.json": {"eos_token_id": [1, 0]},
        "tokenizer_config.json": {"chat_template": template.read_text()},
    }
    models = []
    for folder in (run.out, tmp_path / "hf"):
        for name, changes in edits.items():
            assert read(folder / name) == read(source / name) | changes
        assert AutoTokenizer.from_pretrained(folder).chat_template == template.read_text()
        models.append(AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False))
    assert models[0].dtype == torch.bfloat16
    # A master that is halfway between two bf16 numbers may be rounded to either.
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=2**-7, atol=0)


def test_a_tokenizer_that_is_linked_from_elsewhere_is_written(finetune, source, model_dir):
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to(model_dir / "tokenizer.json")
    run = finetune(model=source, steps=1)
    assert run.status == 0, run.stderr
    assert len(AutoTokenizer.from_pretrained(run.out)) == 300


def test_the_config_does_not_name_the_sources_weight_file(finetune, source):
    (source / "model.safetensors").rename(source / "ema.safetensors")
    edit(source / "config.json", transformers_weights="ema.safetensors")
    run = finetune(model=source, steps=1)
    model = AutoModelForCausalLM.from_pretrained(run.out, trust_remote_code=False)
    assert model.model.norm.weight.equal(run.weights["model.norm.weight"])
