"""`recompute`: blocks outside, micro-batches inside."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from shardwise.parallel.internals import is_replica
from shardwise.parallel.internals.modules import forward_hooks_of
from shardwise.parallel.state import parallel_state
from shardwise.parallel.structure import Blocks, blocks_of, choose_blocks, unwrap
from shardwise.streaming.attention import attend_by_segment
from shardwise.streaming.blocks import BlockForward, BlockSettings
from shardwise.streaming.loss import tile_loss, untile_loss
from shardwise.streaming.tiles import TiledForward, token_wise_modules

Model = TypeVar("Model", bound=nn.Module)

# The names under which transformers' models take a cache.
_CACHES = ("cache", "past_key_values", "cache_params", "state")


def recompute(
    model: Model,
    *,
    micro_batch_size: int | None = None,
    offload: bool = False,
    blocks: Blocks | None = None,
    tiled_loss: bool = True,
) -> Model:
    """Make each block of `model` run its batch in micro-batches, and recompute them in backward.

    Call the model once with a step's whole batch. Each block then runs all the micro-batches while
    its weights are on the device, so offloaded or sharded weights move once, and not once for each
    micro-batch. Only the blocks' inputs are kept for backward. It may come before or after `shard`,
    and replaces transformers' own gradient checkpointing. A second call replaces the settings.

    A block whose results would change in micro-batches, such as one with batch statistics, runs
    the whole batch, with a warning.

    Args:
        model: Any module, plain or as `shard` returned it. It is changed in place.
        micro_batch_size: How many rows a block runs at a time. Rows are the first dimension of the
            block's first tensor. The default is all of them.
        offload: Keep the blocks' inputs in pinned host memory between forward and backward.
            It changes nothing for a model that runs on the CPU.
        blocks: The modules to recompute, or their classes. The default is those that `shard` was
            given, or the elements of the outermost `ModuleList`s, or else of a `Sequential` model.
        tiled_loss: Make a transformers causal language model that is called with `labels` in
            training compute its loss in tiles. Its output's `logits` is then None.

    Returns:
        `model` itself.

    Raises:
        ValueError: The model has no blocks. A forward raises it for a block that changes its
            input or its parameters in place.

    Example:
        >>> model = sw.shard(model, stage=3, params="cpu")
        >>> model = sw.recompute(model, micro_batch_size=1, offload=True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if micro_batch_size is not None and (type(micro_batch_size) is not int or micro_batch_size < 1):
        raise ValueError(f"micro_batch_size must be a positive integer, not {micro_batch_size!r}")
    inner = unwrap(model)
    chosen = _outermost_blocks(inner, blocks)

    for module in inner.modules():
        BlockForward.remove_from(module)
        TiledForward.remove_from(module)
    settings = BlockSettings(micro_batch_size, offload)
    for block in chosen:
        BlockForward(block, settings)
    for module in dict.fromkeys(token_wise_modules(inner, set(chosen))):
        TiledForward(module)
    (tile_loss if tiled_loss else untile_loss)(model)
    attend_by_segment(inner)
    _hook_once(inner, _refuse_data_parallel)
    for module in inner.modules():
        if hasattr(type(module), "base_model_prefix"):  # a model of transformers
            _hook_once(module, _without_cache)
            _hook_once(module, _without_own_checkpointing)
    return model


def unsliced_blocks(model: nn.Module) -> list[str]:
    """Name the blocks that have had to run a whole batch, although it was to be sliced."""
    overrides = {name: vars(module).get("forward") for name, module in model.named_modules()}
    return [
        n for n, each in overrides.items() if isinstance(each, BlockForward) and each.ran_unsliced
    ]


def _outermost_blocks(model: nn.Module, blocks: Blocks | None) -> list[nn.Module]:
    were_given = blocks is None and parallel_state(model).blocks is not None
    chosen = blocks_of(model) if were_given else choose_blocks(model, blocks)
    if not chosen:
        raise ValueError(
            f"{type(model).__name__} has no ModuleList of blocks to recompute; name them in blocks="
        )
    inside = {module for block in chosen for module in block.modules() if module is not block}
    return [block for block in chosen if block not in inside]


def _hook_once(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Pickled models name these hooks, so keep their names and this module's path."""
    if hook not in forward_hooks_of(module):
        module.register_forward_pre_hook(hook, with_kwargs=True)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Stop transformers from filling a cache that nobody asked for, as it does even in training."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    given = dict(zip(names, args, strict=False)) | kwargs
    is_training = module.training or given.get("labels") is not None
    is_asked_for = any(given.get(name) is not None for name in ("use_cache", *_CACHES))
    if is_training and not is_asked_for and "use_cache" in names[len(args) :]:
        kwargs = kwargs | {"use_cache": False}
    return args, kwargs


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _without_own_checkpointing(model: nn.Module, *_: object) -> None:
    """Trainers switch it on by themselves, and each block would then be recomputed twice."""
    for attributes in map(vars, model.modules()) if torch.is_grad_enabled() else ():
        is_recomputed = isinstance(attributes.get("forward"), BlockForward)
        if is_recomputed and attributes.get("gradient_checkpointing"):
            attributes["gradient_checkpointing"] = False


def _refuse_data_parallel(model: nn.Module, *_: object) -> None:
    if is_replica(model):
        raise RuntimeError(
            "shardwise.recompute does not work under nn.DataParallel; use shardwise.shard, with "
            "one process for each GPU"
        )
