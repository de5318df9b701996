"""`shard`: the ZeRO stages, on PyTorch's own engines."""

import os
from itertools import zip_longest
from typing import TYPE_CHECKING, Literal
from weakref import ref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.parallel.collectives import world_size
from shardwise.parallel.ddp import UnreducedGuard, relay_of
from shardwise.parallel.embeddings import find_embedding_and_head
from shardwise.parallel.fsdp import apply_fsdp, check_dtypes, self_contained
from shardwise.parallel.guards import guard_ddp, guard_fsdp, remove_guards
from shardwise.parallel.internals import is_flattened
from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.launch import join_processes
from shardwise.parallel.layout import Sharding, can_be_sharded, is_dtensor
from shardwise.parallel.meta import note_unset_buffers
from shardwise.parallel.methods import adapt_methods
from shardwise.parallel.offload import ParamOffload, blocks_within
from shardwise.parallel.ranks import on_every_rank, side_group
from shardwise.parallel.recovery import guard_passes
from shardwise.parallel.state import parallel_state
from shardwise.parallel.structure import Blocks, choose_blocks, unwrap
from shardwise.storage.policy import TIERS
from shardwise.storage.sizes import parse_bytes

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def shard(
    model: nn.Module,
    stage: int = 3,
    *,
    params: Literal["device", "cpu", "disk"] = "device",
    path: str | os.PathLike[str] | None = None,
    device_budget: int | str = 0,
    mesh: "DeviceMesh | None" = None,
    blocks: Blocks | None = None,
    reduce_dtype: torch.dtype | None = None,
) -> nn.Module:
    """Shard `model` over the ranks, as one of the ZeRO stages, and return the model to train.

    Every rank starts from rank 0's weights, on its own GPU if it has one, and that GPU becomes the
    current device. A model that is already on a GPU stays there, unless that would put several
    ranks on GPU 0. The process group is started if necessary, from `torchrun`'s environment or for
    this process alone.

    Args:
        model: A plain model. At stages 2 and 3 it may be on the meta device, for `load` to fill.
        stage: What is split over the ranks: 0, nothing (DDP); 1, optimizer state; 2, gradients
            too; 3, parameters too. Stages 0 and 1 return a DDP wrapper. Stage 2 keeps a gathered
            copy of the weights from forward to backward, so 3 is the one that saves memory.
        params: Where the shards of the parameters and of their gradients are stored: on the
            "device", or at stages 2 and 3 in host memory ("cpu") or files ("disk"). Each block is
            then copied to the device for forward and backward, and is updated on the CPU.
        path: With "disk", the folder under which each process creates a private one for its files.
        device_budget: With "cpu" or "disk", how much device memory each process may fill with the
            first blocks' shards and gradients, which then stay there and are updated there. A
            number of bytes, or a string such as "8GiB". It must be the same on every rank.
        mesh: The ranks to use; all of them by default. At stages 2 and 3 a 2-D mesh is HSDP:
            replicas along its first dimension and shards along its second.
        blocks: At stages 2 and 3, the modules that are gathered one at a time, or their classes.
            With `overlap`, a forward also waits for updates by these blocks. The default is the
            elements of the outermost `ModuleList`s, or else of a `Sequential` model; and with
            offloaded parameters, an embedding and a head that are not tied.
        reduce_dtype: The dtype in which gradients are averaged. The default is their own.

    Returns:
        A DDP wrapper around `model` at stages 0 and 1, and otherwise `model` itself.

    Example:
        >>> model = sw.shard(model, stage=3, params="cpu")
        >>> optimizer = sw.AdamW(model.parameters(), model=model)
    """
    _check(model, stage, mesh, reduce_dtype)
    _check_offload(stage, params, path)
    budget = _parse_budget(device_budget, params)
    chosen = choose_blocks(model, blocks)
    if stage >= 2:
        check_dtypes(model, chosen)

    gpus = {param.device.index for param in model.parameters() if param.is_cuda}
    device_type = mesh.device_type if mesh is not None else "cuda" if gpus else None
    device = join_processes(device_type, gpus.pop() if len(gpus) == 1 else None)
    mesh = _complete(mesh, device)
    if mesh.size() == world_size():
        _require_one_model(model, budget)
    remove_guards(model)
    if stage >= 2:
        if blocks is not None:
            parallel_state(unwrap(model)).blocks = list(map(ref, chosen))
        parallel_state(model).shard_keywords = {"params": params, "path": path, "mesh": mesh}
        note_unset_buffers(model)
        offload, embedding_and_head = None, []
        if params != "device":
            resident = blocks_within(budget, self_contained(model, chosen), mesh.shape[-1])
            offload = ParamOffload(model, device, mesh.shape[-1], path, resident)
            if blocks is None:
                embedding_and_head = self_contained(model, find_embedding_and_head(model, chosen))
        apply_fsdp(
            model,
            chosen,
            mesh,
            device,
            keep_gathered=stage == 2,
            reduce_dtype=reduce_dtype,
            offload=offload,
            embedding_and_head=embedding_and_head,
        )
        guard_fsdp(model, mesh, device)
        adapt_methods(model)
        return model

    group = mesh.get_group()
    wrapper = DistributedDataParallel(
        model.to(device),
        device_ids=[device] if device.type == "cuda" else None,
        process_group=group,
        # This also fixes the buckets, and with them the order of every sum, across a resume.
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
    )
    # Always install the hook, so that gradients round alike whether or not an optimizer uses it.
    relay_of(wrapper, reduce_dtype)
    guard_ddp(wrapper, mesh)
    guard_passes(wrapper)
    if group.size() > 1:
        UnreducedGuard(wrapper)
    if stage == 1 and group.size() > 1:
        state = parallel_state(wrapper)
        state.zero1_sharding = Sharding(mesh, 0, side_group("zero1", group))
        state.zero1_param_ids = {id(p) for p in wrapper.parameters() if can_be_sharded(p)}
    return wrapper


