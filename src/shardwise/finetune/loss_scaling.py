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


def is_fixed(scaling: LossScaling) -> bool:
    """Return whether the scale can neither grow nor fall."""
    return scaling.growth_interval is None and scaling.init_scale == scaling.min_scale


def check_skipped_steps(config: RunConfig, optimizer: Optimizer) -> str | None:
    """Return a line about the steps that a fixed scale skipped, or raise if that is all of them."""
    scaling, scaler = choose_loss_scaling(config), optimizer.step_runner.loss_scaler
    if not (scaling and is_fixed(scaling) and scaler and scaler.state.overflowed_steps):
        return None
    skipped, steps = scaler.state.overflowed_steps, config.schedule.steps
    cause = f"overflowed at the fixed loss scale of {optimizer.loss_scale:g}"
    if skipped >= steps:
        raise RuntimeError(
            f"every step's float16 gradients {cause}, so nothing was learned and no model was "
            "written: set fp16.loss_scale to 0 in the DeepSpeed config, for a dynamic scale"
        )
    return f"{skipped} of {steps} steps, whose float16 gradients {cause}"
