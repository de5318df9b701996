"""Loss scaling from a DeepSpeed config, against real DeepSpeed."""

from itertools import pairwise

import pytest
import torch

import shardwise as sw
from shardwise.integrations.deepspeed_config import read_config
from support import deepspeed_runs as runs

FP16 = {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2, "min_loss_scale": 0.5}
OVERFLOWS = [step == "x" for step in "...x.xx.....x.x.x..xxx....."]


def deepspeeds_scales(fp16):
    runs.import_deepspeed().init_distributed("gloo")
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    scaler = DynamicLossScaler(2**8, 2, 0.5, fp16["hysteresis"], fp16["consecutive_hysteresis"])
    scales = []
    for follows_overflow, overflows in pairwise([True, *OVERFLOWS]):
        if follows_overflow and not overflows:
            scaler.update_scale(False)  # It does not count the first step without an overflow.
        scaler.update_scale(overflows)
        scales.append(scaler.loss_scale)
    return scales


def our_scales(fp16, overflows=OVERFLOWS):
    config = {"fp16": fp16, "gradient_clipping": 1.0}
    with pytest.warns(UserWarning, match="^DeepSpeed config: assumed"):
        model, optimizer, _ = sw.from_deepspeed_config(runs.toy(), config)
    assert {param.dtype for param in model.parameters()} == {torch.float16}
    scales = []
    for step, overflow in enumerate(overflows):
        optimizer.scale_loss(model(runs.batch(step)) * (1e9 if overflow else 1e-2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scales.append(optimizer.loss_scale)
    return scales


@pytest.mark.parametrize(("hysteresis", "consecutive"), [(1, False), (2, False), (2, True)])
def test_the_scales_are_deepspeeds(deepspeed, ranks, hysteresis, consecutive):
    fp16 = FP16 | {"hysteresis": hysteresis, "consecutive_hysteresis": consecutive}
    assert ranks(1, our_scales, fp16)[0] == deepspeed(1, deepspeeds_scales, fp16)


def endless_overflows():
    with pytest.raises(RuntimeError, match="least loss scale, 128"):
        our_scales({"enabled": True, "loss_scale": 128}, [True] * 16)


def test_a_fixed_scale_skips_steps_but_not_without_end(ranks):
    assert set(ranks(1, our_scales, {"enabled": True, "loss_scale": 128})[0]) == {128}
    ranks(1, endless_overflows)


def test_auto_has_deepspeeds_defaults():
    expected = sw.LossScaling(growth_interval=1000, hysteresis=2)
    assert read_config({"fp16": "auto"}).loss_scaling == expected
    config = read_config({"fp16": {"enabled": True}, "bf16": {"enabled": "auto"}})
    assert (config.dtype, config.loss_scaling) == ("float16", expected)
    config = read_config({"fp16": {"enabled": False, "hysteresis": 3}})
    assert (config.loss_scaling, config.ignored) == (None, ["fp16.hysteresis"])
