"""A model's blocks, and its parameter names without wrapper prefixes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from shardwise.parallel.internals import WRAPPER_ATTRIBUTES, child_named
from shardwise.parallel.internals.fsdp import shards_behind_gathered
from shardwise.parallel.state import embedding_and_head, parallel_state

Blocks = type[nn.Module] | Iterable[nn.Module | type[nn.Module]]

_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag
_LAYERS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d | _EMBEDDINGS
# By name, since most models of `transformers` have a norm class of their own.
_NORM = re.compile(r"Norm(\dd|Gated)?$")


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        inner: nn.Module = module.module
        return inner
    children = (child_named(module, name) for name in WRAPPER_ATTRIBUTES)
    return next((child for child in children if child is not None), None)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DDP, `torch.compile` and activation checkpointing wrappers."""
    while (inner := _wrapped(model)) is not None:
        model = inner
    return model


def is_peft(model: nn.Module) -> bool:
    return bool(getattr(unwrap(model), "peft_config", None))


def plain_name(model: nn.Module, name: str) -> str:
    """Remove the parts that wrappers added from a dotted `name` in `model`.

    An ordinary child that is called "module" keeps its name.
    """
    kept = []
    module: object = model
    for part in name.split("."):
        child = getattr(module, part, None)
        if not (isinstance(module, nn.Module) and child is not None and child is _wrapped(module)):
            kept.append(part)
        module = child
    return ".".join(kept)


def parameter_names(model: nn.Module) -> dict[int, str]:
    """Map each parameter's `id` to its plain name. A tied parameter gets its first name."""
    shards = shards_behind_gathered(model)
    return {
        id(shards.get(id(param), param)): plain_name(model, name)
        for name, param in model.named_parameters()
    }


def own_parameters(model: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Map each module to the parameters that it holds directly, never FSDP2's gathered copies."""
    shards = shards_behind_gathered(model)
    return {
        module: [shards.get(id(param), param) for param in module.parameters(recurse=False)]
        for module in model.modules()
    }


class Place(NamedTuple):
    """Where a parameter is in its model."""

    owner: type[nn.Module]  # the class of the first module that holds the parameter
    is_inner: bool  # whether it is used only inside blocks; True if the model has none
    is_hidden: bool  # whether it lies between the input layer and the head, and is no norm's


def parameter_places(model: nn.Module) -> dict[int, Place]:
    """Map each parameter's `id` to its `Place`.

    This ignores `shard(blocks=)`, because places decide the shape of saved low-rank state.
    """
    inner = {module for block in find_blocks(model) for module in block.modules()}
    places: dict[int, Place] = {}
    held = own_parameters(model)
    hidden = _hidden_modules(model, held)
    for module, own in held.items():
        for param in own:
            owner, is_inner, is_hidden = places.get(id(param), (type(module), True, True))
            is_inner &= module in inner or not inner
            places[id(param)] = Place(owner, is_inner, is_hidden and module in hidden)
    return places


def _hidden_modules(model: nn.Module, held: dict[nn.Module, list[Tensor]]) -> set[nn.Module]:
    """The modules in blocks or, if there are none, all but the head. Never embeddings or norms."""
    candidates = [m for m in held if not (isinstance(m, _EMBEDDINGS) or _is_norm(m))]
    # A list of bare layers is more often one of heads or embeddings than the model's trunk.
    blocks = [
        block
        for block in (*find_blocks(model), *_repeated_in_sequentials(model))
        if not (isinstance(unwrap(block), _LAYERS) or _is_norm(unwrap(block)))
    ]
    if blocks:
        return {module for block in blocks for module in block.modules()}.intersection(candidates)
    with_matrix = [m for m in candidates if any(param.ndim > 1 for param in held[m])]
    return set(candidates).difference(with_matrix[-1:])


def _is_norm(module: nn.Module) -> bool:
    return any(_NORM.search(kind.__name__) for kind in type(module).__mro__)


def _repeated_in_sequentials(model: nn.Module) -> Iterator[nn.Module]:
    """The elements of `Sequential`s that share a class with another, as a ResNet's blocks do."""
    for container in model.modules():
        if isinstance(container, nn.Sequential):
            kinds = {
                # FSDP2 makes a subclass for each module that it shards.
                child: type(unwrap(child)).__name__.removeprefix("FSDP")
                for child in container.children()
                if list(child.parameters()) and not isinstance(unwrap(child), nn.Sequential)
            }
            counts = Counter(kinds.values())
            yield from (child for child, kind in kinds.items() if counts[kind] > 1)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The elements of the outermost `ModuleList`s that have parameters, in order."""

    def search(module: nn.Module, in_list: bool) -> Iterator[nn.Module]:
        # Containers have no forward of their own, so their elements are the blocks.
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        if in_list and not is_container:
            if next(module.parameters(), None) is not None:
                yield module
            return
        for child in module.children():
            yield from search(child, in_list or isinstance(module, nn.ModuleList))

    return list(dict.fromkeys(search(model, False)))


def choose_blocks(model: nn.Module, blocks: Blocks | None) -> list[nn.Module]:
    """Resolve a `blocks=` argument to a list of the model's modules."""
    if blocks is None:
        found = find_blocks(model)
        if not found and isinstance(model, nn.Sequential):
            found = [child for child in model.children() if list(child.parameters())]
        return found
    inside = list(model.modules())[1:]
    chosen = []
    for block in [blocks] if isinstance(blocks, type) else blocks:
        if isinstance(block, type):
            matches = [module for module in inside if isinstance(module, block)]
        else:
            matches = [module for module in inside if module is block]
        if not matches:
            name = type(block).__name__ if isinstance(block, nn.Module) else repr(block)
            raise ValueError(f"blocks has {name}, which is no module of the model or class of one")
        chosen += matches
    return list(dict.fromkeys(chosen))


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The blocks that `shard` was given for this model, or else those of `find_blocks`."""
    if (given := parallel_state(unwrap(model)).blocks) is None:
        return find_blocks(model)
    alive = {block() for block in given}
    return [module for module in model.modules() if module in alive]


def first_blocks(model: nn.Module) -> dict[int, int]:
    """Map each parameter's `id` to the first block that uses it, counted from 1.

    A parameter that is used outside all blocks gets 0. A head that is gathered on its own counts
    as the last block.
    """
    heads = [m for m in embedding_and_head(model) if parallel_state(m).runs == "after blocks"]
    block_of = {
        module: number
        for number, block in reversed(list(enumerate(blocks_of(model) + heads, start=1)))
        for module in block.modules()
    }
    first: dict[int, int] = {}
    for module, params in own_parameters(model).items():
        number = block_of.get(module, 0)
        for param in params:
            first[id(param)] = min(number, first.get(id(param), number))
    return first
