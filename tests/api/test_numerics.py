"""Rounding, summation error at large K, and non-finite values."""

import ml_dtypes
import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, pack
from tests.support.cases import make_gemm_cases
from tests.support.operands import HALF_DTYPES, LAYOUTS, make_exact_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_dtypes_round_once_for_any_k_partition(rng, dtype):
    """The first half of each sum exceeds the precision of `dtype`, and the second half cancels it."""
    for k in (6, 1000, 40_000):
        a, b = (
            dtype.type(16) * abs(make_exact_array(rng, (5, k // 2), dtype)),
            abs(make_exact_array(rng, (k // 2, 19), dtype)),
        )
        a, b = np.hstack([a, np.ones((5, 1), dtype), -a]), np.vstack([b, np.full((1, 19), 3, dtype), b])
        for b_operand in (b, LAYOUTS["transposed"](b), pack(b)):
            assert_bitwise_equal(batch_matmul(a, b_operand), np.full((5, 19), 3, dtype))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_c_is_added_before_final_rounding(dtype):
    large = 2 / float(ml_dtypes.finfo(dtype).eps)  # large + 1 is a tie, which rounds down
    a, b, c = np.array([[large, 1]], dtype), np.ones((2, 1), dtype), np.ones((1, 1), dtype)
    assert float(batch_matmul(a, b)[0, 0]) == large
    assert float(gemm(a, b, c)[0, 0]) == large + 2


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_conversions_match_numpy_for_every_value(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)[None]
    multipliers = np.array([[1], [-1.5], [0.3], [700]], dtype)
    with np.errstate(all="ignore"):
        products = multipliers.astype(np.float32) * values.astype(np.float32)
        expected = products.astype(dtype).astype(np.float32)
    smallest_normal = np.finfo(np.float32).smallest_normal  # bfloat16 instructions flush smaller values to zero
    is_normal = ~((abs(products) < smallest_normal) | (abs(values.astype(np.float32)) < smallest_normal))
    np.testing.assert_array_equal(batch_matmul(multipliers, values).astype(np.float32)[is_normal], expected[is_normal])


@pytest.mark.parametrize(
    ("m", "n", "a_layout", "b_layout"),
    [
        (1, 1, "contiguous", "contiguous"),
        (1, 40, "contiguous", "contiguous"),
        (1, 9, "contiguous", "transposed"),
        (20, 20, "contiguous", "contiguous"),
        (20, 1, "transposed", "stepped"),
        (2, 2, "batch-last", "batch-last"),
    ],
)
def test_large_k_uses_blocked_summation(rng, m, n, a_layout, b_layout):
    """Sequential summation of these terms would have an error of several hundred ULPs."""
    batch, k = 9 if a_layout == "batch-last" else 1, 200_000
    a, b = rng.random((batch, m, k), np.float32), rng.random((batch, k, n), np.float32)
    expected = a.astype(float) @ b.astype(float)
    for b_operand in (LAYOUTS[b_layout](b), pack(b)):
        np.testing.assert_allclose(batch_matmul(LAYOUTS[a_layout](a), b_operand), expected, rtol=25 * 2**-23)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_nan_and_infinity_propagate_only_to_dependent_outputs(rng, dtype):
    for case in make_gemm_cases(dtype).values():
        a, b = case._replace(is_packed=False).make_operands(rng, dtype)
        a[0, -1, -1], b[-1, 0, 0], a[-1, 0, 0] = np.nan, np.inf, 0
        result = batch_matmul(a, pack(b) if case.is_packed else b)
        is_affected = np.zeros(result.shape, bool)
        is_affected[0, -1, :] = is_affected[-1, :, 0] = True
        assert np.array_equal(~np.isfinite(result), is_affected), case
        assert np.isnan(result[-1, 0, 0]), case


def test_subnormals_are_not_flushed():
    a = np.full((3, 20), 2.0**-140, np.float32)
    assert_bitwise_equal(batch_matmul(a, np.ones((20, 3), np.float32)), np.full((3, 3), 20 * 2.0**-140, np.float32))


def test_small_imaginary_part_is_accurate_with_large_real_part(rng):
    """The 3M algorithm would lose the imaginary part to cancellation."""
    a = (1e4 + 1e-4j * rng.uniform(1, 2, (30, 30))).astype(np.complex64)
    np.testing.assert_allclose(batch_matmul(a, a).imag, (a.astype(complex) @ a.astype(complex)).imag, rtol=1e-6)


def test_small_rows_are_as_accurate_as_large_ones(rng):
    """Strassen's algorithm would add the rounding errors of large rows to small rows."""
    a, b = make_random_array(rng, (2, 256, 256)) * np.logspace(-15, 15, 256, dtype=np.float32)
    assert_matmul_close(batch_matmul(a.T, b), a.T, b)


def test_overlapping_out_gives_bitwise_equal_result(rng):
    a, b = np.asfortranarray(rng.standard_normal((64, 2, 100))), rng.standard_normal((100, 100))
    expected = batch_matmul(a, b, np.empty_like(a))
    assert batch_matmul(a, b, a).tobytes() == expected.tobytes()


def test_small_m_with_large_k_has_blas_level_error():
    a, b = np.full((16, 2, 20_000), 0.1, np.float32), np.ones((16, 20_000, 256), np.float32)
    np.testing.assert_allclose(batch_matmul(a, b), 2000, rtol=5e-6)
