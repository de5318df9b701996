"""`from_deepspeed_config` against real DeepSpeed on the same file."""

import warnings
from unittest.mock import patch

import pytest
import torch

import shardwise as sw
from shardwise.integrations.deepspeed_config import read_config
from shardwise.optim.muon import orthogonalize
from support import deepspeed_runs as runs
from support.training import assert_close

STEPS = 7
OPTIMIZER = {
    "type": "Adam",
    "params": {"lr": 0.02, "betas": [0.8, 0.9], "eps": 1e-6, "torch_adam": True},
}
SCHEDULERS = {
    "WarmupLR": {"warmup_min_lr": 1e-3, "warmup_num_steps": 3},
    "WarmupDecayLR": {"warmup_max_lr": 0.03, "warmup_num_steps": 2, "total_num_steps": 5},
    "WarmupCosineLR": {"warmup_type": "linear", "warmup_num_steps": 2, "total_num_steps": 6}
    | {"warmup_min_ratio": 0.1, "cos_min_ratio": 0.2},
}


def own_batch(step, index):
    return runs.batch(100 * step + 10 * index + torch.distributed.get_rank())


def by_deepspeed(config, *, has_moments=True):
    deepspeed, model, rates = runs.import_deepspeed(), runs.toy(), []
    trained = [param for param in model.parameters() if param.requires_grad]
    engine = deepspeed.initialize(model=model, model_parameters=trained, config=config)[0]
    for step in range(STEPS):
        rates.append(engine.optimizer.param_groups[0]["lr"])
        for index in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(own_batch(step, index)))
            engine.step()
    if not has_moments:
        return rates, engine.module.state_dict()
    return rates, {k[6:]: v for k, v in runs.tensors_of(engine).items() if k.startswith("model/")}


def by_us(config):
    with pytest.warns(UserWarning, match="ignored .*zero_optimization.reduce_bucket_size"):
        model, optimizer, scheduler = job = sw.from_deepspeed_config(runs.toy(), config)
    rates = []
    for step in range(STEPS):
        rates.append(optimizer.param_groups[0]["lr"])
        for index in range(job.accumulation_steps):
            (model(own_batch(step, index)) / job.accumulation_steps).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return rates, sw.full_state_dict(model).get("model")


@pytest.mark.parametrize(("stage", "scheduler"), list(enumerate(SCHEDULERS, start=1)))
def test_the_job_is_deepspeeds(deepspeed, ranks, stage, scheduler):
    more = {
        "optimizer": OPTIMIZER,
        "scheduler": {"type": scheduler, "params": SCHEDULERS[scheduler]},
    }
    config = runs.config(stage, more=more | {"gradient_clipping": 0.3, "train_batch_size": 64})
    expected_rates, expected = deepspeed(2, by_deepspeed, config)
    rates, weights = ranks(2, by_us, config)[0]
    assert rates == pytest.approx(expected_rates, rel=1e-12)
    assert_close({name: weights[name] for name in expected}, expected, 1e-4)


def test_muon_is_deepspeeds(deepspeed, ranks):
    params = {"muon_lr": 0.02, "adam_lr": 0.005, "momentum": 0.8, "weight_decay": 0.1}
    params |= {"ns_method": "standard", "torch_adam": True}
    config = runs.config(1, more={"optimizer": {"type": "Muon", "params": params}})
    expected, start = deepspeed(2, by_eager_deepspeed, config)[1], runs.toy().state_dict()
    weights = ranks(2, by_us, config)[0][1]
    moved = [{n: each[n] - start[n] for n in expected} for each in (weights, expected)]
    assert_close(*moved, 2e-2)


def by_eager_deepspeed(config):
    """With torch's iteration: DeepSpeed's rounds more often, which would hide a wrong factor."""
    runs.import_deepspeed()

    def iterate(matrix, steps):
        return orthogonalize(matrix.bfloat16(), (3.4445, -4.775, 2.0315), steps, 1e-7).float()

    its_own = "deepspeed.runtime.zero.muon.original_muon.zeropower_via_newtonschulz5"
    with torch.compiler.set_stance("force_eager"), patch(its_own, iterate):
        return by_deepspeed(config, has_moments=False)


