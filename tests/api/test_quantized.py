import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from jitgemm import matmul_integer, pack, qlinear_matmul
from tests.support.cases import make_gemm_cases
from tests.support.operands import LAYOUTS, make_poisoned_array, make_random_array
from tests.support.reference import (
    apply_activation,
    assert_bitwise_equal,
    compute_matmul_integer,
    requantize_accumulators,
)

parametrize_signedness = pytest.mark.parametrize(
    ("a_dtype", "b_dtype"), list(itertools.product(["uint8", "int8"], repeat=2))
)


def make_random_scales(rng, shape):
    return np.asarray(rng.uniform(0.001, 0.02, shape), np.float32)


def reshape_per_row(parameter):
    return parameter[:, None] if parameter.ndim == 1 else parameter


@parametrize_signedness
@pytest.mark.parametrize(("a_batch", "b_batch"), [((2, 3), (2, 3)), ((2, 3), ()), ((), (2, 3)), ((2, 1), (3,))])
def test_per_tensor_per_row_and_per_column_parameters(rng, a_dtype, b_dtype, a_batch, b_batch):
    """M, N and K are equal, so that a parameter along the wrong axis would still broadcast."""
    a, b = make_random_array(rng, (*a_batch, 19, 19), a_dtype), make_random_array(rng, (*b_batch, 19, 19), b_dtype)
    y_zero_point = np.dtype(a_dtype).type(100)
    for a_shape, b_shape, b_operand in itertools.product(
        [(), (1,), (19,), (19, 1), (2, 3, 19, 1), (3, 1, 1)],
        [(), (1,), (19,), (1, 19), (2, 3, 1, 19), (2, 1, 1, 1)],
        [b, pack(b)],
    ):
        a_zero_point, b_zero_point = make_random_array(rng, a_shape, a_dtype), make_random_array(rng, b_shape, b_dtype)
        a_scale, b_scale = make_random_scales(rng, a_shape), make_random_scales(rng, b_shape)
        accumulators = compute_matmul_integer(a, b, reshape_per_row(a_zero_point), b_zero_point)
        assert_bitwise_equal(matmul_integer(a, b_operand, a_zero_point, b_zero_point), accumulators)
        assert_bitwise_equal(
            qlinear_matmul(a, a_scale, a_zero_point, b_operand, b_scale, b_zero_point, 0.1, y_zero_point),
            requantize_accumulators(accumulators, reshape_per_row(a_scale), b_scale, 0.1, y_zero_point),
        )


@parametrize_signedness
@pytest.mark.parametrize("k", [2, 1001, 140_000])
def test_extreme_values_accumulate_exactly_and_wrap_at_32_bits(a_dtype, b_dtype, k):
    a_extremes, b_extremes = ([np.iinfo(dtype).min, np.iinfo(dtype).max] for dtype in (a_dtype, b_dtype))
    a, b = np.array(a_extremes, a_dtype)[:, None].repeat(k, 1), np.array([b_extremes * 5], b_dtype).repeat(k, 0)
    b_operands = b, pack(b), LAYOUTS["transposed"](b)
    for a_zero_point, b_zero_point, b_operand in itertools.product([0, *a_extremes], [0, *b_extremes], b_operands):
        expected = [[k * (x - a_zero_point) * (y - b_zero_point) for y in b_extremes * 5] for x in a_extremes]
        assert_bitwise_equal(
            matmul_integer(a, b_operand, a_zero_point, b_zero_point), np.array(expected).astype(np.int32)
        )


def test_requantization_with_every_strategy(rng):
    for case in make_gemm_cases(np.int8, is_quantized=True).values():
        a, b = case.make_operands(rng, np.uint8, np.int8)
        a_scale, b_scale = make_random_scales(rng, (case.m, 1)), make_random_scales(rng, case.n)
        y_scale, accumulators = (
            0.02 * case.k**0.5,
            compute_matmul_integer(a, b.unpack() if case.is_packed else b, 128, -3),
        )
        result = qlinear_matmul(a, a_scale, 128, b, b_scale, -3, y_scale, 120, out=case.make_poisoned_output(np.uint8))
        assert_bitwise_equal(result, requantize_accumulators(accumulators, a_scale, b_scale, y_scale, np.uint8(120)))


def test_vectors_as_either_operand(rng):
    vector, batched = make_random_array(rng, (9,), np.uint8), make_random_array(rng, (2, 9, 9), np.uint8)
    assert_bitwise_equal(matmul_integer(vector, batched, 3, vector), compute_matmul_integer(vector, batched, 3, vector))
    assert_bitwise_equal(
        matmul_integer(batched, vector, vector, 3), compute_matmul_integer(batched, vector, vector[:, None], 3)
    )
    assert type(matmul_integer(vector, pack(vector), 1, 2)) is np.int32
    assert matmul_integer(vector, pack(vector), 1, 2) == compute_matmul_integer(vector, vector, 1, 2)


