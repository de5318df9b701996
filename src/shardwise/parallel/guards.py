"""Refuses changes to a model, made after `shard`, that DDP or FSDP2 would not follow.

The checks read only what the ranks have in common, so ranks that run one program raise together.
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.internals import parameters_by_name, tables_of, without_torch_function
from shardwise.parallel.internals.ddp import running_ddp
from shardwise.parallel.internals.fsdp import (
    Managed,
    managed_parameters,
    refresh_gradient_dtypes,
    sharded_parameters,
    shards_behind_gathered,
)
from shardwise.parallel.layout import is_dtensor
from shardwise.parallel.outsiders import OutsiderCheck

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


# Of each model in one of our DDP wrappers, the hook that must go if it is sharded again.
_inner_hooks: WeakKeyDictionary[nn.Module, RemovableHandle] = WeakKeyDictionary()


def guard_ddp(wrapper: DistributedDataParallel, mesh: "DeviceMesh") -> None:
    """Check, at each training forward, that DDP still averages every gradient."""
    guard = _DdpGuard(wrapper.module, mesh)
    wrapper.register_forward_pre_hook(_WrapperHook(guard, wrapper.module))
    if mesh.size() > 1:
        _inner_hooks[wrapper.module] = wrapper.module.register_forward_pre_hook(_InnerHook(guard))


def guard_fsdp(model: nn.Module, mesh: "DeviceMesh", device: torch.device) -> None:
    """Check, at each forward, that the model's parameters are still those that FSDP2 gathers."""
    # Ahead of FSDP2's hook, which puts its own parameters back over any others.
    model.register_forward_pre_hook(_FsdpGuard(model, mesh, device), prepend=True)


def remove_guards(model: nn.Module) -> None:
    """Forget an earlier DDP wrapper around `model`, or around a part of it."""
    for module in model.modules():
        if handle := _inner_hooks.pop(module, None):
            handle.remove()


def refuse_added(name: str) -> NoReturn:
    raise ValueError(
        f"{name} was added or replaced after shard(), so the ranks would not average its gradient; "
        "add adapters and heads, and resize or untie weights, before shard()"
    )


class CopiedHook:
    """A guard in a copy of its model. Models that users have pickled name this: do not move it."""

    def __call__(self, *_: object) -> None:
        pass


class _Hook:
    def __reduce__(self) -> tuple[type[CopiedHook], tuple[()]]:
        return CopiedHook, ()


class _Snapshot:
    """A model's modules and parameters, in a form that is far quicker to compare than to walk."""

    def __init__(self, model: nn.Module) -> None:
        self._tables = [table for module in model.modules() for table in tables_of(module)]
        shards = shards_behind_gathered(model)
        self._shard_ids = {key: id(shard) for key, shard in shards.items()}
        self._entries = list(self._read())  # held, so that no other object takes their ids
        self._params = [shards.get(id(param), param) for param in model.parameters()]
        self._summary = self._summarize()

    def is_current(self) -> bool:
        return self._summarize() == self._summary

    def _read(self) -> Iterator[Any]:
        return chain.from_iterable(map(dict.values, self._tables))

    def _summarize(self) -> tuple[list[int], list[Any]]:
        ids = list(map(id, self._read()))
        return list(map(self._shard_ids.get, ids, ids)), _describe(self._params)


def _describe(params: Sequence[Tensor]) -> list[Any]:
    """One flat list, since a tuple for each parameter would set off the garbage collector."""
    readers = methodcaller("numel"), attrgetter("dtype"), attrgetter("requires_grad")
    return [*chain.from_iterable(map(read, params) for read in readers)]


def _accumulator_of(param: Tensor) -> object:
    with without_torch_function():  # which would wait for the parameter's pending update
        return get_gradient_edge(param).node


