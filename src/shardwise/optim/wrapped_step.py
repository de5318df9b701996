"""Runs the `step` of a `torch.optim.Optimizer` on weights and state that it does not own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.parallel.internals import step_without_hooks
from shardwise.schedule.rule import AuxState, Options, State

CPU = torch.device("cpu")
# Of the tensor on which an optimizer shows its state. No dimension is 1, as a scalar's may be.
_PROBE_SHAPE = (2, 3)


class Rows(NamedTuple):
    """Some fp32 weights, their gradient, and the state that has a value for each of them."""

    weight: Tensor
    grad: Tensor
    state: Mapping[str, Tensor]


class StateLayout(NamedTuple):
    """What an optimizer keeps for a parameter, as it is before the first update."""

    tensors: dict[str, State]
    scalars: dict[str, Any]  # numbers or tensors of one value, "step" among them
    group_state: set[str]  # the keys of a parameter group that a step writes
    is_lazy: bool  # whether the first step sets the state up, and not the constructor

    @property
    def aux_state(self) -> AuxState:
        return {name: _number(value) for name, value in self.scalars.items() if name != "step"}


class _FirstValues(dict[str, Any]):
    """A parameter's state, which remembers what each key was first set to."""

    def __init__(self) -> None:
        self.first: dict[str, Any] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        self.first.setdefault(name, value.clone() if isinstance(value, Tensor) else value)
        super().__setitem__(name, value)


