"""From examples to marked tokens, and from those to rows and batches."""

import json
import os
import random
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from shardwise.finetune.data import held_out, long_texts
from shardwise.finetune.data.batches import IGNORE_INDEX, Batch, Limits, Segment
from shardwise.finetune.data.corpus import Arrangement, load_corpus
from shardwise.finetune.data.examples import Examples
from shardwise.finetune.data.readers import text
from shardwise.finetune.data.readers.records import Source
from shardwise.finetune.data.tokens import ExampleEncoder, token_ids
from shardwise.finetune.options import Options, Packing

TURNS = [
    ("system", "fog"),
    ("user", "a"),
    ("assistant", "a"),
    ("user", "oil"),
    ("assistant", "lamp"),
]
CHAT = {"messages": [{"role": role, "content": content} for role, content in TURNS]}
LOOP = "{%% for m in messages %%}%s{%% endfor %%}{{ '<s>assistant\n' if add_generation_prompt }}"
TEMPLATES = {
    "chatml": (LOOP % "<s>{{ m.role }}\n{{ m.content }}</s>{{ '\n' }}", ["a</s>", "lamp</s>"]),
    "only the last turn thinks": (
        LOOP
        % "<s>{{ m.role }}\n{{ '<t/>' if loop.last and m.role == 'assistant' }}{{ m.content }}</s>",
        ["a</s>", "<t/>lamp</s>"],
    ),
    "no end of turn": (LOOP % "<s>{{ m.role }}\n{{ m.content }}", ["a<s>", "lamp</s>"]),
    "none": (None, ["a</s>", "lamp</s>"]),
}


@pytest.fixture
def tokenizer(model_dir):
    return AutoTokenizer.from_pretrained(model_dir)


@pytest.fixture
def corpus_of(tmp_path, tokenizer):
    def load(records, context_length=None, fits=lambda seq_len: True, saved=None, **flags):
        lines = (json.dumps(r if isinstance(r, dict) else {"text": r}) for r in records)
        (file := tmp_path / "data.jsonl").write_text("\n".join(lines))
        options = Options(
            "model", (file,), Path("out"), **{"cache_dir": tmp_path / "cache"} | flags
        )
        return load_corpus(options, tokenizer, context_length, fits=fits, saved=saved)

    return load


def all_tokens(corpus):
    return corpus.store.tokens(0, corpus.store.totals.tokens)


def learned(corpus, tokenizer):
    runs = groupby(all_tokens(corpus).tolist(), key=lambda token: token >= 0)
    return [tokenizer.decode(list(run)) for is_learned, run in runs if is_learned]


def test_texts_get_bos_only_where_the_tokenizer_adds_it(corpus_of, tokenizer):
    assert learned(corpus_of(["fog", " ", "oil"]), tokenizer) == ["fog</s>oil</s>"]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert learned(corpus_of(["fog", " ", "oil"]), tokenizer) == ["<s>fog</s><s>oil</s>"]
    assert tokenizer.chat_template is None


def sentencepiece_like(documents, kind):
    """Tokenizers that mark the start of a text, and so give a piece other tokens when alone."""
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    if kind == "prepend":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    settings = {"vocab_size": 80, "special_tokens": ["</s>"], "show_progress": False}
    backend.train_from_iterator([*documents, "\n</s>"], trainer(**settings))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def encoded(file, tokenizer):
    return list(ExampleEncoder(tokenizer).encode(Examples(Source(file))))


@pytest.fixture
def short_pieces(monkeypatch):
    for module in (long_texts.__name__, ExampleEncoder.__module__):
        monkeypatch.setattr(f"{module}.PIECE_CHARACTERS", 500)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 333)


@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("kind", ["bytes", "metaspace", "prepend", "unigram"])
def test_a_long_text_is_tokenized_in_pieces_as_if_whole(tmp_path, tokenizer, documents, kind):
    tokenizer = tokenizer if kind == "bytes" else sentencepiece_like(documents, kind)
    prose, eos = " ".join(documents), tokenizer.eos_token_id
    for whole in (prose, prose.replace(" ", ""), "\n".join(documents), "</s>".join(documents)):
        (tmp_path / "a.txt").write_text(whole)
        pieces, is_last = zip(*encoded(tmp_path / "a.txt", tokenizer), strict=True)
        assert np.concatenate(pieces).tolist() == [*tokenizer.encode(whole), eos]
        assert is_last == (False,) * (len(pieces) - 1) + (True,)
        assert len(pieces) >= len(whole) // 500 > 1

    (tmp_path / "a.json").write_text(json.dumps({"prompt": prose, "completion": " " + prose}))
    pieces = [piece for piece, _ in encoded(tmp_path / "a.json", tokenizer)]
    found = tokenizer(f"{prose} {prose}", return_offsets_mapping=True)
    marked = zip(found.input_ids, found.offset_mapping, strict=True)
    wanted = [token if end > len(prose) else ~token for token, (_, end) in marked]
    assert np.concatenate(pieces).tolist() == [*wanted, eos]
    assert len(pieces) > 4


