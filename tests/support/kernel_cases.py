"""Checks of a kernel backend against the reference. As a script: of Triton's interpreter."""

import itertools
import math

import torch

from shardwise.doctor.kernel_inputs import (
    DESCENT_DTYPES,
    batch_of,
    copy_to,
    random_accumulate_inputs,
    random_adamw_inputs,
    random_columns_inputs,
    random_combination,
    random_compact_inputs,
    random_descent,
    random_perturbation,
)
from shardwise.kernels import (
    AccumulateBatch,
    AdamWBatch,
    ColumnsAdamWBatch,
    Combination,
    CompactAdamWBatch,
    Descent,
    GaussianBatch,
    Perturbation,
    ProductsBatch,
    SquaresBatch,
    reference,
)
from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.kernels.noise import key_of, stream_words

DTYPE_PAIRS = list(itertools.product(WEIGHT_DTYPES, WEIGHT_DTYPES))


def check_adamw(backend, device, weight_dtype, grad_dtype, sizes=(0, 1, 17, 1024, 2500)):
    torch.manual_seed(0)
    tasks = [
        random_adamw_inputs(n, weight_dtype, grad_dtype, step) for step, n in enumerate(sizes, 1)
    ]
    tasks += [
        random_adamw_inputs(9, weight_dtype, grad_dtype, 3, g) for g in (2.0, math.inf, math.nan)
    ]
    compare(reference.adamw, backend.adamw, AdamWBatch, tasks, device)


def check_compact_adamw(
    backend, device, weight_dtype, grad_dtype, shapes=((0, 40), (3, 33), (5, 128), (7, 300))
):
    torch.manual_seed(0)
    dtypes = weight_dtype, grad_dtype
    tasks = [random_compact_inputs(shape, *dtypes, step) for step, shape in enumerate(shapes, 1)]
    tasks += [random_compact_inputs((2, 40), *dtypes, 3, g) for g in (2.0, math.inf, math.nan)]
    compare(reference.compact_adamw, backend.compact_adamw, CompactAdamWBatch, tasks, device)


def check_columns_adamw(
    backend, device, weight_dtype, grad_dtype, shapes=(((0, 9), 2), ((3, 5), 1), ((20, 300), 31))
):
    torch.manual_seed(0)
    dtypes = weight_dtype, grad_dtype
    tasks = [random_columns_inputs(*shape, *dtypes) for shape in shapes]
    tasks += [random_columns_inputs((2, 9), 3, *dtypes, g) for g in (2.0, math.inf, math.nan)]
    compare(reference.columns_adamw, backend.columns_adamw, ColumnsAdamWBatch, tasks, device)


def check_accumulate(backend, device, total_dtype, grad_dtype, size=2500):
    torch.manual_seed(0)
    dtypes = total_dtype, grad_dtype
    cases = itertools.product((0, size), (1.0, 0.7), (False, True))
    tasks = [random_accumulate_inputs(n, *dtypes, *case) for n, *case in cases]
    tasks += [random_accumulate_inputs(9, *dtypes, 1.0, True, g) for g in (2.0, math.inf, math.nan)]
    compare(reference.accumulate, backend.accumulate, AccumulateBatch, tasks, device, changed=0)


def check_descend(backend, device, dtypes, rows=5, width=600):
    torch.manual_seed(0)
    scalings = [(None, 1), ((rows + 2, 1), 1), ((rows, 1), 3), ((rows, width), 3)]
    tasks = [random_descent((n, width), dtypes, *each) for n in (0, rows) for each in scalings]
    tasks += [random_descent((2, 9), dtypes, guard=g) for g in (2.0, math.inf, math.nan)]
    compare(reference.descend, backend.descend, Descent, tasks, device, changed=0)


def check_perturb(backend, device, dtypes, size=5000):
    torch.manual_seed(0)
    tasks = [random_perturbation(n, dtypes, share) for n in (0, size) for share in (0, 0.3)]
    copies = [copy_to(task, device) for task in tasks]
    reference.perturb(batch_of(tasks, Perturbation))
    backend.perturb(batch_of(copies, Perturbation))
    assert tasks[-1][2].any()
    assert_same_tensors(copies, tasks)


