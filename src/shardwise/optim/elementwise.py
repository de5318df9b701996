"""`Elementwise`, which runs another library's optimizer on slices of our master weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from shardwise.kernels.fp32_update import StoredRows
from shardwise.kernels.master import join_master, store_master
from shardwise.optim.base import CommonKeywords, Optimizer
from shardwise.optim.elementwise_trial import require_elementwise
from shardwise.optim.wrapped_step import Rows, WrappedStep
from shardwise.schedule.rule import Chunk, Needs, Options, ParamInfo, Preparing, Rule, Shard, Update
from shardwise.schedule.settings import read_options
from shardwise.schedule.state.slices import UPDATE_NUMEL
from shardwise.schedule.state.spec import MASTER_EXTRA_NAMES

# How many slices share a call of `step` if none needs a copy. Fewer would leave SGD to Python.
_SLICES_IN_PLACE = 16


class ElementwiseRule(Rule):
    def __init__(self, wrapped: WrappedStep) -> None:
        self.wrapped = wrapped
        self._tried: set[object] = set()
        self._prepared: Update | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": None}

    @property
    def is_plain_torch(self) -> bool:
        return True

    def check(self, options: Options) -> None:
        plain = _plain(options)

        def is_scheduled(name: str, value: object) -> bool:
            is_choice = isinstance(value, int) and name in self.wrapped.defaults  # as in `mode=2`
            return isinstance(value, int | float | tuple) and not is_choice

        # One trial serves while the same options are on: schedulers change only their values.
        key = frozenset(
            (name, None if is_scheduled(name, value) else repr(value))
            for name, value in self.wrapped.unstepped(plain).items()
            if value and name != "lr"
        )
        if key not in self._tried:
            require_elementwise(self.wrapped, plain)
            self._tried.add(key)
            self.group_state = {*self.group_state, *self.wrapped.layout(plain).group_state}

    def needs(self, params: Sequence[ParamInfo]) -> Sequence[Needs]:
        def of(options: Options) -> Needs:
            layout = self.wrapped.layout(_plain(options))
            return Needs(
                layout.tensors,
                layout.aux_state,
                needs_step="step" in layout.scalars,
                is_lazy=layout.is_lazy,
            )

        groups = {id(param.options): param.options for param in params}
        by_group = {key: of(options) for key, options in groups.items()}
        return [by_group[id(param.options)] for param in params]

    def prepares(self, update: Update) -> bool:
        return bool(update.aux_state)

    def prepare(self, update: Update, shard: Shard) -> Preparing:
        """Advance the scalar state, once for all consecutive parameters that agree in it."""
        last = self._prepared
        if not (
            last
            and last.options is update.options
            and (last.step, last.aux_state) == (update.step, update.aux_state)
        ):
            tensors = self.wrapped.layout(update.options).tensors
            after, _ = self.wrapped.step_scalars(
                tensors, update.options, update.step, update.aux_state
            )
            last = self._prepared = replace(update, next_aux_state=after, grad_sq_norm=None)
        yield from ()
        norm = update.grad_sq_norm
        return last if norm is None else replace(last, grad_sq_norm=norm)

    def apply(self, chunk: Chunk) -> None:
        state = {name: v for name, v in chunk.state.items() if name not in MASTER_EXTRA_NAMES}
        for indices in _calls(chunk):
            update = chunk.updates[indices[0]]
            stored = [
                StoredRows(
                    chunk.weights[i], chunk.master_extras[i], {n: v[i] for n, v in state.items()}
                )
                for i in indices
            ]
            written = stored if update.grad_sq_norm is None else [rows.clone() for rows in stored]
            slices = [
                _in_fp32(rows, chunk.grads[i], chunk.grad_scale)
                for rows, i in zip(written, indices, strict=True)
            ]
            with torch.no_grad():
                self.wrapped.step(slices, update.options, update.step, update.aux_state)
            for old, new, rows in zip(stored, written, slices, strict=True):
                if new.master_extra is not None:
                    store_master(rows.weight, new.weight, new.master_extra)
                if update.grad_sq_norm is not None:
                    old.take_if(update.grad_sq_norm.isfinite(), new)


def _in_fp32(stored: StoredRows, grad: Tensor, grad_scale: float) -> Rows:
    """It makes no needless call of torch, since on a small tensor each costs as much as a sum."""
    weight, master_extra, state = stored
    if master_extra is not None:
        weight = join_master(weight, master_extra)
    if grad.dtype is not torch.float32:
        grad = grad.float()
    if grad_scale != 1:
        grad = grad * grad_scale
    return Rows(weight, grad if grad.shape == weight.shape else grad.view_as(weight), state)


def _plain(group: Options) -> Options:
    return read_options([dict(group)], None)[0]


def _calls(chunk: Chunk) -> Iterator[list[int]]:
    """The indices of slices that can share a call of `step`, with few temporaries."""
    most = UPDATE_NUMEL[chunk.weights[0].device.type]
    is_in_place = chunk.grad_scale == 1 and chunk.master_extras[0] is None
    if is_in_place and chunk.weights[0].is_cpu:  # where torch goes through the tensors one by one
        most *= _SLICES_IN_PLACE
    indices: list[int] = []
    numel = 0
    for index, (weight, update) in enumerate(zip(chunk.weights, chunk.updates, strict=True)):
        if indices and (numel + weight.numel() > most or update is not chunk.updates[index - 1]):
            yield indices
            indices, numel = [], 0
        indices.append(index)
        numel += weight.numel()
    yield indices


class Elementwise(Optimizer):
    """Any element-wise `torch.optim.Optimizer`, with fp32 masters, every tier and every sharding.

    The class's own `step` runs on slices of each parameter. A trial on small tensors refuses a
    class for which that would change the result, such as Adafactor, LAMB or Muon.

    Args:
        optimizer_class: The class, from torch or from another library.
        params: The parameters to train, or groups of them.
        **options: The class's own options, and the keywords of `Optimizer`, such as `storage`,
            `max_grad_norm` and `overlap`.

    Raises:
        ValueError: The class is not element-wise.

    Example:
        >>> optimizer = sw.Elementwise(
        ...     torch.optim.NAdam, model.parameters(), lr=1e-5, storage=sw.Storage("cpu")
        ... )
        >>> model(batch).sum().backward()
        >>> optimizer.step()
    """

    _rule: ElementwiseRule

    def __init__(
        self, optimizer_class: type[torch.optim.Optimizer], params: ParamsT, **options: Any
    ) -> None:
        if not (
            isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
        ):
            raise TypeError(
                "optimizer_class must be a subclass of torch.optim.Optimizer, such as "
                f"torch.optim.NAdam, not {optimizer_class!r:.80}"
            )
        if issubclass(optimizer_class, Optimizer):
            raise TypeError(f"{optimizer_class.__name__} is shardwise's own: build it directly")
        common = {key: options.pop(key) for key in CommonKeywords.__annotations__ if key in options}
        wrapped = WrappedStep(optimizer_class, options)
        super().__init__(params, ElementwiseRule(wrapped), dict(wrapped.defaults), **common)

    def _before_forward(self, module: nn.Module, *arguments: Any) -> None:
        if self.step_runner.settings.overlap == "backward":  # `step()` would refuse too late.
            self._check_step()
        super()._before_forward(module, *arguments)

    def _check_step(self) -> None:
        for group in self.param_groups:
            self._rule.check(group)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Also keep what the wrapped optimizer writes into its groups, such as a step count."""
        wrapped, options = self._rule.wrapped, read_options(self.param_groups, None)
        steps = {state: state.step for state in self.step_runner.param_states.values()}
        furthest = {state.group: state for state in sorted(steps, key=steps.__getitem__)}
        # This also raises, before any weight changes, if an option now calls for other state.
        written = {
            index: wrapped.step_scalars(
                state.spec.needs.state, options[index], state.step + 1, state.aux_state
            )[1]
            for index, state in furthest.items()
        }
        with super()._stepping():
            yield
        stepped = {state.group for state, step in steps.items() if state.step != step}
        if stepped and self._rule.group_state:
            for index, group in enumerate(self.param_groups):
                group |= written[index] if index in stepped else wrapped.step_idle(options[index])
