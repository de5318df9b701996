"""Lets TRL's fused loss read the weight of a head that FSDP2 gathers only around its own forward.

With `fused_lm_head=True`, TRL runs the model's backbone, and then reads `lm_head.weight` without
calling the head. It would find a shard in host memory, and the ranks would not average its
gradient. So the head is called after the backbone, and TRL is given copies of its parameters.
"""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.internals.modules import forward_hooks_of
from shardwise.parallel.layout import is_dtensor
from shardwise.streaming.loss import causal_model_in
from shardwise.streaming.loss.head import call_with_forward, obstacle_in, shadowing


def gather_head_for_trl(model: nn.Module) -> None:
    """Hook a sharded causal model, once, so that TRL's fused loss finds its head's whole weight."""
    is_hooked = any(isinstance(hook, _HeadCopies) for hook in forward_hooks_of(model))
    if causal_model_in(model) is not None and not is_hooked:
        copies = _HeadCopies()
        model.register_forward_pre_hook(copies.before_forward, with_kwargs=True)
        model.register_forward_hook(copies, always_call=True)


class _HeadCopies:
    """The hooks of one model. It is itself the one that runs after the forward."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def before_forward(self, model: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
        self._stack.close()  # Ctrl-C skips the hook after the forward.
        causal = causal_model_in(model)
        head = causal.get_output_embeddings()
        if not (kwargs.get("fused_lm_head") and sharded_parameters(head)):
            return
        if not (obstacle := obstacle_in(head)):
            hook = causal.base_model.register_forward_hook(
                lambda *given: self._copy(head, given[2])
            )
            self._stack.enter_context(hook)
        # A head that `shard` set apart by itself may be read, and is then held until backward ends.
        elif is_dtensor(head.weight):
            raise ValueError(f"TRL's loss cannot run on this sharded model, because {obstacle}")

    def __call__(self, *_: object) -> None:
        self._stack.close()

    def _copy(self, head: nn.Module, output: Any) -> None:
        # The hidden states pass through too, since their gradient makes FSDP2 reduce the head's.
        output.last_hidden_state, copies = call_with_forward(
            head, _copies, output.last_hidden_state
        )
        self._stack.enter_context(shadowing(head, copies))


def _copies(layer: nn.Linear, hidden: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    params = {"weight": layer.weight, "bias": layer.bias}
    return hidden.clone(), {name: each.clone() for name, each in params.items() if each is not None}
