"""The methods of tensors and storages that a CPU build of torch lacks for CUDA, or hides."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from simulated_gpu.checks import Operand, machine
from simulated_gpu.native import on_host

_aten = torch.library.Library("aten", "IMPL")
_resize = torch.UntypedStorage.resize_


def _watch_as_read(name: str) -> None:
    """For a method that reads host memory with no operator."""
    original = getattr(Tensor, name)

    def method(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if machine.pinned and self.is_cpu and type(self) in (Tensor, torch.nn.Parameter):
            with machine.locked():
                machine.operate(name, [Operand.of(self, False)])
        return original(self, *arguments, **keywords)

    setattr(Tensor, name, method)


def _resize_storage(storage: Any, size: int) -> Any:
    """FSDP2 frees and refills gathered weights this way. Values are not kept."""
    if storage.device.type != "cuda":
        return _resize(storage, size)
    for nbytes in dict.fromkeys((0, size)):  # the old memory is freed first
        fresh = torch.empty(nbytes, dtype=torch.uint8, device=storage.device)
        storage._swap_data_ptr_(fresh.untyped_storage())
    return storage


def _new_storage(kind: type, *arguments: Any, **keywords: Any) -> Any:
    """For `torch.load` and `copy.deepcopy`."""
    if torch.device(device := keywords.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(kind, *arguments, **keywords)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=device).untyped_storage()


def _mm_into_dtype(first: Tensor, second: Tensor, dtype: torch.dtype) -> Tensor:
    """One operator with no temporaries, as in cuBLAS."""
    out = first.new_empty((len(first), second.shape[1]), dtype=dtype)
    on_host(out).copy_(on_host(first).to(dtype) @ on_host(second).to(dtype))
    with machine.locked():
        machine.operate("mm", [Operand.of(t, t is out) for t in (first, second, out)])
    return out


def _histc(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Only CUDA's counts integers, such as the experts that tokens go to."""
    out = values.new_empty(bins)
    on_host(out).copy_(torch.histc(on_host(values).double(), bins, min, max))
    with machine.locked():
        machine.operate("histc", [Operand.of(values, False), Operand.of(out, True)])
    return out


def _with_host_kernel(name: str) -> Callable[..., Any]:
    """For an operator that picks a kernel by device, and on CUDA one that a CPU build lacks."""

    def operator(*arguments: Any) -> Any:
        inputs = [each for each in arguments if isinstance(each, Tensor)]
        computed = getattr(torch.ops.aten, name)(*tree_map_only(Tensor, on_host, arguments))
        operands = [Operand.of(each, False) for each in inputs]

        def to_device(tensor: Tensor) -> Tensor:
            out = inputs[0].new_empty(tensor.shape, dtype=tensor.dtype)
            on_host(out).copy_(tensor)
            operands.append(Operand.of(out, True))
            return out

        outputs = tree_map_only(Tensor, to_device, computed)
        with machine.locked():
            machine.operate(name, operands)
        return outputs

    return operator


def install() -> None:
    _watch_as_read("numpy")
    _watch_as_read("tolist")
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.UntypedStorage.resize_ = _resize_storage
    _aten.impl("mm.dtype", _mm_into_dtype, "CUDA")
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        _aten.impl("histc", _histc, "CUDA")
        for name in ("convolution", "convolution_backward"):
            _aten.impl(name, _with_host_kernel(name), "CUDA")
