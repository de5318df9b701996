"""What a wrapper's algorithm is written with: gradients as vectors, and moves of the weights."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from shardwise.optim.base import Optimizer
from shardwise.optim.replay import keeping_statistics, mark_random_state
from shardwise.schedule.passes.runner import PassRunner, Terms
from shardwise.schedule.passes.sweeps import LATEST

Closure = Callable[[], Any]
Array = NDArray[np.float64]
_NORM_EPS = 1e-12


def kept_name(slot: int) -> str:
    return f"gradient_{slot}"


class NotFiniteError(Exception):
    """Ends a step, on every rank, at a gradient whose norm is not finite."""

    def __init__(self, norm: float) -> None:
        self.norm = norm


@dataclass(frozen=True)
class Gradient:
    """A linear combination of a step's gradients, over all parameters and ranks.

    Arithmetic only changes its factors. No tensor is made until `Passes` is given it.
    """

    passes: "Passes"
    terms: Terms

    def __add__(self, other: "Gradient") -> "Gradient":
        sums = {name: self.terms.get(name, 0.0) + factor for name, factor in other.terms.items()}
        return Gradient(self.passes, {**self.terms, **sums})

    def __sub__(self, other: "Gradient") -> "Gradient":
        return self + -1.0 * other

    def __rmul__(self, scale: float) -> "Gradient":
        return Gradient(self.passes, {name: float(scale) * f for name, f in self.terms.items()})

    def norm(self) -> float:
        return math.sqrt(max(self.passes.gram([self])[0, 0], 0.0))

    def orthogonal_to(self, other: "Gradient") -> "Gradient":
        """What is left of this vector without its projection on `other`."""
        product, squared = self.passes.inner_products([self, other], [other])[:, 0]
        return self - (product / squared if squared > 0 else 0.0) * other


class Passes:
    """The passes of one step.

    Attributes:
        results: What each pass's closure returned.
    """

    def __init__(self, base: torch.optim.Optimizer, model: nn.Module, runner: PassRunner) -> None:
        self.results: list[Any] = []
        self._base, self._model, self._runner = base, model, runner
        self._loss_scale = base.loss_scale if isinstance(base, Optimizer) else 1.0
        # One that clips measures its gradient, and skips the step itself if that is not finite.
        self._base_measures = (
            isinstance(base, Optimizer) and base.step_runner.settings.max_grad_norm is not None
        )
        self._rewind = mark_random_state()
        self._latest = LATEST  # the name under which the latest gradient is kept
        self._unstored: str | None = None  # that name, until the gradient has been copied there
        self._products: dict[frozenset[str], float] = {}

    def gradient(
        self, closure: Closure, *, keep: int | None = None, again: bool = False
    ) -> Gradient:
        """Clear the gradients, and run a pass at the present weights.

        Args:
            keep: The slot in which the gradient outlives the next pass, in place of any other.
            again: The batch is the first pass's, so it draws the same random numbers and adds
                nothing to batch statistics.
        """
        base, runner = self._base, self._runner
        if self._unstored:
            self._measure_latest()
            runner.store(self._unstored, {LATEST: 1.0})
        runner.release()
        runner.zero_grad()
        base.zero_grad()
        torch.clear_autocast_cache()  # which has casts of the earlier weights
        if again:
            self._rewind()
        with keeping_statistics(self._model) if again else nullcontext(), torch.enable_grad():
            self.results.append(closure())
        if isinstance(base, Optimizer):
            base.bind()
        runner.collect()
        self._unstored = None if keep is None else kept_name(keep)
        self._latest = self._unstored or LATEST
        self._forget(self._latest)
        return Gradient(self, {self._latest: 1.0})

    def gradients(self, closures: Sequence[Closure]) -> list[Gradient]:
        """A gradient for each loss. The last needs no slot."""
        kept = [self.gradient(closure, keep=slot) for slot, closure in enumerate(closures[:-1])]
        return [*kept, self.gradient(closures[-1])]

    def ascend(
        self, direction: Gradient, distance: float, *, further: bool = False, adaptive: bool = False
    ) -> None:
        """Move the weights `distance` along `direction`. The step restores them when it ends.

        Args:
            further: Start where the last move ended, and not at the original weights.
            adaptive: Measure each weight's part of the distance relative to the weight's size.
                `direction` must then be the latest gradient.
        """
        if adaptive:
            norm = math.sqrt(self._finite(self._runner.squared_norm(times_weights=True)))
        else:
            norm = direction.norm()
        # Backends add in different orders, which rounding to fp32 hides.
        norm = torch.tensor(norm / self._loss_scale, dtype=torch.float32, device="cpu").item()
        factor = float(distance) / (self._finite(norm) + _NORM_EPS) / self._loss_scale
        keep, self._unstored = self._unstored, None
        if keep:
            self._measure_latest()
        terms = self._stored(direction)
        self._runner.move(terms, factor, further=further, times_squares=adaptive, keep=keep)

    def gram(self, vectors: Sequence[Gradient]) -> Array:
        """The matrix of their inner products."""
        return self.inner_products(vectors, vectors)

    def inner_products(self, rows: Sequence[Gradient], columns: Sequence[Gradient]) -> Array:
        """A matrix of inner products. Each pair of gradients is multiplied once in a step."""
        lefts, rights = ({name for each in side for name in each.terms} for side in (rows, columns))
        if self._latest in lefts | rights:
            self._measure_latest()
        known = self._products
        missing = {frozenset((left, right)) for left in lefts for right in rights} - known.keys()
        if pairs := sorted((min(pair), max(pair)) for pair in missing):
            stored = [(self._where(left), self._where(right)) for left, right in pairs]
            known.update(
                zip(map(frozenset, pairs), self._runner.inner_products(stored), strict=True)
            )

        def product(row: Gradient, column: Gradient) -> float:
            terms = ((a, b) for a in row.terms.items() for b in column.terms.items())
            return math.fsum(f * g * known[frozenset((a, b))] for (a, f), (b, g) in terms)

        return np.array([[product(row, column) for column in columns] for row in rows])

    def combine(self, factors: Iterable[float], vectors: Sequence[Gradient]) -> Gradient:
        scaled = (float(factor) * vector for factor, vector in zip(factors, vectors, strict=True))
        return sum(scaled, Gradient(self, {}))

    def recall(self, name: str) -> Gradient:
        """One of the vectors that last from step to step. It is zero until `remember` sets it."""
        return Gradient(self, {name: 1.0})

    def remember(self, name: str, vector: Gradient) -> None:
        self._measure_latest()
        self._runner.store(name, self._stored(vector))
        self._forget(name)

    def hand_over(self, gradient: Gradient) -> None:
        """Make `gradient` the one that the base optimizer's next step uses."""
        if (terms := self._stored(gradient)) != {LATEST: 1.0}:
            self._measure_latest()
            self._runner.hand_over(terms)
        elif not self._base_measures:
            self._measure_latest()

    def _measure_latest(self) -> None:
        if (key := frozenset([self._latest])) not in self._products:
            self._products[key] = self._finite(self._runner.squared_norm())

    def _finite(self, value: float) -> float:
        if not math.isfinite(value):
            raise NotFiniteError(value)
        return value

    def _forget(self, name: str) -> None:
        self._products = {pair: value for pair, value in self._products.items() if name not in pair}

    def _where(self, name: str) -> str:
        return LATEST if name == self._latest else name

    def _stored(self, vector: Gradient) -> Terms:
        return {self._where(name): factor for name, factor in vector.terms.items()}
