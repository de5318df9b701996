"""Torch's optimizers, Lion, Muon and SAM's variants, by their names in flags and configs."""

import json

import pytest
import torch
from torch import nn

from shardwise.optim.registry import TORCH_OPTIMIZERS
from shardwise.plan.optimizers import build_named


@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_a_name_gives_torchs_class(name):
    model, plain = nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False)
    plain.load_state_dict(model.state_dict())
    kind = next(kind for key, kind in vars(torch.optim).items() if key.lower() == name != key)
    ours = build_named(name, "maximize=true", model, lr=0.1, weight_decay=0.0)
    theirs = kind(plain.parameters(), lr=0.1, maximize=True)
    for each, optimizer in [(model, ours), (plain, theirs)] * 3:
        each.weight.grad = each.weight.detach().cos()
        optimizer.step()
    torch.testing.assert_close(model.weight, plain.weight)


def test_torchs_adam_without_decay_is_our_adamw(finetune):
    flags = {"weight_decay": 0, "optimizer_args": "betas=(0.8,0.9),eps=1e-4"}
    actual, expected = (finetune(optimizer=name, **flags).weights for name in ("adam", "adamw"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


def test_sams_variants_are_sam_without_what_they_add(finetune):
    def trained(name, options):
        return finetune(optimizer=name, optimizer_args=f"rho=0.3,{options}", steps=2).weights

    sam = trained("sam", "adaptive=false")
    neutral = {"gsam": "alpha=0", "looksam": "k=1", "cflat": "lamb=0"}
    for name, options in (neutral | {"gam": "grad_beta_3=0,grad_gamma=0"}).items():
        torch.testing.assert_close(trained(name, options), sam, rtol=0, atol=0)


def test_a_deepspeed_config_names_lion(finetune, tmp_path):
    lion = {"type": "Lion", "params": {"lr": "auto", "betas": [0.5, 0.6], "weight_decay": 0}}
    (path := tmp_path / "ds.json").write_text(json.dumps({"optimizer": lion}))
    common = {"lr_schedule": "constant", "warmup_steps": 0}
    flags = {"optimizer": "lion", "optimizer_args": "betas=(0.5,0.6)", "weight_decay": 0}
    actual, expected = finetune(deepspeed=path, **common), finetune(**flags, **common)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"optimizer": "torch.optim.SGD"}, "--optimizer must be one of"),
        ({"optimizer": "sgd", "optimizer_args": "optimizer_class=os.system"}, "optimizer_class"),
        ({"optimizer": "sgd", "precision": "compact"}, "cannot take --precision compact"),
        ({"optimizer": "rprop"}, "pass --weight-decay 0"),
    ],
)
def test_what_cannot_run_is_named(finetune, flags, cause):
    run = finetune(**flags)
    assert run.status
    assert cause in run.stderr


def test_a_deepspeed_config_names_muon(finetune, tmp_path):
    params = {"muon_lr": 0.02, "adam_lr": 0.005, "momentum": 0.8}
    config = {"optimizer": {"type": "Muon", "params": params}}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    arguments = "momentum=0.8,adjust_lr_fn=None,adamw_lr_ratio=0.25"
    arguments += ",adamw_betas=(0.9,0.95),adamw_eps=1e-10"
    flags = {"optimizer": "muon", "optimizer_args": arguments, "weight_decay": 0, "lr": 0.02}
    common = {"lr_schedule": "constant", "warmup_steps": 0}
    actual = finetune(deepspeed=path, lr=None, **common).weights
    torch.testing.assert_close(actual, finetune(**flags, **common).weights)
