"""A parameter with its state, cut into pieces of whole rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.parallel.layout import Layout
from shardwise.schedule.lanes import Event
from shardwise.schedule.pipeline import Job, Pipeline
from shardwise.storage.arena import Extent, aligned
from shardwise.storage.policy import Tier

#: The most state in one job: a few milliseconds of PCIe, against some 0.2 ms to issue it.
CHUNK_BYTES = 128 << 20

#: Norms are summed over tiles of about this many elements, and pieces end where tiles do, so a
#: norm does not depend on the chunk size.
_TILE_ELEMENTS = 8192
_WIDEST_ROW = 1 << 16

#: The name and type of the state that completes a weight's fp32 master.
EXTENSIONS = {torch.bfloat16: ("remainder", torch.int16), torch.float16: ("master", torch.float32)}


def row_width(shape: torch.Size) -> int:
    """A row is everything after the first dimension, or after more of them for stacked matrices."""
    first = 1
    while first < len(shape) - 1 and math.prod(shape[first:]) > _WIDEST_ROW:
        first += 1
    return max(1, math.prod(shape[first:]))


def sparse_gradient_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} has a sparse gradient, which shardwise does not support; "
        "build its module with sparse=False"
    )


def _tile_elements(width: int) -> int:
    # A multiple of 16 elements keeps every piece aligned for vector loads.
    unit = math.lcm(width, 16) if width <= _WIDEST_ROW else width
    return -(-_TILE_ELEMENTS // unit) * unit


@dataclass(eq=False, slots=True)
class Piece:
    start: int  # in elements of the local tensor
    stop: int
    shape: tuple[int, ...]
    is_whole: bool  # the local tensor, in its own shape
    weight: Tensor  # of that shape, or the whole local tensor if that is not contiguous
    extents: dict[str, Extent]
    state: dict[str, Tensor] | None  # None if it must be streamed
    grad_sum: Extent | None
    squares: Tensor
    nbytes: int
    last_job: Job | None = None


class Slot:
    def __init__(
        self,
        param: Tensor,
        name: str,
        layout: Layout,
        *,
        priority: int,
        pipeline: Pipeline,
        tier: Tier,
        extents: Mapping[str, Extent],
        grad_sum: Extent | None,
    ) -> None:
        self.name = name
        self.layout = layout
        self.priority = priority
        self.pipeline = pipeline
        self.tier = tier
        self.extents = extents
        self.grad_sum = grad_sum  # where offloaded gradients add up
        self.has_grad_sum = False
        self.streamed = tier != "device" and pipeline.engine.is_accelerator
        self.kind = (pipeline, self.streamed, priority)  # slots of one kind may share a job
        self.extension = EXTENSIONS[param.dtype][0] if param.dtype in EXTENSIONS else None
        self.group = 0  # its index among the optimizer's groups
        self.step = 0
        self.exchange: Event | None = None  # that brings the other ranks' rows, at ZeRO stage 1
        self.caller_must_wait = False
        self.width = row_width(layout.shape)
        self.tile = _tile_elements(self.width)
        self.param = param
        self.weight = layout.local(param).data
        self.is_contiguous = self.weight.is_contiguous()
        self.shape, self.dtype, self.device = self.weight.shape, param.dtype, self.weight.device
        self._address = self.weight.data_ptr()
        tiles = -(-self.weight.numel() // self.tile)
        self.squares = self.weight.new_zeros(tiles, dtype=torch.float64)  # of the last gradient
        self.pieces = self._cut_all()

    def follow_parameter(self) -> bool:
        """Keep up with a parameter that has new memory. False if it needs a new slot."""
        local = self.layout.local(self.param) if self.layout.sharding else self.param
        if local.is_contiguous() != self.is_contiguous:
            return False
        if local.data_ptr() != self._address or not self._address:
            if (local.shape, local.dtype, local.device) != (self.shape, self.dtype, self.device):
                return False
            self.wait_for_state()
            with torch.inference_mode(False):
                self.weight, self._address = local.data, local.data_ptr()
                self.pieces = self._cut_all()
        return True

    def rows_shape(self, numel: int) -> tuple[int, ...]:
        return (numel,) if len(self.shape) == 1 else (numel // self.width, self.width)

    def _cut_all(self) -> list[Piece]:
        size = self.weight.numel()
        held = [*self.extents.values(), *([self.grad_sum] if self.grad_sum else [])]
        tile_bytes = self.tile * max(4, sum(extent.dtype.itemsize for extent in held))
        length = max(1, CHUNK_BYTES // tile_bytes) * self.tile if self.is_contiguous else size
        return [self._cut(at, min(at + length, size)) for at in range(0, size, length or 1)]

    def _cut(self, start: int, stop: int) -> Piece:
        shape = self.rows_shape(stop - start)
        extents = {name: extent.part(start, stop) for name, extent in self.extents.items()}
        grad_sum = self.grad_sum.part(start, stop) if self.grad_sum else None
        held = [*extents.values(), *([grad_sum] if grad_sum else [])]
        return Piece(
            start,
            stop,
            shape,
            shape == self.shape,
            self.weight.view(-1)[start:stop].view(shape) if self.is_contiguous else self.weight,
            extents,
            None if self.streamed else {n: e.tensor().view(shape) for n, e in extents.items()},
            grad_sum,
            self.squares[start // self.tile : -(-stop // self.tile)],
            sum(aligned(extent.nbytes) for extent in held),
        )

    def state(self) -> dict[str, Tensor]:
        """The state where it rests, in the shape of the local rows."""
        shape = self.layout.local_shape
        return {name: extent.tensor().view(shape) for name, extent in self.extents.items()}

    def reset(self) -> None:
        """As if it had never been stepped. The master weight stays."""
        self.step = 0
        for name, tensor in self.state().items():
            if name != self.extension:
                tensor.zero_()

    def portable_state(self) -> dict[str, Tensor]:
        """The same, with each int16 as two bytes: neither gloo nor NCCL can send that type."""
        return {
            name: tensor.unsqueeze(-1).view(torch.uint8) if tensor.dtype == torch.int16 else tensor
            for name, tensor in self.state().items()
        }

    def local_gradient(self, grad: Tensor) -> Tensor:
        """This rank's rows of `grad`, fit to be handed to a kernel by address."""
        if grad.layout is not torch.strided:
            raise sparse_gradient_error(self.name)
        if self.layout.sharding:
            grad = self.layout.local(grad)
        if (
            grad.shape != self.shape
            or grad.device != self.device
            or grad.dtype not in WEIGHT_DTYPES
        ):
            raise RuntimeError(
                f"{self.name} is {tuple(self.shape)} on {self.device}, and cannot take a "
                f"{grad.dtype} gradient that is {tuple(grad.shape)} on {grad.device}"
            )
        return grad.contiguous()

    def jobs(self) -> list[Job]:
        """The latest job of each piece, which itself comes after the earlier ones."""
        return [piece.last_job for piece in self.pieces if piece.last_job]

    def hold_caller(self) -> None:
        """Whatever the caller does next sees the current weights."""
        if self.caller_must_wait:
            for piece in self.pieces:
                if piece.last_job:
                    piece.last_job.hold_caller()
            if self.exchange:
                self.exchange.synchronize()
            self.caller_must_wait = False

    def wait_for_weights(self) -> None:
        """The same for every stream and thread, at the cost of blocking this one."""
        for job in self.jobs():
            job.wait_for_weights()
        if self.exchange:
            self.exchange.synchronize()

    def wait_for_state(self) -> None:
        self.wait_for_weights()
        for job in self.jobs():
            job.wait_for_state()
