"""Turning examples into tokens.

A token that is only context, and not to be learned, is *marked*: it is stored as `~id`.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

from shardwise.finetune.data.chats import Renderer, Spans
from shardwise.finetune.data.examples import Chat, Completion, Example

Tokens = npt.NDArray[np.int32]

# A tokenizer needs hundreds of bytes a character, and ignores Ctrl-C, while it works.
_CHARACTERS_PER_CALL = 2**18


class _Piece(NamedTuple):
    text: str
    answers: Spans | None  # None to learn all of it
    opening: list[int]
    closing: list[int]
    is_last: bool = True


def unmarked(tokens: Tokens) -> Tokens:
    return np.where(tokens < 0, ~tokens, tokens)


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    marked, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return tokenizer.bos_token_id in marked[:1] and tokenizer.bos_token_id not in bare[:1]


class Encoder:
    """`skipped` counts the examples that had nothing to learn."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer: Any = tokenizer
        self._opening = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._render = Renderer(tokenizer)
        self.skipped, self.has_chats = 0, False

    def encode(self, examples: Iterable[tuple[str, Example]]) -> Iterator[tuple[Tokens, bool]]:
        """Runs of tokens, each with whether it ends its example."""
        batch, characters = [], 0
        for place, example in examples:
            try:
                pieces = list(self._pieces(example))
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from None
            self.skipped += not pieces
            for piece in pieces:
                batch.append(piece)
                characters += len(piece.text)
                if characters >= _CHARACTERS_PER_CALL:
                    yield from self._encode_batch(batch)
                    batch, characters = [], 0
        if batch:
            yield from self._encode_batch(batch)

    def _pieces(self, example: Example) -> Iterator[_Piece]:
        """A chat's special tokens are its template's. Anything else gets BOS and EOS here."""
        opening, closing = self._opening, [self._tokenizer.eos_token_id]
        if isinstance(example, Chat):
            self.has_chats = True
            text, answers = self._render(example)
            if answers:
                yield _Piece(text, answers, [], [])
        elif isinstance(example, Completion):
            text = "".join(example)
            if example.completion.strip():
                closing = [] if text.endswith(self._tokenizer.eos_token) else closing
                opening = [] if text.startswith(self._tokenizer.bos_token or "\0") else opening
                yield _Piece(text, [(len(example.prompt), len(text))], opening, closing)
        elif example.strip():
            start = 0  # A very long text is cut at line ends.
            while (end := example.find("\n", start + 4 * _CHARACTERS_PER_CALL)) != -1:
                yield _Piece(example[start:end], None, opening, [], is_last=False)
                start, opening = end, []
            yield _Piece(example[start:], None, opening, closing)

    def _encode_batch(self, batch: list[_Piece]) -> Iterator[tuple[Tokens, bool]]:
        has_answers = batch[0].answers is not None
        if has_answers and not self._tokenizer.is_fast:
            raise ValueError("this tokenizer gives no offsets, so it can be trained only on text")
        encoded = self._tokenizer(
            [piece.text for piece in batch],
            add_special_tokens=False,
            return_attention_mask=False,
            return_offsets_mapping=has_answers,
            verbose=False,
        )
        for index, (piece, ids) in enumerate(zip(batch, encoded["input_ids"], strict=True)):
            opening = piece.opening
            if piece.answers is not None:
                opening = [~token for token in opening]
                ids = _mark_context(ids, encoded["offset_mapping"][index], piece.answers)
            yield np.array(opening + ids + piece.closing, np.int32), piece.is_last


def _mark_context(ids: list[int], offsets: Spans, answers: Spans) -> list[int]:
    """A token that is partly an answer's is learned. Some tokenizers give spaces no width."""
    marked, remaining = [], iter(answers)
    start, end = next(remaining)
    for token, (first, last) in zip(ids, offsets, strict=True):
        while first >= end and (following := next(remaining, None)):
            start, end = following
        is_answer = last > start and (first < end or last == end)
        marked.append(token if is_answer else ~token)
    return marked
