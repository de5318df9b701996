"""Make a transformers causal model compute its loss in tiles, never holding its whole logits."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.optim.replay import is_training
from shardwise.parallel.structure import unwrap
from shardwise.streaming.loss.forward import run_for_log_probs, run_for_loss
from shardwise.streaming.loss.head import shadowing
from shardwise.streaming.override import ForwardOverride

_ATTRIBUTE = "_shardwise_tiled_loss"


def tile_loss(model: nn.Module) -> None:
    """Make a transformers causal model compute its loss in tiles. Other models are left alone.

    Called with `labels` in training mode, the model then returns its own loss, and None for
    `logits`. If tiles cannot give that loss, it computes the whole logits, and warns once.

    Called with `return_log_probs=True`, in any mode, it returns only a `LogProbsOutput`, for
    `shift_labels` or else for `labels` shifted by one.

    Args:
        model: The model, which may be inside PEFT, DDP or `torch.compile`, and may be sharded.
    """
    _install(model, is_on=True)


def untile_loss(model: nn.Module) -> None:
    """Make a causal model return logits with its loss, and still take `return_log_probs`."""
    _install(model, is_on=False)


@contextmanager
def needing_no_logits(model: nn.Module) -> Iterator[None]:
    """Make a model that has the tiled loss use it in here even in evaluation mode."""
    forward = _loss_forward_of(model)
    with shadowing(forward, {"needs_no_logits": True}) if forward else nullcontext():
        yield


def has_tiled_loss(model: nn.Module) -> bool:
    """Whether the model returns no logits with its loss in training."""
    forward = _loss_forward_of(model)
    return forward is not None and forward.is_on


def causal_model_in(model: nn.Module) -> Any:
    """Return the transformers causal model that `model` is or wraps, or else None."""
    inner: Any = unwrap(model)
    if hasattr(type(inner), "get_base_model"):  # PEFT
        inner = inner.get_base_model()
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(inner, modeling.PreTrainedModel):
        return None
    return inner if inner.can_generate() and not inner.config.is_encoder_decoder else None


def _install(model: nn.Module, *, is_on: bool) -> None:
    if (causal := causal_model_in(model)) is not None:
        (_loss_forward_of(causal) or _LossForward(causal)).is_on = is_on


def _loss_forward_of(model: nn.Module) -> "_LossForward | None":
    return getattr(causal_model_in(model), _ATTRIBUTE, None)


class _LossForward(ForwardOverride):
    """A causal model's `forward`. Hooks would not do, since PEFT calls `forward` directly."""

    is_on = True
    needs_no_logits = False
    _has_warned = False

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        vars(model)[_ATTRIBUTE] = self  # TRL and Accelerate put their own `forward` in front.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        # Dynamo cannot trace `__wrapped__`, which binds a method.
        forward = self._replaced or partial(type(model).forward, model)
        if kwargs.pop("return_log_probs", False):
            return run_for_log_probs(model, forward, self._warn, args, kwargs)
        labels = kwargs.get("labels")
        if labels is None and len(args) > 1:
            names = list(inspect.signature(type(model).forward).parameters)[1:]
            labels = dict(zip(names, args, strict=False)).get("labels")
        if labels is None or not (self.is_on and (self.needs_no_logits or is_training(model))):
            return forward(*args, **kwargs)
        return run_for_loss(model, forward, self._warn, labels, args, kwargs)

    @property
    def __func__(self) -> "_UnboundForward":
        """Accelerate wraps this and binds it again, so that a deep copy runs on its own weights."""
        return _UnboundForward(inspect.signature(type(self.module).forward))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{type(self.module).__name__} computes its whole logits, which takes more memory "
                f"than the tiled loss, because {cause}",
                RuntimeWarning,
                stacklevel=2,
            )


class _UnboundForward:
    """Calls the `_LossForward` of whichever model it is given."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.__signature__ = signature  # Trainer and `generate` read the model's inputs from it.

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(model, _ATTRIBUTE)(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        """Make Accelerate's unwrapping restore the `_LossForward`, which can be pickled."""
        return isinstance(other, _LossForward | _UnboundForward)

    def __hash__(self) -> int:
        return hash(_UnboundForward)
