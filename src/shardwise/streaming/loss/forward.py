"""Run one forward of a transformers causal model with its head put off.

The model's own forward still runs, and so adds its own auxiliary losses. Its head returns a
placeholder (`logits.py`), whose cross-entropy runs in tiles (`tiles.py`).
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.streaming.loss.head import obstacle_in, shadowing
from shardwise.streaming.loss.logits import DeferredLogits, HeadCall
from shardwise.streaming.loss.targets import TargetFinder

_IGNORE_INDEX = -100
_Forward = Callable[..., Any]
_Warn = Callable[[str], None]  # is told why the whole logits are computed


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_for_loss(
    model: Any, forward: _Forward, warn: _Warn, labels: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run the model's forward for its own loss."""
    if obstacle := _obstacle_in_loss(model):
        warn(obstacle)
        return forward(*args, **kwargs)
    # Another library's forward may have more targets than it was given labels.
    is_known = getattr(type(model).forward, "__module__", "").startswith("transformers.")
    given = [labels, kwargs.get("shift_labels")] if is_known else []
    with _DeferredHead(model, warn, given, kwargs.get("ignore_index", _IGNORE_INDEX)) as head:
        return head.finish(forward(*args, **kwargs))


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def run_for_log_probs(
    model: Any, forward: _Forward, warn: _Warn, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run the model's forward without labels, and score them under its logits."""
    from shardwise.streaming.loss.output import LogProbsOutput

    labels, targets = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
    ignore_index = kwargs.pop("ignore_index", _IGNORE_INDEX)
    if targets is None:
        if labels is None:
            raise ValueError("return_log_probs=True needs the keyword labels or shift_labels")
        targets = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    if not args[1:] and "use_cache" in inspect.signature(type(model).forward).parameters:
        kwargs["use_cache"] = False  # The output has no place for a cache.
    with _DeferredHead(model, warn, [targets], ignore_index):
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
    of_routers = (getattr(output, name, None) for name in ("aux_loss", "router_logits"))
    return LogProbsOutput(-losses.view(targets.shape), *of_routers)


class _DeferredHead:
    """Takes the place of a model's head for one forward, and returns placeholders for logits."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, model: Any, warn: _Warn, labels: list[Any], ignore_index: int) -> None:
        self._model, self._warn, self._head = model, warn, model.get_output_embeddings()
        self._finder = TargetFinder([*filter(torch.is_tensor, labels)], ignore_index)
        self._stack = ExitStack()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> "_DeferredHead":
        if obstacle := obstacle_in(self._head):
            self._warn(obstacle)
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
        return HeadCall(self._head, hidden, self._finder, self._warn).logits()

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
                self._warn("its logits do not come from a call of its head")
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
