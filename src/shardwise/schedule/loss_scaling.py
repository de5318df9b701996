"""Dynamic loss scaling for fp16 gradients: its settings, and its state. It loads without torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

# Gradients of zero never overflow, and the kernels multiply by the scale's reciprocal in fp32.
_MAX_SCALE = 2.0**64


@dataclass(frozen=True, kw_only=True)
class LossScaling:
    """How an optimizer scales the loss, so that small fp16 gradients do not round to zero.

    A step whose gradients overflow is skipped, and the scale is halved. The defaults give the
    scales of `torch.amp.GradScaler`.

    Args:
        init_scale: The first step's scale.
        growth_interval: The scale doubles after this many steps in a row without an overflow.
            With None it never grows.
        min_scale: The least scale. An overflow that would halve it raises an error.
        hysteresis: The scale is first halved at this many overflows since it last grew, and then
            at each further one.
        consecutive_hysteresis: Start that count again after every step without an overflow.

    Example:
        >>> optimizer = sw.AdamW(model.half().parameters(), loss_scaling=sw.LossScaling())
        >>> optimizer.scale_loss(model(batch.half()).float().mean()).backward()
        >>> optimizer.step()
    """

    init_scale: float = 2.0**16
    growth_interval: int | None = 2000
    min_scale: float = 1.0
    hysteresis: int = 1
    consecutive_hysteresis: bool = False

    def __post_init__(self) -> None:
        for name in ("init_scale", "min_scale"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and 1 / _MAX_SCALE <= float(value) <= _MAX_SCALE):
                raise ValueError(f"{name} must be a number from 2**-64 to 2**64, not {value!r}")
        if self.init_scale < self.min_scale:
            raise ValueError(f"init_scale {self.init_scale} is below min_scale {self.min_scale}")
        for name in ("hysteresis", *([] if self.growth_interval is None else ["growth_interval"])):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


class ScalerState(NamedTuple):
    """Each field is a key of every parameter group, so that any checkpoint format holds it."""

    loss_scale: float
    steps_since_overflow: int = 0
    recent_overflows: int = 0  # those that count towards the hysteresis
    overflowed_steps: int = 0  # of the whole run


class LossScaler:
    """Moves the scale after each step. Ranks agree on it, because they all see the same norm."""

    def __init__(
        self, scaling: LossScaling, groups: Callable[[], Sequence[dict[str, Any]]]
    ) -> None:
        self._scaling, self._groups = scaling, groups
        self.has_scaled_loss = False  # since the last step
        self._store(self.state)

    @property
    def state(self) -> ScalerState:
        scaling, group = self._scaling, self._groups()[0]
        first = ScalerState(float(scaling.init_scale))
        state = first._replace(**{key: group[key] for key in first._fields if key in group})
        # A checkpoint may come from a run with other bounds.
        most = scaling.init_scale if scaling.growth_interval is None else math.inf
        return state._replace(loss_scale=float(min(max(state.loss_scale, scaling.min_scale), most)))

    def require_scaled_loss(self) -> None:
        if not self.has_scaled_loss:
            raise RuntimeError(
                "this optimizer has loss_scaling, but the loss was not scaled: call "
                "optimizer.scale_loss(loss).backward() in place of loss.backward()"
            )

    def record_step(self) -> None:
        scaling, state = self._scaling, self.state
        scale, steps = state.loss_scale, state.steps_since_overflow + 1
        grows = scaling.growth_interval is not None and steps % scaling.growth_interval == 0
        recent = 0 if grows or scaling.consecutive_hysteresis else state.recent_overflows
        scale = min(2 * scale, _MAX_SCALE) if grows else scale
        self._store(ScalerState(scale, steps, recent, state.overflowed_steps))

    def record_overflow(self) -> None:
        scaling, state = self._scaling, self.state
        scale, recent = state.loss_scale, state.recent_overflows + 1
        if recent >= scaling.hysteresis:
            if scale <= scaling.min_scale:
                raise RuntimeError(
                    f"the gradients overflow even at the least loss scale, {scale:g}: lower the "
                    "learning rate or that scale, or train in bfloat16 or float32"
                )
            scale = float(max(scale / 2, scaling.min_scale))
        self._store(ScalerState(scale, 0, recent, state.overflowed_steps + 1))

    def _store(self, state: ScalerState) -> None:
        self.has_scaled_loss = False
        for group in self._groups():
            group.update(state._asdict())
