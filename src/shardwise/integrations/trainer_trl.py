"""What TRL's trainers do to a model's weights, adapted to a model that is sharded."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardwise.integrations.trainer_trl_head import gather_head_for_trl
from shardwise.parallel.internals.fsdp import sharded_parameters
from shardwise.parallel.layout import Layout, is_dtensor
from shardwise.parallel.ranks import on_every_rank


@contextmanager
def constructing_trainer(arguments: Iterable[Any]) -> Iterator[None]:
    """A context for the constructor of a trainer that is given these arguments."""
    given = list(arguments)
    hashes_weights = any(getattr(each, "precompute_ref_log_probs", False) for each in given)
    with ExitStack() as stack:
        for model in given:
            if isinstance(model, nn.Module) and sharded_parameters(model):
                gather_head_for_trl(model)
                if hashes_weights:
                    stack.enter_context(model.register_state_dict_post_hook(_digest_shards))
                if hasattr(type(model), "add_adapter"):
                    vars(model)["add_adapter"] = _refuse_reference_adapter
                    stack.callback(vars(model).pop, "add_adapter")
        yield


def adapt_callbacks(callbacks: Iterable[Any]) -> None:
    """Let the callback behind `sync_ref_model` mix models that are not sharded alike."""
    for callback in callbacks:
        if hasattr(callback, "sync_target_model"):
            callback.sync_target_model = _mix_into


def _digest_shards(_: nn.Module, entries: dict[str, Any], *__: object) -> None:
    """TRL names its cache by a hash of the state dict, and cannot read a DTensor."""

    def digest(shard: Tensor) -> bytes:
        return hashlib.sha256(shard.cpu().reshape(-1).view(torch.uint8).numpy().data).digest()

    names = [name for name, value in entries.items() if is_dtensor(value)]
    by_rank = on_every_rank(lambda: [digest(entries[name].detach().to_local()) for name in names])
    for name, *digests in zip(names, *by_rank, strict=True):
        entries[name] = torch.tensor(list(b"".join(digests)), dtype=torch.uint8, device="cpu")


def _refuse_reference_adapter(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "this trainer adds a reference adapter to a PEFT model, which it cannot do after shard(); "
        "pass ref_model=, or give it the unsharded model and set fsdp=True"
    )


@torch.no_grad()
def _mix_into(model: nn.Module, target_model: nn.Module, alpha: float) -> None:
    """Move each weight of `target_model` by the share `alpha` of the way to that of `model`."""
    pairs = zip(target_model.named_parameters(), model.parameters(), strict=True)
    for (name, target), param in pairs:
        source = param.detach()
        if is_dtensor(source):
            on_mesh: Any = source.to(source.device_mesh.device_type)
            source = on_mesh.full_tensor()
        layout = Layout.of(target, name) if is_dtensor(target) else None
        own, source = (layout.local(target), layout.local(source)) if layout else (target, source)
        own.mul_(1.0 - alpha).add_(source.to(own.device), alpha=alpha)
