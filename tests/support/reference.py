"""Reference results that NumPy computes in a wider dtype, and the tolerances for comparing against them."""

import math

import ml_dtypes
import numpy as np

from tests.support.operands import HALF_DTYPES

_erfc = np.vectorize(math.erfc, [np.float64])


def apply_activation(values, activation):
    if activation == "gelu":
        return values * _erfc(-values / math.sqrt(2)) / 2
    if activation in ("silu", "gelu_tanh"):
        slope = np.sqrt(values.dtype.type(8) / np.arccos(values.dtype.type(-1)))
        logits = values if activation == "silu" else slope * (values + 0.044715 * values**3)
        with np.errstate(over="ignore"):
            return values / (1 + np.exp(-logits))
    return np.maximum(values, 0) if activation == "relu" else values


def _get_wider_dtype(dtype):
    wider_dtypes = {"float64": np.longdouble, "complex128": np.clongdouble, "complex64": np.complex128}
    return wider_dtypes.get(dtype.name, np.float64)


def _matmul_uint64(a, b):
    """Return `a @ b` modulo 2**64, valid for every narrower dtype. Uses float64, which is faster, where it is exact."""
    if a.itemsize <= 2 and b.itemsize <= 2 and a.shape[-1] < 2**21:
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.uint64)
    return a.astype(np.uint64) @ b.astype(np.uint64)


def _compute_integer_gemm(a, b, c, alpha, beta, dtype):
    result = np.multiply(_matmul_uint64(a, b), np.uint64(int(alpha) % 2**64))
    if c is not None:
        result = np.add(result, np.multiply(c.astype(np.uint64), np.uint64(int(beta) % 2**64)))
    return result.astype(dtype)


def assert_matmul_close(result, a, b, c=None, *, alpha=1, beta=1, activation=None, dtype=None, is_b_decoded=False):
    """Assert that `result` is `activation(alpha * a @ b + beta * c)` computed in `dtype` (default: `result.dtype`).

    Integers and bools must be equal. Floats may differ by a few rounding errors of the terms in the
    accumulator dtype, plus one rounding to `dtype`. Decoded weights are not rounded to a half `dtype`.
    """
    result = np.asarray(result)
    dtype = np.dtype(result.dtype if dtype is None else dtype)
    a = np.asarray(a).astype(dtype)
    b = np.asarray(b).astype(np.float32 if is_b_decoded and dtype in HALF_DTYPES else dtype)
    c = None if c is None or beta == 0 else np.asarray(c)
    if dtype.kind in "biu":
        expected = (
            a @ b
            if dtype.kind == "b"
            else apply_activation(_compute_integer_gemm(a, b, c, alpha, beta, dtype), activation)
        )
        np.testing.assert_array_equal(result, expected.astype(result.dtype), strict=True)
        return
    wide_dtype = _get_wider_dtype(dtype)
    a, b = a.astype(wide_dtype), b.astype(wide_dtype)
    expected, magnitude = alpha * (a @ b), abs(alpha) * (abs(a).astype(float) @ abs(b).astype(float))
    if c is not None:
        expected, magnitude = expected + beta * c.astype(wide_dtype), magnitude + abs(beta * c.astype(wide_dtype))
    expected = apply_activation(expected, activation)
    assert result.shape == expected.shape

    result_info, accumulator_info = ml_dtypes.finfo(dtype.type), np.finfo(np.float32 if dtype in HALF_DTYPES else dtype)
    rounding_count = 4 + math.sqrt(min(a.shape[-1], 256))
    tolerance = rounding_count * float(accumulator_info.eps) * magnitude + float(result_info.eps) / 2 * abs(expected)
    error = abs(result.astype(wide_dtype) - expected)
    mismatch = ~(error <= tolerance + float(result_info.smallest_subnormal))
    assert not mismatch.any(), (
        f"{mismatch.sum()} of {mismatch.size} values exceed the tolerance, "
        f"first at {np.argwhere(mismatch)[0]}, max error {error.max()}"
    )


def assert_matmul_exact(result, a, b):
    """Assert equality for operands from `make_exact_array`, where only the final cast to a half dtype rounds."""
    if result.dtype.kind in "biu":
        assert_matmul_close(result, a, b)
    else:
        wide_dtype = np.complex128 if result.dtype.kind == "c" else np.float64
        expected = (a.astype(wide_dtype) @ b.astype(wide_dtype)).astype(result.dtype)
        assert np.array_equal(result, expected), f"mismatch at {np.argwhere(result != expected)[:3].tolist()}"


def assert_bitwise_equal(result, expected):
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    is_equal = result.tobytes() == expected.tobytes()
    assert is_equal, f"{np.sum(result != expected)} of {result.size} values differ"


def compute_matmul_integer(a, b, a_zero_point=0, b_zero_point=0):
    """Return the exact result of MatMulInteger. The zero points must broadcast to their operands without reshaping."""
    a, b = (
        np.asarray(x, np.int16) - np.asarray(zero_point, np.int16)
        for x, zero_point in ((a, a_zero_point), (b, b_zero_point))
    )
    return _matmul_uint64(a, b).astype(np.int32)


def requantize_accumulators(accumulators, a_scale, b_scale, y_scale, y_zero_point):
    """Apply QLinearMatMul's output stage. `y_zero_point` is a NumPy scalar, whose dtype is that of the result."""
    multiplier = np.float32(a_scale) * np.float32(b_scale) / np.float32(y_scale)
    limits = np.iinfo(y_zero_point.dtype)
    rounded = np.rint(accumulators.astype(np.float32) * multiplier).astype(np.float64)
    return np.clip(rounded + y_zero_point, limits.min, limits.max).astype(y_zero_point.dtype)
