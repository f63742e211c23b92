"""NumPy's ufuncs and `where` on traced arrays. Complex arithmetic is spelled out in real instructions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jitgemm.tracing.array import (
    BOOL,
    IMPLEMENTATIONS,
    Traced,
    TraceError,
    find_traced,
    implements,
    make_complex,
    promote,
    record,
    unify,
)

_MAX_UNROLLED_EXPONENT = 64
# The opcode for real operands: an LLVM intrinsic, or else a function of C's math library.
_REAL_OPCODES: dict[np.ufunc, str] = {np.arctan2: "atan2", np.arcsin: "asin", np.arccos: "acos", np.arctan: "atan"}
_SAME_NAMES = "sqrt exp log sin cos tan sinh cosh tanh expm1 log1p log2 log10 cbrt hypot copysign floor ceil fmod fabs"
_REAL_OPCODES |= {getattr(np, name): name for name in _SAME_NAMES.split()}


def _is_complex(*arrays: Traced) -> bool:
    return any(x.dtype.kind == "c" for x in arrays)


def _promote_to_real(name: str, *values: object) -> list[Traced]:
    arrays = promote(*values, min_kind="f")
    if _is_complex(*arrays):
        raise TraceError(f"np.{name} of complex values is not supported in a vectorized function: use .real and .imag")
    return arrays


def _map_components(function: Callable[..., Traced], *arrays: Traced) -> Traced:
    if not _is_complex(*arrays):
        return function(*arrays)
    return make_complex(function(*(x.real for x in arrays)), function(*(x.imag for x in arrays)))


@implements(np.add)
def add(x: object, y: object) -> Traced:
    a, b = promote(x, y)
    return _map_components(partial(record, "or_" if a.dtype == BOOL else "fadd"), a, b)


@implements(np.subtract)
def subtract(x: object, y: object) -> Traced:
    return _map_components(partial(record, "fsub"), *promote(x, y, min_kind="f"))


@implements(np.negative)
def negate(x: object) -> Traced:
    return _map_components(partial(record, "fneg"), *promote(x, min_kind="f"))


@implements(np.multiply)
def multiply(x: object, y: object) -> Traced:
    a, b = sorted(promote(x, y), key=_is_complex)
    if _is_complex(a):
        return make_complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    return _map_components(partial(record, "and_" if a.dtype == BOOL else "fmul", a), b)


def multiply_add(x: object, y: object, z: object) -> Traced:
    """`x * y + z` in fused instructions. Only the functions that NumPy leaves to BLAS and LAPACK use it."""
    *factors, c = promote(x, y, z)
    a, b = sorted(factors, key=_is_complex)
    if a.dtype == BOOL:
        return a * b + c
    if _is_complex(a):
        return multiply_add(a.imag, make_complex(-b.imag, b.real), multiply_add(a.real, b, c))
    return _map_components(partial(record, "fma", a), b, c)


@implements(np.true_divide)
def divide(x: object, y: object) -> Traced:
    a, b = promote(x, y, min_kind="f")
    if not _is_complex(b):
        return _map_components(lambda part: record("fdiv", part, b), a)
    # Smith's method, which does not overflow in |b|**2.
    is_real_larger = abs(b.real) >= abs(b.imag)
    larger = where(is_real_larger, b.real, b.imag)
    smaller = where(is_real_larger, b.imag, b.real)
    ratio = where(smaller == 0, 0, smaller / larger)
    rotation = make_complex(where(is_real_larger, 1, ratio), where(is_real_larger, -ratio, -1))
    return a * rotation / (larger + smaller * ratio)


@implements(np.divmod)
def divide_with_remainder(x: object, y: object) -> tuple[Traced, Traced]:
    """The remainder has the sign of `y`."""
    a, b = _promote_to_real("divmod", x, y)
    remainder = record("fmod", a, b)
    has_wrong_sign = (remainder != 0) & ((remainder < 0) != (b < 0))
    quotient = record("floor", (a - remainder) / b - has_wrong_sign + 0.5)
    quotient = where(b == 0, a / b, record("copysign", quotient, a / b))
    return quotient, record("copysign", where(has_wrong_sign, remainder + b, remainder), b)


@implements(np.power, np.float_power)
def power(x: object, exponent: Any) -> Traced:
    base, traced_exponent = promote(x, exponent, min_kind="f")
    number = float(exponent) if isinstance(exponent, int | float | np.integer | np.floating) else math.nan
    if number == 0.5:
        return np.sqrt(base)  # type: ignore[return-value]
    if not (abs(number) <= _MAX_UNROLLED_EXPONENT and number % 1 == 0):
        if _is_complex(base, traced_exponent):
            return where(base == 0, traced_exponent == 0, np.exp(np.log(base + 0j) * traced_exponent))
        return record("pow", base, traced_exponent)
    if number <= 0:
        return 1 / power(base, -int(number)) if number else base.make_constant(np.ones(base.shape), base.dtype)
    if number == 1:
        return base.copy()
    half = power(base, int(number) // 2)
    return half * half * base if number % 2 else half * half


@implements(np.conjugate)
def conjugate(x: object) -> Traced:
    (a,) = promote(x)
    return make_complex(a.real, -a.imag) if _is_complex(a) else a.copy()


@implements(np.absolute)
def compute_absolute(x: object) -> Traced:
    (a,) = promote(x)
    return a.copy() if a.dtype == BOOL else record("hypot", a.real, a.imag) if _is_complex(a) else record("fabs", a)


@implements(np.where)
def where(condition: object, x: object, y: object) -> Traced:
    anchor = find_traced([condition, x, y])
    assert anchor is not None
    neutral = anchor.make_constant(False, BOOL)  # gives constants a builder, but no precision
    _, *branches = promote(neutral, x, y)
    if find_traced(condition) is None:
        a, b = unify(*branches)
        return a.with_indices(np.where(condition, a.indices, b.indices))  # type: ignore[call-overload]
    _, mask = promote(neutral, condition)
    return _map_components(partial(record, "select", mask.astype(BOOL, copy=False)), *branches)


def _compare(opcode: str, x: object, y: object) -> Traced:
    """Complex values are ordered lexicographically."""
    a, b = promote(x, y, min_kind="f")
    if _is_complex(a, b):
        return (a == a) & (b == b) & where(a.real == b.real, _compare(opcode, a.imag, b.imag), a.real < b.real)
    return record(opcode, a, b, dtype=BOOL)


@implements(np.equal)
def compare_equal(x: object, y: object) -> Traced:
    a, b = promote(x, y, min_kind="f")
    return (a.real == b.real) & (a.imag == b.imag) if _is_complex(a, b) else record("==", a, b, dtype=BOOL)


def _apply_logical(opcode: str, *values: object) -> Traced:
    return record(opcode, *(x.astype(BOOL, copy=False) for x in promote(*values)))


def _apply_bitwise(opcode: str, *values: object) -> Traced:
    arrays = promote(*values)
    if arrays[0].dtype != BOOL:
        raise TraceError("&, |, ^ and ~ take only bool values in a vectorized function: compare the operands first")
    return record(opcode, *arrays)


def _select_extremum(is_first: Callable[[Traced, Traced], Traced], x: object, y: object) -> Traced:
    """NaN propagates."""
    a, b = unify(x, y)
    return where(is_first(a, b) | (a != a), a, b)


def _compute_complex_sqrt(z: Any) -> Traced:
    root = np.sqrt(abs(z) / 2 + abs(z.real) / 2)
    other = where(root == 0, 0, abs(z.imag) / (2 * root))
    return make_complex(where(z.real < 0, other, root), np.copysign(where(z.real < 0, root, other), z.imag))


_COMPLEX_FORMULAS: dict[np.ufunc, Callable[[Any], Traced]] = {
    np.sqrt: _compute_complex_sqrt,
    np.exp: lambda z: np.exp(z.real) * make_complex(np.cos(z.imag), np.sin(z.imag)),
    np.log: lambda z: make_complex(np.log(abs(z)), np.arctan2(z.imag, z.real)),
    np.sin: lambda z: make_complex(np.sin(z.real) * np.cosh(z.imag), np.cos(z.real) * np.sinh(z.imag)),
    np.cos: lambda z: make_complex(np.cos(z.real) * np.cosh(z.imag), -np.sin(z.real) * np.sinh(z.imag)),
}


def _apply_math_function(ufunc: np.ufunc, *values: object) -> Traced:
    arrays = promote(*values, min_kind="f")
    if _is_complex(*arrays) and ufunc in _COMPLEX_FORMULAS:
        return _COMPLEX_FORMULAS[ufunc](*arrays)
    return record(_REAL_OPCODES[ufunc], *_promote_to_real(ufunc.__name__, *arrays))


IMPLEMENTATIONS.update({ufunc: partial(_apply_math_function, ufunc) for ufunc in _REAL_OPCODES})
IMPLEMENTATIONS.update(
    {
        np.positive: lambda x: x.copy(),
        np.floor_divide: lambda x, y: divide_with_remainder(x, y)[0],
        np.remainder: lambda x, y: divide_with_remainder(x, y)[1],
        np.square: lambda x: x * x,
        np.reciprocal: lambda x: 1 / x,
        np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
        np.isnan: lambda x: x != x,
        np.isfinite: lambda x: x - x == 0,
        np.not_equal: lambda x, y: ~compare_equal(x, y),
        np.less: partial(_compare, "<"),
        np.less_equal: partial(_compare, "<="),
        np.greater: lambda x, y: _compare("<", y, x),
        np.greater_equal: lambda x, y: _compare("<=", y, x),
        np.minimum: partial(_select_extremum, lambda a, b: a < b),
        np.maximum: partial(_select_extremum, lambda a, b: a > b),
    }
)
for _opcode, _logical, _bitwise in (
    ("and_", np.logical_and, np.bitwise_and),
    ("or_", np.logical_or, np.bitwise_or),
    ("xor", np.logical_xor, np.bitwise_xor),
    ("not_", np.logical_not, np.invert),
):
    IMPLEMENTATIONS[_logical] = partial(_apply_logical, _opcode)
    IMPLEMENTATIONS[_bitwise] = partial(_apply_bitwise, _opcode)
