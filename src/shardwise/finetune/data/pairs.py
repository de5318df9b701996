"""Preference pairs as rows to train on, each with the reference's log-probabilities."""

import hashlib
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from shardwise.finetune.data.batches import Row, Segment
from shardwise.finetune.data.cache import TokenStore
from shardwise.finetune.data.packing import RowDataset

#: In place of a log-probability that has not been computed. Unlike NaN, it equals itself.
UNKNOWN = np.inf


class PairDataset(RowDataset):
    """Each row is a pair's chosen and rejected sequence, both truncated to `seq_len`.

    `cut` counts the truncated pairs, `cut_tokens` the tokens that they lose, and `dropped` the
    pairs that would have no two answers left to compare.

    Args:
        groups: The indexes of the pairs. Pair `n` is the store's examples `2n` and `2n + 1`.

    Attributes:
        reference_log_probs: Two values for each row, which the training loop fills in.
    """

    def __init__(
        self, store: TokenStore, groups: Iterable[npt.NDArray[np.int64]], seq_len: int
    ) -> None:
        self._store, self.seq_len = store, seq_len
        self.token_count = self.cut = self.cut_tokens = self.dropped = 0
        self._pairs = np.concatenate([np.zeros(0, np.int64), *map(self._usable, groups)])
        self.reference_log_probs = np.full((len(self), 2), UNKNOWN, np.float32)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> Row:
        segments = self._segments(int(self._pairs[index]))
        references = self.reference_log_probs[index].tolist()
        return [Segment(s.tokens, value) for s, value in zip(segments, references, strict=True)]

    @property
    def digest(self) -> str:
        """A hash of the rows' tokens."""
        described = f"{self._store.totals.digest} {self.seq_len} ".encode()
        return hashlib.sha256(described + self._pairs.tobytes()).hexdigest()[:16]

    def _segments(self, pair: int) -> list[Segment]:
        first, middle, last = self._store.bounds(2 * pair, 2 * pair + 2).tolist()
        return [
            Segment(self._store.tokens(start, min(stop, start + self.seq_len + 1)))
            for start, stop in ((first, middle), (middle, last))
        ]

    def _usable(self, pairs: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
        lengths = np.diff(self._store.spans(sequences_of(pairs))).reshape(-1, 2) - 1
        excess = np.maximum(lengths - self.seq_len, 0).sum(1)
        is_kept = lengths.min(1) > 0
        for index in np.flatnonzero(is_kept & (excess > 0)):
            chosen, rejected = (each.tokens[1:] for each in self._segments(int(pairs[index])))
            has_answers = chosen.max() >= 0 and rejected.max() >= 0
            is_kept[index] = has_answers and not np.array_equal(chosen, rejected)
        self.dropped += int(np.count_nonzero(~is_kept))
        self.cut += int(np.count_nonzero(excess[is_kept]))
        self.cut_tokens += int(excess[is_kept].sum())
        self.token_count += int(np.minimum(lengths[is_kept], self.seq_len).sum())
        return pairs.compress(is_kept, axis=0)


def sequences_of(pairs: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """Return the indexes in the token store of these pairs' sequences."""
    return np.add.outer(2 * pairs, [0, 1]).ravel()