def check_gaussian(backend, device, sizes=(0, 1, 20_000)):
    words = [stream_words(key_of(size), 2**32 - 5) for size in sizes]
    expected = [torch.empty(size) for size in sizes]
    reference.gaussian(GaussianBatch(expected, words, [0.3] * len(sizes)))
    for dtype in (torch.float32, torch.bfloat16):
        actual = [torch.empty(size, dtype=dtype, device=device) for size in sizes]
        backend.gaussian(GaussianBatch(actual, words, [0.3] * len(sizes)))
        assert torch.equal(torch.cat(actual).cpu(), torch.cat(expected).to(dtype))


def compare(reference_kernel, kernel, kind, tasks, device, changed=3):
    """Of the last three tasks, only the first has a finite guard."""
    copies = [copy_to(task, device) for task in tasks]
    before = [task[changed].clone() for task in tasks]

    reference_kernel(batch_of(tasks, kind))
    kernel(batch_of(copies, kind))

    assert list(map(torch.equal, (t[changed] for t in tasks), before))[-3:] == [False, True, True]
    assert_same_tensors(copies, tasks)


def assert_same_tensors(copies, tasks):
    for expected, actual in zip(tasks, copies, strict=True):
        for wanted, got in zip(expected, actual, strict=True):
            if torch.is_tensor(wanted):
                torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def check_combine(backend, device, dtype, size=2500):
    torch.manual_seed(0)
    term_lists = [dtype], [dtype, torch.float32, dtype], [torch.bfloat16, dtype] * 4
    tasks = [
        random_combination(numel, dtype, terms, seed)
        for numel, terms, seed in itertools.product((0, size), term_lists, (None, 2**63 - 9))
    ]
    copies = [copy_to(task, device) for task in tasks]
    tasks[-1], copies[-1] = ((each[1][-1], *each[1:]) for each in (tasks[-1], copies[-1]))
    out, tensors, factors, _ = tasks[-2]
    exact = sum(tensor.double() * f for tensor, f in zip(tensors, factors, strict=True))
    reference.combine(batch_of(tasks, Combination))
    backend.combine(batch_of(copies, Combination))
    torch.testing.assert_close(out[100:], exact[100:].to(dtype))
    assert_same_tensors(copies, tasks)


def check_squares(backend, device, dtype, sizes=((0, 16), (1, 16), (100, 48), (5000, 2064))):
    torch.manual_seed(0)
    scale = 1e3 if dtype == torch.float16 else 1e25  # the squares overflow the values' own type
    tasks = [
        (
            (torch.randn(size) * scale).to(device, dtype),
            tile,
            torch.full((-(-size // tile),), math.nan, dtype=torch.float64, device=device),
        )
        for size, tile in sizes
    ]
    backend.sum_squares(SquaresBatch(*zip(*tasks, strict=True)))
    for values, tile, out in tasks:
        runs = values.cpu().double().split(tile) if values.numel() else ()
        expected = torch.tensor([math.fsum(run.square().tolist()) for run in runs], dtype=out.dtype)
        torch.testing.assert_close(out.cpu(), expected, rtol=1e-13, atol=0)


def check_products(backend, device, dtypes, sizes=((0, 16), (1, 16), (100, 48), (5000, 2064))):
    torch.manual_seed(0)
    tasks = [
        (
            *((torch.randn(size) * 1e3).to(device, dtype) for dtype in dtypes),
            tile,
            torch.full((-(-size // tile),), math.nan, dtype=torch.float64, device=device),
        )
        for size, tile in sizes
    ]
    backend.sum_products(ProductsBatch(*zip(*tasks, strict=True)))
    for left, right, tile, out in tasks:
        runs = (left.cpu().double() * right.cpu()).split(tile) if left.numel() else ()
        expected = torch.tensor([math.fsum(run.tolist()) for run in runs], dtype=out.dtype)
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=1e-5)


if __name__ == "__main__":
    from shardwise.kernels import gpu

    for pair in DTYPE_PAIRS:
        check_adamw(gpu, "cpu", *pair)
        check_compact_adamw(gpu, "cpu", *pair)
        check_columns_adamw(gpu, "cpu", *pair)
        if pair[0] != torch.float16:
            check_accumulate(gpu, "cpu", *pair)
    for dtype in WEIGHT_DTYPES:
        check_combine(gpu, "cpu", dtype)
        check_squares(gpu, "cpu", dtype)
        check_products(gpu, "cpu", (dtype, torch.float32))
    for dtypes in DESCENT_DTYPES:
        check_descend(gpu, "cpu", dtypes)
        check_perturb(gpu, "cpu", dtypes)
    check_gaussian(gpu, "cpu")
    print("checked", len(DTYPE_PAIRS))
