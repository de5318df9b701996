"""Runs real code on fake tensors, which have shapes but no memory, and counts their bytes."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwise.parallel.worker import Worker
from shardwise.storage import arena
from shardwise.storage.extents import Extent

aten = torch.ops.aten
# Fake tensors have no values. These answers let `recompute`'s trials run, and pass.
ANSWERS = {aten.equal.default: True, aten._local_scalar_dense.default: 0}
ATTENTION_BACKWARDS = {
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    aten._scaled_dot_product_flash_attention_backward.default,
    aten._scaled_dot_product_cudnn_attention_backward.default,
}


class LiveBytes(TorchDispatchMode):
    """Follows the bytes of the tensors on one type of device, after every operator."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.storages: Any = weakref.WeakSet()
        self.peak = 0
        self.peak_with_workspace = 0
        self.host_arenas = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        if function in ANSWERS:
            return ANSWERS[function]
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor then calls the operator on its own rows.
        result = function(*args, **kwargs or {})
        known = len(self.storages)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.device.type == self.device.type:
                self.storages.add(tensor.untyped_storage())
        # FSDP2 resizes storages with no operator, and then copies into them.
        if len(self.storages) != known or function is aten.copy_.default:
            live = sum(storage.nbytes() for storage in self.storages)
            self.peak = max(self.peak, live)
            if function in ATTENTION_BACKWARDS and self.device.type == "cuda":
                live += flash_workspace(query=args[1], key=args[2])
            self.peak_with_workspace = max(self.peak_with_workspace, live)
        return result


def flash_workspace(query: torch.Tensor, key: torch.Tensor) -> int:
    """The bytes that `mha_bwd` in torch's `flash_api.cpp` allocates and frees inside one operator.

    They are `softmax_d`, `dq_accum` and, with grouped queries, `dk_expanded` and `dv_expanded`.
    """
    rows, heads, length, head_size = query.shape
    in_fp32 = rows * heads * arena.aligned(length, 128) * (1 + arena.aligned(head_size, 32))
    return 4 * in_fp32 + (2 * query.nbytes if key.shape[1] < heads else 0)


@contextmanager
def tracing(device: torch.device) -> Iterator[LiveBytes]:
    """Make every new tensor fake, and the host's arenas too."""
    live = LiveBytes(device)

    def map_host_memory(nbytes: int, *_: Any, **__: Any) -> torch.Tensor:
        live.host_arenas += nbytes
        return torch.empty(nbytes, dtype=torch.uint8)

    def run_at_once(_: Worker, job: Callable[[], Any]) -> Callable[[], Any]:
        result = job()
        return lambda: result

    with (
        # Fake tensors are not thread-safe. The training thread allocates for these jobs anyway.
        patch.object(Worker, "submit", run_at_once),
        patch.object(arena, "_map_host_memory", map_host_memory),
        patch.object(arena.Arena, "_pin", return_value=None),
        patch.object(Extent, "tensor", lambda own: torch.empty(own.numel, dtype=own.dtype)),
        # transformers cannot read fake positions, so it would take them as packed and build a mask.
        patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None),
        FakeTensorMode(allow_non_fake_inputs=True),
        live,
    ):
        yield live
