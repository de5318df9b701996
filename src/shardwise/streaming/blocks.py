"""A block's forward under `recompute`: what it slices, and where its inputs wait for backward."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.internals import write_count
from shardwise.streaming import nested, slices, trial
from shardwise.streaming.calls import Call, Effects, apply_effects
from shardwise.streaming.host_inputs import HostInputs
from shardwise.streaming.override import ForwardOverride

# Bounds on a trial's search: for the tensors to cut, and for two rows that differ.
_MOST_WAYS = 8
_MOST_ROWS = 256


@dataclass
class BlockSettings:
    """What the blocks of one model share."""

    micro_batch_size: int | None
    offload: bool
    host_inputs: dict[torch.device, HostInputs] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockSettings, (self.micro_batch_size, self.offload)


class BlockForward(ForwardOverride):
    def __init__(self, block: nn.Module, settings: BlockSettings) -> None:
        super().__init__(block)
        self._settings = settings
        #: For each kind of call, how it is sliced, or why it cannot be.
        self._trials: dict[Any, slices.Slicing | str] = {}
        #: Whether it has had to run a batch of several micro-batches whole.
        self.ran_unsliced = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, tensors = Call.of(self.__wrapped__, args, kwargs)
        # Flex attention's mask has rows that we cannot cut, but nothing changes it.
        objects = [type(each).__name__ for each in call.constants if not trial.is_plain_value(each)]
        if stateful := [name for name in objects if name != "BlockMask"]:
            self.ran_unsliced |= self.module.training or torch.is_grad_enabled()
            if torch.is_grad_enabled():  # otherwise this is generation, with its cache
                self._warn(
                    f"is given a {stateful[0]}, which a second forward might change again, so it "
                    "is neither sliced nor recomputed; if that is a cache, pass use_cache=False"
                )
            return self.__wrapped__(*args, **kwargs)

        modules = list(self.module.modules())
        slicing = self._choose_slicing(modules, call, tensors, objects)
        if tensors and torch.is_grad_enabled():
            return apply_effects(self._checkpoint(modules, call, tensors, slicing), args, kwargs)
        if slicing:
            return apply_effects(slices.run_in_slices(call, tensors, slicing), args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    def _choose_slicing(
        self, modules: list[nn.Module], call: Call, tensors: list[Tensor], objects: list[str]
    ) -> slices.Slicing | None:
        size = self._settings.micro_batch_size
        rows = len(tensors[0]) if tensors and tensors[0].ndim else 0
        if size is None or rows <= size:
            return None
        may_have_rows = tuple(tensor.shape[:1] == (rows,) for tensor in tensors)
        key = trial.cache_key(modules, call, tensors), may_have_rows
        try:
            if objects:
                raise trial.CannotSliceError(f"is given a {objects[0]}")
            _require_no_list_of_rows(call, rows)
            trial.require_no_hooks(modules[1:])
        except trial.CannotSliceError as error:
            outcome: slices.Slicing | str = str(error)
        else:
            if key not in self._trials:
                self._trials[key] = _try_two_rows(modules, call, tensors, size)
            outcome = self._trials[key]
        if isinstance(outcome, str):
            self.ran_unsliced = True
            self._warn(f"{outcome}, so it runs each batch whole, not by micro_batch_size")
            return None
        return outcome

    def _checkpoint(
        self,
        modules: list[nn.Module],
        call: Call,
        tensors: list[Tensor],
        slicing: slices.Slicing | None,
    ) -> Effects:
        # Such as a mask that was cached during validation, which autograd refuses to save.
        tensors = [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors]
        offloaded = _hidden_states(tensors) if self._settings.offload else []
        # They come back contiguous, and the recomputation must take the same path as the forward.
        tensors = [t.contiguous() if i in offloaded else t for i, t in enumerate(tensors)]
        writes = list(map(write_count, tensors))
        with ExitStack() as stack:
            load = slices.save_for_backward(
                [t for i, t in enumerate(tensors) if i not in offloaded]
            )
            if offloaded:
                memory = self._host_inputs(tensors[0].device)
                copy, downloaded = memory.download([tensors[index] for index in offloaded])
                stack.callback(memory.wait, downloaded)  # before the caller frees the inputs
                load = _Merge(load, copy.upload, offloaded)
            effects = slices.checkpoint_in_slices(modules, call, tensors, slicing, load)
        if list(map(write_count, tensors)) != writes:
            raise ValueError(
                f"{type(self.module).__name__} changes its input in place, so it cannot be "
                "recomputed; make that operation out of place, or leave it out of blocks="
            )
        return effects

    def _host_inputs(self, device: torch.device) -> HostInputs:
        if device not in self._settings.host_inputs:
            self._settings.host_inputs[device] = HostInputs(device)
        return self._settings.host_inputs[device]

    def _warn(self, predicate: str) -> None:
        # By its class, so that Python shows one warning for all the layers.
        message = f"shardwise.recompute: {type(self.module).__name__} {predicate}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _try_two_rows(
    modules: list[nn.Module], call: Call, tensors: list[Tensor], size: int
) -> slices.Slicing | str:
    """Return how to slice a call, or why it cannot be sliced."""
    causes = []
    for is_cut in itertools.islice(_ways_to_cut(tensors), _MOST_WAYS):
        step = _most_different_row(list(itertools.compress(tensors, is_cut)))
        pairs = zip(tensors, is_cut, strict=True)
        first, *others = (tensor[: step + 1 : step] if cut else tensor for tensor, cut in pairs)
        try:
            outputs = trial.try_slices(modules, call, [trial.noise_like(first), *others], is_cut)
            return slices.Slicing(size, is_cut, outputs)
        except trial.CannotSliceError as error:
            causes.append(str(error))
            if error.__cause__ is None:  # The block ran, so the shapes were right.
                break
    return causes[0]


def _ways_to_cut(tensors: Sequence[Tensor]) -> Iterator[list[bool]]:
    """Yield which tensors may have rows: all that are as long as the batch, and then fewer.

    A table of positions or heads is that long by chance.
    """
    first = tensors[0].shape
    shapes = dict.fromkeys(
        t.shape for t in tensors if t.shape[:1] == first[:1] and t.shape != first
    )
    for count in range(len(shapes) + 1):
        for shared in itertools.combinations(shapes, count):
            yield [t.shape[:1] == first[:1] and t.shape not in shared for t in tensors]


def _most_different_row(tensors: Sequence[Tensor]) -> int:
    """Return the row to try beside the first, since equal rows would hide a maximum or a mean."""
    others = [tensor for tensor in tensors[1:] if type(tensor) is Tensor]  # no mask is to be built
    rows = range(len(tensors[0]) - 1, 0, -1)[:_MOST_ROWS]
    return min(rows, key=lambda row: sum(torch.equal(each[0], each[row]) for each in others))


def _require_no_list_of_rows(call: Call, rows: int) -> None:
    """A trial would pass such a list if its first two items happened to be equal."""
    args, kwargs = call.arguments
    for each in nested.walk({**dict(enumerate(args)), **kwargs}):
        is_of_values = isinstance(each, tuple) and all(map(trial.is_plain_value, each))
        if (isinstance(each, list) or is_of_values) and len(each) == rows:
            raise trial.CannotSliceError("is given a list that may have an item for each row")


def _hidden_states(tensors: Sequence[Tensor]) -> list[int]:
    """Return which inputs are worth offloading: not masks or rotary tables, which blocks share."""
    first = tensors[0]
    if not (first.is_cuda and first.numel()):
        return []
    return [
        index
        for index, tensor in enumerate(tensors)
        if tensor is first
        or (tensor.requires_grad and (tensor.shape, tensor.device) == (first.shape, first.device))
    ]


@dataclass(frozen=True)
class _Merge:
    """Loads a block's inputs, of which those at the ascending `indices` come from `others`."""

    load: Callable[[], Sequence[Tensor]]
    others: Callable[[], Sequence[Tensor]]
    indices: Sequence[int]

    def __call__(self) -> Sequence[Tensor]:
        tensors = list(self.load())
        for index, tensor in zip(self.indices, self.others(), strict=True):
            tensors.insert(index, tensor)
        return tensors
