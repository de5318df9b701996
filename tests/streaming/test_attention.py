"""Attention by segment, against the same model with transformers' own dense mask."""

import copy
import io
import itertools
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import create_causal_mask

import shardwise as sw
from shardwise.streaming.attention import attend_by_segment, kernels, needs_dense_mask
from shardwise.streaming.attention.mask import SegmentMask
from shardwise.streaming.attention.segments import Segment

pytestmark = pytest.mark.filterwarnings("error:this model reads its attention mask")

SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
BY_SEGMENT = {
    "llama": {},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 5},
    "gemma3_text": WINDOWED,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
WITH_A_MASK = {
    "gemma2": WINDOWED,  # a soft cap
    "gpt_oss": WINDOWED | EXPERTS,  # sinks
    "doge": {},  # edits its mask
    "llama": {"is_causal": False},
}
LENGTH = 24


def build(name="llama", **settings):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | settings)).eval()


def pair(*arguments, **settings):
    """A model that attends by segment, and a plain one that shares its config."""
    plain = build(*arguments, **settings)
    model = copy.deepcopy(plain, {id(plain.config): plain.config})
    attend_by_segment(model)
    return model, plain


def tokens(rows, length=LENGTH):
    return torch.randint(3, 64, (rows, length), generator=torch.Generator().manual_seed(0))


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    return {"input_ids": tokens(*positions.shape), "position_ids": positions}


def padded(*spans, length=LENGTH):
    places = torch.arange(length)
    mask = torch.stack([(start <= places) & (places < stop) for start, stop in spans])
    return {"input_ids": tokens(len(spans), length), "attention_mask": mask.long()}


PACKED = packed([7, 1, 16], [24], [12, 12])
PADDED = padded((0, 24), (0, 9), (0, 3), (6, 24), (2, 20))


def outcome(model, batch):
    """The logits, and the gradients of a loss that counts padded positions too."""
    batch = {name: value.to(model.device) for name, value in batch.items()}
    model.zero_grad()
    output = model(**batch, labels=batch["input_ids"])
    output.loss.backward()
    grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return output.logits.detach().float(), torch.cat(grads).float()


def assert_same(model, plain, batch, tolerance=1e-5):
    for actual, expected in zip(outcome(model, batch), outcome(plain, batch), strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@contextmanager
def dense_masks():
    """Collects each mask that SDPA is given for whole rows."""
    found = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            mask = kwargs.get("attn_mask") if function is F.scaled_dot_product_attention else None
            if mask is not None and mask.shape[-2:] == (LENGTH, LENGTH):
                found.append(mask)
            return function(*args, **kwargs or {})

    with Watch():
        yield found


@pytest.mark.parametrize("name", BY_SEGMENT)
def test_packed_and_padded_rows_need_no_mask(name):
    model, plain = pair(name, **BY_SEGMENT[name])
    assert not needs_dense_mask(copy.deepcopy(plain).to("meta"))
    for batch in (PACKED, PADDED, {"input_ids": tokens(2)}):
        assert_same(model, plain, batch)
    for batch in (PACKED, PADDED):
        with dense_masks() as own:
            model(**batch)
        with dense_masks() as plains:
            plain(**batch)
        assert plains
        assert not own


@pytest.mark.parametrize("name", WITH_A_MASK)
def test_other_kinds_of_attention_keep_their_mask(name):
    model, plain = pair(name, **WITH_A_MASK[name])
    assert needs_dense_mask(copy.deepcopy(plain).to("meta"))
    for batch in (PACKED, PADDED):
        assert_same(model, plain, batch, tolerance=0)


def test_chunks_are_segments():
    chunked = {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 32}
    model, plain = pair("llama4_text", **chunked, **EXPERTS)
    for batch in (PACKED, PADDED):
        assert_same(model, plain, batch)
        with dense_masks() as found:
            model(**batch)
        assert not found


def test_padding_between_tokens_keeps_the_mask():
    batch = padded((0, 24), (0, 20))
    batch["attention_mask"][0, 4] = 0
    assert_same(*pair(), batch, tolerance=0)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda row, head, query, key: key == 3},
        {"and_mask_function": lambda row, head, query, key: key != 3},
        {"block_sequence_ids": torch.tensor([[-1] * 8 + [0] * 4 + [-1] * 12] * 3)},
    ],
    ids=["or", "and", "blocks"],
)
def test_an_overlaid_mask_is_built_as_before(overlay, monkeypatch):
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.create_causal_mask",
        lambda **arguments: create_causal_mask(**arguments, **overlay),
    )
    assert_same(*pair(), PACKED, tolerance=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "part", [lambda m: m, lambda m: m[1:3], lambda m: m[::2], lambda m: m.detach().split(2)[0]]
)
def test_code_that_edits_the_mask_gets_the_dense_one(part, mode):
    def hide_a_key(module, args, kwargs):
        part(kwargs["attention_mask"])[..., 2] = False

    models = pair("mistral", sliding_window=5)
    for model in models:
        model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    with pytest.warns(RuntimeWarning, match="reads its attention mask"), mode():
        torch.testing.assert_close(*(model(**PADDED).logits for model in models))


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_padding_at_position_zero_costs_one_call(name):
    model, plain = pair(name, **BY_SEGMENT[name], num_hidden_layers=1)
    batch = packed([6] + [1] * 18, [1, 1, 12] + [1] * 10)
    assert_same(model, plain, batch)
    if name == "llama":
        with torch.profiler.profile() as profile:
            model(**batch)
        assert [e.name for e in profile.events()].count("aten::scaled_dot_product_attention") == 5


