"""Tests on a few rows whether a module gives the same results in slices as on a whole batch.

A trial leaves no trace: it runs on copies of the module's weights and state, and of the RNG's.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from shardwise.parallel.internals import write_count
from shardwise.parallel.internals.modules import forward_hooks_of, parameters_replaced
from shardwise.streaming import host_rng, nested, slices
from shardwise.streaming.calls import RECORDING_MODULE, Call, Effects
from shardwise.streaming.module_state import ModuleState

_PLAIN_VALUES = (type(None), int, float, complex, str, slice, type, Enum, torch.dtype, torch.device)
# Matrix products of other sizes round differently, by up to this many times a dtype's epsilon.
_ROUNDINGS = 4
_LEAST_TOLERANCE = 1e-3  # that of TF32
# Rounding alone can send a token to another expert, so this share of vectors may differ.
_OUTLIERS = 0.05


class CannotSliceError(Exception):
    """Its message completes a sentence whose subject is the module.

    It has a `__cause__` if the module itself raised an error.
    """


def is_plain_value(value: Any) -> bool:
    """Whether `value` certainly has no rows, and no state that a forward could change."""
    return isinstance(value, _PLAIN_VALUES)


def require_no_hooks(modules: Sequence[nn.Module]) -> None:
    """Raise if someone else's hook on one of `modules` would see single slices."""
    for module in modules:
        for hook in forward_hooks_of(module):
            source = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if not source.startswith(("shardwise.", RECORDING_MODULE)):
                raise CannotSliceError(f"has a forward hook on its {type(module).__name__}")


