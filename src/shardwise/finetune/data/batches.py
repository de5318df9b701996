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
    reference_log_prob: float = 0.0  # in a preference pair, of all the targets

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
    rows: list[int]  # each row's index in the whole batch
    reference_log_probs: list[float]  # one for each row
    is_dummy: bool = (
        False  # A rank that has run out of rows runs these, and they count for nothing.
    )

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
            list(range(len(rows))),
            [sum(segment.reference_log_prob for segment in row) for row in rows],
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
        calls. A rank that has run out of rows gets a dummy with no targets.
        """
        size = limits.group
        longest = [max(self.lengths[row : row + size]) for row in range(0, len(self.lengths), size)]
        order = sorted(range(len(longest)), key=lambda group: -longest[group])
        dummy = self._groups(order[-1:], size)
        dummy = replace(dummy, targets=torch.full_like(dummy.targets, IGNORE_INDEX), is_dummy=True)
        lengths, parts, start = [longest[group] * size for group in order], [], 0
        while start < len(order):
            stop = limits.end_of_call(lengths, start, ranks)
            share = math.ceil((stop - start) / ranks)
            own = order[start:stop][rank * share : (rank + 1) * share]
            parts.append(self._groups(own, size) if own else dummy)
            start = stop
        return parts

    def _groups(self, groups: list[int], size: int) -> "Batch":
        rows = [group * size + member for group in groups for member in range(size)]
        lengths = [self.lengths[row] for row in rows]
        part = rows, slice(max(1, *lengths))
        tensors = self.inputs[part], self.targets[part], self.positions[part]
        return Batch(*tensors, lengths, rows, [self.reference_log_probs[row] for row in rows])


@dataclass(frozen=True)
class Limits:
    """What one rank may put into one call of the model, which pads its rows to the longest."""

    rows: int
    padding: int  # the tokens of padding that cost as much as another call
    tokens: int = 0  # More than `rows` rows are allowed while, padded, they have no more tokens.
    group: int = 1  # This many consecutive rows stay in one call, as the two of a pair must.

    def end_of_call(self, lengths: Sequence[int], start: int, ranks: int) -> int:
        """Return where the groups end that the ranks run together, given descending `lengths`."""
        longest = max(lengths[start], 1)
        each = max(self.rows // self.group, self.tokens // longest)
        stop = min(start + each * ranks, len(lengths))
        # Ending between these rows would leave ranks idle, and save the others nothing.
        for row in range(start + ranks, stop, ranks):
            if (longest - lengths[row]) * math.ceil((stop - row) / ranks) > self.padding:
                return row
        return stop
