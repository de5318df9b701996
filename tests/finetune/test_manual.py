"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise.cli import main
from support import language_model as lm
from support.libraries import needs
from support.ranks import Ranks

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
QUICKLY = ["--steps=1", "--batch-size=2", "--sample-tokens=2", "--no-charts"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_examples(page, folder, model_dir):
    """Each starts afresh, with the things that the pages take for granted."""
    import transformers

    os.chdir(folder)
    for name in ("runs/demo", "path/to/safetensors"):
        shutil.copytree(model_dir, name)
    for code in blocks(page, "python"):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
        optimizer = sw.AdamW(model.parameters())
        batches = [{"input_ids": tokens, "labels": tokens} for tokens in lm.TOKENS.split(8)]
        given = {
            "batch": batches[0],
            "old_batch": batches[0],
            "new_batch": batches[1],
            **dict.fromkeys(("micro_batches", "kept_batches", "new_batches"), batches),
            "dataset": [{"input_ids": tokens, "labels": tokens} for tokens in lm.TOKENS],
            "loss_of": lambda batch, model=model: model(**batch).loss,
            "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
            "config": model.config,
            "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        }
        exec(code, {"sw": sw, "torch": torch, "model": model, "optimizer": optimizer, **given})
    return len(blocks(page, "python"))


def pages_with_python():
    for page in PAGES:
        if code := "".join(blocks(page, "python")):
            optional = re.findall(r"^(?:import|from) (lightning|peft|trl)\b", code, re.MULTILINE)
            yield pytest.param(page, marks=needs(*optional))


@pytest.mark.parametrize("page", list(pages_with_python()))
def test_python_examples(page, tmp_path, model_dir):
    with Ranks(1) as process:
        assert process(run_examples, page, tmp_path, model_dir) == [len(blocks(page, "python"))]


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("shardwise")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands(page, tmp_path, model_dir, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for text in blocks(page, "yaml"):
        Path("job.yaml").write_text(text.replace("HuggingFaceTB/SmolLM2-135M", str(model_dir)))
    model = lm.llama()
    sw.save("ours", model, sw.AdamW(model.parameters()))
    sw.checkpoint.convert("ours", "run", "deepspeed", world_size=8)
    for words in commands(page):
        words = [
            str(model_dir) if re.match("HuggingFaceTB|MODEL", word) else word for word in words
        ]
        assert main(words + QUICKLY * (words[0] == "finetune")) == 0, words


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, anchor


def test_the_api_page_has_every_public_name():
    text = PAGES["api.md"].read_text()
    assert [name for name in (*sw.__all__, "TrainerMixin") if f"`{name}" not in text] == []


def run_script(name, *arguments):
    sys.argv = [name, *map(str, arguments)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_block_streaming_example_trains_every_weight(ranks, tmp_path, model_dir):
    from transformers import AutoModelForCausalLM

    arguments = "--model", model_dir, "--out", tmp_path / "out", "--seq-len=16", "--steps=2"
    ranks(1, run_script, "block_streaming.py", *arguments)
    before, after = map(AutoModelForCausalLM.from_pretrained, (model_dir, tmp_path / "out"))
    assert not any(map(torch.equal, before.parameters(), after.parameters()))
