"""What shardwise knows about how a model is parallelised. It is held weakly, for each module."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

if TYPE_CHECKING:
    from shardwise.parallel.ddp import Relay
    from shardwise.parallel.layout import Sharding


@dataclass
class ParallelState:
    """One module's sharding state. It must not refer to that module, or neither would be freed."""

    #: Of a model: the `blocks=` that `shard` gathers one at a time, if the user named any.
    blocks: list[ref[nn.Module]] | None = None
    #: Of a model at stage 2 or 3: the keywords of `shard` that say where its shards are.
    shard_keywords: dict[str, Any] = field(default_factory=dict)
    #: Of a model at stage 2 or 3: the names of the parameters that `shard` left whole.
    kept_whole: list[str] = field(default_factory=list)
    #: Of an embedding or a head that `shard` gathers on its own: when a forward needs it.
    runs: Literal["before blocks", "after blocks"] | None = None
    #: Of a model: the DDP wrapper that a framework has put around it.
    wrapper: ref[nn.Module] | None = None
    #: Whether `recovery.guard_passes` has hooked it. Only then are the next four kept.
    is_guarded: bool = False
    is_in_forward: bool = False
    is_in_backward: bool = False
    thread: int = 0  # that ran the last forward
    shard_writes: int = -1  # the sum of the shards' version counters at that forward
    #: Of a DDP wrapper: whether its next backward will average gradients, and how often that has
    #: been cancelled because the backward never came.
    awaits_reduction: bool = False
    cancellations: int = 0
    #: Of a DDP wrapper: its communication hook.
    relay: "Relay | None" = None
    #: Of a DDP wrapper at ZeRO stage 1: how the state of these parameters is split.
    zero1_sharding: "Sharding | None" = None
    zero1_param_ids: set[int] = field(default_factory=set)


_states: WeakKeyDictionary[nn.Module, ParallelState] = WeakKeyDictionary()


def parallel_state(module: nn.Module) -> ParallelState:
    return _states.setdefault(module, ParallelState())


def embedding_and_head(model: nn.Module) -> list[nn.Module]:
    """The modules outside the blocks of `model` that `shard` gathers on their own."""
    return [module for module in model.modules() if module in _states and _states[module].runs]


def guarded_models() -> list[nn.Module]:
    return [module for module, state in list(_states.items()) if state.is_guarded]


def zero1_sharding_of(param: Tensor) -> "Sharding | None":
    """Return how the optimizer state of `param` is split at stage 1, or None at other stages."""
    return next(
        (s.zero1_sharding for s in _states.values() if id(param) in s.zero1_param_ids), None
    )