def placed(config, auto):
    with warnings.catch_warnings(record=True, action="always") as caught:
        job = sw.from_deepspeed_config(runs.toy(), config, **auto)
    job.model(runs.batch(0)).backward()
    job.optimizer.step()
    tiers = {tier for tier, size in job.optimizer.memory().items() if size}
    kinds = type(job.optimizer).__name__, job.model.state_dict()["gain"].dtype
    return tiers, kinds, job.optimizer.defaults, " ".join(str(each.message) for each in caught)


def test_offloads_precision_auto_and_old_spellings(ranks, tmp_path):
    state = {"device": "nvme", "nvme_path": str(tmp_path), "ratio": 0.5, "pin_memory": True}
    zenflow = {
        "topk_ratio": 0.2,
        "update_interval": 2,
        "select_strategy": "step",
        "select_interval": 6,
    }
    config = {
        "bfloat16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps"), "auto")},
        "zero_optimization": {"stage": 2, "offload_optimizer": state, "cpu_offload_param": True},
    }
    tiers, kinds, options, said = ranks(2, placed, config, {"lr": 0.5})[0]
    assert (tiers, kinds, options["lr"]) == (
        {"device", "cpu", "disk"},
        ("AdamW", torch.bfloat16),
        0.5,
    )
    assert all(part in said for part in ("cpu_offload_param", "pin_memory", "assumed", "eps=1e-08"))
    config["zero_optimization"] = {"stage": 3, "cpu_offload": True, "cpu_offload_param": True}
    config["zero_optimization"]["zenflow"] = zenflow
    tiers, kinds, options, _ = ranks(2, placed, config, {})[0]
    assert "cpu" in tiers
    assert (kinds[0], options["select_interval"], options["cold_lr"]) == ("ZenFlow", 6, "mean")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            '{"zero_optimization": {"zero_quantized_weights": true}}',
            "zero_quantized_weights changes",
        ),
        ('{"tensor_parallel": {"autotp_size": 2}}', "tensor_parallel changes the result"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both enabled"),
        ('{"fp16": {"enabled": true, "fp16_master_weights_and_grads": true}}', "grads changes"),
        ('{"fp16": {"enabled": true, "initial_scale_power": 9999}}', "power must be from 0 to 64"),
        ('{"fp16": {"enabled": true, "loss_scale_windw": 9}}', "did you mean loss_scale_window"),
        ('{"optimizer": {"type": "Lion", "params": {"eps": 1}}}', "eps is not a key"),
        ('{"optimizer": {"type": "Muon", "params": {"per_head_muon": true}}}', "changes the"),
        ('{"optimizer": {"type": "Muon", "params": {"lr": "auto", "adam_lr": 1}}}', "be equal"),
        ('{"optimizer": {"type": "Lamb"}}', "optimizer.type is 'Lamb'"),
        (
            '{"optimizer": {"type": "Adam", "params": {"adam_w_mode": false, "weight_decay": 1}}}',
            "L2",
        ),
        ('{"scheduler": {"type": "OneCycle"}}', "scheduler.type is 'OneCycle'"),
        ('{"gradient_clip": 1}', "did you mean gradient_clipping"),
        ('{"optimiser": {"type": "Adam"}}', "did you mean optimizer"),
        ('{"optimizer": {"params": {"momentum": 0.9}}}', "momentum is not a key.*may change"),
        ('{"optimizer": {"params": {"max_grad_norm": 1.0}}}', "max_grad_norm changes the result"),
        ('{"gradient_allreduce_op": "sum"}', "gradient_allreduce_op is 'sum'"),
        ('{"bfloat16": {"bf16_optimizer_states": true}}', "bf16_optimizer_states changes"),
        ('{"zero_optimization": {"stage": "two"}}', "stage must be a whole number"),
        (
            '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "nvme"}}}',
            "nvme_path",
        ),
        ('{"bf16": {},\n"bf16": {}}', '"bf16" is there twice'),
        ('{\n"bf16": {},}', "line 2: malformed JSON"),
    ],
)
def test_what_we_lack_is_refused_by_key(tmp_path, content, cause):
    (tmp_path / "ds.json").write_text(content, encoding="utf-8-sig")
    with pytest.raises(ValueError, match=f"ds.json.*{cause}"):
        read_config(tmp_path / "ds.json")


