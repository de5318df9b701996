"""A placeholder for a model's logits, which records what the model does to them.

Scales, soft caps, casts, reshapes and slices of tokens are recorded, and `cross_entropy` then runs
in tiles. Any other use computes the whole logits and replays the record, so a model's own code
always gets the values that it asked for.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, partialmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from shardwise.parallel.internals import is_in_custom_function
from shardwise.streaming.loss.head import log_probs_from, vocabulary_size
from shardwise.streaming.loss.targets import TargetFinder
from shardwise.streaming.loss.tiles import LogitsTransform, product_dtype
from shardwise.streaming.nested import map_leaves


@dataclass(eq=False)
class HeadCall:
    """A call of a model's head that has been put off.

    Args:
        on_whole_logits: Is told the cause when the whole logits have to be computed.
    """

    head: nn.Module
    hidden: Tensor
    finder: TargetFinder
    on_whole_logits: Callable[[str], None]
    #: Whether a loss has been computed in tiles, and whether the whole logits have been computed.
    is_scored: bool = False
    is_whole: bool = False
    placeholders: list["weakref.ref[DeferredLogits]"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.dtype, self.has_grad = product_dtype(self.hidden), torch.is_grad_enabled()

    def logits(self) -> "DeferredLogits":
        tokens = self.hidden.shape[:-1]
        rows = torch.arange(tokens.numel(), device=self.hidden.device).view(tokens)
        return DeferredLogits(self, _Record(rows, self.dtype, LogitsTransform()), self._run)

    def compute_whole(self, cause: str) -> None:
        """Give every placeholder its values now, since the next operation may work in place."""
        if self.has_grad and is_in_custom_function():
            raise ValueError(
                "this model passes its logits to a custom autograd function, which needs them "
                "whole: pass tiled_loss=False"
            )
        if not self.is_whole:
            self.on_whole_logits(cause)
            self.is_whole = True
            with torch.set_grad_enabled(self.has_grad):
                for logits in [each() for each in self.placeholders]:
                    if logits is not None:
                        logits.replay()

    def _run(self) -> Tensor:
        is_cast = self.dtype != self.hidden.dtype
        with torch.autocast(self.hidden.device.type, self.dtype if is_cast else None, is_cast):
            logits: Tensor = self.head(self.hidden)
        return logits


@dataclass(frozen=True)
class _Record:
    rows: Tensor  # for each token of the logits, its index among the hidden states
    dtype: torch.dtype
    transform: LogitsTransform


class DeferredLogits:
    """Stands for logits that are not computed yet.

    It is no `Tensor`, so code that bypasses `__torch_function__` fails and cannot misread it.
    """

    def __init__(self, call: HeadCall, record: _Record, compute: Callable[[], Tensor]) -> None:
        self.call, self._record, self._compute = call, record, compute
        self.shape = torch.Size((*record.rows.shape, vocabulary_size(call.head)))
        self.dtype, self.device, self.ndim = record.dtype, record.rows.device, len(self.shape)
        call.placeholders.append(weakref.ref(self))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def whole(self, cause: str) -> Tensor:
        """Return the logits as a tensor. `cause` completes "it computes whole logits because"."""
        self.call.compute_whole(cause)
        return self._compute()

    def replay(self) -> None:
        """Compute the values once, and let go of the placeholders that they came from."""
        values = self._compute()
        self._compute = lambda: values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if callable(getattr(Tensor, name)):
            return partial(self._method, name)
        return getattr(self.whole(f"it reads .{name} of its logits"), name)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], cls) and not first.call.is_whole:
            if function in (torch.tanh, torch.mul, torch.div):
                return first._method(function.__name__, *args[1:], **kwargs)
            if function is cross_entropy and first._can_score(*args[1:], **kwargs):
                return first._cross_entropy(args[1], kwargs["ignore_index"], kwargs["reduction"])
        return _on_whole(function, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        method, record = getattr(Tensor, name), None
        if not self.call.is_whole and torch.is_grad_enabled() == self.call.has_grad:
            plain_name = name.strip("_") if name.startswith("__") else name
            record = None if kwargs else self._recorded(plain_name, args)
        if record is None:
            return _on_whole(method, (self, *args), kwargs, name)
        return DeferredLogits(self.call, record, lambda: method(self._compute(), *args))

    def _recorded(self, name: str, args: tuple[Any, ...]) -> _Record | None:
        """Return the record after a tensor method, or None if tiles cannot follow that method."""
        record, vocabulary = self._record, self.shape[-1]
        rows, transform = record.rows, record.transform
        match name, args:
            case "contiguous", ():
                return record
            case "mul" | "rmul", (int() | float() as factor,):
                return replace(record, transform=transform.then("mul", factor))
            case "div" | "truediv", (int() | float() as divisor,) if divisor:
                return replace(record, transform=transform.then("div", divisor))
            case "tanh", ():
                return replace(record, transform=transform.then("tanh"))
            case "float", ():
                return self._recorded("to", (torch.float32,))
            case "to", (torch.dtype() as dtype,) if dtype.is_floating_point:
                is_same = dtype == record.dtype
                return record if is_same else _Record(rows, dtype, transform.then("to", dtype))
            case "to", (torch.device() as device,) if device == self.device:
                return record
            case "view" | "reshape", ([*shape],):
                return self._recorded(name, tuple(shape))
            case "view" | "reshape", (*tokens, int() as last) if last == vocabulary:
                return replace(record, rows=rows.reshape(tokens))
            case "flatten", (int() as start, int() as end) if end % self.ndim < rows.ndim:
                return replace(record, rows=rows.flatten(start % self.ndim, end % self.ndim))
            case "getitem", (tuple() as index,) if all(
                each is ... or isinstance(each, slice) for each in index
            ):
                part = rows[..., None].expand(self.shape)[index]
                return replace(record, rows=part[..., 0]) if part.shape[-1] == vocabulary else None
        return None

    def _can_score(self, target: Any, *, ignore_index: int, reduction: str, **others: Any) -> bool:
        """Whether these arguments of `cross_entropy` ask for plain log-probabilities."""
        return (
            all(
                value is None or (isinstance(value, float) and not value)
                for value in others.values()
            )
            and reduction in ("none", "sum", "mean")
            and self.ndim == 2
            and (target.dtype, target.shape) == (torch.int64, self.shape[:1])
            and torch.is_grad_enabled() == self.call.has_grad
        )

    def _cross_entropy(self, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
        call, record, has_target = self.call, self._record, targets != ignore_index
        chosen = call.finder.find(has_target, ignore_index)
        rows, own = record.rows[chosen], torch.where(has_target, targets, 0)[chosen]
        log_probs = log_probs_from(call.head, call.hidden, rows, own, record.transform, call.dtype)
        call.is_scored = True
        # A target that the early count has missed must spoil the loss, and not drop out of it.
        losses = log_probs.new_full(targets.shape, torch.nan).scatter(0, chosen, -log_probs)
        losses = torch.where(has_target, losses, 0)
        if reduction == "none":
            return losses
        return losses.sum() if reduction == "sum" else losses.sum() / has_target.sum()


def _on_whole(function: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    """Call `function` with whole logits in the place of each placeholder among its arguments."""
    cause = f"it applies {name or getattr(function, '__name__', function)} to its logits"
    args, kwargs = map_leaves(
        lambda each: each.whole(cause) if isinstance(each, DeferredLogits) else each, (args, kwargs)
    )
    return function(*args, **kwargs)


# Python looks operators up on the class, where `__getattr__` is not asked.
for _name in (
    *("getitem", "setitem", "iter", "bool", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"),
    *(form + name for name in ("add", "sub", "mul", "truediv", "pow") for form in ("", "r", "i")),
    *("matmul", "rmatmul"),
):
    setattr(DeferredLogits, f"__{_name}__", partialmethod(DeferredLogits._method, f"__{_name}__"))
