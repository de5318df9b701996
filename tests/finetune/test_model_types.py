"""Each model type of transformers trains and is written as transformers would, or is refused.

docs/models.md lists the outcomes.
"""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from shardwise.finetune import loop
from shardwise.finetune.data.batches import Batch
from support.model_types import CAUSAL_TYPES, MODEL_TYPES, TOWERS, auto_class, tiny_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
SAMPLE = {*random.Random(0).sample(CAUSAL_TYPES, 3), random.Random(0).choice(TOWERS)}
# Positions that do not start at 0, a buffer that the model sets for its blocks, and three refusals.
SAMPLE |= {"roberta", "falcon_h1", "xlnet", "prophetnet", "gemma4_assistant"}
CANNOT_GENERATE = ("blt", "dory", "xlstm")  # Nor can transformers, at least at this size.
STREAMED = ("--params=cpu", "--activation-checkpointing", "--micro-batch-size=1")


def listed(heading):
    section = PAGE.read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    return set(re.findall(r"`([\w-]+)`", section))


def whole(tensor):
    """A copy on the CPU. The one rank's shard is all of a tensor."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True)


@pytest.fixture
def spy(monkeypatch):
    """Keeps a run's config, its model, and the gradients of its first step."""
    seen, build = {}, loop.build_optimizer

    def build_and_watch(model, config):
        def keep_gradients(*_):
            named = model.named_parameters()
            seen.setdefault("grads", {n: whole(p.grad) for n, p in named if p.grad is not None})

        optimizer = build(model, config)
        optimizer.register_step_post_hook(keep_gradients)
        seen.update(model=model, config=config)
        return optimizer

    monkeypatch.setattr(loop, "build_optimizer", build_and_watch)
    return seen


def mean_loss(model, rows):
    """The cross-entropy of the model's own logits, with each example in a call of its own."""
    examples = [Batch.collate([[segment]]) for row in rows for segment in row]
    logits = [model(input_ids=each.inputs, use_cache=False).logits[0] for each in examples]
    return F.cross_entropy(torch.cat(logits), torch.cat([each.targets[0] for each in examples]))


def save_tiny(model_type, folder, model_dir):
    """Save a model beside a tokenizer, or skip if transformers alone cannot reload and train it."""
    try:
        built = tiny_model(model_type)
        built.save_pretrained(folder)
        model, report = auto_class(model_type).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        for name, parameter in built.named_parameters():  # Loading unfreezes what a class freezes.
            model.get_parameter(name).requires_grad_(parameter.requires_grad)
        if model_type not in listed("Refused"):
            tokens = torch.arange(3, 12)[None]
            model.train()(input_ids=tokens, use_cache=False).logits.sum().backward()
    except Exception as error:
        if model_type in listed("Trained") | listed("Refused"):
            raise
        pytest.skip(f"cannot be built at a tiny size: {error}")
    for file in model_dir.glob("tokenizer*"):
        shutil.copy(file, folder)
    return model


@pytest.mark.filterwarnings("ignore")  # transformers' own, and ours about slower paths
@pytest.mark.parametrize(
    "model_type",
    [pytest.param(t, marks=() if t in SAMPLE else pytest.mark.exhaustive) for t in MODEL_TYPES],
)
@pytest.mark.parametrize("flags", [(), STREAMED], ids=["plain", "streamed"])
def test_trains_as_transformers_does_or_is_refused(
    model_type, flags, finetune, spy, model_dir, tmp_path
):
    source, data = tmp_path / "source", tmp_path / "data.jsonl"
    reference = save_tiny(model_type, source, model_dir)
    texts = ["The lamp.", "The tide gull rope.", "The fog keeper north oil stairs."]
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    if model_type in listed("Refused"):
        error = finetune(*flags, model=source, data=data, batch_size=2, held_out=0).error
        assert re.search(f"{reference.config.model_type} .*is not a causal language model", error)
        return

    parameters = dict(reference.named_parameters())
    used = [name for name, parameter in parameters.items() if parameter.grad is not None]
    frozen = used[len(used) // 2]
    reference.zero_grad()

    outcome = finetune(
        *flags, model=source, data=data, steps=1, batch_size=2, held_out=0, warmup_steps=0,
        weight_decay=0, max_grad_norm=0, overlap="none", freeze=frozen,
        sample_tokens=0 if model_type in CANNOT_GENERATE else 2,
    )  # fmt: skip
    if flags and model_type == "reformer":
        assert "ReformerModelWithLMHead runs its blocks' backward itself" in outcome.error
        return

    assert outcome.status == 0, outcome.stderr
    rows = spy["config"].corpus.train.for_step(0, 2, 0)
    parameters[frozen].requires_grad_(False)
    loss = mean_loss(reference, rows)
    loss.backward()
    assert outcome.summary["train_losses"] == pytest.approx([loss.item()], rel=1e-5)
    expected = {n: p.grad for n, p in parameters.items() if p.grad is not None and p.grad.any()}
    largest = max(grad.abs().max() for grad in expected.values())
    assert expected.keys() <= spy["grads"].keys()
    for name, grad in spy["grads"].items():
        wanted = expected.get(name, torch.zeros_like(grad))
        assert (grad - wanted).abs().max() <= 1e-3 * wanted.abs().max() + 1e-6 * largest, name

    def layout(folder):
        config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        shapes = {name: (each.shape, each.dtype) for name, each in tensors.items()}
        return config["model_type"], config["architectures"], shapes

    assert layout(outcome.out) == layout(source)
    before, trained = reference.state_dict(keep_vars=True), spy["model"].state_dict()
    has_changed = {id(parameters[name]) for name in spy["grads"]}
    for name, after in auto_class(model_type).from_pretrained(outcome.out).state_dict().items():
        assert after.equal(
            whole(trained[name]) if id(before[name]) in has_changed else before[name]
        ), name
    assert not all(whole(trained[name]).equal(before[name]) for name in expected)


def test_a_sample_that_fails_names_its_flag(finetune, monkeypatch):
    monkeypatch.delattr("transformers.Cache.update")
    assert "pass --sample-tokens 0" in finetune(sample_tokens=2).error


def test_nine_in_ten_types_are_trained():
    """Each type that the manual lists as trained or refused is held to that by the test above."""
    trained, refused = listed("Trained"), listed("Refused")
    assert not trained & refused
    assert set(TOWERS) <= trained
    assert len(trained & set(CAUSAL_TYPES)) >= 0.9 * len(CAUSAL_TYPES)