@pytest.mark.usefixtures("short_pieces")
def test_a_long_text_restarts_where_the_first_release_cut_it(tmp_path, documents, monkeypatch):
    monkeypatch.setattr(long_texts, "_RESTART_AFTER", 700)
    tokenizer, whole, cuts = sentencepiece_like(documents, "prepend"), "\n".join(documents), [0]
    while (cut := whole.find("\n", cuts[-1] + 700)) != -1:
        cuts.append(cut)
    wanted = [t for a, b in pairwise([*cuts, None]) for t in tokenizer.encode(whole[a:b])]
    (tmp_path / "a.txt").write_text(whole)
    found = np.concatenate([piece for piece, _ in encoded(tmp_path / "a.txt", tokenizer)])
    assert found[:-1].tolist() == wanted != tokenizer.encode(whole)


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_answers_are_learned(corpus_of, tokenizer, name):
    tokenizer.chat_template, expected = TEMPLATES[name]
    corpus = corpus_of([CHAT, {"messages": CHAT["messages"][:2]}])
    assert learned(corpus, tokenizer) == expected
    whole = tokenizer.apply_chat_template(CHAT["messages"], tokenize=False).rstrip()
    assert tokenizer.decode(token_ids(all_tokens(corpus))).startswith(whole)
    assert corpus.caveats() == "1 examples have nothing to learn, and are skipped"


def test_a_template_may_not_drop_what_is_to_be_learned(corpus_of, tokenizer):
    tokenizer.chat_template = LOOP % "<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "sound_horn"}}]}
    with pytest.raises(ValueError, match="line 1: the chat template leaves out a tool call"):
        corpus_of([{"messages": [CHAT["messages"][1], call]}])
    with pytest.raises(ValueError, match="leaves out part of the answer"):
        corpus_of([{"question": "fog", "answer": "<think>oil</think>lamp"}])


def test_a_prompt_and_its_completion_are_tokenized_together(corpus_of, tokenizer):
    corpus = corpus_of([{"prompt": "The keeper ", "completion": "lamp."}])
    assert token_ids(all_tokens(corpus)).tolist() == tokenizer.encode("The keeper lamp.</s>")
    assert learned(corpus, tokenizer) == [" lamp.</s>"]


def test_the_cache_is_used_until_the_data_or_the_template_changes(corpus_of, tokenizer, tmp_path):
    first = corpus_of([CHAT]).store.folder
    written = (first / "tokens.int32").stat().st_mtime_ns
    assert corpus_of([CHAT]).store.folder == first
    assert (first / "tokens.int32").stat().st_mtime_ns == written
    (first / "tokens.int32").write_bytes(b"")
    assert learned(corpus_of([CHAT]), tokenizer) == ["a</s>", "lamp</s>"]
    (tmp_path / "own.jinja").write_text(TEMPLATES["chatml"][0])
    others = corpus_of([CHAT, CHAT]), corpus_of([CHAT], chat_template=tmp_path / "own.jinja")
    assert len({first, *(corpus.store.folder for corpus in others)}) == 3


@pytest.mark.parametrize("name", ["tokens.int32", "ends.int64", "totals.json", "checksums"])
def test_a_damaged_cache_is_rebuilt(corpus_of, documents, name):
    file = corpus_of(documents).store.folder / name
    sound = file.read_bytes()
    for damaged in (sound[:-2] + bytes([sound[-2] ^ 1]) + sound[-1:], bytes(len(sound)), None):
        file.unlink() if damaged is None else file.write_bytes(damaged)
        corpus_of(documents)
        assert file.read_bytes() == sound


def test_a_cache_that_is_cut_during_a_run_is_an_error(corpus_of, documents):
    corpus = corpus_of(documents)
    os.truncate(corpus.store.folder / "tokens.int32", 100)
    with pytest.raises(OSError, match=r"tokens\.int32 has been cut"):
        list(corpus.train.in_order(1))


def test_only_its_owner_can_read_the_cache(corpus_of, documents, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "cache").mkdir(0o755)
    before = (tmp_path / "cache").stat().st_mode
    chosen, default = (
        corpus_of(documents, cache_dir=parent).store.folder for parent in (tmp_path / "cache", None)
    )
    for path in (chosen, *chosen.iterdir(), default.parent, default, *default.iterdir()):
        assert path.stat().st_mode & 0o077 == 0, path
    assert chosen.parent.stat().st_mode == before


