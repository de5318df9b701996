"""What `finetune` stores in a checkpoint's `extra`, and whether a run may resume from it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from shardwise.finetune.data.corpus import Arrangement, Corpus
from shardwise.finetune.lr import Schedule
from shardwise.finetune.options import Options
from shardwise.formats.contents import Contents
from shardwise.plan.optimizers import parse_arguments
from shardwise.plan.placement import Placement
from shardwise.plan.request import Precision, Tier

#: The resolved value of each flag that affects the trained weights, such as {"--lr": 2e-5}.
Hyperparameters = dict[str, str | float]

ROUTER_AUX_LOSS = "--router-aux-loss"

_HYPERPARAMETERS = "recipe"  # the key in saved checkpoints
_STEP = "step"
_CHOICES = "choices"
# The planner's choices that change how results are rounded, and that depend on the free memory.
_ROUNDING = (
    "stage",
    "params",
    "offload_grads",
    "micro_batch_size",
    "forward_batch_size",
    "activation_checkpointing",
)
_PRECISION = "--precision"
_PACKED_LEN = "the length of packed rows"
_SAMPLE = " in sample "
_READ_DIFFERENTLY = (
    "shardwise 0.1.0 began this run, and it read folders and chats differently. If the data is "
    "unchanged, pass the --cache-dir that still has that run's tokens, name each file that it read "
    "in its own --data flag, ignore the fields that it ignored as in --columns label=,images=, or "
    "finish the run with 0.1.0"
)
# What a run did whose checkpoint is older than these flags.
_BEFORE_THE_FLAG: Hyperparameters = {
    "--lr-schedule": "the default",
    "--eval-data": "none",
    "--keep-best": "off",
    "--objective": "sft",
    ROUTER_AUX_LOSS: 0.0,
    "--freeze": "none",
    "--train-only": "none",
}
# The flags that may not change on resuming.
_FIXED = (
    *("--objective", "--optimizer", "--optimizer-args", "--freeze", "--train-only"),
    # With the step, these determine every batch and every random number.
    *("--data", "--packing", "--batch-size", "--seq-len", "--held-out", "--seed"),
    "--eval-data",  # Losses from before and after the resume are compared.
)


@dataclass
class History:
    """The results of a run so far, including those from before each resume."""

    train_losses: list[float] = field(default_factory=list)
    train_seconds: float = 0.0
    held_out_loss_before: float | None = None
    sample_before: str | None = None
    first_step: int = 0  # the step of another program's checkpoint, if the run started from one
    evaluated_step: int = 0  # the last step whose held-out loss was computed
    best_step: int | None = None
    best_held_out_loss: float | None = None
    tracker_runs: dict[str, str] = field(default_factory=dict)  # the run's ID in each tracker

    @property
    def step(self) -> int:
        return self.first_step + len(self.train_losses)


def hyperparameters_of(
    options: Options, corpus: Corpus, schedule: Schedule, precision: Precision
) -> Hyperparameters:
    """Collect the values that a resumed run is compared with."""
    totals = corpus.store.totals
    arguments = sorted(parse_arguments(options.optimizer_args).items())
    sample = "" if corpus.arrangement.holds_out_end else _SAMPLE + corpus.held_out_digest
    return {
        "--objective": options.objective.value,
        **({"--beta": options.dpo_beta} if options.has_pairs else {}),
        "--optimizer": options.optimizer,
        "--optimizer-args": ",".join(f"{name}={value}" for name, value in arguments) or "empty",
        "--data": f"{totals.tokens - 1:,} tokens with hash {totals.digest}",
        "--packing": options.packing.value,
        "--batch-size": options.batch_size,
        "--seq-len": corpus.train.seq_len,
        _PACKED_LEN: corpus.arrangement.packed_len,
        "--held-out": f"{corpus.held_out.token_count:,} tokens{sample}",
        "--eval-data": f"tokens with hash {corpus.evaluation.store.totals.digest}"
        if corpus.evaluation
        else "none",
        "--seed": options.seed,
        "--freeze": " ".join(sorted(set(options.freeze))) or "none",
        "--train-only": " ".join(sorted(set(options.train_only))) or "none",
        "--steps": schedule.steps,
        "--warmup-steps": schedule.warmup_steps,
        "--lr": schedule.peak_lr,
        "--lr-schedule": str(schedule.name or "the default"),
        "--keep-best": "on" if options.keep_best else "off",
        "--weight-decay": options.weight_decay,
        "--max-grad-norm": options.max_grad_norm,
        _PRECISION: precision.value,
    }


def to_extra(
    hyperparameters: Hyperparameters, history: History, placement: Placement, ranks: int
) -> dict[str, Any]:
    """Return the `extra` to save with a checkpoint."""
    choices = {name: getattr(placement, name) for name in _ROUNDING}
    if placement.params is not Tier.DEVICE and placement.device_budget:
        # The planner keeps no block resident once it is given `params`.
        choices["device_budget"] = placement.device_budget
    return {
        _STEP: history.step,
        _HYPERPARAMETERS: hyperparameters,
        _CHOICES: choices | {"params": placement.params.value, "ranks": ranks},
        "history": asdict(history),
    }


def saved_choices(checkpoint: Contents, options: Options, ranks: int) -> dict[str, Any]:
    """Return the flags with which the run goes on bit-identically; none if the user changed one."""
    saved = checkpoint.extra.get(_CHOICES) if saved_by_finetune(checkpoint) else None
    if not saved or saved["ranks"] != ranks:
        return {}
    choices = {name: saved[name] for name in _ROUNDING if name in saved}  # Older runs lack some.
    choices["params"] = Tier(saved["params"])
    is_changed = any(getattr(options, name) not in (None, choices[name]) for name in choices)
    if "device_budget" in saved and options.device_budget is None:
        choices["device_budget"] = str(saved["device_budget"])
    return {} if is_changed else choices


def saved_by_finetune(checkpoint: Contents) -> bool:
    """Return whether `finetune` saved the checkpoint, even if it has been converted since."""
    return (
        isinstance(checkpoint.extra.get(_HYPERPARAMETERS), dict) and "history" in checkpoint.extra
    )


def history_from(checkpoint: Contents) -> History:
    if saved_by_finetune(checkpoint):
        return History(**checkpoint.extra["history"])
    return History(first_step=checkpoint.step or 0)


def saved_precision(checkpoint: Contents) -> Precision | None:
    return (
        Precision(checkpoint.extra[_HYPERPARAMETERS][_PRECISION])
        if saved_by_finetune(checkpoint)
        else None
    )


def saved_router_weight(checkpoint: Contents) -> float | None:
    if not saved_by_finetune(checkpoint):
        return None
    return float((_BEFORE_THE_FLAG | checkpoint.extra[_HYPERPARAMETERS])[ROUTER_AUX_LOSS])


def saved_arrangement(checkpoint: Contents) -> Arrangement | None:
    """Return how the saved run arranged its data, which must not depend on today's defaults."""
    if not saved_by_finetune(checkpoint):
        return None
    saved = checkpoint.extra[_HYPERPARAMETERS]
    return Arrangement(
        seq_len=saved["--seq-len"],
        packed_len=saved.get(_PACKED_LEN, saved["--seq-len"]),
        holds_out_end=_SAMPLE not in saved["--held-out"],
    )


