"""`--objective dpo` reads pairs as other tools write them, and computes what TRL does."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwise.cli import main
from shardwise.finetune import loop
from shardwise.finetune.data.examples import Chat, Completion, Pair
from shardwise.finetune.data.preferences import PreferencePairs
from shardwise.finetune.data.readers.records import Source
from shardwise.optim.base import Optimizer
from support.libraries import needs

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def turn(role, content):
    return {"role": role, "content": content}


SYSTEM, ASKED = turn("system", "Be brief."), turn("user", "Sky?")
GOOD, BAD = turn("assistant", "Blue."), turn("assistant", "Green.")
EARLIER = [turn("user", "Hi"), turn("assistant", "Hello")]
SHARED = [
    {"from": "human", "value": "Sky?"},
    *({"from": "gpt", "value": v} for v in ("Blue.", "Green.")),
]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read(folder, *records, columns=None):
    pairs = PreferencePairs(Source(write(folder / "pairs.jsonl", records)), columns)
    return [pair for _, pair in pairs], pairs.notes()


def read_as_csv(folder, record, spell):
    with (folder / "pairs.csv").open("w", newline="") as file:
        cells = [value if isinstance(value, str) else spell(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    return [pair for _, pair in PreferencePairs(Source(folder / "pairs.csv"))]


def as_datasets_does(value):
    """`Dataset.to_csv` prints a list of turns as a NumPy array, without commas."""
    is_turns = isinstance(value, list) and isinstance(value[0], dict)
    return str(np.array(value) if is_turns else value)


def logged(outcome, name):
    assert outcome.status == 0, outcome.stderr
    lines = map(json.loads, (outcome.out / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


@pytest.fixture(scope="module")
def records(documents):
    return [
        {"prompt": text[:12], "chosen": " lamp oil" + " fog" * (n % 3), "rejected": text[12:20]}
        for n, text in enumerate(documents[:24])
    ]


@pytest.fixture
def flags(records, tmp_path):
    data = write(tmp_path / "pairs.jsonl", records)
    usual = {"seq_len": 32, "lr": 1e-3, "held_out": 0.2, "cache_dir": tmp_path / "cache"}
    return {"objective": "dpo", "data": data, **usual}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, [ASKED]),
        ({"prompt": [ASKED], "chosen": "Blue.", "rejected": "Green."}, [ASKED]),
        ({"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]}, [ASKED]),
        (
            {"chosen": [*EARLIER, ASKED, GOOD], "rejected": [*EARLIER, ASKED, BAD]},
            [*EARLIER, ASKED],
        ),
        ({"chosen": json.dumps([ASKED, GOOD]), "rejected": str([ASKED, BAD])}, [ASKED]),
        ({"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"prompt": [SYSTEM], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [SYSTEM, ASKED]),
        ({"prompt": EARLIER, "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [*EARLIER, ASKED]),
        ({"messages": [ASKED, GOOD], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, [ASKED]),
        ({"messages": [ASKED, BAD], "chosen": "Blue.", "rejected": "Green."}, [ASKED]),
        ({"prompt": "Sky?", "chosen": GOOD, "rejected": BAD}, [ASKED]),
        ({"prompt": SHARED[:1], "chosen": SHARED[1], "rejected": SHARED[2]}, [ASKED]),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED | {"id": 2}, BAD]}, [ASKED]),
        (
            {"prompt": [ASKED | {"id": 2}], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
            [ASKED],
        ),
        ({"chosen": SHARED[:2], "rejected": SHARED[::2]}, [ASKED]),
        (
            {
                "prompt": "Sky?",
                "chosen": [EARLIER[1], ASKED, GOOD],
                "rejected": [EARLIER[1], ASKED, BAD],
            },
            [EARLIER[1], ASKED],
        ),
        (
            {
                "conversations": [{"from": "human", "value": "Sky?"}],
                "system": "Be brief.",
                "chosen": {"from": "gpt", "value": "Blue."},
                "rejected": {"from": "gpt", "value": "Green."},
            },
            [SYSTEM, ASKED],
        ),
        (
            {
                "instruction": "Sky?",
                "input": "",
                "history": [["Hi", "Hello"]],
                "chosen": "Blue.",
                "rejected": "Green.",
            },
            [*EARLIER, ASKED],
        ),
    ],
)
def test_layouts_of_chats(tmp_path, record, prompt):
    expected = Pair(*(Chat([*prompt, answer], None, len(prompt)) for answer in (GOOD, BAD)))
    assert read(tmp_path, record) == ([expected], [])
    for spell in (json.dumps, str, as_datasets_does):
        assert read_as_csv(tmp_path, record, spell) == [expected]


def test_commas_are_added_only_between_turns(tmp_path):
    asked = turn("user", """It's "} {" or '}\n {'? \\""")
    record = {"chosen": [asked, GOOD], "rejected": [asked, BAD]}
    assert read_as_csv(tmp_path, record, as_datasets_does)[0].chosen.messages == [asked, GOOD]


@pytest.mark.parametrize(
    "text",
    [
        '{"from": "USD", "to": "EUR", "value": 3}',
        '[{"role": "admin"}]',
        '{"role": "user", "id": 7}',
        pytest.param("[" * 150 + "]" * 150, id="brackets"),
        pytest.param("+".join("1" * 5000), id="sum"),
    ],
)
def test_an_answer_that_looks_like_data_stays_text(tmp_path, text):
    answers = {"chosen": text, "rejected": "No."}
    (pair,), _ = read(tmp_path, {"instruction": "Sky?", **answers})
    assert pair.chosen.messages == [ASKED, turn("assistant", text)]
    (pair,), _ = read(tmp_path, {"prompt": "Sky?", **answers})
    assert pair.chosen == Completion("Sky?", text)


def test_layouts_of_plain_text(tmp_path):
    expected = [Pair(Completion("It is", " blue"), Completion("It is", " green"))], []
    assert read(tmp_path, {"prompt": "It is", "chosen": " blue", "rejected": " green"}) == expected
    assert read(tmp_path, {"chosen": "It is blue", "rejected": "It is green"}) == expected
    mapped = {"q": "It is", "a": " blue", "b": " green"}
    assert read(tmp_path, mapped, columns="prompt=q,chosen=a,rejected=b") == expected
    (note,) = read(tmp_path, {"chosen": "Same", "rejected": "Same"})[1]
    assert note.startswith("1 pairs are skipped")
    (note,) = read(tmp_path, {"prompt": "It is", "chosen": "", "rejected": " green"})[1]
    assert note.startswith('1 pairs have an empty "chosen"')


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "Sky"}, 'needs the fields "chosen" and "rejected"'),
        ({"prompt": "Sky?", "chosen": "Blue.", "rejected": None}, '"rejected"'),
        ({"chosen": [ASKED, GOOD], "rejected": [EARLIER[0], BAD]}, "differ in turn 1"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED]}, "a turn of the assistant"),
        ({"chosen": str([ASKED, GOOD]).replace("},", "};"), "rejected": "b"}, "not valid JSON"),
        (
            {"conversation": [{"input": "a"}], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
            "conversation=",
        ),
        ({"prompt": str([turn("usr", "Sky?")]), "chosen": "b", "rejected": "c"}, "role 'usr'"),
        ({"frage": "Sky?", "chosen": "Blue.", "rejected": "Green."}, "no prompt.*found: frage"),
        ({"frage": "Sky?", "chosen": [GOOD], "rejected": [BAD]}, "no prompt.*found: frage"),
        ({"chosen": "a", "rejected": "b", "images": ["sky.png"]}, 'has "images"'),
    ],
)
def test_bad_records_are_named(tmp_path, record, cause):
    with pytest.raises(ValueError, match=f"line 1.*{cause}"):
        read(tmp_path, record)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"beta": 0}, "--beta must be a positive number"),
        ({"beta": 0.2, "objective": "sft"}, "--beta needs --objective dpo"),
        ({"forward_batch_size": 3}, "must be even"),
        ({"packing": "joined"}, "--packing joined is for text"),
        ({"objective": None}, "or pass --objective dpo"),
    ],
)
def test_bad_flags_are_named(finetune, flags, changes, cause):
    assert cause in finetune(**flags | changes).error


