"""A model with the tiled loss, against a copy of itself without it."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

import shardwise as sw
from shardwise.streaming.loss import tile_loss, untile_loss
from shardwise.streaming.loss import tiles as loss_tiles
from support.libraries import needs

pytestmark = pytest.mark.filterwarnings("error:.*whole logits")

VOCABULARY, WIDTH = 150, 16
INPUTS, LABELS = torch.randint(VOCABULARY, (2, 3, 7), generator=torch.Generator().manual_seed(0))
LABELS[0, :2] = LABELS[1, 4:] = LABELS[2] = -100
TARGETS = int((LABELS[:, 1:] != -100).sum())


@pytest.fixture(autouse=True)
def uneven_tiles(monkeypatch):
    monkeypatch.setattr(loss_tiles, "TILE_TOKENS", 5)
    monkeypatch.setattr(loss_tiles, "TILE_VOCABULARY", 64)


def build(family="llama", dtype=torch.float32, **settings):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    special = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(
        family, vocab_size=VOCABULARY, **sizes | heads | special | settings
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.5)
    return model.train()


def tiled(model):
    tile_loss(model)
    return model


def run(model, autocast=False, **keywords):
    """Return the output, the gradients, and the next random number."""
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocast):
        output = model(**{"input_ids": INPUTS, "labels": LABELS, "use_cache": False} | keywords)
    model.zero_grad()
    (0.3 * output[0]).backward()
    grads = [param.grad for param in model.parameters()]
    return output, [g.full_tensor() if isinstance(g, DTensor) else g for g in grads], torch.rand(1)


def assert_same(ours, plain, tolerance=1e-5):
    torch.testing.assert_close(ours[0][0], plain[0][0], rtol=tolerance, atol=0)
    for own, reference in zip(ours[1], plain[1], strict=True):
        assert (own is None) == (reference is None)
        assert own is None or torch.dist(own, reference) <= tolerance * (reference.norm() + 1e-2)
    assert ours[2] == plain[2]


def compare(model, tolerance=1e-5, **keywords):
    """Check that `tile_loss` changes neither the loss nor the gradients, and return the output."""
    plain, ours = run(copy.deepcopy(model), **keywords), run(tiled(model), **keywords)
    assert_same(ours, plain, tolerance)
    return ours[0]


FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 3.0},
    "phi": {},  # Its head has a bias.
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba": {},  # It reads its head's dtype.
    "gpt2": {},  # It has dropout.
    "bert": {"is_decoder": True},  # Its head is nested.
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},  # It has no `loss_function`.
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradients_are_the_models_own(family):
    assert compare(build(family, **FAMILIES[family])).logits is None


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi"])
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits(family, autocast):
    model = build(family, torch.float32 if autocast else torch.bfloat16, **FAMILIES[family])
    assert compare(model, 3e-2, autocast=autocast).logits is None


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": torch.tensor(40)},
        {"shift_labels": INPUTS},
        {"labels": LABELS.clamp(min=3), "ignore_index": 3},
        {"labels": torch.full_like(LABELS, -100), "num_items_in_batch": 4},
        {"labels": LABELS[:, -5:], "logits_to_keep": 5},
    ],
    ids=lambda keywords: "-".join(keywords),
)
def test_the_keywords_of_the_loss(keywords):
    assert compare(build(), **keywords).logits is None


def test_a_tuple_keeps_its_positions():
    output = compare(build(), return_dict=False, output_hidden_states=True)
    assert output[1] is None
    assert output[2][0].shape == (*INPUTS.shape, WIDTH)


def test_labels_may_be_positional():
    model = tiled(build())
    position = list(inspect.signature(model.forward).parameters).index("labels")
    assert model(INPUTS, *[None] * (position - 1), LABELS).logits is None


def test_evaluation_and_generation_keep_their_logits():
    model, plain = tiled(build()), build()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert torch.equal(model(INPUTS).logits, plain(INPUTS).logits)
    assert torch.equal(model.eval()(INPUTS, labels=LABELS).logits, plain(INPUTS).logits)
    assert torch.equal(*(each.generate(INPUTS, max_new_tokens=2) for each in (model, plain)))


def test_other_models_are_left_alone():
    model = tiled(nn.Sequential(nn.Linear(2, 2)))
    assert vars(model).keys() == vars(nn.Sequential()).keys()


def hook_the_head(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.cumsum(-1))


def hook_the_heads_gradient(model):
    model.lm_head.register_full_backward_pre_hook(lambda _, grads: (grads[0].clamp(min=0),))


def wrap_the_head(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.ReLU())


def smooth_the_labels(model):
    model.loss_function = lambda logits, labels, **_: cross_entropy(
        logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (hook_the_head, "hook"),
        (hook_the_heads_gradient, "hook"),
        (wrap_the_head, "Sequential"),
        (smooth_the_labels, "loss_function"),
    ],
)
def test_a_changed_model_computes_its_own_loss_and_warns_once(change, cause):
    model = tiled(build())
    plain = build()
    for each in (model, plain):
        change(each)
    with pytest.warns(RuntimeWarning, match=f"LlamaForCausalLM.*whole logits.*{cause}"):
        assert_same(run(model), run(plain))
    assert_same(run(model), run(plain))


class OwnLoss(LlamaForCausalLM):
    def forward(self, input_ids, labels, use_cache, loss_of):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return loss_of(logits, labels), logits


def flat_loss(logits, labels, **options):
    return cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


def ban_a_token(logits, labels):
    view, scaled = logits.view(-1, VOCABULARY), 2 * logits
    logits[..., 5] -= 3  # which the view must see, and the product must not
    return flat_loss(view, labels) + flat_loss(scaled, labels)


def read_without_grad(logits, labels):
    with torch.no_grad():
        best = logits.float().argmax(-1)
    return flat_loss(logits, best)


@pytest.mark.parametrize(
    "loss_of",
    [
        ban_a_token,
        read_without_grad,
        lambda logits, labels: flat_loss(logits, labels) + logits.logsumexp(-1).pow(2).mean(),
        lambda logits, labels: flat_loss(logits, labels, label_smoothing=0.1),
        lambda logits, labels: flat_loss(logits[..., :100], labels.clamp(max=99)),
        lambda logits, labels: cross_entropy(logits.transpose(1, 2), labels),
        lambda logits, _: torch.cat([logits, logits]).square().mean(),
    ],
)
def test_any_other_use_of_the_logits_gets_them_whole(loss_of):
    with pytest.warns(RuntimeWarning, match="whole logits") as caught:
        output = compare(OwnLoss(build().config), loss_of=loss_of)
    assert len(caught) == 1
    assert type(output[1]) is torch.Tensor


def test_a_loss_of_ones_own_may_shift_and_weigh_the_tokens():
    def loss_of(logits, labels):
        losses = flat_loss(logits[..., :-1, :].contiguous(), labels[:, 1:], reduction="none")
        return losses @ torch.linspace(0, 1, len(losses))

    assert compare(OwnLoss(build().config), loss_of=loss_of)[1] is None


def test_a_custom_function_cannot_lose_the_gradient():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            return flat_loss(logits, labels)

    with pytest.raises(ValueError, match="tiled_loss=False"):
        run(tiled(OwnLoss(build().config)), loss_of=Fused.apply)


def test_no_tensor_is_larger_than_a_tile_and_none_outlives_the_step():
    model, hidden = tiled(build()), []
    model.model.norm.register_forward_hook(lambda _, __, out: hidden.append(weakref.ref(out)))
    with torch.profiler.profile(record_shapes=True) as profile:
        run(model)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    assert [5, 64] in shapes
    assert not [shape for shape in shapes if shape[1:] and shape[-1] == VOCABULARY]
    assert hidden[0]() is None


@pytest.mark.parametrize(("is_frozen", "products"), [(False, 4), (True, 2)])
def test_only_targets_and_trained_weights_cost_products(is_frozen, products):
    model, flops = build(), []
    model.lm_head.requires_grad_(not is_frozen)
    compare(model)
    for labels in (LABELS, torch.full_like(LABELS, -100)):
        with FlopCounterMode(display=False) as counter:
            run(model, labels=labels)
        flops.append(counter.get_total_flops())
    assert flops[0] - flops[1] == products * 2 * TARGETS * WIDTH * VOCABULARY


@pytest.mark.parametrize("family", ["gemma2", "bart"])
def test_log_probs(family):
    model = tiled(build(family, **FAMILIES[family]).eval())
    found = model(INPUTS, labels=LABELS, return_log_probs=True).log_probs
    logits = model(INPUTS).logits[:, :-1].transpose(1, 2)
    expected = nn.functional.pad(-cross_entropy(logits, LABELS[:, 1:], reduction="none"), (0, 1))
    torch.testing.assert_close(found, expected)
    upstream, params = torch.randn_like(found), list(model.parameters())
    grads = (torch.autograd.grad(x, params, upstream, allow_unused=True) for x in (found, expected))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    shifted = LABELS.roll(-1, 1).index_fill(1, torch.tensor([6]), -100)
    assert torch.equal(model(INPUTS, shift_labels=shifted, return_log_probs=True).log_probs, found)

    hook_the_head(model)
    with pytest.warns(RuntimeWarning, match="whole logits"):
        assert not torch.equal(model(INPUTS, labels=LABELS, return_log_probs=True)[0], found)
    with pytest.raises(ValueError, match="needs the keyword labels"):
        model(INPUTS, return_log_probs=True)


def test_forward_mode():
    slopes = []
    for model in (tiled(build(attn_implementation="eager")), build(attn_implementation="eager")):
        with torch.no_grad(), forward_ad.dual_level():
            duals = {n: forward_ad.make_dual(p, p.sin()) for n, p in model.named_parameters()}
            loss = torch.func.functional_call(model, duals, INPUTS, {"labels": LABELS}).loss
            slopes.append(forward_ad.unpack_dual(loss).tangent)
    torch.testing.assert_close(*slopes)


def test_zeroflow_is_training():
    outputs = []
    for model in (tiled(build()), build()):

        def closure(model=model):
            outputs.append(model(INPUTS, labels=LABELS))
            return outputs[-1].loss

        sw.ZeroFlow(model.parameters(), 1e-3, model=model, zo_eps=0.1).step(closure)
    ours, plain = outputs[: len(outputs) // 2], outputs[len(outputs) // 2 :]
    assert {output.logits for output in ours} == {None}
    torch.testing.assert_close(*([output.loss for output in each] for each in (ours, plain)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_runs_on_its_own_weights(duplicate):
    original = tiled(tiled(build()))
    model = duplicate(original)
    original.lm_head.weight.detach().zero_()
    ours = run(model)
    assert ours[0].logits is None
    assert_same(ours, run(build()))


def test_the_tiled_loss_can_be_turned_off_and_on():
    model = build()
    for _ in range(2):
        untile_loss(model)
        assert run(model)[0].logits is not None
        assert model(INPUTS, labels=LABELS, return_log_probs=True).log_probs.shape == LABELS.shape
        assert run(tiled(model))[0].logits is None


def test_a_deleted_model_is_freed_at_once():
    model = tiled(build())
    run(model)
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


@needs("accelerate")
def test_accelerate_may_wrap_and_unwrap_the_forward():
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model = accelerator.prepare(tiled(build()))
    accelerate.state.AcceleratorState._reset_state(True)
    assert_same(run(model), run(build(), autocast=True), 3e-2)
    assert model(INPUTS, labels=LABELS, return_log_probs=True).log_probs.shape == LABELS.shape
    assert inspect.signature(model.forward) == inspect.signature(build().forward)
    duplicate = copy.deepcopy(model)
    duplicate.lm_head.weight.detach().zero_()
    assert not duplicate(INPUTS).logits.any()
    model = accelerate.utils.extract_model_from_parallel(model, keep_fp32_wrapper=False)
    ours = run(pickle.loads(pickle.dumps(model)))
    assert ours[0].logits is None
    assert_same(ours, run(build()))
    assert inspect.signature(model.forward) == inspect.signature(build().forward)


def test_a_compiled_forward_without_labels_is_one_graph():
    model = torch.compile(tiled(build()), backend="eager", fullgraph=True)
    assert torch.equal(model(INPUTS, use_cache=False).logits, build()(INPUTS).logits)


def test_a_model_may_get_its_weights_and_its_head_later():
    plain = build()
    with torch.device("meta"):
        model = tiled(LlamaForCausalLM(plain.config))
    model.model, model.lm_head = copy.deepcopy((plain.model, plain.lm_head))
    ours = run(model)
    assert ours[0].logits is None
    assert_same(ours, run(plain))


def test_fake_tensors():
    from torch._subclasses import FakeTensorMode

    config = build().config
    with FakeTensorMode():
        model, tokens = tiled(LlamaForCausalLM(config)), torch.zeros(2, 7, dtype=torch.long)
        assert run(model, input_ids=tokens, labels=tokens)[0].logits is None
    assert model.lm_head.weight.grad.shape == (VOCABULARY, WIDTH)


def test_a_compiled_model():
    graphs = []
    model = torch.compile(tiled(build()), backend=lambda graph, _: graphs.append(graph) or graph)
    ours = run(model)
    assert ours[0].logits is None
    assert_same(ours, run(build()))
    assert any("silu" in graph.code for graph in graphs)
    count = len(graphs)
    run(model)
    assert len(graphs) == count


@needs("peft")
@pytest.mark.parametrize("kind", ["lora", "saved head", "prompt"])
def test_peft(kind):
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    if kind != "prompt":
        saved = ["lm_head"] if kind == "saved head" else None
        config = peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=saved)
    assert compare(peft.get_peft_model(build(), config)).logits is None


def on_a_rank(engine):
    """Rank 1 has no target at all."""
    labels = [LABELS, torch.full_like(LABELS, -100)][torch.distributed.get_rank()]
    runs = []
    for change in (tiled, lambda model: model):
        if engine == "ddp":
            model = change(sw.shard(build(), stage=0))
        elif engine == "tied":
            model = sw.shard(change(build(tie_word_embeddings=True)))
        elif engine == "offloaded":
            model = change(sw.shard(build(), params="cpu"))
        else:
            model = change(build())
            policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16)
            fully_shard(model.lm_head, mp_policy=policy)
            fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        runs.append(run(model, labels=labels, num_items_in_batch=TARGETS))
    assert runs[0][0].logits is None
    assert_same(*runs, 3e-2 if engine == "mixed" else 1e-5)
    torch.testing.assert_close(runs[0][0].loss, runs[1][0].loss, rtol=1e-5, atol=0)


@pytest.mark.parametrize("engine", ["ddp", "tied", "offloaded", "mixed"])
def test_on_two_ranks(ranks, engine):
    ranks(2, on_a_rank, engine)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"shift_labels": INPUTS}])
def test_on_a_gpu(keywords):
    given = {"input_ids": INPUTS, "labels": LABELS} | keywords
    model = build(dtype=torch.bfloat16).cuda()
    assert compare(model, 3e-2, **{key: each.cuda() for key, each in given.items()}).logits is None


@pytest.mark.gpu
def test_the_count_of_targets_does_not_drain_the_gpus_queue(machine):
    model, inputs, labels = tiled(build().cuda()), INPUTS.cuda(), LABELS.cuda()
    with FlopCounterMode(display=False) as plain:
        model(inputs, labels=inputs)
    machine.sync_places.clear()
    with FlopCounterMode(display=False) as skipping:
        model(inputs, labels=labels)
    assert not [place for place in machine.sync_places if place.startswith("streaming/")]
    assert skipping.get_total_flops() < plain.get_total_flops()
