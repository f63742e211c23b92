"""Small inputs for which other libraries have returned incorrect results, with the expected results."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from jitgemm import batch_matmul, describe, gemm, matmul_integer, qlinear_matmul


def assert_values_and_dtype(result, values, dtype):
    assert_array_equal(result, np.array(values, dtype), strict=True)


@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [
        ((3,), (2, 3, 4), (2, 4)),
        ((4,), (2, 3, 4, 5), (2, 3, 5)),
        ((0, 2, 3), (1, 3, 4), (0, 2, 4)),
        ((0, 2), (2,), (0,)),
    ],
)
def test_vectors_and_empty_axes(a, b, shape):
    assert_values_and_dtype(batch_matmul(np.ones(a), np.ones(b)), np.full(shape, a[-1]), float)


def test_zero_k_overwrites_out():
    assert_values_and_dtype(
        batch_matmul(np.ones((16, 0)), np.ones((0, 16)), np.full((16, 16), np.nan)), np.zeros((16, 16)), float
    )


def test_squaring_in_place():
    a = np.array([[1, 2], [3, 4]])
    assert batch_matmul(a, a, out=a) is a
    assert_values_and_dtype(a, [[7, 10], [15, 22]], int)


def test_zero_times_infinity():
    assert_values_and_dtype(batch_matmul([[0.0]], [[np.inf, np.inf]]), [[np.nan, np.nan]], float)


def test_uint64_is_not_converted_to_float():
    assert_values_and_dtype(batch_matmul(np.uint64([2**63 + 1]), np.uint64([3])), 2**63 + 3, np.uint64)


def test_int8_wraps_unless_dtype_is_wider():
    a, b = np.int8([[30]]), np.int8([[5]])
    assert_values_and_dtype(batch_matmul(a, b), [[-106]], np.int8)
    assert_values_and_dtype(batch_matmul(a, b, dtype=np.int16), [[150]], np.int16)


@pytest.mark.parametrize(("dtype", "k"), [(bfloat16, 1024), (np.float16, 4096)])
def test_half_dtypes_accumulate_in_float32(dtype, k):
    assert_values_and_dtype(batch_matmul(np.ones((1, k), dtype), np.ones((k, 1), dtype)), [[k]], dtype)


def test_beta_zero_does_not_read_c():
    assert_values_and_dtype(gemm(np.ones((1, 1)), np.ones((1, 1)), np.full((1, 1), np.nan), beta=0), [[1]], float)


def test_zero_k_still_scales_c():
    assert_values_and_dtype(gemm(np.ones((2, 0)), np.ones((0, 3)), 3, beta=2), np.full((2, 3), 6), float)


def test_alpha_applies_before_float16_overflows():
    assert_values_and_dtype(
        gemm(np.float16([[256, 256]]), np.float16([[256], [256]]), alpha=1 / 256), [[512]], np.float16
    )


def test_int64_gemm_is_not_converted_to_float():
    assert_values_and_dtype(gemm(np.int64([[2**53 + 1]]), np.int64([[1]])), [[2**53 + 1]], np.int64)


def test_result_does_not_broadcast_to_c():
    with pytest.raises(ValueError, match=r"c of shape \(1, 4\).*\(5, 1\)"):
        gemm(np.ones((5, 2)), np.ones((2, 1)), np.ones((1, 4)))


def test_pairs_of_products_do_not_saturate():
    assert_values_and_dtype(matmul_integer(np.uint8([[255, 255]]), np.int8([[127], [127]])), [[64770]], np.int32)


def test_1d_a_zero_point_applies_per_row():
    result = matmul_integer(np.uint8([[1, 2], [3, 4]]), np.eye(2, dtype=np.uint8), a_zero_point=[1, 3])
    assert_values_and_dtype(result, [[0, 1], [0, 1]], np.int32)


def test_ties_round_to_even_before_zero_point_is_added():
    result = qlinear_matmul(np.uint8([[1]]), 1, 0, np.uint8([[1, 3, 5, 7]]), 1, 0, y_scale=2, y_zero_point=1)
    assert_values_and_dtype(result, [[1, 3, 3, 5]], np.uint8)


def test_quantized_result_saturates():
    assert_values_and_dtype(qlinear_matmul(np.uint8([[100]]), 1, 0, np.uint8([[100]]), 1, 0, 0.2), [[255]], np.uint8)


def test_half_scales_are_multiplied_in_float32():
    a, scale = np.uint8([[100]]), np.float16(2**-13)
    assert_values_and_dtype(qlinear_matmul(a, scale, 0, a, scale, 0, np.float16(2**-19)), [[78]], np.uint8)


def test_quantized_zero_k_returns_zero_point():
    a = np.zeros((3, 0), np.uint8)
    assert_values_and_dtype(qlinear_matmul(a, 1, 5, a.T, 1, 9, 1, 7), np.full((3, 3), 7), np.uint8)


def test_matrix_counts_and_flops_with_broadcasting():
    product = describe((1, 2, 3), (5, 3, 4))
    assert (product.matrix_counts, product.flops) == ((1, 5, 5), 240)


def test_batch_indices():
    assert_array_equal(describe((2, 1, 2, 3), (3, 3, 4)).batch_indices(), [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]])


def test_describe_with_transposed_operand():
    assert describe((4, 8), (4, 8), transpose_b=True).shape == (4, 4)