def test_every_combination_of_empty_axes():
    for batch, m, k, n in itertools.product((0, 2), repeat=4):
        a, b = np.ones((batch, m, k), np.uint8), np.ones((k, n), np.uint8)
        for b_operand in (b, pack(b)):
            result = qlinear_matmul(a, np.ones(m), 0, b_operand, np.ones(n), [0] * n, 1, 7)
            assert_bitwise_equal(result, np.full((batch, m, n), 7 + k, np.uint8))


@pytest.mark.parametrize("y_zero_point", [np.uint8(0), np.uint8(255), np.uint8(7), np.int8(-128), np.int8(1)])
@pytest.mark.parametrize("y_scale", [2, -4, 0.3, 1e-30])
def test_ties_round_to_even_and_overflow_saturates(y_scale, y_zero_point):
    a, b = np.uint8([[1], [3], [255]]), np.arange(-128, 128, dtype=np.int8)[None]
    result = qlinear_matmul(a, 1, None, b, 1, None, y_scale, y_zero_point)
    assert_bitwise_equal(result, requantize_accumulators(compute_matmul_integer(a, b), 1, 1, y_scale, y_zero_point))


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("bias_shape", [(), (21,), (7, 1), (2, 7, 21)])
def test_float_output_with_bias_and_activation(rng, activation, bias_shape):
    a, b = make_random_array(rng, (2, 7, 40), np.uint8), make_random_array(rng, (40, 21), np.int8)
    a_scale, b_scale, bias = (
        make_random_scales(rng, (7, 1)),
        make_random_scales(rng, 21),
        make_random_array(rng, bias_shape),
    )
    scaled = compute_matmul_integer(a, b, 128).astype(np.float32) * (a_scale * b_scale)
    assert_bitwise_equal(qlinear_matmul(a, a_scale, 128, b, b_scale, None), scaled)
    result = qlinear_matmul(a, a_scale, 128, pack(b), b_scale, None, bias=bias, activation=activation)
    assert result.dtype == np.float32
    assert (
        abs(result - apply_activation(scaled.astype(float) + bias, activation)) <= 1e-6 * (abs(scaled) + abs(bias))
    ).all()


def test_bias_and_activation_apply_before_rounding():
    a, b = np.uint8([[1]]), np.int8([[-8, 1, 2, 100]])
    result = qlinear_matmul(a, 0.5, 0, b, 1, 0, 2, 10, bias=[1.0, 0.75, 2.0, 1000.0], activation="relu")
    assert_bitwise_equal(result, np.uint8([[10, 11, 12, 255]]))


@pytest.mark.parametrize("convert", [np.ndarray.tolist, lambda x: x.astype(bfloat16), lambda x: x.astype(">f8")])
def test_scales_of_any_float_type(rng, convert):
    a, scales = make_random_array(rng, (3, 3), np.uint8), np.float32([0.5, 2**-9, 3])
    assert_bitwise_equal(qlinear_matmul(a, convert(scales), 1, a, 1, 2, 64), qlinear_matmul(a, scales, 1, a, 1, 2, 64))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_and_parameters_in_any_layout(rng, layout):
    a, b = make_random_array(rng, (2, 5, 11, 11), np.uint8)
    a_zero_point, b_scale, apply_layout = (
        make_random_array(rng, (5, 11, 1), np.uint8),
        make_random_scales(rng, (5, 1, 11)),
        LAYOUTS[layout],
    )
    result = qlinear_matmul(
        apply_layout(a),
        1,
        apply_layout(a_zero_point),
        apply_layout(b),
        apply_layout(b_scale),
        9,
        7,
        99,
        out=apply_layout(make_poisoned_array(a.shape, "u1")),
    )
    assert_bitwise_equal(
        result, requantize_accumulators(compute_matmul_integer(a, b, a_zero_point, 9), 1, b_scale, 7, np.uint8(99))
    )


def test_out_may_overlap_operands_and_zero_points(rng):
    a = make_random_array(rng, (70, 70), np.uint8)
    expected = requantize_accumulators(compute_matmul_integer(a, a, 128, a[0]), 1, 1, 4096, np.uint8(128))
    assert qlinear_matmul(a, 1, 128, a, 1, a[0], 4096, 128, out=a) is a
    assert_bitwise_equal(a, expected)


def test_wider_out_receives_wrapped_int32_result():
    a, out = np.full((1, 40_000), 255, np.uint8), make_poisoned_array((1, 1), np.int64)
    assert matmul_integer(a, a.T, out=out) == 40_000 * 255**2 - 2**32


@pytest.mark.parametrize("bias", [None, 0.0])
def test_relu_applies_before_negative_y_scale(bias):
    a, b = np.ones((1, 3), np.uint8), np.int8([[1, -1]] * 3)
    assert qlinear_matmul(a, 1.0, 0, b, 1.0, 0, -1.0, 50, bias=bias, activation="relu").tolist() == [[47, 50]]
