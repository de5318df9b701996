"""Make a transformers causal model compute its loss in tiles, never holding its whole logits."""

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwise.optim.replay import is_training
from shardwise.parallel.structure import unwrap
from shardwise.streaming.loss.forward import run_for_log_probs, run_for_loss

_STATE = "_shardwise_tiled_loss"


def tile_loss(model: nn.Module) -> None:
    """Make a transformers causal model compute its loss in tiles. Other models are left alone.

    Called with `labels` in training mode, the model then returns its own loss, and None for
    `logits`. If tiles cannot give that loss, it computes the whole logits, and warns once.

    Called with `return_log_probs=True`, in any mode, it returns only a `LogProbsOutput`, for
    `shift_labels` or else for `labels` shifted by one.

    Args:
        model: The model, which may be inside PEFT, DDP or `torch.compile`, and may be sharded.
    """
    causal = causal_model_in(model)
    if causal is None:
        return
    if _STATE not in vars(causal):
        vars(causal)[_STATE] = _State(vars(causal).get("forward"))
        # PEFT calls `forward` directly, so hooks would not do.
        causal.forward = _Method(_TiledForward(type(causal).forward), causal)
    getattr(causal, _STATE).tiles_own_loss = True


def untile_loss(model: nn.Module) -> None:
    """Make a model that has been through `tile_loss` return logits with its loss again."""
    if state := getattr(causal_model_in(model), _STATE, None):
        state.tiles_own_loss = False


@contextmanager
def needing_no_logits(model: nn.Module) -> Iterator[None]:
    """Make a model that has the tiled loss use it in here even in evaluation mode."""
    state = getattr(causal_model_in(model), _STATE, None) or _State(None)
    state.needs_no_logits = True
    try:
        yield
    finally:
        state.needs_no_logits = False


def has_tiled_loss(model: nn.Module) -> bool:
    """Whether the model returns no logits with its loss in training."""
    state = getattr(causal_model_in(model), _STATE, None)
    return state is not None and bool(state.tiles_own_loss)


def causal_model_in(model: nn.Module) -> Any:
    """Return the transformers causal model that `model` is or wraps, or else None."""
    inner: Any = unwrap(model)
    if hasattr(type(inner), "get_base_model"):  # PEFT
        inner = inner.get_base_model()
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(inner, modeling.PreTrainedModel):
        return None
    return inner if inner.can_generate() and not inner.config.is_encoder_decoder else None


@dataclass
class _State:
    """Is kept on the model, because a deep copy of a method shares the method's function."""

    earlier_forward: Callable[..., Any] | None  # that the instance had, in front of its class's
    tiles_own_loss: bool = True
    needs_no_logits: bool = False
    has_warned: bool = False


class _Method:
    """A bound method that survives pickling, which looks a real one up again by its name.

    Accelerate wraps its `__func__`, and binds that again.
    """

    def __init__(self, function: "_TiledForward", model: nn.Module) -> None:
        self.__func__ = function
        self._model = weakref.ref(model)  # so that `del model` frees the weights at once

    @property
    def __self__(self) -> nn.Module:
        if (model := self._model()) is None:
            raise ReferenceError("the model of this forward has been deleted")
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(partial(self.__func__, self.__self__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__func__, self.__self__)


@dataclass(frozen=True)
class _TiledForward:
    original: Callable[..., Any]

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainer and `generate` read from this which inputs the model takes."""
        return inspect.signature(self.original)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        state: _State = getattr(model, _STATE)
        forward = state.earlier_forward or partial(self.original, model)
        if kwargs.pop("return_log_probs", False):
            return run_for_log_probs(model, forward, partial(_warn, model), args, kwargs)
        labels = kwargs.get("labels")
        if labels is None and len(args) > 1:
            names = list(self.__signature__.parameters)[1:]
            labels = dict(zip(names, args, strict=False)).get("labels")
        is_tiled = state.tiles_own_loss and (state.needs_no_logits or is_training(model))
        if labels is None or not is_tiled:
            return forward(*args, **kwargs)
        return run_for_loss(model, forward, partial(_warn, model), labels, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _warn(model: nn.Module, cause: str) -> None:
    state: _State = getattr(model, _STATE)
    if not state.has_warned:
        state.has_warned = True
        warnings.warn(
            f"{type(model).__name__} computes its whole logits, which takes more memory than the "
            f"tiled loss, because {cause}",
            RuntimeWarning,
            stacklevel=2,
        )
