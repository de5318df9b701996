"""Raise a pretrained model's accuracy directly, though accuracy has no gradient.

distilgpt2 is asked whether a review is positive or negative, and at first always says positive.
It is tested on other things, and other words of praise and blame, than those it is trained on.
"""

import argparse
import itertools
import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw

THINGS = "film meal hotel book concert service room trip show game lecture coffee"
WORDS = {
    " positive": "great superb lovely fun excellent wonderful amazing pleasant brilliant perfect "
    "good charming fantastic enjoyable terrific beautiful",
    " negative": "awful boring bad dull terrible horrible poor dreadful useless painful "
    "disappointing lousy disgusting annoying mediocre ugly",
}


def reviews(part: int) -> list[tuple[str, int]]:
    """Part 0 or 1, which share no thing and no word."""
    return [
        (f"The {thing} was {word}. This review is", label)
        for label, words in enumerate(WORDS.values())
        for thing, word in itertools.product(THINGS.split()[part::2], words.split()[part::2])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    answers = [tokenizer.encode(answer, add_special_tokens=False)[0] for answer in WORDS]

    @torch.no_grad()
    def accuracy(examples: list[tuple[str, int]]) -> float:
        texts, labels = zip(*examples, strict=True)
        batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt").to(device)
        logits = model(**batch, logits_to_keep=1).logits[:, -1, answers]
        return (logits.argmax(dim=1).cpu() == torch.tensor(labels)).float().mean().item()

    train, test = reviews(0), reviews(1)
    optimizer = sw.ZeroFlow(
        model.parameters(), lr=1e-3, model=model, method="zo_sgd_sign", zo_eps=4e-3, seed=args.seed
    )
    draw = random.Random(args.seed)
    print(f"held-out accuracy before: {accuracy(test):.0%}")
    for _ in range(args.steps):
        batch = draw.sample(train, 16)
        optimizer.step(lambda batch=batch: -accuracy(batch))
    print(f"held-out accuracy after:  {accuracy(test):.0%}")


if __name__ == "__main__":
    main()
