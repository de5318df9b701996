"""Show examples as the model will see them, for `--dry-run`."""

import json
from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np
from transformers import PreTrainedTokenizerBase

from shardwise.finetune.data.corpus import Corpus
from shardwise.finetune.data.tokens import Tokens, token_ids

_MOST_TEXT_TOKENS = 100_000  # One plain text may be the whole file.


def decode(tokenizer: PreTrainedTokenizerBase, tokens: Tokens | list[int]) -> str:
    """Return the tokens as quoted text, in which every space and line break is visible."""
    ids = token_ids(np.asarray(tokens, np.int32)).tolist()
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return json.dumps(text, ensure_ascii=False)


def preview(
    corpus: Corpus, tokenizer: PreTrainedTokenizerBase, count: int
) -> Iterator[tuple[str, str]]:
    """Yield (topic, text) lines that show the token counts and the first `count` examples."""
    store, totals = corpus.store, corpus.store.totals
    yield (
        "tokens",
        f"{totals.tokens:,} in all, of which {totals.learned:,} are learned; the longest example "
        f"has {totals.longest:,}; hash {totals.digest}",
    )
    sides = (", chosen", ", rejected") if totals.has_pairs else ("",)
    bounds = store.bounds(0, min(count * len(sides), totals.examples)).tolist()
    for index, (start, stop) in enumerate(pairwise(bounds)):
        number = f"{index // len(sides) + 1}{sides[index % len(sides)]}"
        length, is_text = stop - start, totals.layout == "text"
        most = _MOST_TEXT_TOKENS if is_text else corpus.train.seq_len + 1
        seen = store.tokens(start, min(stop, start + most))
        cut = f", {'shown up' if is_text else 'cut'} to {most:,}" if most < length else ""
        learned = length if is_text else np.count_nonzero(seen >= 0)
        yield "example", f"{number}: {length:,} tokens{cut}, {learned:,} learned"
        for is_learned, run in groupby(seen.tolist(), key=lambda token: token >= 0):
            yield "  learn" if is_learned else "  context", decode(tokenizer, list(run))
    if (more := totals.examples // len(sides) - count) > 0:
        yield "example", f"and {more:,} more: --show sets how many are printed"
