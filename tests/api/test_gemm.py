import itertools
import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

from jitgemm import batch_matmul, gemm
from tests.support.cases import make_gemm_cases
from tests.support.operands import LAYOUTS, make_poisoned_array, make_random_array
from tests.support.reference import apply_activation, assert_bitwise_equal, assert_matmul_close


@pytest.mark.parametrize(
    ("dtype", "alpha", "beta", "activation"),
    [
        ("float32", 0.3, -1.7, None),
        ("float32", -2, 1, "relu"),
        ("float32", 0.25, 0.5, "gelu"),
        ("float64", 1 / 3, 1 / 7, "gelu"),
        ("float16", 0.3, 2, "relu"),
        ("bfloat16", 0.3, 2, None),
        ("complex64", 0.5 - 2j, 1j, None),
        ("complex128", 1 / 3, 1 - 1j / 7, None),
        ("int8", -3, 5, "relu"),
        ("int32", 3.0, -(2**31), None),
        ("int64", 2**53 + 1, -(2**62) - 1, "relu"),
    ],
)
def test_epilogue_with_every_strategy(rng, dtype, alpha, beta, activation):
    options = {"alpha": alpha, "beta": beta, "activation": activation}
    for case in make_gemm_cases(dtype).values():
        if dtype == "float32" or (case.is_packed or case.n == 1 or case.m == 19):
            a, b = case.make_operands(rng, dtype)
            c = LAYOUTS[case.out_layout](make_random_array(rng, (case.batch_size, case.m, case.n), dtype))
            result = gemm(a, b, c, **options, out=case.make_poisoned_output(dtype))
            assert_matmul_close(result, a, b.unpack() if case.is_packed else b, c, **options)
            assert gemm(a, b, c, **options, out=c) is c
            assert_bitwise_equal(c, result)


