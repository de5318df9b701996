"""The private parts of FSDP2."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.internals import replace_tensor
from shardwise.parallel.param_guards import guard_weights, release_weights

_HIDDEN = "_shardwise_is_hidden"
_UNIT = "_shardwise_unit"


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

    @property
    def gathered(self) -> nn.Parameter:
        """The whole parameter. It has memory only while its unit is gathered."""
        if not hasattr(self._inner, "_unsharded_param"):
            self.allocate_gathered()
            self.free_gathered()
        gathered: nn.Parameter = self._inner._unsharded_param
        return gathered

    def allocate_gathered(self) -> Tensor:
        """Give the whole parameter memory on the current stream, and return that, flat."""
        inner = self._inner
        # The first call makes tensors for life, which training could not use if they were
        # inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            sizes, ranks = [self.padded.numel()], inner.mesh_info.shard_mesh_size
            inner.init_all_gather_outputs(sizes, [self.padded.dtype], ranks, inner.device)
            inner.alloc_all_gather_outputs()
            inner.init_unsharded_param()
        memory: Tensor = inner.all_gather_outputs[0]
        return memory

    def free_gathered(self) -> None:
        self._inner.free_unsharded_param()

    def wrap(self, local: Tensor) -> Tensor:
        """Present this rank's rows of a gradient as a tensor that is sharded like the parameter."""
        return self._wrap(local)

    def divert(self, fetch: Callable[[], Tensor], store: Callable[[Tensor], Tensor]) -> None:
        """Make FSDP2 read this shard, and write its gradient, through two callbacks.

        Args:
            fetch: Returns the values of `padded` on the device.
            store: Takes this rank's rows of the reduced gradient, on the stream that reduced them,
                and returns the new `.grad`. FSDP2 calls it only if `.grad` is None.
        """
        members = {
            "all_gather_inputs": property(lambda _: [fetch()]),
            "to_sharded_dtensor": lambda _, grad: store(grad),
        }
        self._inner.offload_to_cpu = False
        self._inner.__class__ = type("DivertedParam", (type(self._inner),), members)


class Unit:
    """The parameters that FSDP2 gathers together."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.device: torch.device = group.device
        self.module: nn.Module = group.modules[0]
        self.shards = [Shard(inner) for inner in group.fsdp_params]
        self.is_whole: bool = group.mesh_info.shard_mesh_size == 1  # this rank has every row
        #: Whether, like the root's, its weights stay gathered and its gradients unreduced until
        #: backward ends. Only a unit that is observed obeys this.
        self.is_held = False
        self._is_guarded = False

    @property
    def is_gathered(self) -> bool:
        return bool(self.group.is_unsharded)

    @property
    def is_hidden(self) -> bool:
        """Whether `hide_gathered` has put the shards back, while the gathered weights live on."""
        return self.is_gathered and getattr(self.group, _HIDDEN, False)

    @property
    def gathers_in_backward(self) -> bool:
        return bool(self.group.unshard_in_backward)

    @gathers_in_backward.setter
    def gathers_in_backward(self, value: bool) -> None:
        self.group.unshard_in_backward = value

    @property
    def is_last_backward(self) -> bool:
        """False under `set_is_last_backward(False)`, when FSDP2 does not finalize a backward."""
        module: Any = self.module
        return bool(module._get_fsdp_state()._state_ctx.is_last_backward)

    def observe(self, before_gather: Callable[[], None], before_reduce: Callable[[], None]) -> None:
        """Call these before each all-gather and each reduction, and enable `hide_gathered`."""
        base = type(self.group)

        def unshard(group: Any, *args: Any, **kwargs: Any) -> None:
            is_skipped = (
                group._training_state.name == "PRE_BACKWARD" and not self.gathers_in_backward
            )
            if self.is_hidden:
                for inner in group.fsdp_params:
                    inner.to_unsharded()
            elif not (group.is_unsharded or is_skipped) and group._all_gather_result is None:
                before_gather()
            setattr(group, _HIDDEN, False)
            base.unshard(group, *args, **kwargs)

        def wait_for_unshard(group: Any) -> None:
            with torch.inference_mode(False), torch.no_grad():  # see `Shard.allocate_gathered`
                base.wait_for_unshard(group)

        def reshard(group: Any) -> None:
            if not (self.is_held and group._training_state.name == "FORWARD"):
                base.reshard(group)

        def post_backward(group: Any, *args: Any) -> None:
            if not self.is_held:
                if group.reduce_grads:
                    before_reduce()
                base.post_backward(group, *args)

        def finalize_backward(group: Any) -> None:
            if self.is_held:
                self.is_held = False
                with self._idle():
                    group.post_backward()
            base.finalize_backward(group)

        methods = unshard, wait_for_unshard, reshard, post_backward, finalize_backward
        members = {method.__name__: method for method in methods}
        self.group.__class__ = type("ObservedGroup", (base,), {**members, _HIDDEN: False})

    def surround_reductions(
        self, reducing: Callable[[], AbstractContextManager[None]], finish: Callable[[], None]
    ) -> None:
        """Run each reduction inside `reducing()`, and call `finish` when a backward has ended."""
        base = type(self.group)

        def post_backward(group: Any, *args: Any) -> None:
            with reducing():
                base.post_backward(group, *args)

        def finalize_backward(group: Any) -> None:
            base.finalize_backward(group)
            finish()

        members = {method.__name__: method for method in (post_backward, finalize_backward)}
        self.group.__class__ = type("SurroundedGroup", (base,), members)

    def gather(self) -> None:
        with self._idle():
            self.group.unshard()
            self.group.wait_for_unshard()

    def guard(self, before_use: Callable[[], None]) -> None:
        """Put the whole parameters in the modules, gathered or not, until `release_guard`.

        Args:
            before_use: Is called before anything uses their values, and must gather them.
        """
        self.release_guard()
        self._is_guarded = True
        for shard, inner in zip(self.shards, self.group.fsdp_params, strict=True):
            shard.gathered.requires_grad_(shard.param.requires_grad)
            inner._setattr_on_modules(shard.gathered)
            guard_weights(shard.gathered, before_use)

    def release_guard(self) -> None:
        if self._is_guarded:
            self._is_guarded = False
            for shard, inner in zip(self.shards, self.group.fsdp_params, strict=True):
                release_weights(shard.gathered)
                if not self.is_gathered:
                    inner._setattr_on_modules(shard.param)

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

    def _idle(self) -> AbstractContextManager[None]:
        idle = type(self.group._training_state).IDLE
        context: AbstractContextManager[None] = self.group.use_training_state(idle)
        return context


def units_of(model: nn.Module) -> list[Unit]:
    """The units of `model`, in the order of its modules. A unit is always the same object."""
    groups = list(_fsdp_groups(model))
    for group in groups:
        if not hasattr(group, _UNIT):
            setattr(group, _UNIT, Unit(group))
    return [getattr(group, _UNIT) for group in groups]


def initialize(root: Any) -> None:
    """Make `root` FSDP2's root module, which would otherwise be the first one to be called."""
    root._get_fsdp_state()._lazy_init()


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
    for unit in units_of(model):
        unit.is_held = False
        unit.release_guard()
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
