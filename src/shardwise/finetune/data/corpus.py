"""Load a run's data: read, tokenize and pack it, and split it into training and held-out rows."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from shardwise.finetune.data import held_out
from shardwise.finetune.data.cache import (
    TokenStore,
    default_folder,
    find_released,
    load_or_tokenize,
)
from shardwise.finetune.data.eval_data import (
    blaming_eval_flags,
    evaluation_options,
    require_disjoint,
)
from shardwise.finetune.data.examples import Examples
from shardwise.finetune.data.held_out import Spans
from shardwise.finetune.data.packing import (
    PackedExamples,
    RowDataset,
    TextWindows,
    groups_of,
    groups_without,
)
from shardwise.finetune.data.pairs import PairDataset, sequences_of
from shardwise.finetune.data.preferences import PreferencePairs
from shardwise.finetune.data.readers.records import Source
from shardwise.finetune.data.template import choose_template
from shardwise.finetune.data.tokens import adds_bos
from shardwise.finetune.options import Options, Packing
from shardwise.plan.request import DEFAULT_SEQ_LEN

_DEFAULT_PACKED_LENS = (DEFAULT_SEQ_LEN, 512, 256, 128, 64, 32)
_SEQ_LEN_STEP = 256


@dataclass(frozen=True)
class Arrangement:
    """The choices that turn tokens into rows. A resumed run keeps those of its checkpoint."""

    seq_len: int
    packed_len: int  # Examples share a row up to this many tokens. A longer one has its own.
    holds_out_end: bool = False  # as release 0.1.0 did, rather than a sample


@dataclass(frozen=True)
class Corpus:
    source: Source
    store: TokenStore
    origin: str  # such as "45 examples of text"
    arrangement: Arrangement
    train: RowDataset
    held_out: RowDataset
    held_out_spans: Spans
    limited_by: str | None = None  # what kept the default --seq-len from being longer
    evaluation: "Corpus | None" = None  # --eval-data, all of whose rows are then `held_out`

    @property
    def largest_id(self) -> int:
        return max(self.store.totals.largest_id, (self.evaluation or self).store.totals.largest_id)

    @property
    def held_out_digest(self) -> str:
        return hashlib.sha256(self.held_out_spans.tobytes()).hexdigest()[:8]

    def caveats(self) -> str | None:
        """Describe the examples that were skipped or truncated, or return None if none were."""
        both = self.train, self.held_out
        packed = [rows for rows in both if isinstance(rows, PackedExamples | PairDataset)]
        limit = f"--seq-len {self.train.seq_len}"
        limit += f" ({self.limited_by})" if self.limited_by else ""
        lost = f"lose their ends, {sum(rows.cut_tokens for rows in packed):,} tokens in all"
        counts = {
            "have nothing to learn, and are skipped": self.store.totals.skipped,
            f"are truncated at {limit}, and {lost}": sum(rows.cut for rows in packed),
            f"have no answer within {limit}, and are skipped": sum(r.dropped for r in packed),
        }
        kind = "pairs" if self.store.totals.has_pairs else "examples"
        return "; ".join(f"{n:,} {kind} {fate}" for fate, n in counts.items() if n) or None


def source_of(options: Options) -> Source:
    return Source(
        *options.data,
        data_format=options.data_format,
        split=options.split,
        excluded=(options.out, Path(options.model), options.cache_dir or default_folder()),
    )


def load_corpus(
    options: Options,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int | None,
    *,
    fits: Callable[[int], bool] = lambda seq_len: True,
    saved: Arrangement | None = None,
    released_digest: str | None = None,
) -> Corpus:
    """Return the packed data, and set the tokenizer's chat template to the one that was used.

    Args:
        fits: Returns whether there is memory to train on sequences of that many tokens.
        saved: The arrangement of the run that is being resumed.
        released_digest: The digest of that run's tokens, if release 0.1.0 began it.
    """
    if not (eval_options := evaluation_options(options)):
        return _load(options, tokenizer, context_length, fits, saved, released_digest)
    with blaming_eval_flags():
        (eval_source := source_of(eval_options)).check()
    require_disjoint(source_of(options), eval_source, options)
    whole = replace(eval_options, data=options.data, split=options.split)
    corpus = _load(whole, tokenizer, context_length, fits, saved, released_digest, is_all=False)
    template, arrangement = tokenizer.chat_template, corpus.arrangement
    with blaming_eval_flags():
        evaluation = _load(eval_options, tokenizer, context_length, fits, arrangement, None)
        if not evaluation.train:
            raise ValueError(evaluation.caveats() or f"{eval_source} has too few tokens")
    tokenizer.chat_template = template  # The saved model must not depend on the evaluation data.
    return replace(corpus, held_out=evaluation.train, evaluation=evaluation)


def _load(
    options: Options,
    tokenizer: PreTrainedTokenizerBase,
    context_length: int | None,
    fits: Callable[[int], bool],
    saved: Arrangement | None,
    released_digest: str | None,
    *,
    is_all: bool = True,
) -> Corpus:
    """Load one source. `is_all` is false if its `seq_len` must also suit another source."""
    own_template, source = tokenizer.chat_template, source_of(options)
    template = choose_template(tokenizer, options.chat_template, adds_bos=adds_bos(tokenizer))
    reader = PreferencePairs if options.has_pairs else Examples
    examples = reader(source, options.columns, verbatim=bool(saved and saved.holds_out_end))
    store = load_or_tokenize(examples, tokenizer, options.cache_dir)
    if released_digest and released_digest != store.totals.digest:
        store = find_released(released_digest, options.cache_dir) or store
    totals = store.totals
    origin = f"{totals.examples:,} examples of {totals.layout}"
    if totals.has_pairs:
        origin = f"{totals.examples // 2:,} pairs of {totals.layout}"
    if totals.has_chats:
        origin += f", in {template}"
    elif not options.chat_template:
        tokenizer.chat_template = own_template
    if not totals.examples:
        what = "no text" if totals.layout == "text" else "no answers"
        what = "no pair of two different answers" if totals.has_pairs else what
        raise ValueError(f"too little data: {source} holds {what}")
    if totals.layout != "text" and options.packing is Packing.JOINED:
        raise ValueError(f"--packing joined is for text, and {source} has {totals.layout}")

    limited_by = None
    if saved and options.seq_len in (None, saved.seq_len):
        choices = [saved]
    elif options.seq_len:
        choices = [Arrangement(options.seq_len, options.seq_len)]
    else:
        # Plain text goes on in the next row. Any other example needs a row that holds it.
        needed = 0 if totals.layout == "text" else totals.longest - 1
        longest, limited_by = _longest_possible(needed, context_length, fits)
        lengths = (min(length, context_length or length) for length in _DEFAULT_PACKED_LENS)
        choices = [Arrangement(max(length, longest), length) for length in dict.fromkeys(lengths)]
        if totals.has_pairs:  # No row is filled up, so the plan needs room only for the longest.
            choices = [Arrangement(max(longest, 2), max(longest, 2))] if is_all else choices[:1]
    for choice in choices:
        corpus = Corpus(source, store, origin, choice, *_split(store, choice, options), limited_by)
        if len(corpus.train) >= options.batch_size:
            break
    return corpus


def require_a_batch(corpus: Corpus, options: Options) -> None:
    if (rows := len(corpus.train)) < options.batch_size:
        kind = "pairs" if options.has_pairs else "sequences"
        remedy = corpus.caveats() or "add more data, or lower --batch-size or --seq-len"
        raise ValueError(
            f"too little data: the {corpus.store.totals.tokens:,} tokens of {corpus.source} leave "
            f"{rows} training {kind} of {corpus.train.seq_len}, and a step takes "
            f"{options.batch_size}; {remedy}"
        )


def _longest_possible(
    needed: int, context_length: int | None, fits: Callable[[int], bool]
) -> tuple[int, str | None]:
    """Return the nearest length to `needed` that can be trained on, and what limits it."""
    length = min(needed, context_length or needed)
    if length <= DEFAULT_SEQ_LEN or fits(length):
        return length, "the model's limit" if length < needed else None
    shorter = range(DEFAULT_SEQ_LEN, length, _SEQ_LEN_STEP)
    fitting = bisect_left(shorter, True, key=lambda seq_len: not fits(seq_len))
    return shorter[max(fitting - 1, 0)], "longer rows would not fit in memory"


def _split(
    store: TokenStore, arrangement: Arrangement, options: Options
) -> tuple[RowDataset, RowDataset, Spans]:
    """Return the training rows, the held-out rows, and the spans of tokens that those hold."""
    totals, seq_len, share = store.totals, arrangement.seq_len, options.held_out
    if totals.layout == "text":
        if arrangement.holds_out_end:
            others, spans = held_out.last_rows(totals.tokens, seq_len, share)
        else:
            spans = held_out.sample_texts(store, seq_len, share)
            others = held_out.without(spans, totals.tokens)
        joined = options.packing is Packing.JOINED
        train = TextWindows(store, others, seq_len, joined=joined)
        return train, TextWindows(store, spans, seq_len, joined=joined), spans
    if totals.has_pairs:
        chosen = held_out.sample_examples(totals.examples // 2, share)
        return (
            PairDataset(store, groups_without(chosen, totals.examples // 2), seq_len),
            PairDataset(store, groups_of(chosen), seq_len),
            store.spans(sequences_of(chosen)),
        )
    if arrangement.holds_out_end:
        chosen = held_out.last_examples(totals.examples, share)
    else:
        chosen = held_out.sample_examples(totals.examples, share)
    packed_len = 0 if options.packing is Packing.NONE else arrangement.packed_len
    return (
        PackedExamples(store, groups_without(chosen, totals.examples), seq_len, packed_len),
        PackedExamples(store, groups_of(chosen), seq_len, packed_len),
        store.spans(chosen),
    )
