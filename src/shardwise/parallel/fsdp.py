"""ZeRO stages 2 and 3, on FSDP2."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shardwise.parallel.embeddings import GatherOnUse
from shardwise.parallel.internals import is_in_backward
from shardwise.parallel.internals.fsdp import is_in_forward, reset_after_error, reshard, units_of
from shardwise.parallel.layout import can_be_sharded
from shardwise.parallel.lockstep import Lockstep
from shardwise.parallel.offload import ParamOffload
from shardwise.parallel.recovery import guard_passes
from shardwise.parallel.replacement import follow_replacements, live_optimizers, mark_replaced
from shardwise.parallel.state import parallel_state

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The share of a 16-bit block's values that every rank may hold whole, because they are in fp32.
_MOST_IN_FP32 = 0.1


def apply_fsdp(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    mesh: "DeviceMesh",
    device: torch.device,
    *,
    keep_gathered: bool,
    reduce_dtype: torch.dtype | None,
    offload: ParamOffload | None,
    embedding_and_head: Sequence[nn.Module],
) -> None:
    """Apply `fully_shard` to each block and then to `model`, starting from rank 0's weights.

    Args:
        embedding_and_head: Modules outside the blocks that are gathered on their own too.
    """
    from torch.distributed.fsdp import (
        CPUOffloadPolicy,
        MixedPrecisionPolicy,
        OffloadPolicy,
        fully_shard,
    )

    ignored = kept_whole(model, blocks)
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(reduce_dtype=reduce_dtype),
        "ignored_params": ignored,
    }
    first = [module for module in embedding_and_head if isinstance(module, nn.Embedding)]
    last = [module for module in embedding_and_head if module not in first]
    in_order = [*first, *self_contained(model, blocks), *last]
    # Backward begins with the module that ran last, and nothing could hide a second upload of it.
    stay_gathered = {model, *in_order} if keep_gathered else set(in_order[-1:] if offload else ())
    # Shard one block at a time, so that the device never holds the whole model.
    copied: set[int] = set()
    for module in (*_inner_first(model, in_order), model):
        whole = dict(module.named_parameters())
        given = {name: param.data for name, param in whole.items() if id(param) not in copied}
        for tensor in (*whole.values(), *module.buffers()):
            if id(tensor) not in copied:
                _copy_from_first_rank(tensor, mesh, device)
        is_offloaded = offload and module not in offload.resident
        policy = CPUOffloadPolicy(pin_memory=False) if is_offloaded else OffloadPolicy()
        reshards = False if module in stay_gathered else None
        fully_shard(module, offload_policy=policy, reshard_after_forward=reshards, **options)
        if offload:
            offload.adopt(units_of(module))
        for name, shard in module.named_parameters():
            if shard is not whole[name]:
                mark_replaced(whole[name], shard)
                if name in given:  # a reference to the old parameter must not hold GPU memory
                    whole[name].data = given[name]
        for optimizer in live_optimizers:
            follow_replacements(optimizer.param_groups)
        copied.update(map(id, (*module.parameters(), *module.buffers())))
    units, names = units_of(model), {module: name for name, module in model.named_modules()}
    lockstep = Lockstep(mesh, units, [names[unit.module] or "the root module" for unit in units])
    model.register_forward_hook(lockstep.after_forward)
    if places := [name for name, p in model.named_parameters() if p in ignored and p.numel()]:
        _average_whole(model, places, mesh, lockstep)
        parallel_state(model).kept_whole = places
    if embedding_and_head:
        GatherOnUse(model, embedding_and_head, lockstep)
    for module in embedding_and_head:
        parallel_state(module).runs = "before blocks" if module in first else "after blocks"
    if offload:
        offload.expect_order([model, *in_order])
        model.register_forward_pre_hook(offload.before_forward, prepend=True)
        model.register_forward_hook(offload.after_forward)
        for module in {*embedding_and_head, *in_order[-1:]}:
            _reshard_around_lone_calls(model, module, offload)
    guard_passes(model)


def kept_whole(model: nn.Module, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
    """The parameters that FSDP2 must ignore, and that every rank keeps on its device.

    Besides those without rows, they are the few fp32 weights of a 16-bit block, such as a router's.
    """
    whole = {param for param in model.parameters() if not can_be_sharded(param)}
    for own in _parameters_by_block(model, blocks):
        trained = [param for param in own.values() if param.requires_grad]
        wide = [param for param in trained if param.dtype == torch.float32]
        most = _MOST_IN_FP32 * sum(param.numel() for param in own.values())
        if len(wide) < len(trained) and sum(param.numel() for param in wide) <= most:
            whole.update(wide)
    return whole


def _parameters_by_block(
    model: nn.Module, blocks: Sequence[nn.Module]
) -> Iterator[dict[str, nn.Parameter]]:
    names = {id(param): name for name, param in model.named_parameters() if can_be_sharded(param)}
    for module in (*_inner_first(model, self_contained(model, blocks)), model):
        yield {names.pop(id(p)): p for p in module.parameters() if id(p) in names}


def check_dtypes(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Raise if a block mixes dtypes, since FSDP2 reduces a block's gradients in one buffer."""
    whole = kept_whole(model, blocks)
    for params in _parameters_by_block(model, blocks):
        own = {name: param for name, param in params.items() if param not in whole}
        examples = {param.dtype: name for name, param in own.items() if param.requires_grad}
        if len(examples) > 1:
            mixed = " and ".join(f"{name} is {dtype}" for dtype, name in examples.items())
            raise ValueError(
                f"{mixed}, but stages 2 and 3 need one type in a block; convert the model, or "
                "list the odd modules in blocks="
            )


