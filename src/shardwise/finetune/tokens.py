"""Turn documents into one stream of tokens."""

from array import array
from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedTokenizerBase

Tokens = npt.NDArray[np.int32]

# A tokenizer needs hundreds of bytes a character, and ignores Ctrl-C, while it works.
_CHARACTERS_PER_CALL = 2**20


def tokenize(documents: Iterable[str], tokenizer: PreTrainedTokenizerBase) -> Tokens:
    """Join the documents: each ends in EOS, and starts with BOS if the tokenizer adds one."""
    opening = [tokenizer.bos_token_id] if _adds_bos(tokenizer) else []
    stream = array("i")
    at_start = True
    for pieces in _batched_pieces(documents):
        texts = [text for text, _ in pieces]
        encoded = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        for ids, (_, ends_document) in zip(encoded, pieces, strict=True):
            stream.extend(opening + ids if at_start else ids)
            if ends_document:
                stream.append(tokenizer.eos_token_id)
            at_start = ends_document
    return np.frombuffer(stream, dtype=np.int32)


def _adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    marked, bare = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
    return tokenizer.bos_token_id in marked[:1] and tokenizer.bos_token_id not in bare[:1]


def _batched_pieces(documents: Iterable[str]) -> Iterator[list[tuple[str, bool]]]:
    batch, characters = [], 0
    for document in documents:
        for piece in _pieces(document):
            batch.append(piece)
            characters += len(piece[0])
            if characters >= _CHARACTERS_PER_CALL:
                yield batch
                batch, characters = [], 0
    if batch:
        yield batch


def _pieces(document: str) -> Iterator[tuple[str, bool]]:
    """Cut a very long document at line ends, and say of each piece whether it is the last."""
    start = 0
    while (end := document.find("\n", start + _CHARACTERS_PER_CALL)) != -1:
        yield document[start:end], False
        start = end
    yield document[start:], True
