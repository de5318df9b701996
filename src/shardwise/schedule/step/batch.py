"""The parameters that take part in a step, with their gradients."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from shardwise.schedule.rule import Update
from shardwise.schedule.state.param_state import ParamState


class Batch:
    """Parameters with their gradients and updates, as parallel lists, which are cheap to build."""

    def __init__(self) -> None:
        self.param_states: list[ParamState] = []
        self.grads: list[Tensor | None] = []  # None if it is offloaded, or the step uses none
        self.updates: list[Update] = []

    def add(self, state: ParamState, grad: Tensor | None, update: Update) -> None:
        self.param_states.append(state)
        self.grads.append(grad)
        self.updates.append(update)

    def only(self, indices: Sequence[int]) -> "Batch":
        """The batch of the parameters at these indices."""
        batch = Batch()
        for index in indices:
            batch.add(self.param_states[index], self.grads[index], self.updates[index])
        return batch

    def split_matrices(self) -> tuple["Batch", "Batch"]:
        """The parameters that their rule takes as whole matrices, and the others."""
        matrices, others = Batch(), Batch()
        for state, grad, update in self:
            (matrices if state.spec.needs.matrix_shape else others).add(state, grad, update)
        return matrices, others

    def __iter__(self) -> Iterator[tuple[ParamState, Tensor | None, Update]]:
        return zip(self.param_states, self.grads, self.updates, strict=True)