@pytest.mark.parametrize("packing", [Packing.ISOLATED, Packing.JOINED])
@pytest.mark.parametrize("seq_len", [7, 8, 9])
def test_every_token_of_a_text_is_a_target_once(corpus_of, documents, tokenizer, packing, seq_len):
    # Held out from the end, the rows are in the order of the file.
    saved = Arrangement(seq_len, seq_len, holds_out_end=True)
    corpus = corpus_of(documents, saved=saved, held_out=0.2, packing=packing)
    tokens, eos = all_tokens(corpus).tolist(), tokenizer.eos_token_id
    found = []
    for batch in map(Batch.collate, [*corpus.train.in_order(3), *corpus.held_out.in_order(3)]):
        for index, length in enumerate(batch.lengths):
            row = (tensor[index, :length].tolist() for tensor in (batch.inputs, batch.targets))
            found += zip(*row, strict=True)
            restarts = batch.positions[index, 1:length] == 0
            ends = (batch.inputs[index, : length - 1] == eos) & (packing is Packing.ISOLATED)
            assert restarts.tolist() == ends.tolist()
    hides = eos if packing is Packing.ISOLATED else None
    pairs = zip(tokens, tokens[1:], strict=False)  # noqa: RUF007
    assert found == [(a, IGNORE_INDEX if a == hides else b) for a, b in pairs]


def texts_of(rows, tokenizer):
    parts = (part.tokens[:-1] for (row,) in rows.in_order(1) for part in row)
    return tokenizer.decode(token_ids(np.concatenate(list(parts)))).removesuffix("</s>")


@pytest.mark.parametrize("layout", ["text", "completion"])
def test_a_sample_of_whole_records_is_held_out(corpus_of, tokenizer, layout, monkeypatch):
    monkeypatch.setattr(held_out, "_EXAMPLES_AT_ONCE", 70)
    texts = [f"{number} fog" + " oil" * (number % 5) for number in range(1000)]
    records = texts if layout == "text" else [{"prompt": "", "completion": own} for own in texts]
    corpus, again = (corpus_of(records, seq_len=64, packing=Packing.NONE, seed=s) for s in (0, 1))
    separator = "</s>" if layout == "text" else None
    train, held = (
        texts_of(rows, tokenizer).split(separator)
        if separator
        else [tokenizer.decode(row[0].tokens[:-1]) for (row,) in rows.in_order(1)]
        for rows in (corpus.train, corpus.held_out)
    )
    assert sorted(train + held) == sorted(texts)
    assert len(held) == 50
    assert {int(own.split()[0]) // 250 for own in held} == {0, 1, 2, 3}
    assert again.held_out_spans.tolist() == corpus.held_out_spans.tolist()


@pytest.mark.parametrize("packing", [Packing.ISOLATED, Packing.JOINED])
def test_a_book_is_held_out_in_passages(corpus_of, documents, packing):
    corpus = corpus_of([" ".join(documents * 5), "fog"], seq_len=9, held_out=0.1, packing=packing)
    tokens = all_tokens(corpus)
    is_held = np.zeros(len(tokens), bool)
    for start, stop in corpus.held_out_spans:
        is_held[start:stop] = True
    assert is_held.mean() == pytest.approx(0.1, abs=0.01)
    assert all(third.any() for third in np.array_split(is_held, 3))
    starts = {0, *corpus.held_out_spans.ravel().tolist()}
    starts |= {corpus.store.totals.longest} if packing is Packing.ISOLATED else set()
    for rows, places in ((corpus.train, ~is_held), (corpus.held_out, is_held)):
        batch = Batch.collate([row for (row,) in rows.in_order(1)])
        inputs, targets = (t.flatten()[: rows.token_count] for t in (batch.inputs, batch.targets))
        own = np.flatnonzero(places)
        assert inputs.tolist() == tokens[own[:-1]].tolist()
        assert targets.tolist() == [IGNORE_INDEX if at in starts else tokens[at] for at in own[1:]]


def test_a_run_of_the_first_release_keeps_its_split(corpus_of, tokenizer):
    records = [{"prompt": f"{number}:", "completion": " fog"} for number in range(100)]
    saved = Arrangement(48, 48, holds_out_end=True)
    corpus = corpus_of(records, saved=saved, packing=Packing.NONE)
    assert texts_of(corpus.held_out, tokenizer) == "95: fog96: fog97: fog98: fog99: fog"
    assert (corpus.train.seq_len, len(corpus.train)) == (48, 95)


def test_the_default_length_holds_the_longest_example(corpus_of):
    records = [{"prompt": "The", "completion": " fog" * count} for count in [49] * 400 + [2999]]
    whole = corpus_of(records, 4096, held_out=0)
    assert (whole.train.seq_len, whole.caveats()) == (3000, None)
    # The one long example does not make the other rows longer, and so the steps fewer.
    lengths = Batch.collate([row for (row,) in whole.train.in_order(1)]).lengths
    assert lengths == [3000] + [1000] * 20
    assert corpus_of(records, 2048).caveats() == (
        "1 examples are truncated at --seq-len 2048 (the model's limit), and lose their ends, "
        "952 tokens in all"
    )
    for room, expected in ((1900, 1792), (0, 1024)):
        caveats = corpus_of(records, fits=lambda seq_len, room=room: seq_len <= room).caveats()
        assert f"--seq-len {expected} (longer rows would not fit in memory)" in caveats


def test_examples_are_packed_whole_and_tightly(corpus_of, tokenizer):
    chance = random.Random(0)
    records = [
        {"prompt": f"{n}:", "completion": " fog" * chance.randint(1, 40)} for n in range(300)
    ]
    records += [{"prompt": "oil" + " oil" * n, "completion": " fog" * 9} for n in (60, 70)]
    corpus = corpus_of(records, seq_len=64, held_out=0)
    rows = [corpus.train[index] for index in range(len(corpus.train))]
    found = sorted(tokenizer.decode(token_ids(part.tokens)) for row in rows for part in row)
    whole = [record["prompt"] + record["completion"] + "</s>" for record in records[:-1]]
    assert found == sorted(tokenizer.decode(tokenizer.encode(text)[:65]) for text in whole)
    assert max(Batch.collate(rows).lengths) == 64
    assert corpus.train.token_count > 0.97 * 64 * len(rows)
    assert (corpus.train.cut, corpus.train.dropped) == (1, 1)
    assert len(corpus_of(records, seq_len=64, held_out=0, packing=Packing.NONE).train) == 301


def test_a_batch_depends_only_on_seed_and_step(corpus_of, documents):
    rows = corpus_of(documents[:10], seq_len=16, held_out=0).train

    def starts(step):
        return [row[0].tokens.tolist() for row in rows.for_step(step, size=2, seed=7)]

    backwards = [starts(step) for step in reversed(range(len(rows)))]
    order = [start for step in range(len(rows)) for start in starts(step)]
    assert order == [start for batch in reversed(backwards) for start in batch]
    assert sorted(order[: len(rows)]) == sorted(order[len(rows) :])
    assert order[: len(rows)] != order[len(rows) :]


@pytest.mark.parametrize(("rows", "ranks"), [(1, 1), (2, 3), (5, 2), (7, 3), (9, 8)])
@pytest.mark.parametrize("size", [1, 2, 9])
def test_ranks_share_a_batch_in_equally_many_passes(rows, ranks, size):
    batch = Batch.collate([[Segment(np.arange(5, dtype=np.int32) + row)] for row in range(rows)])
    dealt = [batch.split(Limits(size, padding=0), rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, dealt))) == 1
    parts = [part for own in dealt for part in own]
    assert all(1 <= len(part.inputs) <= size for part in parts)
    real = [row for part in parts if part.target_count for row in part.targets.tolist()]
    assert sorted(real) == batch.targets.tolist()


