"""Each optimizer's checkpoint, as it was released, loads and makes the same next step.

That also pins the random numbers, which a resumed run must go on with. Never write these again.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import shardwise as sw
from support.training import relative_error

FIXTURES = Path(__file__).parent / "fixtures" / "v1-optimizers"
OPTIMIZERS = {
    "zenflow": partial(sw.ZenFlow, topk_ratio=0.25, update_interval=3),
    "apollo": partial(sw.Apollo, rank=2),
    "galore": partial(sw.GaLore, rank=2),
    "zeroflow": partial(sw.ZeroFlow, method="zo_adam_sign", gradient_sparsity=0.25),
}


def build(name):
    model = nn.Linear(12, 4, bias=False)
    return model, OPTIMIZERS[name](model.parameters(), lr=0.1, model=model)


def step(model, optimizer, index):
    def closure():
        loss = model(torch.arange(36.0).add(index).square().sin().view(3, 12)).square().mean()
        if loss.requires_grad:
            loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.zero_grad()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_format_version_1_resumes(name):
    model, optimizer = build(name)
    sw.load(FIXTURES / name, model, optimizer)
    step(model, optimizer, 2)
    assert relative_error(model.weight, load_file(FIXTURES / "next.safetensors")[name]) < 1e-5
