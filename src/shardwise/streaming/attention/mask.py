"""A causal attention mask that holds only the boundaries of its segments."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.parallel.internals import tensor_without_data, write_count
from shardwise.streaming.attention.segments import Row

_aten = torch.ops.aten
_ALIASES = (_aten.alias.default, _aten.detach.default)
_SLICES = (_aten.slice.Tensor, _aten.split.Tensor, _aten.split_with_sizes.default)


class SegmentMask(Tensor):
    """A boolean mask of shape `[rows, 1, length, length]` that takes no memory.

    Its rows can be sliced into micro-batches. Any other operator builds the dense mask, so a model
    that reads or edits its mask computes what it always did.
    """

    rows: Sequence[Row]
    window: int | None  # how many keys a query sees at most, with its own
    _dense: Tensor | None
    _view_of: "tuple[SegmentMask, slice] | None"  # the mask that this is rows of, and which

    @staticmethod
    def __new__(
        cls: Any, rows: Sequence[Row], window: int | None, device: torch.device
    ) -> "SegmentMask":
        length = sum(segment.length for segment in rows[0])
        mask: SegmentMask = tensor_without_data(
            cls, (len(rows), 1, length, length), torch.bool, device
        )
        mask.rows, mask.window, mask._dense, mask._view_of = rows, window, None, None
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SegmentMask({self.rows}, window={self.window}, device={self.device})"

    def stands_in_for(self, query: Tensor, key: Tensor) -> bool:
        """Return whether the segments describe these queries and keys, and are unedited."""
        return not self._is_edited() and self.shape == (len(query), 1, query.shape[2], key.shape[2])

    def _is_edited(self) -> bool:
        if self._view_of is not None:
            return self._view_of[0]._is_edited()
        # Autograd counts the edits of a tensor and its views together, except in inference mode.
        return self._dense is not None and (self.is_inference() or write_count(self) > 0)

    def materialize(self) -> Tensor:
        """Return the dense mask, which is built at the first call."""
        if self._view_of is not None:
            base, rows = self._view_of
            return base.materialize()[rows]
        if self._dense is None:
            warnings.warn(
                "this model reads its attention mask or adds to its scores, so the mask is built, "
                "in memory that grows with the square of the sequence length",
                RuntimeWarning,
                stacklevel=2,
            )
            dense = torch.zeros(self.shape, dtype=torch.bool, device=self.device)
            for own, row in zip(dense[:, 0], self.rows, strict=True):
                start = 0
                for segment in row:
                    first, stop = start + segment.left_padding, start + segment.length
                    own[start:stop, first : first + segment.tokens] = True
                    start = stop
            self._dense = dense.tril_().triu_(1 - (self.window or self.shape[-1]))
        return self._dense

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, mask = kwargs or {}, args[0]
        if isinstance(mask, SegmentMask) and not mask._is_edited():
            if func is _aten.clone.default:
                return SegmentMask(mask.rows, mask.window, mask.device)
            if func in _ALIASES:
                return mask._view(slice(None))
            if func in _SLICES and (sliced := mask._slice(func, *args[1:], **kwargs)) is not None:
                return sliced
            # Under inference mode, operators such as `narrow` arrive here whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        return func(*_materialize(args), **{k: _materialize(v) for k, v in kwargs.items()})

    def _slice(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        """Apply a slicing operator, or return None unless it selects whole rows."""
        numbers = torch.arange(len(self.rows), device="cpu").view(-1, 1, 1, 1).expand(self.shape)
        result = func(numbers, *args, **kwargs)
        parts = [result] if isinstance(result, Tensor) else result
        if not all(len(part) and part.shape[1:] == self.shape[1:] for part in parts):
            return None
        chosen = [part[:, 0, 0, 0].tolist() for part in parts]
        steps = [own[1] - own[0] if len(own) > 1 else 1 for own in chosen]
        pairs = zip(chosen, steps, strict=True)
        masks = [self._view(slice(own[0], own[-1] + 1, step)) for own, step in pairs]
        return masks[0] if isinstance(result, Tensor) else masks

    def _view(self, rows: slice) -> "SegmentMask":
        view = SegmentMask(self.rows[rows], self.window, self.device)
        view._view_of = self, rows
        return view


def _materialize(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_materialize(each) for each in value]
    return value.materialize() if isinstance(value, SegmentMask) else value
