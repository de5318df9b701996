"""Warn about defaults that would let a run finish having learned little."""

import math
from collections.abc import Iterator

from shardwise.finetune.config import RunConfig
from shardwise.finetune.options import Options, Packing
from shardwise.optim.registry import OPTIMIZERS

_FEW_STEPS = 20
_USUAL_EPOCHS = 3


def advice(config: RunConfig) -> Iterator[str]:
    """Yield the warnings to print before training. Each says what to pass instead."""
    options = config.options
    if options.steps is None and config.schedule.steps < _FEW_STEPS:
        yield _about_few_steps(config)
    if (tuned_lr := options.algorithm.tuned_lr) and _has_adamws_rate(options, tuned_lr):
        yield _about_the_rate(options, tuned_lr)


def _about_few_steps(config: RunConfig) -> str:
    options, corpus, steps = config.options, config.corpus, config.schedule.steps
    epochs = options.epochs or 1
    more = f"--epochs {_USUAL_EPOCHS} to repeat the data"
    remedies = [more if epochs < _USUAL_EPOCHS else "more --epochs"]
    if corpus.store.totals.layout == "text":
        remedies.append("a lower --seq-len")
    elif options.packing is not Packing.NONE:
        unpacked = math.ceil(corpus.store.totals.examples / options.batch_size)
        if unpacked * epochs >= 2 * steps:
            remedies.append(f"--packing none for up to {unpacked:,} steps in each epoch")
    if options.batch_size > 1:
        remedies.append("a lower --batch-size")
    return (
        f"with --epochs {epochs:g}, this data is only {steps} step{'s' * (steps > 1)}, too few to "
        f"learn much: pass {', or '.join(remedies)}"
    )


def _has_adamws_rate(options: Options, tuned_lr: float) -> bool:
    """Return whether the rate is at most AdamW's default, or a low one from a DeepSpeed config."""
    rate, deepspeed = options.peak_lr, options.deepspeed_config
    if deepspeed and rate == deepspeed.peak_lr:
        return rate < options.lr_for_objective(tuned_lr)
    return rate <= options.lr_for_objective(OPTIMIZERS["adamw"].lr)


def _about_the_rate(options: Options, tuned_lr: float) -> str:
    source = "a twentieth of the rate that" if options.has_pairs else "which"
    return (
        f"--optimizer {options.optimizer} is left at a rate for AdamW, {options.peak_lr:g}: try "
        f"--lr {options.lr_for_objective(tuned_lr):g}, {source} suited it best in supervised "
        "fine-tuning of a model of 135M parameters; a larger model may need less"
    )
