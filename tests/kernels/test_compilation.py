"""The Triton kernels compile for an H100 with the arguments that the launchers really pass."""

import re

import pytest
import torch

from shardwise.doctor.kernel_inputs import (
    DESCENT_DTYPES,
    batch_of,
    random_accumulate_inputs,
    random_adamw_inputs,
    random_columns_inputs,
    random_compact_inputs,
    random_descent,
    random_perturbation,
)
from shardwise.kernels import (
    AccumulateBatch,
    ColumnsAdamWBatch,
    Combination,
    CompactAdamWBatch,
    Descent,
    GaussianBatch,
    Perturbation,
    ProductsBatch,
    SquaresBatch,
)
from shardwise.kernels.master import WEIGHT_DTYPES
from shardwise.kernels.products import factor_dtype

triton = pytest.importorskip("triton")


class Compiler:
    """Takes a kernel's place, and does all that a launch does but the launch."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.ptx = None

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **keywords):
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        target = GPUTarget("cuda", 90, 32)
        backend, kernel = make_backend(target), self.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, keywords, *bind(*arguments, **keywords))
        compiled = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
        assert compiled.asm["cubin"]
        self.ptx = compiled.asm["ptx"]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    from shardwise.kernels import gpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for module, name in (
        (gpu.exact, "adamw_kernel"),
        (gpu.compact, "compact_adamw_kernel"),
        (gpu.descent, "descend_kernel"),
        (gpu.noise, "gaussian_kernel"),
        (gpu.perturbation, "perturb_kernel"),
        (gpu.totals, "accumulate_kernel"),
        (gpu.combination, "combine_kernel"),
        (gpu.squares, "squares_kernel"),
        (gpu.inner_products, "products_kernel"),
    ):
        monkeypatch.setattr(module, name, Compiler(getattr(module, name)))
    return gpu


@pytest.mark.parametrize(("size", "guard"), [(4096, None), (4096, 1.0), (1, None)])
@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_adamw_is_strict_and_vectorised(gpu, dtype, size, guard):
    gpu.adamw(batch_of([random_adamw_inputs(size, dtype, dtype, 1, guard)]))
    ptx = gpu.exact.adamw_kernel.ptx
    assert "div.rn" in ptx
    assert "sqrt.rn" in ptx
    assert not re.search(r"\bfma\.|\.approx|div\.full", ptx)
    if size > 1:
        accesses = re.findall(r"\b(?:ld|st)\.global\S*", ptx)
        assert sum(".v" not in access for access in accesses) == (guard is not None)
        assert ".shared" not in ptx.replace(".extern .shared", "")


@pytest.mark.parametrize(("width", "guard"), [(576, None), (33, 1.0)])
@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_compact_adamw_is_strict_and_vectorised(gpu, dtype, width, guard):
    task = random_compact_inputs((8, width), dtype, dtype, 1, guard)
    gpu.compact_adamw(batch_of([task], CompactAdamWBatch))
    ptx = gpu.compact.compact_adamw_kernel.ptx
    assert "sqrt.rn" in ptx
    assert not re.search(r"\bfma\.|\.approx|div\.full|\.f64", ptx)
    if width % 16 == 0:
        assert not re.search(r"\b(?:ld|st)\.global\.b(?:8|16)", ptx)


@pytest.mark.parametrize(("count", "guard"), [(307, None), (1, 1.0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_hot_columns_and_totals_are_strict(gpu, dtype, count, guard):
    task = random_columns_inputs((4, 3072), count, dtype, dtype, guard)
    gpu.columns_adamw(batch_of([task], ColumnsAdamWBatch))
    task = random_accumulate_inputs(4096, dtype, dtype, 0.7, count == 1, guard)
    gpu.accumulate(batch_of([task], AccumulateBatch))
    for kernel in (gpu.exact.adamw_kernel, gpu.totals.accumulate_kernel):
        assert "mul.rn" in kernel.ptx
        assert not re.search(r"\bfma\.|\.approx|div\.full", kernel.ptx)


@pytest.mark.parametrize(
    ("dtypes", "scales"),
    list(zip(DESCENT_DTYPES, [None, (6, 1), None, (6, 1), None, (6, 576)], strict=True)),
)
def test_descent_and_noise_are_strict_and_vectorised(gpu, dtypes, scales):
    gpu.descend(batch_of([random_descent((4, 576), dtypes, scales, guard=1.0)], Descent))
    noise = torch.empty(4096, dtype=factor_dtype(dtypes[0]))
    gpu.gaussian(GaussianBatch([noise], [(1, 2**32 - 1)], [1]))
    gpu.perturb(batch_of([random_perturbation(4096, dtypes, 0.1 * bool(scales))], Perturbation))
    for kernel in (
        gpu.descent.descend_kernel,
        gpu.noise.gaussian_kernel,
        gpu.perturbation.perturb_kernel,
    ):
        assert not re.search(r"\bfma\.|\.approx|\.f64|\b(?:ld|st)\.global\.b(?:8|16)", kernel.ptx)


@pytest.mark.parametrize("size", [1, 4096])
@pytest.mark.parametrize("dtype", WEIGHT_DTYPES)
def test_squares_are_summed_in_fp64(gpu, dtype, size):
    gpu.sum_squares(SquaresBatch([torch.ones(size, dtype=dtype)], [8192], [torch.ones(1).double()]))
    assert "add.rn.f64" in gpu.squares.squares_kernel.ptx
    assert size == 1 or "ld.global.v" in gpu.squares.squares_kernel.ptx


def test_products_are_summed_in_fp64(gpu):
    values = torch.ones(8192, dtype=torch.bfloat16)
    gpu.sum_products(ProductsBatch([values], [values], [8192], [torch.ones(1).double()]))
    assert "add.rn.f64" in gpu.inner_products.products_kernel.ptx


@pytest.mark.parametrize(("dtype", "seed"), [(torch.bfloat16, 3), (torch.float16, None)])
def test_a_combination_rounds_each_product(gpu, dtype, seed):
    values = torch.ones(8192, dtype=dtype)
    gpu.combine([Combination(values, [values] * 3, [0.5, -0.5, 1.0], seed)])
    assert "mul.rn.f32" in gpu.combination.combine_kernel.ptx
    assert "fma." not in gpu.combination.combine_kernel.ptx
