"""One fine-tune on Python's language reference, which comes with every Python."""

import copy
import math
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

from benchmarks.quality.rows import Row

EVALUATIONS = 5
HELD_OUT_SEQUENCES = 16


@dataclass(frozen=True)
class Recipe:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    steps: int = 100
    batch: int = 2
    sequence: int = 128
    seed: int = 0

    def lr_factor(self, step: int) -> float:
        """A linear warm-up over the first tenth, and then a cosine down to zero."""
        warm_up = max(1, self.steps // 10)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step - warm_up) / max(1, self.steps - warm_up))) / 2


def load_sequences(recipe: Recipe) -> tuple[Tensor, Tensor]:
    """To train on, in the seed's order, and held out. No paragraph occurs twice."""
    from transformers import AutoTokenizer

    paragraphs = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False).input_ids)
    sequences = tokens.unfold(0, recipe.sequence, recipe.sequence)
    sequences = sequences[shuffled(len(sequences), 0)]
    held_out, rest = sequences[:HELD_OUT_SEQUENCES], sequences[HELD_OUT_SEQUENCES:]
    order = shuffled(len(rest), recipe.seed)
    return rest[order[torch.arange(recipe.steps * recipe.batch) % len(rest)]], held_out


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def fine_tune(recipe: Recipe, row: Row, lr: float) -> dict:
    """The held-out loss by step, and each step's training loss.

    Our optimizers have bf16 weights and gradients. A copy computes in fp32, which any CPU can do.
    """
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    train, held_out = (part.to(device) for part in load_sequences(recipe))
    model = AutoModelForCausalLM.from_pretrained(recipe.model, dtype=torch.bfloat16).to(device)
    wide = copy.deepcopy(model).float()
    pairs = [] if row.needs_fp32 else list(zip(model.parameters(), wide.parameters(), strict=True))
    optimizer = row.build(wide if row.needs_fp32 else model, lr=lr, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, recipe.lr_factor)

    curve, losses = {0: evaluate(wide, held_out)}, []
    for step, batch in enumerate(train.split(recipe.batch), start=1):
        loss = wide(input_ids=batch, labels=batch).loss
        loss.backward()
        losses.append(loss.item())
        for narrow, param in pairs:
            narrow.grad, param.grad = param.grad.bfloat16(), None
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step == recipe.steps and hasattr(optimizer, "flush"):
            optimizer.flush()
        for narrow, param in pairs:
            param.data.copy_(narrow.data)
        if step % max(1, recipe.steps // EVALUATIONS) == 0 or step == recipe.steps:
            curve[step] = evaluate(wide, held_out)
    return {"steps": list(curve), "held_out": list(curve.values()), "train": losses}


@torch.no_grad()
def evaluate(model: nn.Module, sequences: Tensor) -> float:
    losses = [model(input_ids=part, labels=part).loss for part in sequences.split(4)]
    return torch.stack(losses).mean().item()