def test_a_dry_run_shows_both_answers(finetune, flags):
    shown = finetune("--dry-run", **flags, show=1).stdout
    assert all(text in shown for text in ("1, chosen", "1, rejected", "and 23 more"))


def test_a_pair_needs_two_answers_after_truncation(finetune, flags):
    long = " lamp" * 20
    pairs = [(long, " oil", " fog"), ("The", long + " oil", long), ("The", long, " fog")]
    write(
        flags["data"], [dict(zip(("prompt", "chosen", "rejected"), p, strict=True)) for p in pairs]
    )
    shown = finetune("--dry-run", **flags | {"seq_len": 8}).stdout
    assert "1 pairs are truncated" in shown
    assert "2 pairs have no answer within --seq-len 8" in shown


@needs("trl", "datasets")
@pytest.mark.parametrize("is_chat", [False, True])
def test_loss_and_gradients_equal_trls(
    finetune, flags, records, model_dir, tmp_path, monkeypatch, is_chat
):
    """At the second step, where the model is no longer its own reference."""
    import accelerate
    import datasets
    import trl

    pairs = records[:5]
    pairs[0] = {"prompt": "The la", "chosen": "mp oil", "rejected": "!"}  # Only one answer merges.
    if is_chat:
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        pairs = [{key: [turn(roles[key], text)] for key, text in pair.items()} for pair in pairs]
    (tmp_path / "template").write_text(TEMPLATE)
    steps, zero_grad = [], Optimizer.zero_grad

    def recording(self, *args, **kwargs):
        params = [param for group in self.param_groups for param in group["params"]]
        names = {id(param): name for name, param in models[-1].named_parameters()}
        steps.append({names[id(p)]: (p.detach().clone(), p.grad.clone()) for p in params})
        zero_grad(self, *args, **kwargs)

    models, build = [], loop.build_model
    monkeypatch.setattr(loop, "build_model", lambda *a: models.append(build(*a)) or models[-1])
    monkeypatch.setattr(Optimizer, "zero_grad", recording)
    flags |= {"data": write(tmp_path / "five.jsonl", pairs), "held_out": 0, "seq_len": 64}
    sizes = {"batch_size": 5, "micro_batch_size": 1, "forward_batch_size": 4, "max_grad_norm": 0}
    ours = finetune(**flags, **sizes, steps=2, beta=0.3, chat_template=tmp_path / "template")
    assert ours.status == 0, ours.stderr

    policy, reference = (AutoModelForCausalLM.from_pretrained(model_dir) for _ in range(2))
    policy.load_state_dict({name: weight for name, (weight, _) in steps[0].items()}, strict=False)
    tokenizer = AutoTokenizer.from_pretrained(model_dir, chat_template=TEMPLATE)
    accelerate.state.AcceleratorState._reset_state(True)
    args = trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, use_cpu=True, bf16=False, report_to=[])
    data = datasets.Dataset.from_list(pairs)
    trainer = trl.DPOTrainer(policy, reference, args, None, data, processing_class=tokenizer)
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()

    assert logged(ours, "loss") == pytest.approx([math.log(2), loss.item()], abs=1e-5)
    assert abs(loss.item() - math.log(2)) > 0.05
    theirs = trainer._metrics["train"]
    for name, key in {"margin": "margins", "accuracy": "accuracies"}.items():
        assert logged(ours, name)[1:] == pytest.approx(theirs[f"rewards/{key}"], abs=1e-5)
    assert logged(ours, "chosen_reward")[1:] == pytest.approx(theirs["rewards/chosen"], abs=1e-5)
    gradients = {name: gradient for name, (_, gradient) in steps[1].items()}
    expected = {name: param.grad for name, param in policy.named_parameters()}
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("each_device")
def test_the_preference_is_learned_without_dropout(finetune, flags, dropout_model):
    outcome = finetune(**flags, model=dropout_model, sample_tokens=2, params="cpu")
    assert logged(outcome, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert logged(outcome, "held_out_accuracy") == [0.5, 1]
    assert outcome.summary["held_out_margin_after"] > 0.01


def test_float16_gives_float32s_run_to_rounding(finetune, flags):
    half, full = finetune(**flags, dtype="float16"), finetune(**flags)
    assert logged(half, "loss_scale") == [2**16] * 4
    for name in ("loss", "grad_norm", "held_out_loss"):
        assert logged(half, name) == pytest.approx(logged(full, name), rel=1e-2)


def test_evaluation_pairs_may_be_longer_than_all_training_pairs(finetune, flags, tmp_path):
    pair = {"prompt": "~" * 45, "chosen": " lamp oil", "rejected": " rope"}
    flags |= {"eval_data": write(tmp_path / "eval.jsonl", [pair]), "held_out": None}
    outcome = finetune(**flags | {"seq_len": None}, steps=2)
    assert logged(outcome, "held_out_accuracy") == [0.5, 1]
    assert "truncated" not in outcome.stdout


def test_resuming_keeps_the_starting_weights_as_the_reference(finetune, flags, model_dir, tmp_path):
    flags |= {"steps": 3, "warmup_steps": 0, "save_every": 2}
    whole = finetune(**flags)
    assert "scoring 12 training pairs" in whole.stdout
    again = finetune(**flags)
    assert "scoring" not in again.stdout
    next(flags["cache_dir"].glob("*/reference-*")).write_bytes(b"\0" * 128)
    damaged = finetune(**flags)
    assert damaged.stdout.count("scoring") == 1
    other_weights = finetune(**flags, model=whole.out)
    assert logged(other_weights, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)

    shutil.rmtree(flags["cache_dir"])
    resuming = flags | {"resume_from": whole.out / "checkpoints/step-2"}
    resumed = finetune(**resuming, model=whole.out)
    for outcome in (again, damaged, resumed):
        torch.testing.assert_close(outcome.weights, whole.weights, atol=0, rtol=0)
        assert outcome.summary["held_out_loss_after"] == whole.summary["held_out_loss_after"]

    # More steps reach pairs that have no values yet.
    longer = resuming | {"steps": 5}
    assert (
        "other weights than those that this run began" in finetune(**longer, model=whole.out).error
    )
    assert "scoring 7 training pairs" in finetune(**longer).stdout
    assert "--beta was 0.1 and is now 0.2" in finetune(**resuming, beta=0.2).stdout


def test_the_cache_follows_the_files_that_are_loaded(finetune, flags, model_dir, tmp_path):
    folder = shutil.copytree(model_dir, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    for scale, is_scored in ((1, True), (3, True), (3, False)):
        torch.save({k: v * scale for k, v in weights.items()}, folder / "pytorch_model.bin")
        save_file({"bias": torch.tensor(float(is_scored))}, folder / "value_head.safetensors")
        outcome = finetune(**flags, model=folder, steps=1)
        assert logged(outcome, "loss") == pytest.approx([math.log(2)], abs=1e-5)
        assert ("scoring" in outcome.stdout) == is_scored


def ramp(steps):
    """A schedule whose first rates do not depend on its length."""
    return {"steps": steps, "warmup_steps": steps, "lr": steps / 2**10}


@pytest.mark.exhaustive
def test_two_ranks_extend_a_run_of_one(finetune, torchrun, flags):
    flags |= {"batch_size": 3, "forward_batch_size": 2}  # One rank's last pair is a dummy.
    whole = finetune(**flags | ramp(5))
    begun = finetune(**flags | ramp(2), save_every=2)
    checkpoint = begun.out / "checkpoints/step-2"
    ended = torchrun(2, **flags | ramp(5), stage=3, resume_from=checkpoint).finish()
    for name in ("train_losses", "held_out_loss_after", "held_out_margin_after"):
        assert ended.summary[name] == pytest.approx(whole.summary[name], abs=1e-5)


def test_the_planner_counts_two_sequences_for_a_pair(model_dir, capsys):
    def plans(*more):
        usual = ["plan", f"--model={model_dir}", "--json", "--optimizer=adamw", "--seq-len=32"]
        assert main([*usual, "--gpu-memory=8GiB", "--host-memory=8GiB", *more]) == 0
        return json.loads(capsys.readouterr().out)["plans"]

    pairs, sequences = plans("--objective=dpo", "--batch-size=3"), plans("--batch-size=6")
    assert pairs[0]["flops_per_step"] == sequences[0]["flops_per_step"]
    assert "--objective dpo" in pairs[0]["command"]
    odd = plans("--objective=dpo", "--batch-size=5", "--micro-batch-size=3")
    assert {plan["forward_batch_size"] % 2 for plan in pairs + odd} == {0}


@pytest.mark.exhaustive
def test_two_ranks_resume_exactly_and_share_the_cache(torchrun, flags):
    flags |= {"stage": 3, "micro_batch_size": 1, "forward_batch_size": 4, "save_every": 2}
    whole = torchrun(2, **flags).finish()
    cached = torchrun(2, **flags).finish()
    shutil.rmtree(flags["cache_dir"])
    resumed = torchrun(2, **flags, resume_from=whole.out / "checkpoints/step-2").finish()
    for outcome in (cached, resumed):
        torch.testing.assert_close(outcome.weights, whole.weights, atol=0, rtol=0)
        assert "scoring" not in outcome.stdout
    assert "scoring" in whole.stdout


def test_changed_pairs_are_scored_again_and_cannot_resume(finetune, flags, records):
    flags |= {"steps": 2, "save_every": 1}
    first = finetune(**flags)
    write(flags["data"], [r | {"chosen": r["rejected"], "rejected": r["chosen"]} for r in records])
    assert logged(finetune(**flags), "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert "--data" in finetune(**flags, resume_from=first.out / "checkpoints/step-1").error
