"""TRL's trainers end where the stock ones do, also with a sharded policy and reference."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers

import shardwise as sw
from shardwise.parallel.offload import ParamOffload
from support import language_model as lm
from support.libraries import needs
from support.ranks import Launcher

accelerate = pytest.importorskip("accelerate")
pytestmark = needs("trl", "datasets")

RECORDS = {
    "SFT": [{"text": f"{n} 3 {n + 1} {n + 2}" + " 7" * (n % 3)} for n in range(2, 34)],
    "DPO": [{"prompt": f"{n} 3", "chosen": " 4 5 ", "rejected": f" {n} "} for n in range(2, 34)],
    "GRPO": [{"prompt": f"{n} 3"} for n in range(2, 34)],
}
OWN_ARGUMENTS = {"GRPO": {"num_generations": 2, "max_completion_length": 3, "beta": 0.1}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A saved model, from which TRL loads its own reference."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_attention_heads=2, **sizes)
    path = tmp_path_factory.mktemp("model")
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def sum_of_words(completions, **_):
    return [float(sum(map(int, text.split()))) for text in completions]


def build(name, model, out, *, is_ours, use_cpu=True, ref_model=None, **more):
    import datasets
    import trl
    from tokenizers import Tokenizer, models, pre_tokenizers

    accelerate.state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    words = Tokenizer(models.WordLevel({str(n): n for n in range(50)}, "0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokens = {"eos_token": "1", "pad_token": "0"}
    usual = {"max_steps": 3, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    usual |= {"learning_rate": 1e-3, "adam_epsilon": 1e-5, "use_cpu": use_cpu, "bf16": False}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    args = getattr(trl, f"{name}Config")(
        str(out), **usual, **quiet, **OWN_ARGUMENTS.get(name, {}), **more
    )
    args._n_gpu = min(args.n_gpu, 1)
    kind = getattr(trl, f"{name}Trainer")
    return (type("Ours", (sw.TrainerMixin, kind), {}) if is_ours else kind)(
        model,
        args=args,
        train_dataset=datasets.Dataset.from_list(RECORDS[name]),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, **tokens),
        **({"ref_model": ref_model} if ref_model else {}),
        **({"reward_funcs": sum_of_words} if name == "GRPO" else {}),
    )


def assert_ends_as_stock(trainer, name, folder, out):
    trainer.train()
    weights = sw.full_state_dict(trainer.model).get("model")
    stock = build(name, load(folder), out, is_ours=False)
    stock.train()
    expected, start = stock.model.state_dict(), load(folder).state_dict()
    assert max((expected[key] - start[key]).abs().max() for key in start) > 1e-3
    if weights:
        torch.testing.assert_close(weights, dict(expected), atol=2e-6, rtol=0)


@pytest.mark.parametrize("name", RECORDS)
def test_the_weights_are_the_stock_trainers(folder, tmp_path, name):
    assert_ends_as_stock(build(name, load(folder), tmp_path, is_ours=True), name, folder, tmp_path)


def train_sharded(name, folder, out, how):
    lm.as_if_launched()
    model = load(folder)
    if how != "fsdp":
        blocks = [model.model.layers[1]] if how == "disk" else None
        model = sw.shard(model, params=how, path=out if how == "disk" else None, blocks=blocks)
    trainer = build(name, model, out, is_ours=True, **({"fsdp": True} if how == "fsdp" else {}))
    assert trainer.args.model_init_kwargs is None
    assert_ends_as_stock(trainer, name, folder, out)
    policy, reference = (
        (
            [param.to_local().shape for param in each.parameters()],
            [hasattr(layer, "unshard") for layer in each.model.layers],
            len(ParamOffload.all_in(each)),
        )
        for each in (trainer.model, trainer.ref_model)
    )
    assert reference == policy
    assert len(trainer.ref_model.lm_head.weight.to_local()) == 50 // dist.get_world_size()


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("DPO", "cpu"),
        ("GRPO", "device"),
        pytest.param("DPO", "disk", marks=pytest.mark.exhaustive),
        pytest.param("DPO", "fsdp", marks=pytest.mark.exhaustive),
        pytest.param("GRPO", "cpu", marks=pytest.mark.exhaustive),
    ],
)
def test_the_reference_is_sharded_as_the_policy_is(two_ranks, folder, tmp_path, name, how):
    two_ranks(train_sharded, name, folder, tmp_path, how)


def offload_only_the_reference(name, folder, out):
    lm.as_if_launched()
    trainer = build(name, load(folder), out, is_ours=True)
    sw.shard(trainer.ref_model, params="cpu")
    assert_ends_as_stock(trainer, name, folder, out)


@pytest.mark.parametrize("name", ["GRPO", pytest.param("DPO", marks=pytest.mark.exhaustive)])
def test_the_reference_of_a_whole_policy_can_be_offloaded(two_ranks, folder, tmp_path, name):
    two_ranks(offload_only_the_reference, name, folder, tmp_path)


def offload_on_a_gpu(folder, out):
    lm.as_if_launched()
    offloaded = [sw.shard(load(folder), params="cpu") for _ in range(2)]
    for model, given in ((offloaded[0], None), (load(folder), offloaded[1])):
        reference = build("DPO", model, out, is_ours=True, use_cpu=False, ref_model=given).ref_model
        assert {param.to_local().device.type for param in reference.parameters()} == {"cpu"}
        assert reference(lm.TOKENS.cuda()).logits.is_cuda


@pytest.mark.gpu
def test_an_offloaded_reference_stays_off_the_gpu(folder, tmp_path):
    launcher = Launcher("cpu:gloo,cuda:nccl")
    try:
        launcher(1, offload_on_a_gpu, folder, tmp_path)
    finally:
        launcher.close()
