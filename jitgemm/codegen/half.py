"""Conversions between float32 vectors and float16 or bfloat16 bit patterns, rounding to nearest even.

Where the CPU has no conversion instruction, LLVM would call compiler-rt, which Numba does not ship. Those
conversions are therefore written as integer operations.
"""

from __future__ import annotations

from llvmlite import ir

from jitgemm.codegen.emitter import Emitter, splat_constant
from jitgemm.jit.builder import I32, Value
from jitgemm.targets import CpuTarget

I16 = ir.IntType(16)
F32 = ir.FloatType()


class BFloatType(ir.Type):
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


def _make_vector_type(prototype: Value, lane_type: ir.Type) -> ir.VectorType:
    """Return a vector of `lane_type` with as many lanes as `prototype`."""
    return ir.VectorType(lane_type, prototype.type.count)


def _shift_right_rounded(e: Emitter, bits: Value, shift: int) -> Value:
    """Return `bits >> shift`, rounded to nearest even."""
    is_odd = e.and_(e.lshr(bits, splat_constant(bits, shift)), splat_constant(bits, 1))
    biased = e.add(e.add(bits, is_odd), splat_constant(bits, (1 << shift - 1) - 1))
    return e.lshr(biased, splat_constant(bits, shift))


def widen_bfloat16(e: Emitter, value: Value) -> Value:
    bits = e.zext(value, _make_vector_type(value, I32))
    return e.bitcast_lanes(e.shl(bits, splat_constant(bits, 16)), F32)


def narrow_to_bfloat16(e: Emitter, target: CpuTarget, value: Value) -> Value:
    result_type = _make_vector_type(value, I16)
    if target.bfloat16_dot and not target.is_emulated:
        return e.bitcast(e.fptrunc(value, _make_vector_type(value, BFloatType())), result_type)
    rounded = _shift_right_rounded(e, e.bitcast_lanes(value, I32), 16)
    is_nan = e.fcmp_unordered("uno", value, value)
    return e.trunc(e.select(is_nan, splat_constant(rounded, 0x7FC0), rounded), result_type)


def widen_float16(e: Emitter, target: CpuTarget, value: Value) -> Value:
    if target.has_float16_conversion and not target.is_emulated:
        return e.fpext(e.bitcast(value, _make_vector_type(value, ir.HalfType())), _make_vector_type(value, F32))
    bits = e.sext(value, _make_vector_type(value, I32))
    magnitude = e.shl(e.and_(bits, splat_constant(bits, 0x7FFF)), splat_constant(bits, 13))
    unscaled = e.bitcast_lanes(magnitude, F32)
    finite = e.bitcast_lanes(e.fmul(unscaled, splat_constant(unscaled, 2.0**112)), I32)  # exponent bias 15 -> 127
    is_inf_or_nan = e.icmp_signed(">=", magnitude, splat_constant(bits, 0x7C00 << 13))
    result = e.select(is_inf_or_nan, e.or_(magnitude, splat_constant(bits, 0x7F800000)), finite)
    sign = e.and_(bits, splat_constant(bits, -(1 << 31)))
    return e.bitcast_lanes(e.or_(result, sign), F32)


def narrow_to_float16(e: Emitter, target: CpuTarget, value: Value) -> Value:
    result_type = _make_vector_type(value, I16)
    if target.has_float16_conversion and not target.is_emulated:
        return e.bitcast(e.fptrunc(value, _make_vector_type(value, ir.HalfType())), result_type)
    magnitude = e.call_vector_intrinsic("fabs", value)
    bits = e.bitcast_lanes(value, I32)
    normal = _shift_right_rounded(e, e.sub(e.bitcast_lanes(magnitude, I32), splat_constant(bits, 112 << 23)), 13)
    # The ULP of 0.5 in float32 is the smallest float16 subnormal, so the addition performs the rounding.
    rounded = e.bitcast_lanes(e.fadd(magnitude, splat_constant(value, 0.5)), I32)
    subnormal = e.sub(rounded, splat_constant(bits, 0x3F000000))
    result = e.select(e.fcmp_ordered("<", magnitude, splat_constant(value, 2.0**-14)), subnormal, normal)
    overflows = e.fcmp_ordered(">=", magnitude, splat_constant(value, 65536.0))
    result = e.select(overflows, splat_constant(bits, 0x7C00), result)
    result = e.select(e.fcmp_unordered("uno", magnitude, magnitude), splat_constant(bits, 0x7E00), result)
    sign = e.and_(e.lshr(bits, splat_constant(bits, 16)), splat_constant(bits, 0x8000))
    return e.trunc(e.or_(result, sign), result_type)


def round_to_odd(e: Emitter, value: Value) -> Value:
    """Narrow float64 to float32 by round-to-odd, so that narrowing further to 16 bits has no double-rounding error."""
    single = e.fptrunc(value, _make_vector_type(value, F32))
    round_trip = e.fpext(single, value.type)
    bits = e.bitcast_lanes(single, I32)
    is_rounded_away = e.fcmp_ordered(">", *(e.call_vector_intrinsic("fabs", x) for x in (round_trip, value)))
    is_inexact = e.fcmp_ordered("!=", round_trip, value)
    truncated = e.sub(bits, e.zext(is_rounded_away, bits.type))
    return e.bitcast_lanes(e.or_(truncated, e.zext(is_inexact, bits.type)), F32)
