"""Loss scaling in a float16 run: which kind it gets, and what it says about skipped steps."""

from shardwise.finetune.config import RunConfig
from shardwise.optim.base import Optimizer
from shardwise.plan.request import Dtype
from shardwise.schedule.loss_scaling import LossScaling


def choose_loss_scaling(config: RunConfig) -> LossScaling | None:
    """Return the DeepSpeed config's loss scaling or the default one, if gradients are float16."""
    options = config.options
    if config.dtype is not Dtype.FLOAT16 or not options.algorithm.traits.uses_gradients:
        return None
    return (options.deepspeed_config and options.deepspeed_config.loss_scaling) or LossScaling()


def check_overflows(optimizer: Optimizer, steps: int) -> str | None:
    """Return a line about the skipped ones of a run's `steps`, or raise if that is all of them."""
    scaler = optimizer.step_runner.loss_scaler
    if scaler is None or not (skipped := scaler.state.overflowed_steps):
        return None
    if skipped >= steps:
        raise RuntimeError(
            f"the float16 gradients overflowed at every step, down to a loss scale of "
            f"{optimizer.loss_scale:g}, so nothing was learned and no model was written: pass more "
            "--steps, or --dtype float32"
        )
    return (
        f"{skipped} of {steps} steps, whose float16 gradients overflowed; the loss scale is now "
        f"{optimizer.loss_scale:g}"
    )
