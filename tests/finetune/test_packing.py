from pathlib import Path

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from shardwise.finetune.options import Options
from shardwise.finetune.packing import NO_TARGET, Sequences, pack
from shardwise.finetune.tokens import tokenize


def packed(count, context_length=None, **flags):
    options = Options("model", Path("data"), Path("out"), **flags)
    return pack(np.arange(count, dtype=np.int32), options, context_length)


def test_documents_get_bos_only_where_the_tokenizer_adds_it(model_dir):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    assert tokenizer.decode(tokenize(["fog", "oil"], tokenizer)) == "fog</s>oil</s>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    assert tokenizer.decode(tokenize(["fog", "oil"], tokenizer)) == "<s>fog</s><s>oil</s>"


def test_a_document_too_long_for_one_call_stays_one_document(model_dir):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    line = "The keeper north stairs lamp.\n"
    expected = [*tokenizer.encode(line) * 40_000, tokenizer.eos_token_id]
    assert tokenize([line * 40_000], tokenizer).tolist() == expected


@pytest.mark.parametrize("count", [160, 161, 162])
def test_every_token_is_a_target_once_in_one_split(count):
    corpus = packed(count, seq_len=8, held_out=0.2)
    seen = []
    for batch in [*corpus.train.batches_in_order(3), *corpus.held_out.batches_in_order(3)]:
        real = batch.targets != NO_TARGET
        assert (batch.inputs[real] + 1 == batch.targets[real]).all()
        seen += batch.targets[real].tolist()
    assert seen == list(range(1, count))


def test_a_batch_depends_only_on_seed_and_step():
    sequences = Sequences(np.arange(41, dtype=np.int32), seq_len=4)

    def starts(step):
        return sequences.batch_for_step(step, size=4, seed=7).inputs[:, 0].tolist()

    backwards = [starts(step) for step in reversed(range(5))]
    order = [start for step in range(5) for start in starts(step)]
    assert order == [start for batch in reversed(backwards) for start in batch]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(0, 40, 4))
    assert order[:10] != order[10:]


@pytest.mark.parametrize(("rows", "ranks"), [(1, 1), (2, 3), (5, 2), (7, 3), (9, 8)])
@pytest.mark.parametrize("size", [1, 2, 9])
def test_ranks_share_a_batch_in_equally_many_passes(rows, ranks, size):
    batch = Sequences(np.arange(41, dtype=np.int32), seq_len=4).batch_for_step(0, rows, seed=0)
    dealt = [batch.deal(size, rank, ranks) for rank in range(ranks)]
    assert len(set(map(len, dealt))) == 1
    parts = [part for own in dealt for part in own]
    assert all(1 <= len(part.inputs) <= size for part in parts)
    real = [row for part in parts if part.token_count for row in part.targets.tolist()]
    assert real == batch.targets.tolist()


def test_default_lengths_follow_the_model_and_the_data():
    assert packed(100_000).train.seq_len == 1024
    assert packed(100_000, context_length=200).train.seq_len == 200
    assert packed(3_000).train.seq_len == 256
    assert len(packed(100_000, seq_len=2).held_out) == 256
