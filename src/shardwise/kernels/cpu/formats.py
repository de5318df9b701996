"""How the Numba kernels read and write each floating-point format, through raw addresses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import float32, int8, int16, int32, types, uint16, uint32
from numba.extending import intrinsic

from shardwise.kernels.cpu.compiler import compiled
from shardwise.kernels.master import BF16_INFINITY, BF16_NAN

Array = Any  # a Numba array, which has no static type


def _conversion(source: Any, target: Any, emit: Callable[[Any, Any], Any]) -> Any:
    def typer(context: Any, value: Any) -> Any:
        return target(source), lambda _, builder, __, arguments: emit(builder, arguments[0])

    return intrinsic(typer)


pointer = _conversion(
    types.int64, types.voidptr, lambda b, x: b.inttoptr(x, ir.IntType(8).as_pointer())
)
float_from_bits = _conversion(uint32, float32, lambda b, x: b.bitcast(x, ir.FloatType()))
bits_of_float = _conversion(float32, uint32, lambda b, x: b.bitcast(x, ir.IntType(32)))
_float_from_half = _conversion(
    uint16, float32, lambda b, x: b.fpext(b.bitcast(x, ir.HalfType()), ir.FloatType())
)
_half_of_float = _conversion(
    float32, uint16, lambda b, x: b.bitcast(b.fptrunc(x, ir.HalfType()), ir.IntType(16))
)


@compiled
def _widen_fp32(value: float) -> float:
    return value


@compiled
def _load_fp32(weight: Array, master_extra: Array, i: int) -> Any:
    return weight[i]


@compiled
def _store_fp32(weight: Array, master_extra: Array, i: int, master: float, noise: int = 0) -> None:
    weight[i] = master


@compiled
def _widen_bf16(value: int) -> Any:
    return float_from_bits(uint32(uint32(value) << 16))


@compiled
def _join_bf16(top: int, remainder: int) -> Any:
    magnitude = uint16(top & 0x7FFF)
    is_ordinary = (magnitude != 0) & (magnitude < BF16_INFINITY)
    return float_from_bits(uint32((int32(top) << 16) + int32(remainder) * is_ordinary))


@compiled
def _bits_to_round(master: float) -> Any:
    return bits_of_float(master) if master == master else uint32(BF16_NAN << 16)


@compiled
def _load_bf16(weight: Array, master_extra: Array, i: int) -> Any:
    return _join_bf16(weight[i], master_extra[i])


@compiled
def _store_bf16(weight: Array, master_extra: Array, i: int, master: float, noise: int = 0) -> None:
    bits = _bits_to_round(master)
    weight[i] = uint16(uint32(bits + 0x8000) >> 16)
    master_extra[i] = int16(bits)


@compiled
def _load_compact_bf16(weight: Array, master_extra: Array, i: int) -> Any:
    return _join_bf16(weight[i], int32(master_extra[i]) << 8)


@compiled
def _store_compact_bf16(
    weight: Array, master_extra: Array, i: int, master: float, noise: int
) -> None:
    bits = uint32(_bits_to_round(master) + (noise & 0xFF))
    weight[i] = uint16(uint32(bits + 0x8000) >> 16)
    master_extra[i] = int8(bits >> 8)


@compiled
def _load_bare_bf16(weight: Array, master_extra: Array, i: int) -> Any:
    return _widen_bf16(weight[i])


@compiled
def _store_bare_bf16(weight: Array, master_extra: Array, i: int, master: float, noise: int) -> None:
    weight[i] = uint16(uint32(_bits_to_round(master) + (noise & 0xFFFF)) >> 16)


@compiled
def _widen_fp16(value: int) -> Any:
    return _float_from_half(value)


@compiled
def _load_fp16(weight: Array, master_extra: Array, i: int) -> Any:
    widened, master = _float_from_half(weight[i]), master_extra[i]
    return master if _float_from_half(_half_of_float(master)) == widened else widened


@compiled
def _store_fp16(weight: Array, master_extra: Array, i: int, master: float, noise: int = 0) -> None:
    weight[i] = _half_of_float(master)
    master_extra[i] = master


@compiled
def _load_bare_fp16(weight: Array, master_extra: Array, i: int) -> Any:
    return _float_from_half(weight[i])


@compiled
def _store_bare_fp16(weight: Array, master_extra: Array, i: int, master: float, noise: int) -> None:
    bits = uint32((_bits_to_round(master) + (noise & 0x1FFF)) & 0xFFFFE000)
    weight[i] = _half_of_float(float_from_bits(bits))


class Format(NamedTuple):
    """A dtype's Numba types, and the functions that convert its values to and from fp32."""

    element: Any
    master_extra: Any
    widen: Callable[..., Any]
    load_master: Callable[..., Any]
    store_master: Callable[..., Any]


FORMATS = {
    torch.float32: Format(float32, float32, _widen_fp32, _load_fp32, _store_fp32),
    torch.bfloat16: Format(uint16, int16, _widen_bf16, _load_bf16, _store_bf16),
    torch.float16: Format(uint16, float32, _widen_fp16, _load_fp16, _store_fp16),
}
COMPACT_FORMATS = FORMATS | {
    torch.bfloat16: Format(uint16, int8, _widen_bf16, _load_compact_bf16, _store_compact_bf16)
}
_BARE_FORMATS = FORMATS | {
    torch.bfloat16: Format(uint16, int8, _widen_bf16, _load_bare_bf16, _store_bare_bf16),
    torch.float16: Format(uint16, int8, _widen_fp16, _load_bare_fp16, _store_bare_fp16),
}


def format_of(weight_dtype: torch.dtype, master_extra_dtype: torch.dtype | None) -> Format:
    """The format of a weight, given the dtype of the extra bits of its master weight, if any."""
    return {None: _BARE_FORMATS, torch.int8: COMPACT_FORMATS}.get(master_extra_dtype, FORMATS)[
        weight_dtype
    ]


@compiled
def nearest_bf16(value: float) -> Any:
    """The bits of the bf16 number nearest to `value`. Ties round to even, as in torch."""
    bits = _bits_to_round(value)
    return uint16(uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@compiled
def nearest_fp16(value: float) -> Any:
    """The bits of the fp16 number nearest to `value`."""
    return _half_of_float(value)
