"""Parameter shards, and their gradients, that are stored in host memory or in mapped files.

FSDP2's own offload pins through an allocator that rounds sizes up to powers of two, has no files,
and fetches nothing ahead in a single process.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.parallel.downloads import Downloader, GradientMemory
from shardwise.parallel.internals.fsdp import Shard, Unit
from shardwise.parallel.layout import can_be_sharded
from shardwise.parallel.prefetch import Prefetcher
from shardwise.storage import paging
from shardwise.storage.arena import Arena
from shardwise.storage.disk import File, require_space
from shardwise.storage.extents import Extent, allocate
from shardwise.storage.scratch import ScratchFolder

_ATTRIBUTE = "_shardwise_offload"


def blocks_within(budget: int, blocks: Sequence[nn.Module], ranks: int) -> list[nn.Module]:
    """The first `blocks`, as far as one rank's shards and their gradients fit in `budget` bytes."""
    counted: set[nn.Module] = set()  # a block may be inside an earlier one
    for index, block in enumerate(blocks):
        if block not in counted:
            budget -= _shard_and_gradient_bytes(block.parameters(), ranks)
            counted.update(block.modules())
        if budget < 0:
            return list(blocks[:index])
    return list(blocks)


def _shard_and_gradient_bytes(params: Iterable[Tensor], ranks: int) -> int:
    return sum(
        -(-len(param) // ranks) * (param.nbytes // len(param)) * (1 + param.requires_grad)
        for param in params
        if can_be_sharded(param)
    )


class ParamOffload:
    """Stores a model's shards and their gradients in files under `path`, or else in host memory.

    Args:
        resident: The blocks whose shards and gradients stay on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        ranks: int,
        path: str | os.PathLike[str] | None,
        resident: Collection[nn.Module],
    ) -> None:
        self.resident = set(resident)
        self._device = device
        self._folder = None if path is None else ScratchFolder(path)
        if self._folder:  # check for space before the model is changed
            kept = {id(param) for block in resident for param in block.parameters()}
            offloaded = (param for param in model.parameters() if id(param) not in kept)
            nbytes = _shard_and_gradient_bytes(offloaded, ranks)
            require_space(nbytes, self._folder, "offloaded weights and gradients")
        self._prefetcher = Prefetcher(device)
        self._downloader = Downloader(device)
        self._units: list[Unit] = []
        self._resident_units: list[Unit] = []
        self._adopted: set[Unit] = set()
        self._weights: dict[Shard, tuple[Extent, int]] = {}  # with their addresses
        self._gradients: dict[Shard, tuple[Extent, GradientMemory]] = {}
        setattr(model, _ATTRIBUTE, self)

    @staticmethod
    def all_in(model: nn.Module) -> list["ParamOffload"]:
        return [
            vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)
        ]

    def adopt(self, units: Sequence[Unit]) -> None:
        """Offload the shards of those `units` that are not offloaded yet."""
        for unit in (unit for unit in units if unit not in self._adopted):
            self._adopted.add(unit)
            if unit.module in self.resident:
                self._resident_units.append(unit)
                continue
            self._units.append(unit)
            for shard in unit.shards:
                fetch = partial(self._prefetcher.fetch, unit, shard)
                shard.divert(fetch, partial(self._store_gradient, unit, shard))
            unit.surround_reductions(partial(self._downloader.reducing, unit), self._after_backward)
            self._downloader.shards += unit.shards
            self._offload(unit)

    def expect_order(self, modules: Sequence[nn.Module]) -> None:
        """Prefetch in the order of the units' `modules`, until a pass has shown a better one."""
        units = {unit.module: unit for unit in self._units}
        self._prefetcher.order = [units[module] for module in modules if module in units]

    def materialize(self) -> None:
        """Allocate zeros, on the host or the disk, for the shards that are on the meta device."""
        for unit in self._units:
            self._offload(unit, also_meta=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, *_: Any) -> None:
        self._prefetcher.start_pass()
        for unit in self._units:
            self._offload(unit)  # `to_empty` and `to` give a parameter ordinary memory
        for shard in (shard for unit in self._resident_units for shard in unit.shards):
            if shard.padded.device != self._device and not shard.padded.is_meta:
                with torch.inference_mode(False), torch.no_grad():
                    shard.move_to(shard.padded.to(self._device))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_forward(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            self._prefetcher.drop()
        self._prefetcher.wait_for_uploads()  # since from now on the CPU may change the weights

    def _after_backward(self) -> None:
        self._prefetcher.drop()
        self._downloader.finish()

    def _offload(self, unit: Unit, *, also_meta: bool = False) -> None:
        elsewhere = [
            shard
            for shard in unit.shards
            if (also_meta if shard.param.is_meta else not self._is_offloaded(shard))
        ]
        if not elsewhere:
            return
        with torch.inference_mode(False), torch.no_grad():
            for shard, extent in zip(elsewhere, self._allocate(elsewhere, "weights"), strict=True):
                memory = extent.tensor()
                if not shard.param.is_meta:
                    with paging.visiting(memory, writing=True):
                        memory.copy_(shard.padded)
                shard.move_to(memory)
                self._weights[shard] = extent, memory.data_ptr()
                self._gradients.pop(shard, None)
            if self._folder:  # reserve disk space now; host memory is allocated on first use
                self._allocate_gradients(
                    [shard for shard in elsewhere if shard.param.requires_grad]
                )

    def _is_offloaded(self, shard: Shard) -> bool:
        return shard in self._weights and self._weights[shard][1] == shard.padded.data_ptr()

    def _store_gradient(self, unit: Unit, shard: Shard, grad: Tensor) -> Tensor:
        if shard not in self._gradients:
            self._allocate_gradients(
                [s for s in unit.shards if s is shard or s.param.requires_grad]
            )
        return self._downloader.store(unit, shard, self._gradients[shard][1], grad)

    def _allocate_gradients(self, shards: Sequence[Shard]) -> None:
        wanting = [shard for shard in shards if shard not in self._gradients]
        if not (extents := self._allocate(wanting, "gradients")):
            return
        is_pinned = self._device.type == "cuda" and not extents[0].backing.needs_host_buffer
        squares = torch.empty(
            len(wanting), 1, dtype=torch.float64, device="cpu", pin_memory=is_pinned
        )
        for shard, extent, square in zip(wanting, extents, squares, strict=True):
            self._gradients[shard] = extent, GradientMemory(extent.tensor(), square, is_pinned)

    def _allocate(self, shards: Sequence[Shard], content: str) -> list[Extent]:
        def open_backing(nbytes: int) -> Arena | File:
            if self._folder:
                return File(nbytes, self._folder, f"offloaded {content}")
            pin_for = self._device if self._device.type == "cuda" else None
            return Arena(
                nbytes, torch.device("cpu"), pin_for=pin_for, content=f"offloaded {content}"
            )

        requests = [{content: (shard.padded.numel(), shard.param.dtype)} for shard in shards]
        found = allocate(requests, open_backing, on_disk=self._folder is not None)
        return [extents[content] for extents in found]
