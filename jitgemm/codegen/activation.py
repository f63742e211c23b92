"""ReLU and GELU on float32 and float64 vectors. Both propagate NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from jitgemm.codegen.emitter import Emitter, get_lane_bytes, splat_constant
from jitgemm.jit.builder import Value
from jitgemm.targets import CpuTarget


@dataclass(frozen=True)
class _GeluConstants:
    mantissa_bits: int
    exponent_bias: int
    exp_term_count: int  # length of the Taylor series of exp
    cutoff: float  # for |x| >= cutoff, Φ(-|x|) underflows and is treated as zero
    # Φ(-x) = t·exp(-x²/2)·P(t - 1/2) with t = 4/(4 + x). These are the coefficients of P, highest power first:
    # a Chebyshev fit (mpmath.chebyfit) with an error of 3e-9 in float32 and 5e-19 in float64.
    cdf_coefficients: tuple[float, ...]


# fmt: off
_GELU_CONSTANTS = {  # by lane size in bytes
    4: _GeluConstants(23, 127, 8, 13.0, (
        0.01574184409667406, 0.01246731847311779, -0.05021803664295188, -0.056377184901630496,
        0.06021770329343884, 0.24162587899321455, 0.3730460117947753, 0.3871366797947066,
        0.30394830303690457, 0.18882128462759265,
    )),
    8: _GeluConstants(52, 1023, 14, 37.5, (
        0.0015230398230240067, -0.0026446129611439584, -0.0010057296224574978, 0.005143163269639191,
        -0.0017407407275783393, -0.005597326092327403, 0.005077890414099644, 0.00445324541339121,
        -0.008368570672710464, -0.0025792371121421613, 0.012124514965536978, 0.0007338663163106336,
        -0.017994079259137773, -0.0004885141708219989, 0.029580151701690753, 0.008534035994217327,
        -0.052186190642838436, -0.05567507787829752, 0.06032151173381433, 0.24158629956374625,
        0.3730437159193145, 0.38713740074221453, 0.30394832098594604, 0.18882128260393788,
    )),
}
# fmt: on
# Cody-Waite split of ln 2: the high part has few significant bits, so its integer multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.121944400546905827679e-4


def emit_activation(e: Emitter, target: CpuTarget, activation: str | None, x: Value) -> Value:
    """Apply `activation`, which is one of `spec.dtypes.ACTIVATIONS`, to the vector `x`."""
    match activation:
        case None:
            return x
        case "relu":
            return _emit_relu(e, x)
        case "gelu":
            return _emit_gelu(e, target, x)
        case "silu":
            return _emit_gate(e, target, x, x)
        case _:  # gelu_tanh: (1 + tanh(z)) / 2 is sigmoid(2z)
            slope = 2 * math.sqrt(2 / math.pi)
            factor = _emit_polynomial(e, target, (0.044715 * slope, slope), e.fmul(x, x))
            return _emit_gate(e, target, x, e.fmul(x, factor))


def _emit_gate(e: Emitter, target: CpuTarget, x: Value, logit: Value) -> Value:
    """Return x·sigmoid(logit) as relu(x) - |x|·sigmoid(-|logit|), where `logit` has the sign of `x`."""
    tail = emit_exp_of_nonpositive(e, target, e.fneg(e.call_vector_intrinsic("fabs", logit)))
    is_in_range = e.fcmp_ordered(">", tail, splat_constant(x, 0))  # an infinite x must not be multiplied by 0
    magnitude = e.select(is_in_range, e.call_vector_intrinsic("fabs", x), splat_constant(x, 0))
    return e.fsub(_emit_relu(e, x), e.fdiv(e.fmul(magnitude, tail), e.fadd(tail, splat_constant(x, 1))))


def emit_exp_of_nonpositive(e: Emitter, target: CpuTarget, x: Value) -> Value:
    """Return exp(x) for x <= 0 or NaN. A result near or below the smallest normal number is 0."""
    constants = _GELU_CONSTANTS[get_lane_bytes(x.type.element)]
    underflows = e.fcmp_ordered("<", x, splat_constant(x, (2 - constants.exponent_bias) * math.log(2)))
    return e.select(underflows, splat_constant(x, 0), _emit_exp(e, target, constants, x))


def _emit_relu(e: Emitter, x: Value) -> Value:
    zero = splat_constant(x, 0)
    return e.select(e.fcmp_ordered("<", x, zero), zero, x)


def _emit_gelu(e: Emitter, target: CpuTarget, x: Value) -> Value:
    """Return relu(x) - |x|·Φ(-|x|). This form has no cancellation for large |x| of either sign."""
    constants = _GELU_CONSTANTS[get_lane_bytes(x.type.element)]
    magnitude = e.call_vector_intrinsic("fabs", x)
    is_in_range = e.fcmp_ordered("<", magnitude, splat_constant(x, constants.cutoff))
    magnitude = e.select(is_in_range, magnitude, splat_constant(x, 0))
    t = e.fdiv(splat_constant(x, 4), e.fadd(magnitude, splat_constant(x, 4)))
    ratio = e.fmul(t, _emit_polynomial(e, target, constants.cdf_coefficients, e.fsub(t, splat_constant(x, 0.5))))
    gaussian = _emit_exp(e, target, constants, e.fmul(e.fmul(magnitude, magnitude), splat_constant(x, -0.5)))
    return e.fsub(_emit_relu(e, x), e.fmul(e.fmul(magnitude, ratio), gaussian))


def _emit_exp(e: Emitter, target: CpuTarget, constants: _GeluConstants, x: Value) -> Value:
    """Return exp(x), which must be a normal number."""
    # Adding `shift` leaves round(x / ln 2) + exponent_bias in the low mantissa bits.
    shift = splat_constant(x, 1.5 * 2**constants.mantissa_bits + constants.exponent_bias)
    shifted = _emit_multiply_add(e, target, x, splat_constant(x, 1 / math.log(2)), shift)
    exponent = e.fsub(shifted, shift)
    for ln2_part in (_LN2_HIGH, _LN2_LOW):
        x = _emit_multiply_add(e, target, exponent, splat_constant(x, -ln2_part), x)
    bits = e.bitcast_lanes(shifted, ir.IntType(8 * get_lane_bytes(x.type.element)))
    power_of_two = e.bitcast(e.shl(bits, splat_constant(bits, constants.mantissa_bits)), x.type)
    taylor_coefficients = [1 / math.factorial(n) for n in reversed(range(constants.exp_term_count))]
    return e.fmul(power_of_two, _emit_polynomial(e, target, taylor_coefficients, x))


def _emit_polynomial(e: Emitter, target: CpuTarget, coefficients: Sequence[float], x: Value) -> Value:
    """Evaluate by Horner's method. `coefficients` start with the highest power."""
    result = splat_constant(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = _emit_multiply_add(e, target, result, x, splat_constant(x, coefficient))
    return result


def _emit_multiply_add(e: Emitter, target: CpuTarget, a: Value, b: Value, c: Value) -> Value:
    return e.call_vector_intrinsic("fma", a, b, c) if target.has_fma else e.fadd(e.fmul(a, b), c)