def released_digest(checkpoint: Contents) -> str | None:
    """Return the digest of the saved run's tokens, or None unless release 0.1.0 began the run."""
    arrangement = saved_arrangement(checkpoint)
    if not (arrangement and arrangement.holds_out_end):
        return None
    return str(checkpoint.extra[_HYPERPARAMETERS]["--data"]).rpartition(" ")[2]


def changes_since(checkpoint: Contents, hyperparameters: Hyperparameters) -> dict[str, str]:
    """Describe, by flag, each hyperparameter that differs from those of `finetune`'s checkpoint."""
    saved = _BEFORE_THE_FLAG | checkpoint.extra[_HYPERPARAMETERS]
    return {
        flag: f"{flag} was {saved[flag]} and is now {value}"
        for flag, value in hyperparameters.items()
        if value != saved.get(flag, value)
    }


def check_resumable(checkpoint: Contents, hyperparameters: Hyperparameters) -> str:
    """Raise an error if this run cannot resume from the checkpoint. Reads no weights.

    Returns:
        The text of the `resuming` line: the step, and each hyperparameter that changed.
    """
    checkpoint.require_optimizer()
    step = history_from(checkpoint).step
    if not saved_by_finetune(checkpoint):
        if step >= float(hyperparameters["--steps"]):
            raise ValueError(
                f"{checkpoint.path} is at step {step}, and the run ends at "
                f"{hyperparameters['--steps']}: pass a larger --steps, which includes the steps "
                "already taken"
            )
        taken = "its weights, moments, betas and eps; the data and the schedule are this command's"
        return "; ".join(
            [
                f"{checkpoint.path} ({checkpoint.format}), after step {step}, with {taken}",
                *checkpoint.notes,
            ]
        )
    changes = changes_since(checkpoint, hyperparameters)
    if refused := [changes[flag] for flag in _FIXED if flag in changes]:
        if "--data" in changes and released_digest(checkpoint):
            refused.append(_READ_DIFFERENTLY)
        raise ValueError(f"cannot resume from {checkpoint.path}: {'; '.join(refused)}")
    if step > float(hyperparameters["--steps"]):
        raise ValueError(
            f"{checkpoint.path} is past the end of --steps {hyperparameters['--steps']}: pass a "
            "larger --steps or --epochs, which includes the steps already taken"
        )
    return "; ".join([f"{checkpoint.path}, after step {step}", *changes.values()])