def _check(
    model: nn.Module, stage: int, mesh: "DeviceMesh | None", reduce_dtype: torch.dtype | None
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if type(stage) is not int or not 0 <= stage <= 3:
        raise ValueError(f"stage must be 0, 1, 2 or 3, not {stage!r}")
    if reduce_dtype not in (None, *WEIGHT_DTYPES):
        raise ValueError(f"reduce_dtype must be fp32, bf16 or fp16, not {reduce_dtype!r}")
    if mesh is not None and mesh.ndim > (2 if stage >= 2 else 1):
        raise ValueError(
            f"stage {stage} cannot use a {mesh.ndim}-D mesh: a 2-D one (HSDP) needs stage 2 or 3, "
            "and none takes more"
        )
    if (
        sharded_parameters(model)
        or any(isinstance(module, DistributedDataParallel) for module in model.modules())
        or any(is_dtensor(param) or is_flattened(param) for param in model.parameters())
    ):
        raise ValueError("this model is already wrapped or sharded; give shard() the plain model")
    if stage < 2 and any(param.is_meta for param in model.parameters()):
        raise ValueError(f"stage {stage} needs a model with values, not one on the meta device")


def _check_offload(stage: int, params: str, path: str | os.PathLike[str] | None) -> None:
    if params not in TIERS:
        raise ValueError(f"params must be 'device', 'cpu' or 'disk', not {params!r}")
    if params != "device" and stage < 2:
        raise ValueError(
            f"params={params!r} needs stage 2 or 3: at stage {stage}, DDP keeps every parameter "
            "on the device"
        )
    if (params == "disk") != bool(path):
        raise ValueError("params='disk' needs a folder as path=, which nothing else takes")


def _parse_budget(device_budget: int | str, params: str) -> int:
    try:
        budget = parse_bytes(device_budget)
    except ValueError as error:
        raise ValueError(f"device_budget: {error}") from None
    if budget and params == "device":
        raise ValueError(
            "device_budget has no meaning with params='device', which keeps every block there; "
            "use it with params='cpu' or 'disk'"
        )
    return budget


def _require_one_model(model: nn.Module, budget: int) -> None:
    """Raise if the ranks' models or budgets differ, which would hang their collectives."""
    own = [
        f"{name} as {tensor.dtype} {tuple(tensor.shape)}{' with no values' * tensor.is_meta}"
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    ]
    own.append(f"a device_budget of {budget} bytes")
    first, *others = on_every_rank(lambda: own)
    for rank, other in enumerate(others, start=1):
        for here, there in zip_longest(first, other, fillvalue="nothing more"):
            if here != there:
                raise ValueError(f"rank 0's model has {here}, where rank {rank}'s has {there}")


def _complete(mesh: "DeviceMesh | None", device: torch.device) -> "DeviceMesh":
    """Return a mesh of all ranks if `mesh` is None, and name the dimensions of a 2-D one."""
    from torch.distributed.device_mesh import DeviceMesh

    if mesh is None:
        assert torch.distributed.group.WORLD
        return DeviceMesh.from_group(torch.distributed.group.WORLD, device.type)
    if mesh.ndim == 2 and not mesh.mesh_dim_names:  # FSDP2 insists on names
        names = ("replicate", "shard")
        return DeviceMesh.from_group(
            mesh.get_all_groups(), device.type, mesh.mesh, mesh_dim_names=names
        )
    return mesh
