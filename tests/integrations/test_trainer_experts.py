"""Trainer saves a mixture of experts with a tensor for each expert, and must read that back."""

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.architectures import VOCABULARY, tiny_model
from support.training import assert_identical

TOKENS = torch.randint(VOCABULARY, (4, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


def trainer_of(kind, folder, **options):
    usual = {"learning_rate": 1e-2, "max_steps": 3, "save_steps": 1, "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, report_to=[], **usual, **options
    )
    return kind(tiny_model("mixtral"), args, train_dataset=ROWS, eval_dataset=ROWS)


def weights(model):
    return dict(model.state_dict())


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_has_the_best_steps_experts(tmp_path, save_only_model):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "eval_strategy": "steps", "eval_steps": 1}
    trainer = trainer_of(sw.Trainer, tmp_path, save_only_model=save_only_model, **best)
    trainer.train()
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-1")
    assert_identical(weights(trainer.model), weights(expected))


def test_a_run_of_the_stock_trainer_resumes_and_converts(tmp_path):
    stock = trainer_of(transformers.Trainer, tmp_path / "stock")
    stock.train()
    first = tmp_path / "stock" / "checkpoint-1"
    ours = trainer_of(sw.Trainer, tmp_path / "ours")
    ours.train(resume_from_checkpoint=str(first))
    torch.testing.assert_close(weights(ours.model), weights(stock.model), atol=1e-4, rtol=0)
    sw.checkpoint.convert(first, tmp_path / "dcp", "dcp")
    sw.load(tmp_path / "dcp", model := tiny_model("mixtral"))
    assert_identical(weights(model), weights(AutoModelForCausalLM.from_pretrained(first)))
