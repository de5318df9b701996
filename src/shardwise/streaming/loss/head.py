"""Run a language model's head so that it returns log-probabilities instead of logits.

The weight is read only inside the head's own forward, where its hooks have made it ready: FSDP2
has gathered it, the optimizer has updated it, and ZeroFlow has perturbed it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.internals.modules import output_hooks_of
from shardwise.parallel.layout import is_dtensor
from shardwise.streaming.loss.tiles import LogitsTransform, target_log_probs

# The packages whose forward hooks do not depend on what a module's output means.
_HOOKS_FOR_ANY_OUTPUT = ("torch.distributed.fsdp.", "shardwise.")


@contextmanager
def shadowing(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Hide attributes behind other values, leaving a module's children and parameters in place."""
    own = vars(owner)
    hidden = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(hidden)


def obstacle_in(head: nn.Module | None) -> str | None:
    """Say why the logits of `head` cannot be computed in tiles, or return None if they can."""
    if head is None:
        return "it has no single head"
    for layer in _layers(head):
        if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
            return f"its head, a {type(layer).__name__}, is not a plain linear layer"
        for param in layer.parameters():
            if hasattr(param, "__tensor_flatten__") and not is_dtensor(param):
                return f"its head's weight is a {type(param).__name__}"
    for module in head.modules():
        for hook in output_hooks_of(module):
            if not (getattr(hook, "__module__", None) or "").startswith(_HOOKS_FOR_ANY_OUTPUT):
                return "a hook reads the output of its head, or that output's gradient"
    return None


def log_probs_from(
    head: nn.Module,
    hidden: Tensor,
    rows: Tensor,
    targets: Tensor,
    transform: LogitsTransform,
    dtype: torch.dtype,
) -> Tensor:
    """Call `head` on `hidden`, for the result of `target_log_probs` in the place of logits."""
    computed = []

    def forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, inputs.shape[-1])
        computed.append(
            target_log_probs(flat, layer.weight, layer.bias, rows, targets, transform, dtype)
        )
        return computed[0]

    returned: Tensor = call_with_forward(head, forward, hidden)
    # FSDP2's `output_dtype` would round them to 16 bits.
    return returned if returned.dtype == computed[0].dtype else computed[0]


def call_with_forward(head: nn.Module, forward: Callable[..., Any], hidden: Tensor) -> Any:
    """Call `head` and its hooks, with `forward(layer, hidden)` in its linear layer's place."""
    with ExitStack() as stack:
        for layer in _layers(head):
            stack.enter_context(shadowing(layer, {"forward": partial(forward, layer)}))
        return head(hidden)


def vocabulary_size(head: nn.Module) -> int:
    return int(_layers(head)[-1].out_features)


def _layers(head: Any) -> list[Any]:
    """Return the layers of which `head` runs one: PEFT's `modules_to_save` keeps copies."""
    if type(head).__name__.endswith("ModulesToSaveWrapper"):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]
