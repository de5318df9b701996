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
    if options.steps is None and options.epochs is None and config.schedule.steps < _FEW_STEPS:
        yield _about_few_steps(config)
    if options.algorithm.tuned_lr and options.peak_lr == OPTIMIZERS["adamw"].lr:
        yield _about_the_rate(options)


def _about_few_steps(config: RunConfig) -> str:
    options, corpus, steps = config.options, config.corpus, config.schedule.steps
    remedies = [f"--epochs {_USUAL_EPOCHS} to repeat the data"]
    if corpus.store.totals.layout == "text":
        remedies.append("a lower --seq-len")
    elif options.packing is not Packing.NONE:
        unpacked = math.ceil(corpus.store.totals.examples / options.batch_size)
        if unpacked >= 2 * steps:
            remedies.append(f"--packing none for up to {unpacked:,} steps in each epoch")
    if options.batch_size > 1:
        remedies.append("a lower --batch-size")
    return (
        f"one epoch of this data is only {steps} step{'s' * (steps > 1)}, too few to learn much: "
        f"pass {', or '.join(remedies)}"
    )


def _about_the_rate(options: Options) -> str:
    return (
        f"--optimizer {options.optimizer} is left at AdamW's default rate, {options.peak_lr:g}: "
        f"try --lr {options.algorithm.tuned_lr:g}, which suited it best on a model of 135M "
        "parameters; a larger model may need less"
    )
