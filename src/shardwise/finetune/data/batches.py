"""Collate rows of tokens into tensors, and split them among ranks and calls of the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from shardwise.finetune.data.tokens import Tokens, token_ids

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Segment:
    """Tokens that attend to each other. `tokens[:-1]` are the inputs, `tokens[1:]` the targets."""

    tokens: Tokens

    def __len__(self) -> int:
        return len(self.tokens) - 1


Row = Sequence[Segment]


@dataclass(frozen=True)
class Batch:
    """Padded rows of tokens.

    `targets[i, j]` is the token after `inputs[i, j]`, or IGNORE_INDEX for prompts and padding.
    """

    inputs: torch.Tensor
    targets: torch.Tensor
    positions: torch.Tensor  # `position_ids`, which restart at 0 in each segment
    lengths: list[int]  # each row's tokens, without padding
    first_row: int = 0  # for part of a batch, the index of its first row in the whole batch

    @classmethod
    def collate(cls, rows: Sequence[Row]) -> "Batch":
        lengths = [sum(map(len, row)) for row in rows]
        shape = len(rows), max(1, *lengths)
        inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE_INDEX)
        # Padding comes last, where causal attention hides it. It continues the last positions.
        positions = np.tile(np.arange(shape[1]), (len(rows), 1))
        for index, row in enumerate(rows):
            at = 0
            for segment in row:
                following, end = segment.tokens[1:], at + len(segment)
                inputs[index, at:end] = token_ids(segment.tokens[:-1])
                targets[index, at:end] = np.where(following < 0, IGNORE_INDEX, following)
                positions[index, at:] = np.arange(shape[1] - at)
                at = end
        return cls(
            torch.from_numpy(inputs),
            torch.from_numpy(targets),
            torch.from_numpy(positions),
            lengths,
        )

    @property
    def target_count(self) -> int:
        return int((self.targets != IGNORE_INDEX).sum())

    @property
    def is_packed(self) -> bool:
        """Whether any row has several segments."""
        return bool((self.positions[:, 1:] == 0).any())

    def split(self, limits: "Limits", rank: int, ranks: int) -> list["Batch"]:
        """Return one rank's rows for each call of the model, from the longest to the shortest.

        Every forward and backward pass runs collectives, so all ranks get the same number of
        calls. A rank that has run out of rows gets a dummy row with no targets.
        """
        order = sorted(range(len(self.lengths)), key=lambda row: -self.lengths[row])
        filler = self._rows(order[-1:])
        filler = replace(filler, targets=torch.full_like(filler.targets, IGNORE_INDEX))
        lengths, parts, start = [self.lengths[row] for row in order], [], 0
        while start < len(order):
            stop = limits.end_of_call(lengths, start, ranks)
            share = math.ceil((stop - start) / ranks)
            own = order[start:stop][rank * share : (rank + 1) * share]
            parts.append(self._rows(own) if own else filler)
            start = stop
        return parts

    def _rows(self, rows: list[int]) -> "Batch":
        lengths = [self.lengths[row] for row in rows]
        part = rows, slice(max(1, *lengths))
        return Batch(self.inputs[part], self.targets[part], self.positions[part], lengths, rows[0])


@dataclass(frozen=True)
class Limits:
    """What one rank may put into one call of the model, which pads its rows to the longest."""

    rows: int
    padding: int  # the tokens of padding that cost as much as another call
    tokens: int = 0  # More than `rows` rows are allowed while, padded, they have no more tokens.

    def end_of_call(self, lengths: Sequence[int], start: int, ranks: int) -> int:
        """Return where the rows end that the ranks run together, given descending `lengths`."""
        longest = max(lengths[start], 1)
        stop = min(start + max(self.rows, self.tokens // longest) * ranks, len(lengths))
        # Ending between these rows would leave ranks idle, and save the others nothing.
        for row in range(start + ranks, stop, ranks):
            if (longest - lengths[row]) * math.ceil((stop - row) / ranks) > self.padding:
                return row
        return stop
