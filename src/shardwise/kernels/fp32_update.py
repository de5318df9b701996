"""Runs an update that is written for plain fp32 tensors on weights and state as they are stored."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

import torch
from torch import Tensor

from shardwise.kernels import codes
from shardwise.kernels.master import join_master, loses_bits, store_master
from shardwise.kernels.noise import key_of, noise_seed, rounding_noise

#: Is given the master weights, the gradient and the state, and changes them in place.
Fp32Update = Callable[[Tensor, Tensor, dict[str, Tensor]], object]


class StoredRows(NamedTuple):
    """Some rows of a parameter and of its state, in the types in which they are stored."""

    weight: Tensor
    master_extra: Tensor | None
    state: Mapping[str, Tensor]

    def tensors(self) -> list[Tensor]:
        return [t for t in (self.weight, self.master_extra, *self.state.values()) if t is not None]

    def clone(self) -> "StoredRows":
        master_extra = None if self.master_extra is None else self.master_extra.clone()
        state = {name: tensor.clone() for name, tensor in self.state.items()}
        return StoredRows(self.weight.clone(), master_extra, state)

    def take_if(self, condition: Tensor, other: "StoredRows") -> None:
        """Copy `other` if the one value of `condition` is true. The host does not wait for it."""
        for new, old in zip(other.tensors(), self.tensors(), strict=True):
            torch.where(condition, new, old, out=old)


def update_in_fp32(
    update: Fp32Update,
    rows: StoredRows,
    grad: Tensor,
    *,
    state_names: Set[str],
    grad_scale: float,
    step: int,
    origin: int,
    grad_sq_norm: Tensor | None,
) -> None:
    """Decode `rows`, call `update`, and encode its results.

    Args:
        step: With `origin`, the index of the first value in its logical tensor, it seeds the
            stochastic rounding of compact state.
        grad_sq_norm: If it is not finite, `rows` keep their values. The host does not wait for it.
    """
    written = rows if grad_sq_norm is None else rows.clone()
    weight, master_extra, stored = written

    def noise(name: str) -> Tensor:
        return rounding_noise(noise_seed(key_of(step, name), origin), weight)

    # `view` makes aliases, so that an update which assigns to `.data` cannot detach our tensors.
    master = join_master(weight, master_extra).view(weight.shape)
    state = {name: _decode(stored, name).view(weight.shape) for name in state_names}
    given = dict(state)
    if update(master, (grad.float() * grad_scale).view(weight.shape), state) is not None:
        raise TypeError("Rule.update must change its tensors in place, and return nothing")
    if changed := state.keys() ^ state_names:
        raise ValueError(
            f"Rule.update added or removed state[{min(changed)!r}]; declare each tensor in the "
            "rule's `state`, and keep it"
        )

    # A newly assigned value may be another key's memory, or the weights', which are written next.
    state = {name: new if new is given[name] else new.clone() for name, new in state.items()}
    is_rounded = loses_bits(weight, master_extra)
    store_master(master, weight, master_extra, noise("master") if is_rounded else None)
    for name, values in state.items():
        if name in stored:
            stored[name].view(weight.shape).copy_(values)
        else:
            coded, scales = (stored[key] for key in codes.coded_names(name))
            codes.encode(values, coded, scales, noise(name) % codes.NOISE_LEVELS)

    if grad_sq_norm is not None:
        rows.take_if(grad_sq_norm.isfinite(), written)


def _decode(stored: Mapping[str, Tensor], name: str) -> Tensor:
    if name in stored:
        return stored[name]
    return codes.decode(*(stored[key] for key in codes.coded_names(name)))
