"""Pack tokens into rows. Plain text is cut wherever a row ends, and other examples stay whole."""

import math
import os
import tempfile
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from shardwise.finetune.data.batches import Row, Segment
from shardwise.finetune.data.cache import TokenStore
from shardwise.finetune.data.held_out import Spans

# Examples are packed in groups of this many, which bounds the memory that packing takes.
_PACKED_AT_ONCE = 4096


class RowDataset(ABC):
    """An indexable set of rows, each of at most `seq_len` input tokens."""

    seq_len: int
    token_count: int  # input tokens in all rows, without padding

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def for_step(self, step: int, size: int, seed: int) -> list[Row]:
        """Return a step's `size` rows. Each epoch has its own order, which only `seed` decides."""
        places = (divmod(place, len(self)) for place in range(step * size, (step + 1) * size))
        return [self[int(_order(seed, epoch, len(self))[index])] for epoch, index in places]

    def first_used(self, count: int, seed: int) -> npt.NDArray[np.int64]:
        """Return the sorted indexes of the first `count` rows that `for_step` gives."""
        return np.sort(_order(seed, 0, len(self))[:count])

    def in_order(self, size: int) -> Iterator[list[Row]]:
        """Yield all rows unshuffled, `size` at a time."""
        for start in range(0, len(self), size):
            yield [self[index] for index in range(start, min(start + size, len(self)))]


class TextWindows(RowDataset):
    """Consecutive rows of the tokens in `spans`. Each but a span's first is a target once."""

    def __init__(self, store: TokenStore, spans: Spans, seq_len: int, *, joined: bool) -> None:
        self._store, self._spans, self._joined = store, spans, joined
        # The place of each span among the tokens of all of them.
        self._places = np.concatenate([[0], (spans[:, 1] - spans[:, 0]).cumsum()])
        self.seq_len, self.token_count = seq_len, max(int(self._places[-1]) - 1, 0)

    def __len__(self) -> int:
        return math.ceil(self.token_count / self.seq_len)

    def __getitem__(self, index: int) -> Row:
        parts, starts, length = [], [], 0
        for start, stop in self._spans_of(index):
            if length:
                starts.append(length)
            if not self._joined:
                starts += (self._store.starts_in(start, stop) - start + length).tolist()
            parts.append(self._store.tokens(start, stop))
            length += stop - start
        # Mask the first token of each text or span: what comes before it cannot predict it.
        tokens = np.concatenate(parts)
        tokens[starts] = ~tokens[starts]
        if self._joined:
            return [Segment(tokens)]
        cuts = dict.fromkeys((0, *starts, len(tokens) - 1))
        return [Segment(tokens[first : last + 1]) for first, last in pairwise(cuts)]

    def _spans_of(self, index: int) -> Iterator[tuple[int, int]]:
        """Yield the offsets in the store of a row's tokens, with its last target."""
        place = index * self.seq_len
        end = min(place + self.seq_len, self.token_count) + 1
        span = int(np.searchsorted(self._places, place, side="right")) - 1
        while place < end:
            start = int(self._spans[span, 0] + place - self._places[span])
            count = min(end, int(self._places[span + 1])) - place
            yield start, start + count
            place, span = place + count, span + 1


class PackedExamples(RowDataset):
    """Examples truncated to `seq_len`, and packed by best-fit decreasing.

    `cut` counts the truncated examples, `cut_tokens` the tokens that they lose, and `dropped` the
    examples that would have no answer left.

    Args:
        groups: The indexes of the examples. Only those of one group share rows.
        packed_len: The tokens up to which examples share a row. A longer one has its own.
    """

    def __init__(
        self,
        store: TokenStore,
        groups: Iterable[npt.NDArray[np.int64]],
        seq_len: int,
        packed_len: int,
    ) -> None:
        self._store, self._packed_len, self.seq_len = store, packed_len, seq_len
        self.token_count = self.cut = self.cut_tokens = self.dropped = 0
        self._file = tempfile.TemporaryFile(dir=store.folder.parent)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        counts = [np.zeros(1, np.int64)]
        for group in groups:
            rows = self._pack(self._spans(group))
            self._file.write(np.array([span for row in rows for span in row], np.int64).tobytes())
            counts.append(np.array(list(map(len, rows)), np.int64))
        self._file.flush()
        self._bounds = np.concatenate(counts).cumsum()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Row:
        first, last = map(int, self._bounds[index : index + 2])
        data = os.pread(self._file.fileno(), 16 * (last - first), 16 * first)
        spans = np.frombuffer(data, np.int64).reshape(-1, 2).tolist()
        return [Segment(self._store.tokens(start, start + length + 1)) for start, length in spans]

    def _spans(self, indexes: npt.NDArray[np.int64]) -> list[tuple[int, int]]:
        """Return each example's token offset, and its number of input tokens."""
        spans = []
        for start, stop in self._store.spans(indexes).tolist():
            length = min(stop - start - 1, self.seq_len)
            is_cut = length < stop - start - 1
            if not length or (
                is_cut and self._store.tokens(start + 1, start + length + 1).max() < 0
            ):
                self.dropped += 1
                continue
            self.cut += is_cut
            self.cut_tokens += stop - start - 1 - length
            self.token_count += length
            spans.append((start, length))
        return spans

    def _pack(self, spans: Sequence[tuple[int, int]]) -> list[list[tuple[int, int]]]:
        if not self._packed_len:
            return [[span] for span in spans]
        rows: list[list[tuple[int, int]]] = []
        rooms: list[tuple[int, int]] = []  # (free tokens, row index), sorted
        for span in sorted(spans, key=lambda span: -span[1]):
            place = bisect_left(rooms, (span[1], 0))
            room, index = rooms.pop(place) if place < len(rooms) else (self._packed_len, len(rows))
            if index == len(rows):
                rows.append([])
            rows[index].append(span)
            insort(rooms, (room - span[1], index))
        return rows


def groups_of(indexes: npt.NDArray[np.int64]) -> Iterator[npt.NDArray[np.int64]]:
    """Yield the indexes in groups for `PackedExamples`."""
    for first in range(0, len(indexes), _PACKED_AT_ONCE):
        yield indexes[first : first + _PACKED_AT_ONCE]


def groups_without(indexes: npt.NDArray[np.int64], count: int) -> Iterator[npt.NDArray[np.int64]]:
    """Yield, in groups, all indexes below `count` that are not among the sorted `indexes`."""
    for first in range(0, count, _PACKED_AT_ONCE):
        last = min(first + _PACKED_AT_ONCE, count)
        start, stop = np.searchsorted(indexes, (first, last))
        yield np.delete(np.arange(first, last), indexes[start:stop] - first)


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> npt.NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
