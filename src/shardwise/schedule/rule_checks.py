"""Refuses a user's rule that would be silently wrong on some tier or sharding."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from types import MappingProxyType

import torch
from torch import Tensor

from shardwise.kernels.codes import coded_names
from shardwise.kernels.fp32_update import StoredRows, update_in_fp32
from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.schedule.rule import NO_AUX_STATE, Options, Rule, State, Update
from shardwise.schedule.state.hot_columns import hot_name
from shardwise.schedule.state.spec import GRAD_SUM, MASTER_EXTRA_NAMES
from shardwise.schedule.step.matrices import direction_of, transformed

# No int16, which neither gloo nor NCCL can send.
_STATE_DTYPES = (*WEIGHT_DTYPES, torch.float64, torch.int8, torch.int32, torch.int64, torch.uint8)
_RESERVED_NAMES = {"step", GRAD_SUM, *MASTER_EXTRA_NAMES}
# Of each trial step's gradient, so that a threshold on a norm comes into play.
_GRAD_SCALES = (1.0, 1e-4, 1e4)


def check_rule(rule: object) -> None:
    """Check the class of a rule, and the state that it declares."""
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of a subclass of shardwise.Rule, not {rule!r}")
    kind = type(rule).__name__
    if rule.calls_update and type(rule).update is Rule.update:
        raise TypeError(f"{kind} must define update(param, grad, state, group, step)")
    if rule.calls_update and type(rule).needs is not Rule.needs:
        raise TypeError(f"{kind} overrides needs(), so it must override apply() and not update()")
    _check_matrix_rule(rule)
    check_state(kind, rule.state)
    for name, state in rule.state.items():
        if rule.calls_update and state.low_rank_shape is not None:
            raise ValueError(
                f"{kind}.state[{name!r}] has a low_rank_shape, which update() cannot be given"
            )


def _check_matrix_rule(rule: Rule) -> None:
    kind = type(rule).__name__
    if not rule.transforms_matrices and rule.matrix_state:
        raise TypeError(f"{kind} has matrix_state, so it must define transform_matrix()")
    if rule.matrix_dtype not in WEIGHT_DTYPES:
        raise ValueError(f"{kind}.matrix_dtype must be fp32, bf16 or fp16, not {rule.matrix_dtype}")
    check_state(kind, rule.matrix_state)
    if any(state.low_rank_shape is not None for state in rule.matrix_state.values()):
        raise ValueError(f"{kind}.matrix_state cannot have a low_rank_shape")


def check_state(kind: str, declared: Mapping[str, State]) -> None:
    """Check that the state which the class `kind` keeps can be stored."""
    taken = {key for name in declared for key in (*coded_names(name), hot_name(name))}
    for name, state in declared.items():
        what = f"{kind}.state[{name!r}]"
        if not isinstance(state, State):
            raise TypeError(f"{what} must be a shardwise.State, not {state!r}")
        if name in _RESERVED_NAMES | taken or name.endswith("remainder"):
            raise ValueError(f"{what} has a name that shardwise uses itself; choose another")
        if state.dtype not in _STATE_DTYPES:
            raise ValueError(f"{what} cannot be stored as {state.dtype}; use torch.float32")
        if state.codes not in (None, torch.int8, torch.uint8):
            raise ValueError(f"{what} has codes={state.codes}; use torch.int8 or torch.uint8")
        if state.codes and state.dtype != torch.float32:
            raise ValueError(f"{what} has codes, so its dtype must be torch.float32")
        if state.codes and state.initial:
            raise ValueError(f"{what} has codes, so its initial value must be 0")


def try_update(rule: Rule, options: Options, params: Sequence[Tensor]) -> None:
    """Run `rule.update` on small tensors like `params`, whole and in two parts, and compare.

    Large parameters are updated in slices and sharded by rows, so a rule that uses a tensor's norm
    or mean would otherwise give each placement a different run.
    """
    if isinstance(options.get("lr"), int | float):  # A tiny one, as in a warm-up, would hide all.
        options = {**options, "lr": max(options["lr"], 1e-2)}
    device = next((param.device for param in params if param.is_cuda), torch.device("cpu"))
    shapes = {(6, 8) if param.ndim > 1 else (6,) for param in params}
    kind = type(rule).__name__
    _try_rows(rule, kind, "update", options, device, shapes)
    if rule.transforms_matrices and (6, 8) in shapes:
        methods = "direction or apply_direction" if rule.calls_apply_direction else "direction"
        _try_rows(_RowsOfMatrix(rule), kind, methods, options, device, {(6, 8)})
        # In a step only one rank would raise, and leave the others waiting.
        _try_transform(rule, options, device)


def _try_transform(rule: Rule, options: Options, device: torch.device) -> None:
    drawn = torch.randn((3, 6, 8), generator=torch.Generator().manual_seed(0), device="cpu")
    drawn, update = drawn.to(device, rule.matrix_dtype), Update(options, 1, NO_AUX_STATE)

    def result_of(matrices: Tensor) -> Tensor:
        return transformed(rule, update, matrices.clone()).clone()

    is_repeatable = agree(result_of(drawn[0]), result_of(drawn[0]))
    if is_repeatable and rule.takes_stacks:
        with_another = torch.stack([drawn[0], 9 * drawn[2]])
        is_repeatable = agree(result_of(drawn[:2])[0], result_of(with_another)[0])
    if not is_repeatable:
        raise ValueError(
            f"{type(rule).__name__}.transform_matrix gives two results for one matrix. Sharding "
            "decides which ranks call it, so it cannot use random numbers, the other matrices of a "
            "stack, or anything that it remembers between calls"
        )


class _RowsOfMatrix(Rule):
    """What a rule does to a matrix's rows, without the transform in between."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self.state = rule, rule.matrix_state

    def update(
        self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Options, step: int
    ) -> None:
        direction = direction_of(self._rule, Update(group, step, NO_AUX_STATE), grad, state)
        group = {**group, "matrix_lr": self._rule.matrix_lr(torch.Size((6, 8)), group)}
        self._rule.apply_direction(param, direction.float().clone(), state, group, step)