@pytest.mark.parametrize("window", [None, 1, 2, 5, 12])
def test_every_arrangement_of_padding_and_tiles(window, monkeypatch):
    monkeypatch.setattr(kernels, "WINDOW_TILE", 3)
    spans = [(0, 0), *itertools.combinations(range(13), 2)]
    rows = [(Segment(stop - start, start, 12 - stop),) for start, stop in spans]
    query, key, value = torch.randn(3, len(rows), 2, 12, 4, generator=torch.manual_seed(0))
    distance = torch.arange(12)[:, None] - torch.arange(12)
    is_token = padded(*spans, length=12)["attention_mask"].bool()[:, None, None]
    dense = is_token & (distance >= 0) & (distance < (window or 12))
    torch.testing.assert_close(
        kernels.attend(query, key, value, SegmentMask(rows, window, query.device), 0.0, None),
        F.scaled_dot_product_attention(query, key, value, dense).transpose(1, 2),
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_slices_of_the_mask_keep_their_rows(mode):
    rows = [(Segment(n), Segment(6 - n)) for n in range(1, 5)]
    with mode():
        mask = SegmentMask(rows, None, torch.device("cpu"))
        slices = mask[2:], mask.split(2)[1], mask.narrow(0, 2, 2), mask.chunk(2)[1].detach()
        assert [each.rows for each in slices] == [rows[2:]] * 4
    assert mask.untyped_storage().nbytes() <= 1


def test_a_recomputed_model_slices_the_mask_without_building_it():
    plain = build("mistral", sliding_window=5)
    model = sw.recompute(copy.deepcopy(plain), micro_batch_size=2, tiled_loss=False)
    for batch in (PACKED, PADDED):
        assert_same(model, plain, batch)
        with dense_masks() as found:
            model(**batch)
        assert not found


def test_recomputation_repeats_dropout():
    model, _ = pair(attention_dropout=0.3)
    recomputing = copy.deepcopy(model)
    for layer in recomputing.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    results = []
    for each in (model, recomputing):
        torch.manual_seed(0)
        results.append(outcome(each.train(), PACKED))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(results[0][0], outcome(model.eval(), PACKED)[0])


def test_generating_saving_and_pickling_are_as_before(tmp_path):
    model, plain = pair()
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    batch = padded((0, 24), (6, 24))
    generated = (each.generate(**batch, **settings, use_cache=True) for each in (model, plain))
    torch.testing.assert_close(*(each.logits for each in generated), rtol=0, atol=0)
    assert model.config.to_json_string(use_diff=False) == build().config.to_json_string(False)

    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with dense_masks() as found:
        assert_same(loaded, model, PACKED, tolerance=0)
    assert not found


def test_a_failed_forward_leaves_other_models_alone():
    model, plain = pair()
    with pytest.raises(IndexError):
        model(input_ids=tokens(1) + 64)
    with dense_masks() as found:
        plain(**PACKED)
    assert found


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_compiling(part):
    model, plain = pair()
    for module in [model] if part == "model" else model.model.layers:
        module.compile(backend="aot_eager")
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert_same(model, plain, PACKED)


@pytest.fixture
def varlen_calls(monkeypatch):
    """Collects the number of key heads in each call of `varlen_attn`."""
    calls, attend = [], varlen.varlen_attn
    kernels._varlen_takes_groups()  # Its signature is read once.

    def counting(query, key, *arguments, **keywords):
        calls.append(key.shape[1])
        return attend(query, key, *arguments, **keywords)

    monkeypatch.setattr(varlen, "varlen_attn", counting)
    return calls


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "gemma3_text"])
def test_a_gpu_runs_one_flash_kernel_for_each_layer(name, varlen_calls):
    model, plain = (each.cuda() for each in pair(name, **BY_SEGMENT[name]))
    with torch.autocast("cuda", torch.float16):
        assert_same(model, plain, packed([7, 1, 1, 15], [24], [12, 12]), 2e-2)
    assert len(varlen_calls) == 2


