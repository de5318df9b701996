"""ZeRO stages 2 and 3, on FSDP2."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwise.parallel.internals import reshard, sharded_parameters, write_count

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_guarded: WeakSet[nn.Module] = WeakSet()


def apply_fsdp(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: "DeviceMesh",
    device: torch.device,
    *,
    keep_gathered: bool,
    reduce_dtype: torch.dtype | None,
) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # FSDP2 cannot shard a scalar, and does not reduce the gradients of what it ignores.
    scalars = {param for param in model.parameters() if param.ndim == 0}
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=reduce_dtype),
        "ignored_params": scalars,
    }
    if keep_gathered:
        options["reshard_after_forward"] = False
    # A block at a time, so that the device never holds the whole model.
    copied: set[int] = set()
    for module in (*_self_contained(model, blocks), model):
        for tensor in (*module.parameters(), *module.buffers()):
            if id(tensor) not in copied:
                _copy_from_first_rank(tensor, mesh, device)
        fully_shard(module, **options)
        copied.update(map(id, (*module.parameters(), *module.buffers())))
    for scalar in scalars:
        trained = scalar.requires_grad
        scalar.requires_grad_().register_hook(partial(_average, mesh))
        scalar.requires_grad_(trained)
    drop_stale_copies(model)


def drop_stale_copies(model: nn.Module) -> None:
    """After a forward with no backward, FSDP2 keeps gathered weights, and would go on using them
    once the shards have been updated. Make it gather them again."""
    if model in _guarded or not sharded_parameters(model):
        return
    _guarded.add(model)
    seen = [-1]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(module: nn.Module, _: object) -> None:
        writes = sum(map(write_count, sharded_parameters(module)))
        if writes != seen[0]:
            seen[0] = writes
            reshard(module)

    model.register_forward_pre_hook(check, prepend=True)


def _self_contained(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with the rest, inner ones first.

    The others are left to the root, where their weights stay tied.
    """
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))

    def is_self_contained(block: nn.Module) -> bool:
        inside = Counter(id(param) for _, param in block.named_parameters(remove_duplicate=False))
        # A block that is listed twice would have its gradients reduced in two parts.
        return len(names[block]) == 1 and all(uses[key] == count for key, count in inside.items())

    return sorted(filter(is_self_contained, blocks), key=lambda block: -names[block][0].count("."))


def _copy_from_first_rank(tensor: Tensor, mesh: "DeviceMesh", device: torch.device) -> None:
    """As DDP does, so that every stage starts from the same weights whatever each rank's seed."""
    if tensor.is_meta:
        return
    tensor.data = tensor.data.to(device).contiguous()
    for group in mesh.get_all_groups():
        if group.size() > 1 and tensor.numel():
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), group=group, group_src=0)


def _average(mesh: "DeviceMesh", grad: Tensor) -> Tensor:
    grad = grad / mesh.size()
    for group in mesh.get_all_groups():
        dist.all_reduce(grad, group=group)
    return grad