def test_gemm_without_options_equals_batch_matmul(rng):
    a, b = make_random_array(rng, (2, 3, 30, 30))
    assert_bitwise_equal(gemm(a, b, transpose_a=True), batch_matmul(a, b, transpose_a=True))


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((2, 3, 5, 7), (3, 7, 9)), ((2, 3, 5, 7), (7, 9)), ((5, 7), (2, 7, 9)), ((7,), (3, 7, 9)), ((3, 5, 7), (7,))],
)
def test_c_broadcasts_along_any_axes(rng, a_shape, b_shape):
    a, b = make_random_array(rng, a_shape), make_random_array(rng, b_shape)
    shape = (a @ b).shape
    for rank in range(len(shape) + 1):
        for c_shape in itertools.product(*((1, size) for size in shape[rank:])):
            c = make_random_array(rng, c_shape)
            assert_matmul_close(gemm(a, b, c, beta=3), a, b, c, beta=3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accumulating_in_place_in_any_layout(rng, layout):
    a, b, initial_c = make_random_array(rng, (3, 9, 11, 11))
    c = LAYOUTS[layout](initial_c)
    for _ in range(3):
        gemm(a, b, c, out=c)
    assert_matmul_close(c, a, b, initial_c, alpha=3)


@pytest.mark.parametrize("view", [lambda x: x.mT, lambda x: x[::-1], lambda x: x[0], lambda x: x[:, :1]])
def test_c_may_be_any_view_of_out(rng, view):
    a, b, out = make_random_array(rng, (3, 4, 60, 60))
    c = view(out).copy()
    assert_matmul_close(gemm(a, b, view(out), out=out), a, b, c)


def test_out_may_alias_a_b_and_c(rng):
    x = make_random_array(rng, (60, 60))
    original = x.copy()
    assert_matmul_close(gemm(x, x, x, out=x), original, original, original)


@pytest.mark.parametrize("beta", [0, 0.0, -0.0, np.float32(0)])
def test_c_is_not_read_when_beta_is_zero(rng, beta):
    a, c = make_random_array(rng, (20, 20)), make_poisoned_array((20, 20))
    assert_matmul_close(gemm(a, a, c, alpha=2, beta=beta, out=c), a, a, alpha=2)


def test_alpha_zero_propagates_nan():
    a = np.float32([[np.nan], [np.inf], [1]])
    np.testing.assert_array_equal(gemm(a, np.float32([[1]]), np.float32(5), alpha=0), [[np.nan], [np.nan], [5]])


def test_activation_applies_with_zero_k(rng):
    a, c = np.ones((5, 0), np.float32), make_random_array(rng, (5, 5))
    assert_bitwise_equal(gemm(a, a.T, c, beta=2, activation="relu"), np.maximum(2 * c, 0))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_activations_handle_nan_and_infinity(activation):
    x = np.float32([[np.nan, np.inf, -np.inf, 3e38, -3e38, 0]])
    expected = np.float32([[np.nan, np.inf, 0, 3e38, 0, 0]])
    np.testing.assert_array_equal(gemm(np.float32([[1]]), x, activation=activation), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_matches_erf_form_to_dtype_precision(dtype):
    x = np.concatenate([np.linspace(-12, 12, 4801), np.logspace(-30, 0, 100)]).astype(dtype)[None]
    error = gemm(np.ones((1, 1), dtype), x, activation="gelu") - apply_activation(x.astype(float), "gelu")
    assert (abs(error) <= 4 * np.finfo(dtype).eps * abs(x)).all()


def test_relu_preserves_large_unsigned_values():
    assert gemm(np.uint8([[200]]), np.uint8([[1]]), activation="relu") == 200


@pytest.mark.parametrize(
    ("operand_dtype", "c", "options", "expected"),
    [
        ("float32", np.ones(0), {}, "float64"),
        ("float32", np.ones(0), {"beta": 0}, "float64"),
        ("float32", np.ones(0), {"dtype": "float32"}, "float32"),
        ("float32", np.float64(1), {}, "float64"),
        ("float32", 1.0, {}, "float32"),
        ("float32", 1j, {}, "complex64"),
        ("float16", None, {"alpha": np.float64(0.1), "beta": np.array(2.0)}, "float16"),
        (bfloat16, 0.5, {"alpha": bfloat16(0.1)}, bfloat16),
        (bfloat16, np.ones(0, bfloat16), {}, bfloat16),
        ("float32", None, {"alpha": 1j}, "complex64"),
        ("float64", np.ones(0), {"beta": np.complex64(1)}, "complex128"),
        ("complex64", None, {"alpha": np.complex128(1j)}, "complex64"),
        ("int8", 1, {"alpha": np.int64(3), "beta": 2.0}, "int8"),
        ("int8", np.ones(0, np.int32), {}, "int32"),
        ("int8", 0.5, {}, "float64"),
        ("int8", None, {"alpha": 0.5, "dtype": "float32"}, "float32"),
        ("bool", None, {"dtype": "int32"}, "int32"),
        ("bool", np.ones(0, np.uint8), {}, "uint8"),
    ],
)
def test_result_dtype(operand_dtype, c, options, expected):
    a = np.ones((0, 0), operand_dtype)
    assert gemm(a, a, c, **options).dtype == expected


def test_wider_c_is_not_rounded_before_addition(rng):
    a, b, c = (
        make_random_array(rng, (5, 20), "f2"),
        make_random_array(rng, (20, 9), "f2"),
        make_random_array(rng, (5, 9)),
    )
    c -= a.astype("f4") @ b.astype("f4")
    assert_matmul_close(gemm(a, b, c, dtype="f2"), a, b, c)


def test_complex_alpha_with_real_operands(rng):
    a, b = make_random_array(rng, (2, 20, 20))
    assert_matmul_close(gemm(a, b, alpha=2 - 1j), a, b, alpha=2 - 1j)


@pytest.mark.parametrize(("dtype", "c"), [("f4", 0.1), ("f4", True), ("f4", 10**30), ("f8", 0.1), ("i8", 2**62 + 1)])
def test_c_may_be_python_scalar(dtype, c):
    zero = np.zeros((1, 1), dtype)
    assert_bitwise_equal(gemm(zero, zero, c), np.array([[c]], dtype))


@pytest.mark.parametrize("alpha", [2**64 + 3, 10**400 + 3, -(2**70) + 3], ids=["2**64", "10**400", "-2**70"])
def test_integer_alpha_of_any_size_wraps(alpha):
    assert gemm(np.int64([[5]]), np.int64([[1]]), alpha=alpha) == 15


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [("float32", np.inf), ("complex64", np.inf), ("int8", 4), (object, 10**400 + 4)],
    ids=lambda x: str(x)[:12],
)
def test_c_beyond_the_float_range_is_infinite_or_wraps(dtype, expected):
    one = np.ones((1, 1), dtype)
    assert gemm(one, one, 10**400 + 3).item() == expected
    assert gemm(-one, one, -(10**400) - 3).item() == -expected


def test_new_scalars_apply_on_cached_signature():
    one = np.ones((1, 1), np.float32)
    for alpha, beta in itertools.product((1, 0, 2.5, 1j, math.inf), (1, 0, -3)):
        assert gemm(one, one, one, alpha=alpha, beta=beta) == alpha + beta


class MutableScalar:
    """A scalar that is hashed by identity, like a tensor."""

    value = 2.0

    def __array__(self, dtype=None, copy=None):
        return np.array(self.value)


def test_mutable_scalar_is_read_on_each_call():
    one, alpha = np.ones((1, 1), np.float32), MutableScalar()
    for alpha.value in (2.0, 3.0, 4.0):
        assert gemm(one, one, alpha=alpha) == alpha.value


def test_sign_of_zero_alpha_is_independent_of_earlier_calls():
    one = np.ones((1, 1), np.float32)
    first = [gemm(one, one, alpha=alpha, beta=11) for alpha in (0.0, -0.0)]
    second = [gemm(one, one, alpha=alpha, beta=12) for alpha in (-0.0, 0.0)]
    assert_bitwise_equal(first, second[::-1])