@pytest.mark.gpu
def test_padding_and_fp32_run_a_segment_at_a_time_on_a_gpu(varlen_calls):
    model, plain = (each.cuda() for each in pair("mistral", sliding_window=5, num_hidden_layers=1))
    assert_same(model, plain, PACKED, 1e-4)
    assert_same(model.half(), plain, padded((0, 9), (6, 24)), 2e-2)
    assert not varlen_calls


@pytest.mark.gpu
def test_keys_are_repeated_where_varlen_attn_takes_no_groups(varlen_calls, monkeypatch):
    monkeypatch.setattr(kernels, "_varlen_takes_groups", lambda: False)
    model, plain = (each.cuda() for each in pair())
    assert_same(model.half(), plain, PACKED, 2e-2)
    assert varlen_calls == [4, 4]


def step_on_gpu(model, batch):
    """Returns the bytes that a forward and a backward add at their peak."""
    batch = {name: value.cuda() for name, value in batch.items()}
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(**batch).logits.sum().backward()
    model.zero_grad()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kind"),
    [
        (torch.bfloat16, "packed"),
        (torch.bfloat16, "padded"),
        (torch.float32, "packed"),
        (torch.float32, "whole"),
        (torch.float32, "window"),
    ],
)
def test_memory_grows_linearly(dtype, kind, monkeypatch):
    monkeypatch.setattr(kernels, "WINDOW_TILE", 64)
    model, _ = pair("mistral", sliding_window=32 if kind == "window" else 4096, num_hidden_layers=1)
    batches = {
        "packed": lambda n: packed([n // 2] * 2),
        "padded": lambda n: padded((0, n // 2), length=n),
    }
    batch = batches.get(kind, lambda n: {"input_ids": tokens(1, n)})
    short, long = (step_on_gpu(model.to("cuda", dtype), batch(n)) for n in (256, 512))
    assert long < 2.05 * short


@pytest.mark.gpu
def test_more_layers_add_no_host_waits(machine):
    waits = []
    for layers in (1, 3):
        model = pair(num_hidden_layers=layers)[0].to("cuda", torch.bfloat16)
        batch = {name: value.cuda() for name, value in PACKED.items()}
        machine.counters.clear()
        model(**batch).logits.sum().backward()
        waits.append(machine.counters["syncs"])
        assert machine.counters["up pageable"] == machine.counters["down pageable"] == 0
    assert waits[0] == waits[1] <= 2
