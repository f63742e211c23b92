"""Finds infinities and NaNs in a result, by their bits, so that no floating-point flag is raised."""

from __future__ import annotations

from llvmlite import ir

from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline
from jitgemm.jit.structs import WORD

# The exponent's bits within the highest 16 bits of a number.
_FLOAT16_EXPONENT, _FLOAT32_EXPONENT, _FLOAT64_EXPONENT = 0x7C00, 0x7F80, 0x7FF0


@make_intrinsic
def _load_uint16(e: ScalarEmitter, address: Value) -> Value:
    return e.zext(e.load_unaligned(address, ir.IntType(16)), WORD)


@jitable
def has_nonfinite(address: int, count: int, stride: int, float_bytes: int) -> bool:
    """Test `count` IEEE floats of `float_bytes` bytes each, which are `stride` bytes apart."""
    always_inline()
    exponent = _FLOAT64_EXPONENT if float_bytes == 8 else _FLOAT32_EXPONENT if float_bytes == 4 else _FLOAT16_EXPONENT
    is_found = False
    for index in range(count):
        is_found |= _load_uint16(address + index * stride + float_bytes - 2) & exponent == exponent
    return is_found
