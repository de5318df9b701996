"""Read the data of `--eval-data` and `--eval-split`, which takes the place of a held-out sample."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from shardwise.finetune.data.readers.records import Source
from shardwise.finetune.data.readers.splits import TRAIN
from shardwise.finetune.options import Options

_TRAINING_FLAG = re.compile(r"(?<!\S)--(data|split)(?![\w-])")


def evaluation_options(options: Options) -> Options | None:
    """Return options whose `data` is the evaluation data, or None if the run has none."""
    if not (options.eval_data or options.eval_split):
        return None
    return replace(
        options,
        data=options.eval_data or options.data,
        split=options.eval_split,
        held_out=0,
        eval_data=None,
        eval_split=None,
        eval_every=None,
    )


@contextmanager
def blaming_eval_flags() -> Iterator[None]:
    """Make the readers' errors, which speak of `--data` and `--split`, name the right flags."""
    try:
        yield
    except (OSError, ValueError) as error:
        message = _TRAINING_FLAG.sub(r"--eval-\1", str(error))
        if "--eval-" not in message:
            message = f"evaluation data: {message}"
        raise ValueError(message) from error


def require_disjoint(training: Source, evaluation: Source, options: Options) -> None:
    """Raise an error if a file, or a split of a data set on the Hub, is in both sources."""
    trained = {path.resolve() for path in training.listing.read}
    is_same_split = (options.split or TRAIN) == (options.eval_split or TRAIN)
    for path in evaluation.listing.read:
        if path.resolve() in trained and (path.exists() or is_same_split):
            raise ValueError(
                f"{path} would be both trained and evaluated on: leave it out of --data, "
                "or choose another --eval-data or --eval-split"
            )