def test_a_key_that_cannot_change_the_result_is_only_listed():
    config = {
        "cuda_visible_devices": 0,
        "comms_config": {"verbose": False},
        "sequence_parallel_size": 1,
        "bf16": {"enabled": True, "loss_scale": 0},
        "scheduler": {"type": "WarmupLR", "params": {"total_num_steps": 9, "decay": "auto"}},
    }
    expected = [*list(config)[:3], "bf16.loss_scale"]
    expected += ["scheduler.params.total_num_steps", "scheduler.params.decay"]
    assert read_config(config).ignored == expected


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"fp16": {"enabled": "auto"}}, None),
        ({"bf16": "auto"}, None),
        ({"fp16": {"enabled": False}, "bfloat16": {"enabled": "auto"}}, None),
        ({"bf16": {"enabled": "auto"}, "data_types": {"grad_accum_dtype": "fp32"}}, None),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": True}}, "bfloat16"),
        ({"fp16": {"enabled": "auto"}, "bf16": {"enabled": False}}, "float32"),
        ({}, "float32"),
    ],
)
def test_auto_leaves_the_dtype_open(config, dtype):
    assert read_config(config).dtype == dtype


def test_auto_asks_for_no_optimizer_schedule_or_place():
    scheduler = {"type": "auto", "params": {"warmup_num_steps": 5}}
    zero = {"stage": "auto", "zenflow": "auto", "offload_optimizer": {"device": "cpu"}}
    config = read_config({"optimizer": "auto", "scheduler": scheduler, "zero_optimization": zero})
    assert (config.has_optimizer, config.curve, config.zenflow) == (False, None, None)
    assert (config.auto_places, config.stage, config.tier) == ({"stage"}, 0, "cpu")
    assert read_config({"zero_optimization": "auto"}).auto_places == {"stage", "tier", "params"}


def test_an_open_dtype_is_checked_against_the_models():
    config = {"bf16": {"enabled": "auto"}, "data_types": {"grad_accum_dtype": "fp32"}}
    with pytest.raises(ValueError, match="fp32 changes the result with bfloat16 weights"):
        sw.from_deepspeed_config(runs.toy().bfloat16(), config)


def test_batch_sizes_must_multiply():
    config = read_config({"train_batch_size": 24, "gradient_accumulation_steps": 3})
    assert config.batch_sizes(ranks=2) == (4, 3)
    with pytest.raises(ValueError, match="train_batch_size 24 is not"):
        config.batch_sizes(ranks=5)


@pytest.mark.filterwarnings("ignore:DeepSpeed config")
def test_lion_follows_its_paper_with_deepspeeds_default_betas():
    lion = {"type": "lion", "params": {"lr": 0.01, "weight_decay": 0.5}}
    model, optimizer, _ = sw.from_deepspeed_config(
        torch.nn.Linear(8, 8, bias=False), {"optimizer": lion, "gradient_clipping": 0}
    )
    (weight,) = model.parameters()
    expected, average = weight.detach().clone(), torch.zeros(8, 8)
    for grad in torch.randn(9, 8, 8, generator=torch.Generator().manual_seed(0)):
        weight.grad = grad
        optimizer.step()
        expected -= 0.01 * ((0.9 * average + 0.1 * grad).sign() + 0.5 * expected)
        average = 0.999 * average + 0.001 * grad
    torch.testing.assert_close(weight, expected)
    torch.testing.assert_close(optimizer.state_dict()["state"][0]["exp_avg"], average)
