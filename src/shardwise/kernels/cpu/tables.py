"""How a batch reaches a kernel.

A kernel takes a table with a row of addresses per tensor, so that thousands of small tensors cost
one call, and a range of the table's work, so that one large tensor is shared among threads.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from shardwise.kernels.arguments import AdamWBatch, CompactAdamWBatch
from shardwise.kernels.cpu.formats import Array
from shardwise.kernels.threads import run_in_parts


def table_of(*columns: Iterable[int]) -> Array:
    return np.stack([np.fromiter(column, np.int64) for column in columns], axis=1)


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def by_dtype(tensors: Sequence[Tensor]) -> list[tuple[torch.dtype, Array]]:
    """Each type that occurs, with a mask of the tensors that have it."""
    dtypes = [tensor.dtype for tensor in tensors]
    return [(dtype, np.array([each is dtype for each in dtypes])) for dtype in set(dtypes)]


def run_update(
    kernel_for: Callable[[torch.dtype, torch.dtype], Callable[..., None]],
    batch: AdamWBatch | CompactAdamWBatch,
    *columns: Iterable[int],
) -> None:
    """Call `kernel(table, coefficients, start, stop)` over ranges of the batch's elements.

    A row is a size, the index of its coefficients, the addresses of a weight, its extension and
    its gradient, and then `columns`.
    """
    distinct = {id(coefficients): coefficients for coefficients in batch.coefficients}
    numbers = {key: number for number, key in enumerate(distinct)}
    rounded = np.array(list(distinct.values()), dtype=np.float32)
    table = table_of(
        map(Tensor.numel, batch.weights),
        [numbers[id(coefficients)] for coefficients in batch.coefficients],
        *map(addresses, (batch.weights, batch.extensions, batch.grads)),
        *columns,
    )
    allowed = np.array([guard is None or math.isfinite(guard.item()) for guard in batch.guards])
    for (weight_dtype, weights), (grad_dtype, grads) in product(
        by_dtype(batch.weights), by_dtype(batch.grads)
    ):
        rows = table[allowed & weights & grads]
        if elements := int(rows[:, 0].sum()):
            kernel = kernel_for(weight_dtype, grad_dtype)
            run_in_parts(partial(kernel, rows, rounded), elements, elements)