def _try_rows(
    rule: Rule,
    kind: str,
    method: str,
    options: Options,
    device: torch.device,
    shapes: Collection[tuple[int, ...]],
) -> None:
    is_inert = bool(shapes)
    for shape in shapes:
        whole, parts = (_train(rule, options, device, shape, rows) for rows in ([6], [2, 4]))
        if not all(agree(whole[name], parts[name]) for name in whole):
            raise ValueError(
                f"{kind}.{method} gives other results when a parameter's rows come in two calls. "
                "Parameters are sliced and sharded by rows, so it cannot use a norm, sum or shape "
                "across rows, random numbers, or anything that it remembers between calls"
            )
        is_inert &= not whole[""].any()
        for name, state in rule.state.items():
            if state.codes == torch.uint8 and (whole[name] < 0).any():
                raise ValueError(
                    f"{kind}.state[{name!r}] takes negative values, which codes=torch.uint8 "
                    "cannot hold; use torch.int8"
                )
    if is_inert:  # A rule may really wait for more steps than these, so this is no error.
        warnings.warn(
            f"{kind}.{method} changed no weight in {len(_GRAD_SCALES)} trial steps; it must work "
            "in place, as in param.sub_(...), since `param = param - ...` has no effect",
            RuntimeWarning,
            stacklevel=2,
        )


def _train(
    rule: Rule, options: Options, device: torch.device, shape: tuple[int, ...], rows: list[int]
) -> Mapping[str, Tensor]:
    """The state after a few steps on slices of so many `rows`, and under "" the weights' change."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randn((1 + len(_GRAD_SCALES), *shape), generator=generator, device="cpu")
    first, *grads = drawn.to(device, torch.float32)
    weight = first.clone()
    state = {
        name: weight.new_full(shape, each.initial, dtype=each.dtype)
        for name, each in rule.state.items()
    }
    for step, (grad, scale) in enumerate(zip(grads, _GRAD_SCALES, strict=True), start=1):
        for part, grad_part, *values in zip(
            *(tensor.split(rows) for tensor in (weight, grad, *state.values())), strict=True
        ):
            update_in_fp32(
                partial(rule.update, group=MappingProxyType(options), step=step),
                StoredRows(part, None, dict(zip(state, values, strict=True))),
                grad_part,
                state_names=rule.state.keys(),
                grad_scale=scale,
                step=step,
                origin=0,
                grad_sq_norm=None,
            )
    return {"": weight - first, **state}


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, up to the rounding in which torch's vector and scalar code differ."""
    tolerance = 1e-2 if first.element_size() == 2 else 1e-4
    first, second = first.double().nan_to_num(0, 0, 0), second.double().nan_to_num(0, 0, 0)
    # The last term is for a change that is no larger than the weights' own rounding.
    return bool((first - second).abs().max() <= tolerance * first.abs().max() + 5e-7)
