"""The private parts of FSDP2."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.internals import replace_tensor

_HIDDEN = "_shardwise_is_hidden"


def _fsdp_groups(model: nn.Module) -> Iterator[Any]:
    # Importing FSDP takes a second, and no module can be sharded unless it is already imported.
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    states = (m._get_fsdp_state() for m in model.modules() if isinstance(m, fsdp.FSDPModule))
    for state in dict.fromkeys(states):
        if hasattr(state, "_fsdp_param_groups"):
            yield from state._fsdp_param_groups
        elif state._fsdp_param_group is not None:  # torch 2.11
            yield state._fsdp_param_group


def shards_behind_gathered(model: nn.Module) -> dict[int, Tensor]:
    """Map the `id` of each of FSDP2's gathered copies to the sharded parameter that it replaces."""
    return {
        id(param._unsharded_param): param.sharded_param
        for group in _fsdp_groups(model)
        for param in group.fsdp_params
        if hasattr(param, "_unsharded_param")
    }


class Shard:
    """This rank's part of one of FSDP2's parameters."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._wrap: Callable[[Tensor], Tensor] = partial(type(inner).to_sharded_dtensor, inner)

    @property
    def param(self) -> nn.Parameter:
        param: nn.Parameter = self._inner.sharded_param
        return param

    @property
    def padded(self) -> Tensor:
        """The shard's flat memory, padded to the same length on every rank, which FSDP2 gathers."""
        padded: Tensor = self._inner._sharded_param_data
        return padded

    @property
    def has_gathered_gradient(self) -> bool:
        """Whether this rank has a gradient of the whole parameter that FSDP2 has yet to reduce."""
        gathered = getattr(self._inner, "_unsharded_param", None)
        has_sum = self._inner.unsharded_accumulated_grad is not None
        return has_sum or (gathered is not None and gathered.grad is not None)

    def drop_gathered_gradient(self) -> None:
        self._inner.unsharded_accumulated_grad = None
        if hasattr(self._inner, "_unsharded_param"):
            self._inner._unsharded_param.grad = None

    def zero_gathered_gradient(self) -> None:
        gathered = self._inner._unsharded_param
        gathered.grad = torch.zeros_like(gathered)

    def move_to(self, padded: Tensor) -> None:
        """Store the shard in `padded` from now on. The parameter stays the same object."""
        size = self._inner.sharded_size
        local = padded[: size.numel()].view(size)
        if self.param.device == padded.device:
            self._inner.sharded_param._local_tensor = local
        else:
            replace_tensor(self.param, self._wrap(local))
        self._inner._sharded_param_data = padded

    def divert(self, fetch: Callable[[], Tensor], place_for_gradient: Callable[[], Tensor]) -> None:
        """Make FSDP2 read this shard, and write its gradient, through two callbacks.

        Args:
            fetch: Returns a copy of `padded` on the device.
            place_for_gradient: Returns host memory of the size of `padded`, for the gradient.
        """
        wrap = self._wrap

        def to_sharded_dtensor(inner: Any, grad: Tensor) -> Tensor:
            # FSDP2 waits for this event when backward ends, but calls the hooks at once.
            lags = grad.is_cuda and not inner.sharded_param._post_accumulate_grad_hooks
            place = place_for_gradient()[: grad.numel()].view(grad.shape)
            place.copy_(grad, non_blocking=lags)
            if lags:
                inner.grad_offload_event = torch.cuda.current_stream().record_event()
            return wrap(place)

        def adds_to_earlier(inner: Any) -> bool:
            if adds := inner.sharded_param.grad is not None:
                place_for_gradient()  # pages that memory in before FSDP2 adds to it
            return adds

        members = {
            "all_gather_inputs": property(lambda _: [fetch()]),
            "to_sharded_dtensor": to_sharded_dtensor,
            # FSDP2 then moves only a gradient that it must add to an earlier one.
            "offload_to_cpu": property(adds_to_earlier),
        }
        self._inner.__class__ = type("DivertedParam", (type(self._inner),), members)


