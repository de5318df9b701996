"""Cut a stream of tokens into sequences, split them, and deal them out in batches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import numpy.typing as npt
import torch

from shardwise.finetune.options import Options
from shardwise.finetune.tokens import Tokens
from shardwise.plan.request import DEFAULT_SEQ_LEN

NO_TARGET = -100

_DEFAULT_SEQ_LENS = (DEFAULT_SEQ_LEN, 512, 256, 128, 64, 32)
_DEFAULT_HELD_OUT_SHARE = 0.05
_DEFAULT_HELD_OUT_SEQUENCES = 256


@dataclass(frozen=True)
class Batch:
    """`targets[i, j]` is the token after `inputs[i, j]`, or NO_TARGET in padding."""

    inputs: torch.Tensor
    targets: torch.Tensor
    first_row: int = 0  # of a micro-batch, in the whole batch

    @property
    def token_count(self) -> int:
        return int((self.targets != NO_TARGET).sum())

    def deal(self, size: int, rank: int, ranks: int) -> list["Batch"]:
        """One rank's rows, in micro-batches of at most `size`.

        Every pass takes part in collectives, so all ranks get as many: one that is out of rows
        gets a row with no targets.
        """
        rows = len(self.inputs)
        share = math.ceil(rows / ranks)
        end = min((rank + 1) * share, rows)
        filler = Batch(self.inputs[:1], torch.full_like(self.targets[:1], NO_TARGET))
        return [
            self._rows(start, min(start + size, end)) if start < end else filler
            for start in range(rank * share, (rank + 1) * share, size)
        ]

    def _rows(self, start: int, stop: int) -> "Batch":
        return Batch(self.inputs[start:stop], self.targets[start:stop], first_row=start)


@dataclass(frozen=True)
class Sequences:
    """Windows over a stream, in which every token but the first is a target exactly once."""

    tokens: Tokens
    seq_len: int

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    @property
    def token_count(self) -> int:
        return max(len(self.tokens) - 1, 0)

    def batch_for_step(self, step: int, size: int, seed: int) -> Batch:
        """Each pass over the data has its own order. No earlier call changes the result."""
        places = (divmod(place, len(self)) for place in range(step * size, (step + 1) * size))
        return self._gather(_order(seed, epoch, len(self))[index] for epoch, index in places)

    def batches_in_order(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self._gather(range(start, min(start + size, len(self))))

    def _gather(self, indices: Iterable[int]) -> Batch:
        starts = [index * self.seq_len for index in indices]
        rows = torch.full((len(starts), self.seq_len + 1), NO_TARGET)
        for row, start in zip(rows, starts, strict=True):
            window = self.tokens[start : start + self.seq_len + 1]
            row[: len(window)] = torch.from_numpy(window)
        # Padding comes last, where causal attention hides it, so any token will do as input.
        return Batch(inputs=rows[:, :-1].clamp(min=0), targets=rows[:, 1:])


@dataclass(frozen=True)
class Corpus:
    train: Sequences
    held_out: Sequences


def pack(tokens: Tokens, options: Options, context_length: int | None) -> Corpus:
    """Split the stream. The default sequence length shrinks until the data fills a batch."""
    defaults = [min(length, context_length or length) for length in _DEFAULT_SEQ_LENS]
    for seq_len in [options.seq_len] if options.seq_len else defaults:
        corpus = _hold_out_the_end(Sequences(tokens, seq_len), options.held_out)
        if len(corpus.train) >= options.batch_size:
            return corpus
    if len(tokens) == 0:
        raise ValueError(f"too little data: {options.data} holds no text")
    raise ValueError(
        f"too little data: the {len(tokens):,} tokens of {options.data} leave "
        f"{len(corpus.train)} training sequences of {seq_len}, and a step takes "
        f"{options.batch_size}; add text, or lower --batch-size or --seq-len"
    )


def dropout_seed(seed: int, step: int, first_row: int) -> int:
    """Seeds one micro-batch, whichever rank runs it. So seed and step are all the random state."""
    sequence = np.random.SeedSequence(seed, spawn_key=(step, first_row))
    return int(sequence.generate_state(1, np.uint64)[0])


def _hold_out_the_end(whole: Sequences, share: float | None) -> Corpus:
    if share is None:
        held_out = min(math.ceil(len(whole) * _DEFAULT_HELD_OUT_SHARE), _DEFAULT_HELD_OUT_SEQUENCES)
    else:
        held_out = math.ceil(len(whole) * share)
    # Counted from the end, so that the held-out part is never just a short last sequence.
    boundary = max(whole.token_count - held_out * whole.seq_len, 0)
    return Corpus(
        train=Sequences(whole.tokens[: boundary + 1], whole.seq_len),
        held_out=Sequences(whole.tokens[boundary:], whole.seq_len),
    )


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
