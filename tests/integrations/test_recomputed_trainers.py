"""Trainers on a model from `sw.recompute`, against the stock trainers on the plain model."""

import gc
import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import shardwise as sw
from shardwise.parallel.internals.fsdp import units_of
from shardwise.streaming.loss import tiles as loss_tiles
from support import language_model as lm
from support.libraries import needs
from support.ranks import Launcher
from support.training import assert_close

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error:.*whole (logits|batch)")

ROWS = 4  # in a per-device batch
ATTENTION_CALLS = 2 * 2 * 2 * 2 * ROWS + 2  # steps, batches, blocks, passes; each block's trial
LABELS = lm.TOKENS.masked_fill(lm.TOKENS % 3 == 0, -100)
DATA = [{"input_ids": x, "labels": y} for x, y in zip(lm.TOKENS, LABELS, strict=True)]


def llama(**sizes):
    torch.manual_seed(0)
    small = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **small | sizes)
    return transformers.LlamaForCausalLM(config)


def arguments(out, kind=transformers.TrainingArguments, **more):
    accelerate.state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    usual = {
        "max_steps": 2,
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": 2,
        "learning_rate": lm.LR,
        "adam_epsilon": 1e-4,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": [],
    }
    args = kind(str(out), **usual | more)
    args._n_gpu = min(args.n_gpu, 1)
    return args


def watch(model, monkeypatch):
    """Return lists of each attention's rows in training, and of the inputs of whole logits."""
    rows, logits = [], []
    attention = type(model.model.layers[0].self_attn)
    attend, project = attention.forward, torch.nn.functional.linear

    def forward(self, hidden_states, *args, **kwargs):
        if self.training and torch.is_grad_enabled():
            rows.append(len(hidden_states))
        return attend(self, hidden_states, *args, **kwargs)

    def linear(inputs, weight, bias=None):
        if weight is model.lm_head.weight:
            logits.append(inputs.shape)
        return project(inputs, weight, bias)

    monkeypatch.setattr(attention, "forward", forward)
    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    return rows, logits


def outcome(trainer):
    trainer.train()
    if trainer.eval_dataset is not None:
        trainer.evaluate()
    logs = {
        f"{key} {line['step']}": value
        for line in trainer.state.log_history
        for key, value in line.items()
        if not key.endswith(("runtime", "per_second", "flos", "time"))
    }
    return logs, sw.full_state_dict(trainer.model).get("model")


def assert_same_run(found, expected, tolerance=1e-4):
    assert found[0] == pytest.approx(expected[0], rel=tolerance, abs=1e-6)
    if found[1]:
        assert_close(found[1], expected[1], 10 * tolerance)


def own_loss(outputs, labels, num_items_in_batch):
    losses = cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return losses.square().sum() / (num_items_in_batch or 1)


def accuracy(prediction):
    hits = prediction.predictions.argmax(-1)[:, :-1] == prediction.label_ids[:, 1:]
    return {"accuracy": hits.mean(), "largest_logit": prediction.predictions.max()}