class Unit:
    """The parameters that FSDP2 gathers together."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.device: torch.device = group.device
        self.module: nn.Module = group.modules[0]
        self.shards = [Shard(inner) for inner in group.fsdp_params]
        self.is_whole: bool = group.mesh_info.shard_mesh_size == 1  # this rank has every row

    @property
    def is_hidden(self) -> bool:
        """Whether `hide_gathered` has put the shards back, while the gathered weights live on."""
        return bool(self.group.is_unsharded and getattr(self.group, _HIDDEN, False))

    def observe(self, before_gather: Callable[[], None], before_reduce: Callable[[], None]) -> None:
        """Call these before each all-gather and each reduction, and enable `hide_gathered`."""
        base = type(self.group)

        def unshard(group: Any, *args: Any, **kwargs: Any) -> None:
            if self.is_hidden:
                for inner in group.fsdp_params:
                    inner.to_unsharded()
            elif not group.is_unsharded and group._all_gather_result is None:
                before_gather()
            setattr(group, _HIDDEN, False)
            base.unshard(group, *args, **kwargs)

        def wait_for_unshard(group: Any) -> None:
            # The first call makes tensors for life, which training could not use if they were
            # inference tensors.
            with torch.inference_mode(False), torch.no_grad():
                base.wait_for_unshard(group)

        def post_backward(group: Any, *args: Any) -> None:
            if group.reduce_grads:
                before_reduce()
            base.post_backward(group, *args)

        members = {f.__name__: f for f in (unshard, wait_for_unshard, post_backward)}
        self.group.__class__ = type("ObservedGroup", (base,), {**members, _HIDDEN: False})

    def hide_gathered(self) -> None:
        """Put the shards back in the modules until the next pass, but keep the gathered weights."""
        if self.group.is_unsharded and hasattr(self.group, _HIDDEN):
            setattr(self.group, _HIDDEN, True)
            for inner in self.group.fsdp_params:
                inner._setattr_on_modules(inner.sharded_param)

    def reshard(self) -> None:
        self.group.reshard()

    def wait_for_updates(self) -> None:
        """Run the all-gather pre-hooks, which wait for pending updates of these parameters."""
        if isinstance(self.group.unshard, _HookedUnshard):
            self.group.unshard.run_hooks()


def units_of(model: nn.Module) -> list[Unit]:
    return [Unit(group) for group in _fsdp_groups(model)]


class _HookedUnshard:
    """Replaces an FSDP2 parameter group's `unshard` method, to run hooks before the all-gather."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.hooks: OrderedDict[int, Callable[[list[Tensor]], None]] = OrderedDict()

    def run_hooks(self) -> None:
        for hook in tuple(self.hooks.values()):
            hook([param.sharded_param for param in self.group.fsdp_params])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.run_hooks()
        return type(self.group).unshard(self.group, *args, **kwargs)


def register_all_gather_pre_hook(
    model: nn.Module, hook: Callable[[list[Tensor]], None]
) -> list[RemovableHandle]:
    """Call `hook(parameters)` before FSDP2 reads their shards, for a prefetch too."""
    handles = []
    for group in _fsdp_groups(model):
        if not isinstance(group.unshard, _HookedUnshard):
            group.unshard = _HookedUnshard(group)
        handle = RemovableHandle(group.unshard.hooks)
        group.unshard.hooks[handle.id] = hook
        handles.append(handle)
    return handles


def sharded_parameters(model: nn.Module) -> list[Tensor]:
    """The parameters that FSDP2 manages, whether or not gathered copies stand in for them now."""
    return [param.sharded_param for group in _fsdp_groups(model) for param in group.fsdp_params]


def reshard(model: nn.Module) -> None:
    """Drop the gathered copies that FSDP2 keeps after a forward with no backward."""
    for group in _fsdp_groups(model):
        group.reshard()


