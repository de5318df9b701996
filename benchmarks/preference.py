"""Does `finetune --objective dpo` learn a preference? Run `python -m benchmarks.preference`.

The pairs prefer a cautious answer to a certain one. The held-out pairs ask about other things and
qualities than the training pairs do. Plain transformers scores them with the starting and the
saved model. The exit status is 1 unless more of their chosen answers are the likelier afterwards.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import torch

from benchmarks.checkout import use_checkout

_CAUTIOUS = ("It may be {}.", "Perhaps it is {}.", "It might be {}.", "Maybe it is {}.")
_CERTAIN = ("It must be {}.", "Surely it is {}.", "It is always {}.", "Clearly it is {}.")
_TRAINING = ("cat dog road lake house tree boat hill car room wall coat", "old big cold dark wet")
_HELD_OUT = ("bird river door field ship stone town box horse chair", "small warm quiet heavy")

Pair = dict[str, list[dict[str, str]]]


def write_pairs(file: Path, things: str, qualities: str) -> list[Pair]:
    """Write a pair for each thing and quality, and return them."""
    rng, pairs = random.Random(0), []
    for thing, quality in product(things.split(), qualities.split()):
        prompt = [
            {"role": "system", "content": "Answer."},  # Many templates would write a longer one.
            {"role": "user", "content": f"Is the {thing} {quality}?"},
        ]
        chosen, rejected = (
            [{"role": "assistant", "content": rng.choice(answers).format(quality)}]
            for answers in (_CAUTIOUS, _CERTAIN)
        )
        pairs.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


@torch.no_grad()
def log_odds(name: str, pairs: list[Pair]) -> torch.Tensor:
    """Return each pair's log-probability of its chosen chat minus that of its rejected one."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def log_prob(chat: list[dict[str, str]]) -> torch.Tensor:
        tokens = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        return -model(tokens, labels=tokens).loss * (tokens.numel() - 1)

    return torch.stack(
        [log_prob(p["prompt"] + p["chosen"]) - log_prob(p["prompt"] + p["rejected"]) for p in pairs]
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other flag is passed on to finetune."
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments, more = parser.parse_known_args(argv)

    from shardwise.cli import main as shardwise

    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.perf_counter()
        write_pairs(folder / "train.jsonl", *_TRAINING)
        pairs = write_pairs(folder / "held-out.jsonl", *_HELD_OUT)
        paths = {"data": "train.jsonl", "eval-data": "held-out.jsonl", "out": "out"}
        flags = [
            *(f"--{flag}={folder / path}" for flag, path in paths.items()),
            *(f"--model={arguments.model}", f"--cache-dir={folder / 'cache'}", "--objective=dpo"),
            *("--batch-size=4", "--seq-len=64", "--lr=1e-5", "--epochs=1"),
            *("--sample-tokens=0", "--save-every=0", "--no-charts"),
        ]
        if status := shardwise(["finetune", *flags, *more]):
            return status
        lines = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
        evaluations = [line for line in lines if "held_out_accuracy" in line]
        before, after = (log_odds(model, pairs) for model in (arguments.model, str(folder / "out")))

    print("\nLogged by finetune:\nstep  held-out loss  margin  accuracy")
    row = "{step:4}  {held_out_loss:13.4f}  {held_out_margin:6.3f}  {held_out_accuracy:8.3f}"
    for line in evaluations:
        print(row.format(**line))
    right_before, right_after = (int((odds > 0).sum()) for odds in (before, after))
    print(
        f"Scored by transformers, of {len(pairs)} held-out pairs: the chosen answer is the "
        f"likelier in {right_before} before and {right_after} after, and its odds rose in "
        f"{int((after > before).sum())}. {time.perf_counter() - started:.0f} s"
    )
    return int(right_after <= right_before)


if __name__ == "__main__":
    use_checkout()
    sys.exit(main())
