"""Gets reduced gradients out of DDP while backward is still running.

A parameter's own hook fires before DDP has reduced its gradient, so this is a communication hook.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.internals.ddp import running_ddp
from shardwise.parallel.ranks import for_host
from shardwise.parallel.state import parallel_state

#: A callback that gets (parameter, reduced gradient) pairs, and whether DDP has sent its last
#: bucket. Gradients that it does not get are in `.grad` when backward ends.
Listener = Callable[[Sequence[tuple[Tensor, Tensor]], bool], None]


class _Reduction(NamedTuple):
    done: torch.futures.Future[Tensor]
    gradients: list[tuple[Tensor, Tensor]]
    uses: Tensor | None  # on the host: for each parameter, how many ranks had a gradient for it
    counting: "dist.Work | None"


class Relay:
    """A communication hook that averages buckets as DDP would, and then tells its listeners.

    Models that users have pickled name this class and `UnreducedGuard`: do not move them.
    """

    def __init__(self, wrapper: DistributedDataParallel, reduce_dtype: torch.dtype | None) -> None:
        self._group = wrapper.process_group
        self._may_be_unused = wrapper.find_unused_parameters or wrapper.static_graph
        self._reduce_dtype = reduce_dtype
        self._listeners: OrderedDict[int, Listener] = OrderedDict()
        self._in_flight: _Reduction | None = None
        self._unfinished: list[torch.futures.Future[Tensor]] = []

    def listen(self, listener: Listener) -> RemovableHandle:
        handle = RemovableHandle(self._listeners)
        self._listeners[handle.id] = listener
        return handle

    def wait_for_reductions(self) -> None:
        """After a backward has raised: let its reductions end, since they write to the buckets."""
        while self._unfinished:
            self._unfinished.pop().wait()

    def __reduce__(self) -> tuple[type[object], tuple[()]]:
        return object, ()  # a copy of the wrapper has a new reducer, without this hook

    def reduce(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        """Start averaging `bucket`, and give the listeners the previous bucket's gradients."""
        buffer, params = bucket.buffer(), bucket.parameters()
        uses = counting = None
        if self._listeners and self._may_be_unused and not bucket.is_last():
            # A bucket holds zeros for a parameter that no rank used, and that one gets no update.
            # Counted on the host, since reading the count off a GPU would stall backward.
            is_used = [param.grad is not None for param in params]
            uses = torch.tensor(is_used, dtype=torch.int32, device="cpu")
            if self._group.size() > 1:
                counting = dist.all_reduce(uses, group=for_host(self._group), async_op=True)
        sent = buffer.to(self._reduce_dtype or buffer.dtype).mul_(1 / self._group.size())
        work = dist.all_reduce(sent, group=self._group, async_op=True)
        done: torch.futures.Future[Tensor] = work.get_future().then(
            lambda future: buffer.copy_(future.value()[0])
        )
        self._unfinished = [*(self._unfinished if bucket.index() else ()), done]

        # Listeners get each bucket when the next one starts, so that this thread seldom waits, and
        # every rank acts in the same order.
        previous = self._in_flight if bucket.index() else None
        self._in_flight = None
        if self._listeners:
            if not bucket.is_last():
                gradients = list(zip(params, bucket.gradients(), strict=True))
                self._in_flight = _Reduction(done, gradients, uses, counting)
            finished = _wait(previous) if previous else []
            for listener in tuple(self._listeners.values()):
                listener(finished, bucket.is_last())
        return done


def _wait(reduction: _Reduction) -> list[tuple[Tensor, Tensor]]:
    """Wait for a bucket's all-reduce, and return its (parameter, averaged gradient) pairs."""
    reduction.done.wait()
    if reduction.counting:
        reduction.counting.wait()
    uses = reduction.uses.tolist() if reduction.uses is not None else None
    return [
        (param, grad)
        for index, (param, grad) in enumerate(reduction.gradients)
        # A bucket stores gradients with their parameters' strides, but shows them as contiguous.
        if param.is_contiguous() and (uses is None or uses[index])
    ]


def relay_of(wrapper: DistributedDataParallel, reduce_dtype: torch.dtype | None = None) -> Relay:
    """Return the wrapper's `Relay`, installing it on the first call. DDP allows only one hook."""
    state = parallel_state(wrapper)
    if state.relay is None:
        relay = Relay(wrapper, reduce_dtype)
        try:
            wrapper.register_comm_hook(relay, Relay.reduce)
        except RuntimeError as error:
            raise RuntimeError(
                "overlap='backward' and offload_grads need DDP's communication hook, but this "
                "wrapper already has one; remove it, or use overlap='forward'"
            ) from error
        state.relay = relay
    return state.relay


def wrappers_of(model: nn.Module) -> list[DistributedDataParallel]:
    """Return the DDP wrappers inside `model`, and the one around it once that has been called."""
    state = parallel_state(model)
    if (running := running_ddp()) is not None and model in running.modules():
        state.wrapper = ref(running)
    around = state.wrapper() if state.wrapper else None
    modules = (around or model).modules()
    return [module for module in modules if isinstance(module, DistributedDataParallel)]


@contextmanager
def forward_only(model: nn.Module) -> Iterator[None]:
    """Stop DDP from looking for unused parameters, which breaks forward-mode differentiation."""
    searching = [wrapper for wrapper in wrappers_of(model) if wrapper.find_unused_parameters]
    for wrapper in searching:
        wrapper.find_unused_parameters = False
    try:
        yield
    finally:
        for wrapper in searching:
            wrapper.find_unused_parameters = True


class UnreducedGuard:
    """Refuses to train a parameter that was frozen when DDP made its buckets."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._frozen = [(n, p) for n, p in wrapper.module.named_parameters() if not p.requires_grad]
        wrapper.register_forward_pre_hook(self._before_wrapper)

    def _before_wrapper(self, *_: object) -> None:
        for name, param in self._frozen if torch.is_grad_enabled() else ():
            if param.requires_grad:
                raise RuntimeError(
                    f"{name} was frozen when shard() wrapped the model, so DDP would not average "
                    "its gradient; freeze it after shard(), or use stage 2 or 3"
                )

    def _before_model(self, *_: object) -> None:
        """Models that were pickled by shardwise 0.1.0 have this method as a hook."""