def drop_gathered_gradients(model: nn.Module) -> None:
    """Clear every gradient of `model` that FSDP2 has yet to reduce."""
    for unit in units_of(model):
        for shard in unit.shards:
            shard.drop_gathered_gradient()


def reset_after_error(model: nn.Module) -> None:
    """Make FSDP2 forget a pass that stopped halfway, and drop what it had gathered."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return
    for module in (m for m in model.modules() if isinstance(m, fsdp.FSDPModule)):
        state = module._get_fsdp_state()
        if not hasattr(module, "reset_iter_state"):  # torch 2.11
            for each in (state, *_fsdp_groups(module)):
                each._training_state = type(each._training_state).IDLE
            state._comm_ctx.post_forward_order = []
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
        elif state._is_root:
            module.reset_iter_state()
        if state._is_root:
            for group in _fsdp_groups(module):
                group.finalize_backward()  # which waits for copies, and drops a prefetch
    reshard(model)


class Managed:
    """What FSDP2 remembers of one parameter."""

    def __init__(self, group: Any, inner: Any) -> None:
        info = inner._module_info
        self.shard: Tensor = inner.sharded_param
        self.shape: torch.Size = inner._orig_size
        #: The copy that stands in during a pass, once there has been one.
        self.gathered: Tensor | None = getattr(inner, "_unsharded_param", None)
        #: Each module that gets that copy, and under which name.
        self.places: list[tuple[nn.Module, str]] = [
            (info.module, info.param_name),
            *zip(info.shared_modules, info.shared_param_names, strict=True),
        ]
        #: The modules whose forward gathers it.
        self.gathered_by: tuple[nn.Module, ...] = group.modules


def managed_parameters(model: nn.Module) -> list[Managed]:
    return [Managed(group, inner) for group in _fsdp_groups(model) for inner in group.fsdp_params]


def refresh_gradient_dtypes(model: nn.Module) -> None:
    """FSDP2 chooses them once, and chooses none for a block that is frozen at that time."""
    for group in _fsdp_groups(model):
        group._init_mp_dtypes()


def is_in_forward(root: Any) -> bool:
    """Whether a module that was given to `fully_shard` is running."""
    return bool(root._get_fsdp_state()._training_state.name == "FORWARD")


@contextmanager
def as_if_in_forward(module: nn.Module) -> Iterator[None]:
    """Run the forward hooks of FSDP2 and shardwise around a block, with no inputs or output.

    Calls of `module` inside the block run only its other hooks.
    """

    def own(hooks: dict[int, Any]) -> list[int]:
        sources = {
            key: getattr(getattr(h, "func", h), "__module__", "") for key, h in hooks.items()
        }
        prefixes = ("torch.distributed.fsdp.", "shardwise.")
        return [key for key, source in sources.items() if (source or "").startswith(prefixes)]

    def run(
        keys: list[int], hooks: dict[int, Any], with_kwargs: Container[int], *output: Any
    ) -> None:
        for key in keys:
            if hook := hooks.get(key):
                hook(module, (), *([{}] if key in with_kwargs else []), *output)

    before, after = module._forward_pre_hooks, module._forward_hooks
    try:
        run(own(before), before, module._forward_pre_hooks_with_kwargs)
        with _muted(before, own(before)), _muted(after, own(after)):
            yield
    except BaseException:
        reset_after_error(module)
        always = [key for key in own(after) if key in module._forward_hooks_always_called]
        run(always, after, module._forward_hooks_with_kwargs, None)
        raise
    run(own(after), after, module._forward_hooks_with_kwargs, ())


@contextmanager
def _muted(hooks: dict[int, Any], keys: list[int]) -> Iterator[None]:
    originals = {key: hooks[key] for key in keys}
    hooks.update(dict.fromkeys(keys, lambda *_: None))
    try:
        yield
    finally:
        hooks.update({key: hook for key, hook in originals.items() if key in hooks})