#: Training arguments, the trainer's keywords, and whether the loss can do without whole logits.
CASES = {
    "default": ({}, {}, True),
    "metrics": ({}, {"compute_metrics": accuracy}, False),
    "autocast": ({"bf16": True}, {}, True),
    "smoothing": ({"label_smoothing_factor": 0.1}, {}, False),
    "own loss": ({}, {"compute_loss_func": own_loss}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_trainer(tmp_path, monkeypatch, case):
    more, keywords, is_tiled = CASES[case]

    def run(kind, model):
        data = {"train_dataset": DATA, "eval_dataset": DATA[:4]}
        return outcome(kind(model, arguments(tmp_path, **more), **data, **keywords))

    expected, model = run(transformers.Trainer, llama()), sw.recompute(llama(), micro_batch_size=1)
    rows, logits = watch(model, monkeypatch)
    assert_same_run(run(sw.Trainer, model), expected, 2e-2 if case == "autocast" else 1e-4)
    assert rows == [1] * ATTENTION_CALLS
    assert (not logits) == is_tiled


def test_a_trainer_that_reads_the_logits_is_told_what_to_do(tmp_path):
    class Reading(sw.Trainer):
        def compute_loss(self, model, inputs, **_):
            output = model(**inputs)
            return output.loss + output.logits.square().mean()

    model = sw.recompute(llama())
    with pytest.raises(AttributeError, match="pass tiled_loss=False"):
        Reading(model, arguments(tmp_path), train_dataset=DATA).train()
    sw.recompute(model, tiled_loss=False)
    assert Reading(model, arguments(tmp_path), train_dataset=DATA).train().global_step == 2


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0"
    )


def trl_trainer(name, is_ours, out, model, more=None, **keywords):
    import datasets
    import trl

    kind = getattr(trl, f"{name}Trainer")
    kind = type("Ours", (sw.TrainerMixin, kind), {}) if is_ours else kind
    records = {
        "SFT": [{"input_ids": row[: 3 + n % 4]} for n, row in enumerate(lm.TOKENS.tolist())],
        "DPO": [
            {"prompt": f"{n} 3", "chosen": " 4 5 ", "rejected": f" {n} "} for n in range(2, 34)
        ],
        "GRPO": [{"prompt": f"{n} 3"} for n in range(2, 34)],
    }
    data = datasets.Dataset.from_list(records[name])
    args = arguments(out, getattr(trl, f"{name}Config"), **more or {})
    keywords |= {"eval_dataset": data.select(range(4))} if "compute_metrics" in keywords else {}
    return kind(model, args=args, train_dataset=data, processing_class=tokenizer(), **keywords)


@needs("trl", "datasets")
@pytest.mark.parametrize("case", [*CASES, "afterwards"])
def test_sft(tmp_path, monkeypatch, case):
    more, keywords, is_tiled = CASES.get(case, ({}, {}, True))
    expected = outcome(trl_trainer("SFT", False, tmp_path, llama(), more, **keywords))
    assert "mean_token_accuracy 2" in expected[0]
    model = llama() if case == "afterwards" else sw.recompute(llama(), micro_batch_size=1)
    trainer = trl_trainer("SFT", True, tmp_path, model, more, **keywords)
    assert trainer.args.gradient_checkpointing
    if case == "afterwards":
        sw.recompute(trainer.model, micro_batch_size=1)
    rows, logits = watch(model, monkeypatch)
    assert_same_run(outcome(trainer), expected, 2e-2 if case == "autocast" else 1e-4)
    assert rows == [1] * ATTENTION_CALLS  # so the blocks are not checkpointed twice
    assert (not logits) == is_tiled


def distinct_words(completions, **_):
    return [float(sum(map(int, set(text.split())))) for text in completions]


@needs("trl", "datasets")
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
def test_preference_trainers(tmp_path, name):
    def run(is_ours, model):
        if name == "DPO":
            return outcome(trl_trainer(name, is_ours, tmp_path, model, ref_model=llama()))
        more = {"num_generations": 2, "max_completion_length": 3}
        trainer = trl_trainer(name, is_ours, tmp_path, model, more, reward_funcs=distinct_words)
        return outcome(trainer)

    assert_same_run(run(True, sw.recompute(llama(), micro_batch_size=1)), run(False, llama()))


def offloaded_sft(out, use_cpu, head="default"):
    """TRL reads the weight of the head, which is offloaded and gathered on its own."""
    lm.as_if_launched()
    model = sw.recompute(llama(), micro_batch_size=1, offload=True)
    blocks = [*model.model.layers, model.lm_head] if head == "listed" else None
    sw.shard(model, params="cpu", blocks=blocks)
    if head == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    (unit,), gathered = units_of(model.lm_head), set()
    first = model.model.layers[0].mlp.up_proj.weight
    first.register_post_accumulate_grad_hook(lambda _: gathered.add(unit.is_gathered))
    runs = [
        outcome(trl_trainer("SFT", True, out, each, {"use_cpu": use_cpu}))
        for each in (model, llama())
    ]
    assert_same_run(*runs)
    assert gathered == {head == "hooked"}


@needs("trl", "datasets")
@pytest.mark.parametrize("head", ["listed", "hooked"])
def test_sft_with_offloaded_parameters_on_two_ranks(two_ranks, tmp_path, head):
    two_ranks(offloaded_sft, tmp_path, use_cpu=True, head=head)


@pytest.fixture(scope="module")
def one_gpu():
    launcher = Launcher("cpu:gloo,cuda:nccl")
    yield partial(launcher, 1)
    launcher.close()


def offloaded_sft_on_a_gpu(out):
    # The simulated GPU cannot run TRL's Triton kernels.
    with patch("trl.kernels.chunked_logprob._use_triton", return_value=False):
        offloaded_sft(out, use_cpu=False)


@pytest.mark.gpu
@needs("trl", "datasets")
def test_sft_with_offloaded_parameters_on_a_gpu(one_gpu, tmp_path):
    one_gpu(offloaded_sft_on_a_gpu, tmp_path)


def peak_of_training(out, with_trainer):
    lm.as_if_launched()
    loss_tiles.TILE_TOKENS, loss_tiles.TILE_VOCABULARY = 64, 256
    model = sw.shard(llama(vocab_size=4096, hidden_size=64).bfloat16(), params="cpu").train()
    sw.recompute(model, micro_batch_size=1, offload=True)
    batches = torch.randint(4096, (2, ROWS, 128))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    if with_trainer:
        data = [{"input_ids": row, "labels": row} for row in batches.flatten(0, 1)]
        args = arguments(out, use_cpu=False, gradient_accumulation_steps=1)
        sw.Trainer(model, args, train_dataset=data).train()
    else:
        optimizer = sw.AdamW(model.parameters(), max_grad_norm=1.0)
        for batch in batches:
            model(batch.cuda(), labels=batch.cuda()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
def test_trainer_has_the_plain_loops_peak_memory(one_gpu, tmp_path):
    plain, trainer = (one_gpu(peak_of_training, tmp_path, each)[0] for each in (False, True))
    assert trainer == pytest.approx(plain, rel=0.02)
    assert trainer < ROWS * 128 * 4096 * 2  # the bf16 logits alone