@pytest.mark.parametrize(
    ("lengths", "limits", "shapes"),
    [
        ([90, 800, 100, 95], Limits(4, padding=100), [(1, 800), (3, 100)]),
        ([90, 800, 100, 95], Limits(4, padding=4000), [(4, 800)]),
        ([10, 50, 10, 50], Limits(2, padding=4000), [(2, 50), (2, 10)]),
        ([10] * 9 + [50] * 2, Limits(2, padding=4000, tokens=100), [(2, 50), (9, 10)]),
    ],
)
def test_rows_of_like_lengths_share_a_call(lengths, limits, shapes):
    batch = Batch.collate([[Segment(np.arange(n + 1, dtype=np.int32))] for n in lengths])
    parts = batch.split(limits, 0, 1)
    assert [part.inputs.shape for part in parts] == shapes
    assert sum(part.target_count for part in parts) == sum(lengths)


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_rank_idles_before_the_last_call(ranks):
    lengths = [800, 400, 200, 100, 50]
    batch = Batch.collate([[Segment(np.arange(n + 1, dtype=np.int32))] for n in lengths])
    dealt = [batch.split(Limits(4, padding=10), rank, ranks) for rank in range(ranks)]
    assert all(part.target_count for own in dealt for part in own[:-1])
    assert sum(part.target_count for own in dealt for part in own) == sum(lengths)


def test_default_lengths_follow_the_model_and_the_data(corpus_of):
    long, short = (["The" + " fog" * 99] * count for count in (200, 30))
    assert corpus_of(long).train.seq_len == 1024
    assert corpus_of(long, context_length=200).train.seq_len == 200
    assert corpus_of(short).train.seq_len == 256
    assert len(corpus_of(long, seq_len=2).held_out) == pytest.approx(256, rel=0.1)
    assert corpus_of([{"prompt": "The", "completion": " fog" * 99}] * 3).train.seq_len == 100
