"""Agreement between all the ranks, on the host, whatever backend trains the model."""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from shardwise.parallel.collectives import world_size

T = TypeVar("T")

_host_groups: WeakKeyDictionary[object, "dist.ProcessGroup"] = WeakKeyDictionary()


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def host_group() -> "dist.ProcessGroup":
    """A gloo group of all the ranks, which must all make the first call."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


def on_every_rank(work: Callable[[], T], error_type: type[Exception] = RuntimeError) -> list[T]:
    """Every rank's result of `work`. If it raises on any rank, this raises on all of them."""
    if world_size() == 1:
        return [work()]
    group = host_group()
    outcomes: list[tuple[str | None, T]] = [None] * world_size()  # type: ignore[list-item]
    try:
        result = work()
    except BaseException as error:
        message = (
            str(error) if isinstance(error, error_type) else f"{type(error).__name__}: {error}"
        )
        dist.all_gather_object(outcomes, (message, None), group=group)
        raise
    dist.all_gather_object(outcomes, (None, result), group=group)
    for index, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise error_type(f"{failure} (on rank {index})")
    return [result for _, result in outcomes]


def together(work: Callable[[], T], error_type: type[Exception] = RuntimeError) -> T:
    """This rank's result of `work`. If it raises on any rank, this raises on all of them."""
    results = []
    on_every_rank(lambda: results.append(work()), error_type)
    return results[0]
