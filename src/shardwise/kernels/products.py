"""Matrix products of a gradient and a low-rank basis, using torch's BLAS.

Two bf16 operands are multiplied in bf16 if the hardware supports it. All others are widened to fp32
first.
"""

from collections.abc import Iterator
from functools import cache, reduce
from pathlib import Path

import torch
from torch import Tensor

_BFLOAT16_CPU_FLAGS = {"avx512_bf16", "amx_bf16"}
_FIRST_BFLOAT16_GPU = (8, 0)
# Elements per block: few enough for a CPU's cache in fp32, and enough to keep a GPU busy.
_BLOCK_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 25}


@cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Whether `device` has hardware support for bf16 matrix products."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _FIRST_BFLOAT16_GPU
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and not _BFLOAT16_CPU_FLAGS.isdisjoint(cpuinfo.read_text().split())


def factor_dtype(weight_dtype: torch.dtype) -> torch.dtype:
    return weight_dtype if weight_dtype == torch.bfloat16 else torch.float32


def project(grad: Tensor, basis: Tensor, *, left: bool, squares: bool) -> list[Tensor]:
    """Project a gradient matrix, or a stack of them, onto `basis`, giving fp32.

    Args:
        left: Whether to compute `grad.T @ basis` instead of `grad @ basis`.
        squares: Whether to also return the squared norm of each row (if `left`, column) of `grad`.
    """
    if not grad.numel():
        channels = (*grad.shape[:-2], grad.shape[-1 if left else -2])
        shapes = [(*channels, basis.shape[-1]), channels][: 1 + squares]
        return [grad.new_zeros(shape, dtype=torch.float32) for shape in shapes]
    if grad.ndim == 3:
        each = (
            project(*pair, left=left, squares=squares) for pair in zip(grad, basis, strict=True)
        )
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    dtype = _operand_dtype(grad, basis)
    basis = _as(dtype, basis)
    if grad.numel() <= _block_elements(grad):
        return _project_block(_as(dtype, grad), basis, left, squares)
    found = (
        _project_block(_as(dtype, grad[rows]), basis[rows] if left else basis, left, squares)
        for rows in _blocks(range(len(grad)), grad.shape[1], grad)
    )
    if left:
        return reduce(lambda totals, parts: list(map(Tensor.add_, totals, parts)), found)
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def expand(left: Tensor, right: Tensor, rows: range) -> Iterator[tuple[int, Tensor]]:
    """Yield the given `rows` of `left @ right.T` in blocks, each with its first row's index."""
    dtype = _operand_dtype(left, right)
    height, width = left.shape[0], right.shape[0]
    right = _as(dtype, right).t()
    if len(rows) == height and height * width <= _block_elements(left):
        yield 0, _multiply(_as(dtype, left), right)
        return
    for whole in _blocks(rows, width, left):
        first = max(whole.start, rows.start)
        block = _multiply(_as(dtype, left[whole]), right)
        yield first, block[first - whole.start : rows.stop - whole.start]


def _project_block(block: Tensor, basis: Tensor, left: bool, squares: bool) -> list[Tensor]:
    product = _as(torch.float32, _multiply(block.t() if left else block, basis))
    return [product, _squares(block, dim=0 if left else 1)] if squares else [product]


def _as(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """`tensor.to(dtype)`, without the time that `to` takes to parse its arguments."""
    return tensor if tensor.dtype is dtype else tensor.type(dtype)


def _block_elements(operand: Tensor) -> int:
    return _BLOCK_ELEMENTS["cuda" if operand.is_cuda else "cpu"]


def _blocks(rows: range, width: int, operand: Tensor) -> Iterator[slice]:
    """Cover `rows` with blocks at fixed boundaries, since BLAS rounding depends on the block."""
    length = max(1, _block_elements(operand) // width)
    for start in range(rows.start // length * length, rows.stop, length):
        yield slice(start, start + length)


def _operand_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    is_narrow = first.dtype == second.dtype == torch.bfloat16 and multiplies_bfloat16(first.device)
    return torch.bfloat16 if is_narrow else torch.float32


def _multiply(first: Tensor, second: Tensor) -> Tensor:
    """`first @ second`. For bf16 operands, the result is fp32 on a GPU but bf16 on the CPU."""
    if first.is_cuda and first.dtype == torch.bfloat16:
        return torch.mm(first, second, out_dtype=torch.float32)
    return torch.mm(first, second)


def _squares(block: Tensor, dim: int) -> Tensor:
    if block.is_cuda or dim == 1:
        norms: Tensor = torch.linalg.vector_norm(block, dim=dim, dtype=torch.float32)
        return norms.square_()
    return _as(torch.float32, block).square().sum(dim=0)  # the CPU's norm is slow down a column