def _reshard_around_lone_calls(model: nn.Module, module: nn.Module, offload: ParamOffload) -> None:
    """Only a forward of `model` notices that weights which stayed gathered have gone stale."""

    def is_alone() -> bool:
        return not (is_in_forward(model) or is_in_backward())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(*_: object) -> None:
        if is_alone():
            reshard(module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(_: nn.Module, __: object, output: object) -> None:
        if is_alone():
            if output is None:  # as it is if the call has raised
                reset_after_error(model)
            reshard(module)
            offload.after_forward()

    module.register_forward_pre_hook(before, prepend=True)
    module.register_forward_hook(after, always_call=True)


def _average_whole(
    model: nn.Module, places: Sequence[str], mesh: "DeviceMesh", lockstep: Lockstep
) -> None:
    """Hook the parameters at `places`, which FSDP2 ignores, to average their gradients."""
    handles: list[RemovableHandle] = []

    # Register the hooks at every forward, since a parameter loses them when it is materialized.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hook_again(*_: object) -> None:
        while handles:
            handles.pop().remove()
        for (owner, name), action in zip(owners, actions, strict=True):
            if (param := getattr(owner, name)).requires_grad:
                handles.append(param.register_hook(partial(_average, mesh, lockstep, action)))

    owners = [(model.get_submodule(p.rpartition(".")[0]), p.rpartition(".")[2]) for p in places]
    actions = [lockstep.add_action(f"average the gradient of {place}") for place in places]
    model.register_forward_pre_hook(hook_again)


def self_contained(model: nn.Module, blocks: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the blocks that share no parameter with the rest of the model, in its order.

    The other blocks are sharded with the root module, so that their weights stay tied.
    """
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))

    def is_self_contained(block: nn.Module) -> bool:
        inside = Counter(id(param) for _, param in block.named_parameters(remove_duplicate=False))
        # A block that is listed twice would have its gradients reduced in two parts.
        return len(names[block]) == 1 and all(uses[key] == count for key, count in inside.items())

    chosen = set(blocks)
    return [module for module in names if module in chosen and is_self_contained(module)]


def _inner_first(model: nn.Module, modules: Sequence[nn.Module]) -> list[nn.Module]:
    depths = {module: name.count(".") for name, module in model.named_modules()}
    return sorted(modules, key=lambda module: -depths[module])


def _copy_from_first_rank(tensor: Tensor, mesh: "DeviceMesh", device: torch.device) -> None:
    """Broadcast rank 0's values as DDP does, so that the ranks' seeds do not matter."""
    if tensor.is_meta:
        tensor.data = tensor.data.contiguous()
        return
    tensor.data = tensor.data.to(device).contiguous()
    for group in mesh.get_all_groups():
        if group.size() > 1 and tensor.numel():
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), group=group, group_src=0)


def _average(mesh: "DeviceMesh", lockstep: Lockstep, action: int, grad: Tensor) -> Tensor:
    lockstep.agree(action)
    grad = (grad / mesh.size()).contiguous()
    for group in mesh.get_all_groups():
        dist.all_reduce(grad, group=group)
    return grad