def _real_parameters(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Not the tensors that `functional_call` puts in their places for one forward."""
    return ((name, p) for name, p in model.named_parameters() if isinstance(p, nn.Parameter))


class _DdpGuard:
    def __init__(self, model: nn.Module, mesh: "DeviceMesh") -> None:
        self.has_peers = mesh.size() > 1
        self.has_run = False
        # A parameter that is frozen now is in no bucket, and is `UnreducedGuard`'s concern.
        self._known = {
            id(param): (param, param.shape if param.requires_grad else None)
            for param in model.parameters()
        }
        self.snapshot: _Snapshot | None = None
        self._outsiders = OutsiderCheck(mesh, self._known)

    def check(self, model: nn.Module) -> None:
        if self.snapshot and self.snapshot.is_current():
            return
        for name, param in _real_parameters(model):
            if id(param) not in self._known:
                if param.requires_grad and self.has_peers:
                    refuse_added(name)
            elif (shape := self._known[id(param)][1]) is not None and shape != param.shape:
                _refuse_resized(name, shape, param)
        self.snapshot = _Snapshot(model)

    def watch_optimizers(self) -> None:
        self._outsiders.watch_optimizers()


class _WrapperHook(_Hook):
    def __init__(self, guard: _DdpGuard, model: nn.Module) -> None:
        self._guard = guard
        # DDP hooks the node that accumulates each gradient, and `model.to()` makes new ones.
        with torch.enable_grad():
            self._accumulators = [
                (name, param, _accumulator_of(param))
                for name, param in model.named_parameters()
                if param.requires_grad and guard.has_peers
            ]
        self._checked: _Snapshot | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, wrapper: DistributedDataParallel, *_: object) -> None:
        self._guard.has_run = True
        self._guard.watch_optimizers()
        if not torch.is_grad_enabled():
            return
        self._guard.check(wrapper.module)
        # Asking for a node is slow. A move, or a conversion that was undone, shows in the first.
        is_same, self._checked = self._guard.snapshot is self._checked, None
        for name, param, node in self._accumulators:
            if param.requires_grad:
                if _accumulator_of(param) is not node:
                    raise ValueError(
                        f"{name} was converted or moved after shard(), so DDP would no longer "
                        "average its gradient; call model.to(...) before shard()"
                    )
                if is_same:
                    break
        self._checked = self._guard.snapshot


class _InnerHook(_Hook):
    """Sees the training forwards that go around the wrapper."""

    def __init__(self, guard: _DdpGuard) -> None:
        self._guard = guard

    def __call__(self, model: nn.Module, *_: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled() or running_ddp():
            return
        if sharded_parameters(model):  # the user has gone over to `fully_shard`
            remove_guards(model)
            return
        self._guard.check(model)
        if not self._guard.has_run:
            warnings.warn(
                "gradients are averaged only through the wrapper that shard() returned, which has "
                "not been called; write model = shardwise.shard(model, ...)",
                RuntimeWarning,
                stacklevel=2,
            )


class _FsdpGuard(_Hook):
    def __init__(self, model: nn.Module, mesh: "DeviceMesh", device: torch.device) -> None:
        self._has_peers, self._device = mesh.size() > 1, device
        self._shard_ids = set(map(id, sharded_parameters(model)))
        # FSDP2 ignores scalars and `kept_whole`'s others. Whatever is in their places is averaged.
        names = [n.rpartition(".") for n, p in model.named_parameters() if not is_dtensor(p)]
        self._scalars = [
            (parameters_by_name(model.get_submodule(path)), key) for path, _, key in names
        ]
        self._snapshot: _Snapshot | None = None
        self._is_fit_to_train = False
        self._averaged = set(map(id, model.parameters()))
        self._outsiders = OutsiderCheck(mesh, self._averaged)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: nn.Module, *_: object) -> None:
        self._outsiders.watch_optimizers()
        is_training = torch.is_grad_enabled()
        is_same = self._snapshot and self._snapshot.is_current()
        if is_same and (self._is_fit_to_train or not is_training):
            return
        managed = managed_parameters(model)
        names, added = self._check_places(model, managed)
        if is_training:
            for name, param in added:
                if param.requires_grad and self._has_peers:
                    refuse_added(name)
            _require_one_dtype(managed, names)
            refresh_gradient_dtypes(model)
        self._shard_ids = {id(each.shard) for each in managed}
        self._averaged.clear()
        self._averaged.update(self._shard_ids, self._scalar_ids())
        self._snapshot, self._is_fit_to_train = _Snapshot(model), is_training

    def _scalar_ids(self) -> set[int]:
        return {id(table.get(key)) for table, key in self._scalars}

    def _check_places(
        self, model: nn.Module, managed: list[Managed]
    ) -> tuple[dict[int, str], list[tuple[str, Tensor]]]:
        """Returns the names of the shards by `id`, and the plain parameters that were added."""
        at_place = {place: each for each in managed for place in each.places}
        stand_ins = {
            id(t) for each in managed for t in (each.shard, each.gathered) if t is not None
        }
        scalars = self._scalar_ids()
        names: dict[int, str] = {}
        added: list[tuple[str, Tensor]] = []
        owners: dict[int, Managed] = {}

        def visit(module: nn.Module, path: str, above: tuple[nn.Module, ...]) -> None:
            children, params = tables_of(module)
            for key in dict.fromkeys((*params, *keys_in.get(module, ()))):
                name, param = path + key, params.get(key)
                if each := at_place.get((module, key)):
                    if owners.setdefault(id(each.shard), each) is not each:
                        _refuse_replaced(name)
                    self._check_managed(name, param, each, stand_ins)
                    if not any(unit in above for unit in each.gathered_by):
                        _refuse_replaced(name)
                    names.setdefault(id(each.shard), name)
                elif id(param) in stand_ins or is_dtensor(param):
                    _refuse_replaced(name)
                elif isinstance(param, nn.Parameter) and id(param) not in scalars:
                    if param.device.type != self._device.type:
                        refuse_added(name)
                    added.append((name, param))
            for key, child in children.items():
                if child is not None and child not in above:
                    visit(child, f"{path}{key}.", (*above, child))

        keys_in: dict[nn.Module, list[str]] = {}
        for module, key in at_place:
            keys_in.setdefault(module, []).append(key)
        visit(model, "", (model,))
        return names, added

    def _check_managed(self, name: str, param: Any, each: Managed, stand_ins: set[int]) -> None:
        if param is None or (param is not each.shard and param is not each.gathered):
            if not (is_dtensor(param) and id(param) not in stand_ins and self._adopts(each, param)):
                _refuse_replaced(name)
            if param.shape != each.shape:
                _refuse_resized(name, each.shape, param)
        if each.shard.shape != each.shape:
            _refuse_resized(name, each.shape, each.shard)
        if each.gathered is not None and each.gathered.dtype != each.shard.dtype:
            raise ValueError(
                f"{name} was converted to {each.shard.dtype} after FSDP2 had begun to gather it as "
                f"{each.gathered.dtype}; call model.to(...) before the first forward"
            )

    def _adopts(self, each: Managed, param: Tensor) -> bool:
        """Whether FSDP2 takes a new shard in the place of its own, as after `assign=True`."""
        if id(each.shard) not in self._shard_ids:  # it has, and will restore the weight's ties
            return True
        return self._snapshot is None and all(
            parameters_by_name(module).get(key) is param for module, key in each.places
        )


def _require_one_dtype(managed: list[Managed], names: dict[int, str]) -> None:
    first: dict[tuple[nn.Module, ...], Tensor] = {}
    for each in managed:
        if (shard := each.shard).requires_grad:
            other = first.setdefault(each.gathered_by, shard)
            if other.dtype != shard.dtype:
                mixed = (
                    f"{names.get(id(p), 'a removed weight')} is {p.dtype}" for p in (other, shard)
                )
                raise ValueError(
                    f"{' and '.join(mixed)}, but stages 2 and 3 need one type among a block's "
                    "trained parameters; unfreeze or convert them before shard()"
                )


def _refuse_resized(name: str, shape: torch.Size, param: Tensor) -> NoReturn:
    raise ValueError(
        f"{name} was resized from {tuple(shape)} to {tuple(param.shape)} after shard(); "
        "resize it before shard()"
    )


def _refuse_replaced(name: str) -> NoReturn:
    raise ValueError(
        f"{name} was replaced, removed, tied, untied or moved after shard(), which FSDP2 cannot "
        "follow; make that change before shard()"
    )