class WrappedStep:
    """An optimizer class and its constructor's keywords. Any thread may use it."""

    def __init__(self, optimizer_class: type[torch.optim.Optimizer], keywords: Options) -> None:
        self.optimizer_class, self.keywords = optimizer_class, keywords
        self.name = optimizer_class.__name__
        self._template = self.build([_param(_probe_rows({}))], {})
        self.defaults = self._template.defaults
        self._scalars: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._group_state: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return WrappedStep, (self.optimizer_class, self.keywords)

    def build(self, params: Sequence[Tensor], options: Options) -> torch.optim.Optimizer:
        return self.optimizer_class([{**options, "params": list(params)}], **self.keywords)

    def unstepped(self, options: Options) -> Options:
        """A group's `options`, without what earlier steps have written there."""
        return {name: value for name, value in options.items() if name not in self._group_state}

    def layout(self, options: Options, device: torch.device = CPU) -> StateLayout:
        """Make one step on a tiny tensor, and see what state that leaves."""
        param, entry = _param(_probe_rows({}, device)), _FirstValues()
        with CPU:
            optimizer = self.build([param], self.unstepped(options))
            for name, value in optimizer.state[param].items():
                entry[name] = value
            optimizer.state[param] = entry
            before, is_lazy = dict(optimizer.param_groups[0]), not entry
            step_without_hooks(optimizer)
        layout = StateLayout({}, {}, set(_changes(before, optimizer.param_groups[0])), is_lazy)
        self._group_state |= layout.group_state
        for name, value in optimizer.state[param].items():
            first = entry.first.get(name)
            if isinstance(value, Tensor) and value.shape == param.shape:
                is_constant = isinstance(first, Tensor) and first.min() == first.max()
                initial = first.max().item() if first is not None and is_constant else 0
                layout.tensors[name] = State(value.dtype, initial=initial)
            elif _is_scalar(value):
                # A sum of floats may well start as the integer 0.
                start = _number(first if _is_scalar(first) else value)
                layout.scalars[name] = _like(value, start)
            elif value is not None:
                raise ValueError(
                    f"its state[{name!r}] is neither one value for each weight nor a single number"
                )
        return layout

    def step(
        self, slices: Sequence[Rows], options: Options, step: int, aux_state: AuxState
    ) -> torch.optim.Optimizer:
        """Make step number `step` in place, on slices that have the same scalar state."""
        params = [_param(rows) for rows in slices]
        if step == 1:  # Only the optimizer knows how its state starts, perhaps from the gradient.
            optimizer = self.build(params, options)
        else:
            optimizer = object.__new__(self.optimizer_class)
            vars(optimizer).update(vars(self._template))
            optimizer.param_groups = [{**options, "params": params}]
            optimizer.state = defaultdict(dict)
            values = {**aux_state, "step": step - 1}
            scalars = self._scalars_on(params[0].device, options, aux_state).items()
            columns = {name: _copies(like, values[name], len(params)) for name, like in scalars}
            for index, (param, rows) in enumerate(zip(params, slices, strict=True)):
                # Aliases, so that an assignment to `.data` cannot detach our tensors.
                entry = optimizer.state[param] = {n: t.data for n, t in rows.state.items()}
                for name, column in columns.items():
                    entry[name] = column[index]
        step_without_hooks(optimizer)
        for param, rows in zip(params, slices, strict=True):
            self._keep(param, optimizer.state[param], rows, aux_state)
        return optimizer

    def step_scalars(
        self, state: Mapping[str, State], options: Options, step: int, aux_state: AuxState
    ) -> tuple[AuxState, Options]:
        """The scalar state after a step, and what the step writes into the parameter group.

        Neither depends on the weights, so a rank that has no rows of a parameter gets them too.
        """
        with CPU:
            optimizer = self.step([_probe_rows(state)], options, step, aux_state)
        group = optimizer.param_groups[0]
        entry = optimizer.state[group["params"][0]]
        after = {name: type(old)(_number(entry[name])) for name, old in aux_state.items()}
        return after, _changes(options, group)

    def step_idle(self, options: Options) -> Options:
        """What a step writes into a parameter group that has no gradient."""
        with CPU:
            optimizer = self.build([_probe_rows({}).weight.requires_grad_()], options)
            step_without_hooks(optimizer)
        return _changes(options, optimizer.param_groups[0])

    def _scalars_on(
        self, device: torch.device, options: Options, aux_state: AuxState
    ) -> dict[str, Any]:
        """An example of each scalar. Torch's are on the host or the device, by these options."""
        key = device, options.get("fused"), *aux_state
        if key not in self._scalars:
            self._scalars[key] = self.layout(options, device).scalars
        return self._scalars[key]

    def _keep(
        self, param: Tensor, entry: Mapping[str, Any], rows: Rows, aux_state: AuxState
    ) -> None:
        """Copy into `rows` whatever the step has replaced rather than changed in place."""
        replaced = []
        for name, value in entry.items():
            if (own := rows.state.get(name)) is not None:
                if value.data_ptr() != own.data_ptr():
                    replaced.append((own, value.clone()))  # It may be another key's old memory.
            elif name != "step" and name not in aux_state and value is not None:
                raise ValueError(
                    f"{self.name} now keeps state[{name!r}], which it did not when its state was "
                    "allocated; build the optimizer with the options that need it"
                )
        if param.data_ptr() != rows.weight.data_ptr():
            replaced.append((rows.weight, param.detach()))
        for own, value in replaced:
            own.copy_(value)


def _param(rows: Rows) -> Tensor:
    param = rows.weight.data.requires_grad_()
    param.grad = rows.grad
    return param


def _probe_rows(state: Mapping[str, State], device: torch.device = CPU) -> Rows:
    # Unequal values, so that a copy of them is not taken for a constant.
    weight = torch.arange(1, 7, dtype=torch.float32, device=device).view(_PROBE_SHAPE)
    tensors = {name: torch.ones_like(weight, dtype=each.dtype) for name, each in state.items()}
    return Rows(weight, weight / 8, tensors)


def _changes(before: Options, group: Options) -> dict[str, Any]:
    return {
        name: value
        for name, value in group.items()
        if name != "params" and (name not in before or before[name] is not value)
    }


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _number(scalar: Any) -> int | float:
    number: int | float = scalar.item() if isinstance(scalar, Tensor) else scalar
    return int(number) if isinstance(number, bool) else number


def _copies(example: Any, number: float, count: int) -> Sequence[Any]:
    """`count` results of `_like`. Tensors are made in one call, which is much the faster."""
    if isinstance(example, Tensor):
        return example.new_full((count, *example.shape), number).unbind()
    return [_like(example, number)] * count


def _like(example: Any, number: float) -> Any:
    if isinstance(example, Tensor):
        return torch.full_like(example, number)
    return type(example)(number)