def noise_like(tensor: Tensor) -> Tensor:
    """Random values, since a first batch may be too uniform to show a difference."""
    if not tensor.is_floating_point():
        return tensor
    with _forked_rng(tensor.device):
        return torch.randn(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def cache_key(modules: Sequence[nn.Module], call: Call, tensors: Sequence[Tensor]) -> Hashable:
    """Return a key that is equal for the calls that one trial speaks for."""
    modes = torch.is_grad_enabled(), *(module.training for module in modules)
    return call.signature, modes, tuple(tensor.ndim for tensor in tensors)


def try_slices(
    modules: Sequence[nn.Module],
    call: Call,
    rows: Sequence[Tensor],
    is_cut: Sequence[bool],
    whole: Sequence[Tensor] | None = None,
    repeats: int = 0,
) -> list[bool]:
    """Compare `call` on two halves of `rows` with `call` on all, and return `Slicing.outputs`.

    Args:
        modules: The module that is called, and all that are inside it.
        is_cut: Which of the tensors `rows` are cut.
        whole: The same values in the shape that the module was really given, if that is another.
        repeats: How many copies of one row must get equal results in one call, if any.

    Raises:
        CannotSliceError: They differ, or the module cannot run in slices.
        ValueError: The module's forward changes its parameters, and so cannot be recomputed.
    """
    params, has_backward = dict(modules[0].named_parameters()), torch.is_grad_enabled()
    with torch.no_grad(), slices.without_autocast_cache(), _forked_rng(rows[0].device):
        copies = {id(p): p.detach().clone() for p in params.values() if p.is_floating_point()}
        try:
            with ModuleState(modules).restored(), parameters_replaced(modules, copies):
                return _Trial(modules, call, rows, is_cut, whole or rows).run(has_backward, repeats)
        except (CannotSliceError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CannotSliceError(f"fails on a part of its batch ({error})") from error
        finally:
            for name, param in params.items():
                if id(param) in copies and not _are_identical(param, copies[id(param)]):
                    raise ValueError(
                        f"{type(modules[0]).__name__} changes its parameter {name} in forward, "
                        "so it cannot be recomputed; make that a buffer, or leave it out of blocks="
                    )


class _Trial:
    def __init__(
        self,
        modules: Sequence[nn.Module],
        call: Call,
        rows: Sequence[Tensor],
        is_cut: Sequence[bool],
        whole: Sequence[Tensor],
    ) -> None:
        self._modules, self._call = modules, call
        self._rows, self._is_cut, self._whole = rows, is_cut, whole
        self._half = -(-len(rows[0]) // 2)

    def run(self, has_backward: bool, repeats: int) -> list[bool]:
        rng = _rng_state(self._rows[0].device)
        whole, parts = self._run_both_ways()
        outputs = _find_cut_outputs(whole, parts)
        first_rows = [len(tensor) if tensor.ndim else 0 for tensor in nested.tensors(parts[0])]
        is_random = rng != _rng_state(self._rows[0].device)
        if not is_random:
            _require_close(whole, parts)
        del whole, parts

        # The calls so far have filled any caches, so what changes now is a side effect.
        state = ModuleState(self._modules)
        for is_first in (True, False):
            self._require_independent_rows(outputs, first_rows, poison_first=is_first)
        if has_backward:
            self._require_no_loss_in_backward()
        if changed := state.first_change():
            raise CannotSliceError(f"changes {changed} in forward")

        if is_random:  # Slices draw other dropout masks.
            self._modules[0].eval()
            _require_close(*self._run_both_ways())
        if repeats:  # They all choose one expert, which overflows if it has a capacity.
            output = nested.tensors(self._run([self._rows[0][:1].expand(repeats, -1)]))[0]
            if not _are_close(output[-1], output[0]):
                raise CannotSliceError("gives other results for equal rows")
        return outputs

    def _run(self, tensors: Sequence[Tensor]) -> Effects:
        is_grad_enabled = torch.is_grad_enabled()
        # Writes are not counted in inference mode.
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            copies = [tensor.clone() for tensor in tensors]
        writes = list(map(write_count, copies))
        effects = self._call.run(copies)
        if list(map(write_count, copies)) != writes:
            raise CannotSliceError("changes its input in place")
        return effects

    def _run_both_ways(self) -> tuple[Effects, list[Effects]]:
        halves = slices.split(self._rows, self._half, self._is_cut)
        return self._run(self._whole), list(map(self._run, halves))

    def _require_independent_rows(
        self, outputs: Sequence[bool], first_rows: Sequence[int], *, poison_first: bool
    ) -> None:
        """Make one half NaN, which spreads even through dropout, tiny weights and zero ones."""

        def half(tensor: Tensor, boundary: int, is_first: bool) -> Tensor:
            return tensor[:boundary] if is_first else tensor[boundary:]

        if not self._rows[0].is_floating_point():
            return
        poisoned = self._rows[0].clone()
        half(poisoned, self._half, poison_first).fill_(torch.nan)
        effects = self._run([poisoned.view(self._whole[0].shape), *self._whole[1:]])
        for tensor, cut, boundary in zip(nested.tensors(effects), outputs, first_rows, strict=True):
            if (half(tensor, boundary, not poison_first) if cut else tensor).isnan().any():
                raise CannotSliceError("computes something across the rows of its batch")

    def _require_no_loss_in_backward(self) -> None:
        """Some routers add their balancing loss's gradient in backward, as each slice would."""
        first, *others = slices.split(self._rows, self._half, self._is_cut)[0]
        if not first.is_floating_point():
            return
        # The hooks keep these activations from an enclosing checkpoint.
        with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            first = first.detach().requires_grad_()
            effects = self._run([first, *map(Tensor.detach, others)])
        outputs = [tensor for tensor in nested.tensors(effects) if tensor.requires_grad]
        zeros = list(map(torch.zeros_like, outputs))
        (grad,) = torch.autograd.grad(outputs, first, zeros, allow_unused=True)
        if grad is not None and grad.nan_to_num().any():
            raise CannotSliceError("adds a gradient of its own in backward")


def _find_cut_outputs(whole: Effects, parts: Sequence[Effects]) -> list[bool]:
    """Tell by their shapes which tensors of the effects have rows."""
    columns = [nested.leaves(effects) for effects in (whole, *parts)]
    outputs = []
    for leaf, *pieces in zip(*columns, strict=True):
        if isinstance(leaf, Tensor):
            outputs.append(leaf.shape != pieces[0].shape)
            rows = sum(map(len, pieces)) if outputs[-1] else None
            if rows is not None and (rows, *pieces[0].shape[1:]) != leaf.shape:
                raise CannotSliceError("returns a tensor whose first dimension is not the batch")
        elif not is_plain_value(leaf) or any(piece != leaf for piece in pieces):
            raise CannotSliceError(f"returns a {type(leaf).__name__}, which cannot be joined")
    return outputs


def _require_close(whole: Effects, parts: Sequence[Effects]) -> None:
    outputs = _find_cut_outputs(whole, parts)
    for cut, expected, *pieces in zip(outputs, *map(nested.tensors, (whole, *parts)), strict=True):
        if not all(_are_close(each, expected) for each in ([torch.cat(pieces)] if cut else pieces)):
            raise CannotSliceError("gives other results on a part of its batch")


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    differs = actual != expected
    if expected.is_floating_point() and expected.numel():
        kind, dtypes = expected.device.type, [expected.dtype]
        dtypes += [torch.get_autocast_dtype(kind)] if torch.is_autocast_enabled(kind) else []
        tolerance = max(_LEAST_TOLERANCE, *(_ROUNDINGS * torch.finfo(each).eps for each in dtypes))
        error = (actual - expected).masked_fill_(differs.logical_not_(), 0)  # equal infinities
        differs = ~(error.norm(dim=-1) <= tolerance * expected.norm(dim=-1))
    return int(differs.sum()) <= _OUTLIERS * differs.numel()


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second) or torch.equal(first.nan_to_num(), second.nan_to_num())


def _rng_state(device: torch.device) -> list[Any]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [host_rng.get_state(), *(state.tolist() for state in (torch.get_rng_state(), *on_gpu))]


@contextmanager
def _forked_rng(device: torch.device) -> Iterator[None]:
    """Draw from a fixed seed, so that a resumed run comes to the same decision."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), host_rng.forked(host_rng.get_state()):
        torch.default_generator.manual_seed(0)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(0)
        yield
