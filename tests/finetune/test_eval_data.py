"""Evaluating on `--eval-data` or `--eval-split`, in place of a held-out sample."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PAIRS = [("The tide", " north."), ("The gull and the", " rope stairs."), ("Oil", " lamp")]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture
def eval_file(tmp_path):
    return write(tmp_path / "own.jsonl", [{"prompt": p, "completion": c} for p, c in PAIRS])


def transformers_loss(folder):
    model, tokenizer = (c.from_pretrained(folder) for c in (AutoModelForCausalLM, AutoTokenizer))
    total = count = 0
    for prompt, completion in PAIRS:
        tokens = torch.tensor([[*tokenizer.encode(prompt + completion), tokenizer.eos_token_id]])
        labels = tokens.clone()
        labels[0, : len(tokenizer.encode(prompt))] = -100
        learned = int((labels >= 0).sum())
        total, count = total + model(tokens, labels=labels).loss.item() * learned, count + learned
    return total / count


def test_evaluates_on_all_of_it_and_trains_on_all_the_data(finetune, eval_file, model_dir):
    run = finetune(eval_data=eval_file, sample_tokens=1)
    assert run.summary["held_out_loss_before"] == pytest.approx(transformers_loss(model_dir), 1e-5)
    assert run.summary["held_out_loss_after"] == pytest.approx(transformers_loss(run.out), 1e-5)
    assert 'prompt    "Oil"' in run.stdout
    torch.testing.assert_close(run.weights, finetune(held_out=0).weights, atol=0, rtol=0)


def test_evaluates_on_a_split_of_the_data(finetune, eval_file, data_file, model_dir, tmp_path):
    (folder := tmp_path / "set").mkdir()
    shutil.copy(data_file, folder / "train.jsonl")
    shutil.copy(eval_file, folder / "validation.jsonl")
    (config := tmp_path / "job.yaml").write_text("held_out: 0.1\n")
    run = finetune(data=folder, eval_split="validation", config=config, steps=1)
    assert run.summary["held_out_loss_before"] == pytest.approx(transformers_loss(model_dir), 1e-5)


def test_resumes_only_on_the_same_tokens(finetune, eval_file, tmp_path):
    (config := tmp_path / "job.yaml").write_text(f"eval_data: [{eval_file}]\n")
    whole = finetune(config=config, save_every=2)
    flags = {"resume_from": whole.out / "checkpoints/step-2", "eval_data": eval_file}
    assert finetune(**flags).summary["held_out_loss_after"] == whole.summary["held_out_loss_after"]
    eval_file.write_text(eval_file.read_text().replace("lamp", "rope"))
    assert "--eval-data was tokens with hash" in finetune(**flags).error


def test_refuses(finetune, eval_file, data_file, tmp_path):
    absent = tmp_path / "absent.jsonl"
    assert f"--eval-data {absent}: no such file" in finetune(eval_data=absent).error
    assert "both trained and evaluated on" in finetune(eval_data=data_file.parent).error
    assert "--eval-split needs a folder" in finetune(eval_split="test").error
    assert "--held-out and --eval-data" in finetune(eval_data=eval_file, held_out=0.1).error
    write(eval_file, [{"prompt": "fog " * 40, "completion": " oil"}])
    assert "evaluation data: 1 examples have no answer" in finetune(eval_data=eval_file).error
