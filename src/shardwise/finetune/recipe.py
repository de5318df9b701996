"""What a checkpoint remembers of its run, and whether another run may go on from it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from shardwise.checkpoint.errors import CheckpointError
from shardwise.checkpoint.extra import EXTRA
from shardwise.checkpoint.stored import Stored
from shardwise.finetune.options import Options
from shardwise.finetune.packing import Corpus
from shardwise.finetune.schedule import Schedule
from shardwise.plan.optimizers import parse_arguments
from shardwise.plan.request import Precision

#: Settled values, by flag.
Recipe = dict[str, str | float]

_RECIPE = "recipe"
_STEP = "step"
_PRECISION = "--precision"
_FIXED = (
    *("--optimizer", "--optimizer-args"),
    # With the step, these fix every batch and every random number.
    *("--data", "--batch-size", "--seq-len", "--held-out", "--seed"),
)


@dataclass
class History:
    """The run so far, across every resume."""

    train_losses: list[float] = field(default_factory=list)
    train_seconds: float = 0.0
    held_out_loss_before: float | None = None

    @property
    def step(self) -> int:
        return len(self.train_losses)


def recipe_of(options: Options, corpus: Corpus, schedule: Schedule, precision: Precision) -> Recipe:
    # The held-out part starts with the last token of the other.
    digest = hashlib.sha256(corpus.train.tokens.data)
    digest.update(corpus.held_out.tokens[1:].data)
    tokens = corpus.train.token_count + corpus.held_out.token_count
    arguments = sorted(parse_arguments(options.optimizer_args).items())
    return {
        "--optimizer": options.optimizer,
        "--optimizer-args": ",".join(f"{name}={value}" for name, value in arguments) or "empty",
        "--data": f"{tokens:,} tokens with hash {digest.hexdigest()[:16]}",
        "--batch-size": options.batch_size,
        "--seq-len": corpus.train.seq_len,
        "--held-out": f"{corpus.held_out.token_count:,} tokens",
        "--seed": options.seed,
        "--steps": schedule.steps,
        "--warmup-steps": schedule.warmup_steps,
        "--lr": schedule.peak_lr,
        "--weight-decay": options.weight_decay,
        "--max-grad-norm": options.max_grad_norm,
        _PRECISION: precision.value,
    }


def to_extra(recipe: Recipe, history: History) -> dict[str, Any]:
    return {_STEP: history.step, _RECIPE: recipe, "history": asdict(history)}


def history_from(extra: dict[str, Any]) -> History:
    return History(**extra["history"])


def saved_precision(checkpoint: Path) -> Precision:
    with _opened(checkpoint) as (saved, _):
        return Precision(saved[_PRECISION])


def check_resumable(checkpoint: Path, recipe: Recipe) -> str:
    """Refuse other data before any weight is read. Returns where the run starts, in words."""
    with _opened(checkpoint) as (saved, step):
        changes = {
            flag: f"{flag} was {saved[flag]} and is now {value}"
            for flag, value in recipe.items()
            if value != saved[flag]
        }
        if refused := [changes[flag] for flag in _FIXED if flag in changes]:
            raise ValueError(f"cannot resume from {checkpoint}: {'; '.join(refused)}")
        if step > recipe["--steps"]:
            raise ValueError(f"{checkpoint} is past the end of --steps {recipe['--steps']}")
    return "; ".join([f"{checkpoint}, after step {step}", *changes.values()])


@contextmanager
def _opened(checkpoint: Path) -> Iterator[tuple[Any, Any]]:
    """Gives the saved recipe and step."""
    stored = Stored(checkpoint)
    if (EXTRA, _RECIPE) not in stored.entries:
        raise CheckpointError(f"{checkpoint} was not written by shardwise finetune")
    try:
        yield stored.read((EXTRA, _RECIPE)), stored.read((EXTRA, _STEP))
    except (KeyError, TypeError, ValueError):
        stored.verify(0, 1)  # A flipped bit must not be blamed on a flag.
        raise
