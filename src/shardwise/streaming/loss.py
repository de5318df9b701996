"""Make a transformers causal model compute its loss in tiles, never holding its whole logits.

The model's own forward still runs, and so adds its own auxiliary losses. Only its head is put off:
that returns a placeholder (`loss_logits.py`), whose cross-entropy runs in tiles (`loss_tiles.py`).
"""

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.optim.replay import is_training
from shardwise.parallel.structure import unwrap
from shardwise.streaming.loss_head import obstacle_in, shadowing
from shardwise.streaming.loss_logits import DeferredLogits, HeadCall
from shardwise.streaming.loss_targets import TargetFinder

_STATE = "_shardwise_tiled_loss"
_IGNORE_INDEX = -100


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
            return _log_probs(model, forward, args, kwargs)
        labels = kwargs.get("labels")
        if labels is None and len(args) > 1:
            names = list(self.__signature__.parameters)[1:]
            labels = dict(zip(names, args, strict=False)).get("labels")
        is_tiled = state.tiles_own_loss and (state.needs_no_logits or is_training(model))
        if labels is None or not is_tiled:
            return forward(*args, **kwargs)
        return _loss(model, forward, labels, args, kwargs)


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _loss(model: Any, forward: Any, labels: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the model's forward for its own loss."""
    if obstacle := _obstacle_in_loss(model):
        _warn(model, obstacle)
        return forward(*args, **kwargs)
    # Another library's forward may have more targets than it was given labels.
    is_known = getattr(type(model).forward, "__module__", "").startswith("transformers.")
    given = [labels, kwargs.get("shift_labels")] if is_known else []
    with _DeferredHead(model, given, kwargs.get("ignore_index", _IGNORE_INDEX)) as head:
        return head.finish(forward(*args, **kwargs))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _log_probs(model: Any, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the model's forward without labels, and score them under its logits."""
    from shardwise.streaming.loss_output import LogProbsOutput

    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    ignore_index = kwargs.pop("ignore_index", _IGNORE_INDEX)
    if targets is None:
        if labels is None:
            raise ValueError("return_log_probs=True needs the keyword labels or shift_labels")
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if not args[1:] and "use_cache" in inspect.signature(type(model).forward).parameters:
        kwargs["use_cache"] = False  # The output has no place for a cache.
    with _DeferredHead(model, [targets], ignore_index):
        output = forward(*args, **kwargs | {"return_dict": True})
    logits = output.logits
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"the labels have shape {tuple(targets.shape)}, but the model predicts tokens of "
            f"shape {tuple(logits.shape[:-1])}"
        )
    losses = nn.functional.cross_entropy(
        logits.float().flatten(0, -2),
        targets.flatten().to(logits.device),
        ignore_index=ignore_index,
        reduction="none",
    )
    return LogProbsOutput(-losses.view(targets.shape), getattr(output, "aux_loss", None))


class _DeferredHead:
    """Takes the place of a model's head for one forward, and returns placeholders for logits."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, model: Any, labels: list[Any], ignore_index: int) -> None:
        self._model, self._head = model, model.get_output_embeddings()
        self._finder = TargetFinder([*filter(torch.is_tensor, labels)], ignore_index)
        self._stack = ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> "_DeferredHead":
        if obstacle := obstacle_in(self._head):
            _warn(self._model, obstacle)
            return self
        for parent in self._model.modules():
            if names := [name for name, child in parent.named_children() if child is self._head]:
                self._stack.enter_context(shadowing(parent, dict.fromkeys(names, self)))
                break
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return HeadCall(self._head, hidden, self._finder, partial(_warn, self._model)).logits()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def finish(self, output: Any) -> Any:
        """Replace the placeholders in the model's output: with None if they gave the loss."""

        def settled(value: Any) -> Any:
            if not isinstance(value, DeferredLogits):
                return value
            if value.call.is_scored and not value.call.is_whole:
                return None
            return value.whole("its loss is not the cross-entropy of its logits")

        if isinstance(output, Mapping):
            if torch.is_tensor(output.get("logits")):
                _warn(self._model, "its logits do not come from a call of its head")
            if any(isinstance(value, DeferredLogits) for value in output.values()):
                return type(output)(**{key: settled(value) for key, value in output.items()})
        return tuple(map(settled, output)) if type(output) is tuple else settled(output)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _obstacle_in_loss(model: Any) -> str | None:
    """Say why the model's loss must be given real logits, or return None."""
    if not getattr(model.loss_function, "__module__", "").startswith("transformers."):
        return "its loss_function has been replaced"
    if not getattr(nn.functional.cross_entropy, "__module__", "").startswith("torch."):
        return "torch's cross_entropy has been replaced"
    return None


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
