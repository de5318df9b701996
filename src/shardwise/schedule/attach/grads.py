"""Hooks that offer each gradient to the optimizer in backward, once it is reduced over ranks."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakMethod

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.collectives import world_size
from shardwise.parallel.ddp import relay_of, wrappers_of
from shardwise.parallel.downloads import download_of
from shardwise.parallel.internals import after_backward
from shardwise.parallel.layout import is_dtensor
from shardwise.parallel.param_guards import clear_gradient
from shardwise.schedule.attach.taken_grads import TakenGradients
from shardwise.schedule.hooks import WeakHook
from shardwise.schedule.state.param_state import ParamState, sparse_gradient_error

#: Is offered gradients, and says whether it took them.
Taker = Callable[[Sequence[tuple[ParamState, Tensor]]], bool]


class _GradientHook(WeakHook):
    awaits_download = True  # see `Downloader`


class GradHooks:
    """Uses a communication hook for parameters under DDP, and otherwise a hook on each parameter.

    Args:
        mode: The optimizer's keyword that calls for these hooks, for error messages.
    """

    def __init__(
        self,
        model: nn.Module,
        param_states: Mapping[int, ParamState],
        take: WeakMethod[Taker],
        taken: TakenGradients,
        mode: str,
    ) -> None:
        self.is_closed = False
        self._param_states = param_states
        self._weak_take = take
        self._taken = taken
        self.handles: list[RemovableHandle] = []
        self._taken_from_buckets: set[ParamState] = set()

        for module in model.modules():  # now, and not after later layers have been updated
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            if is_sparse and (state := param_states.get(id(module.weight))):
                raise sparse_gradient_error(state.spec.name)

        wrappers = wrappers_of(model)
        bucketed = {id(param) for wrapper in wrappers for param in wrapper.parameters()}
        self._bucketed = [state for key, state in param_states.items() if key in bucketed]
        direct = [state for key, state in param_states.items() if key not in bucketed]
        self._model, self._mode, self._unreduced = model, mode, None
        if direct and world_size() > 1 and not any(is_dtensor(state.param) for state in direct):
            self._unreduced, direct = direct[0], []
        for wrapper in wrappers:
            relay = relay_of(wrapper)
            self.handles.append(relay.listen(WeakHook(self._on_bucket)))
        self._frozen = [state for state in direct if not state.param.requires_grad]
        for state in direct:
            if state.param.requires_grad:
                hook = _GradientHook(self._on_gradient)
                self.handles.append(state.param.register_post_accumulate_grad_hook(hook))

    def misses_parameters(self) -> bool:
        """Whether a parameter that got no hook has since been unfrozen, or been wrapped in DDP."""
        is_wrapped = self._unreduced and not self._bucketed and wrappers_of(self._model)
        return bool(is_wrapped) or any(state.param.requires_grad for state in self._frozen)

    def forget_last_backward(self) -> None:
        """Before a forward, in case that backward raised."""
        self._taken_from_buckets.clear()

    def require_reduction(self) -> None:
        """Raise if several ranks would each update a parameter by their own gradient."""
        if self._unreduced:
            raise RuntimeError(
                f"{self._mode} takes gradients before backward ends, but there are {world_size()} "
                f"ranks and nothing reduces the gradient of {self._unreduced.spec.name}; call the "
                "model through its DDP wrapper, or what shardwise.shard returned"
            )

    def close(self) -> None:
        self.is_closed = True
        for handle in self.handles:
            handle.remove()

    def _take(self, offered: Sequence[tuple[ParamState, Tensor]]) -> bool:
        take = self._weak_take()
        if is_taken := take is not None and take(offered):
            self._taken.add(state for state, _ in offered)
        return is_taken

    def _on_gradient(self, param: Tensor) -> None:
        states = [self._param_states[id(param)]]
        if (download := download_of(param)) and not download.has_arrived:
            download.on_arrival.append(WeakHook(self._offer_own, states))
        else:
            self._offer_own(states)

    def _offer_own(self, param_states: Sequence[ParamState]) -> None:
        offered = [
            (state, state.param.grad) for state in param_states if state.param.grad is not None
        ]
        if offered and self._take(offered):
            for state, _ in offered:
                clear_gradient(state.param)

    def _on_bucket(self, gradients: Sequence[tuple[Tensor, Tensor]], is_last: bool) -> None:
        offered = [
            (self._param_states[id(p)], grad)
            for p, grad in gradients
            if id(p) in self._param_states
        ]
        if offered and self._take(offered):
            self._taken_from_buckets.update(state for state, _ in offered)
        if is_last:
            after_backward(self._after_reduction)

    def _after_reduction(self) -> None:
        taken, self._taken_from_buckets = self._taken_from_buckets, set()
        for state in taken:
            clear_gradient(state.param)  # DDP has just put a copy there
        self._offer_own(self._bucketed)
