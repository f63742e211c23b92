"""Promotion, `dtype=`, the dtype of `out`, and the dtypes that fall back to NumPy."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

from jitgemm import batch_matmul, describe, gemm, pack
from tests.support.operands import INTEGER_DTYPES, KERNEL_DTYPES, make_poisoned_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


def get_result_dtype_or_error(function, *operands, **options):
    try:
        return function(*operands, **options).dtype
    except TypeError:
        return TypeError


def test_promotion_matches_numpy_for_every_pair():
    for pair in itertools.product([*KERNEL_DTYPES, np.longdouble, np.clongdouble, object, ">f4"], repeat=2):
        a, b = (np.ones((0, 0), dtype) for dtype in pair)
        expected = bfloat16 if a.dtype == b.dtype == bfloat16 else get_result_dtype_or_error(np.matmul, a, b)
        assert get_result_dtype_or_error(batch_matmul, a, b) == get_result_dtype_or_error(describe, a, b) == expected, (
            pair
        )


def test_dtype_and_out_casting_rules_match_numpy():
    for source, target in itertools.product([x for x in (*KERNEL_DTYPES, "g", "O") if x != bfloat16], repeat=2):
        a = np.ones((0, 0), source)
        for options in ({"dtype": target}, {"out": np.ones((0, 0), target)}):
            assert get_result_dtype_or_error(batch_matmul, a, a, **options) == get_result_dtype_or_error(
                np.matmul, a, a, **options
            ), (source, options)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_kernel_dtypes_do_not_call_numpy_matmul(rng, dtype, monkeypatch):
    a, b = make_random_array(rng, (2, 7, 40), dtype), make_random_array(rng, (2, 40, 19), dtype)
    assert describe(a, b).dtype == dtype
    monkeypatch.delattr(np, "matmul")
    result = batch_matmul(a, b)
    assert result.dtype == dtype
    assert_matmul_close(result, a, b)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_integers_wrap_on_overflow(dtype):
    extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
    a, b = np.array([[x] * 41 for x in extremes], dtype), np.array([extremes * 9] * 41, dtype)
    expected = [[41 * x * y % 2**64 for y in extremes * 9] for x in extremes]
    assert_bitwise_equal(batch_matmul(a, b), np.array(expected, np.uint64).astype(dtype))


def test_nonzero_bytes_are_true_and_results_are_0_or_1():
    a, b = np.uint8([[2, 0], [0, 128]]).view(bool), np.uint8([[1, 0], [4, 255]]).view(bool)
    for b_operand in (b, pack(b)):
        assert batch_matmul(a, b_operand).view(np.uint8).tolist() == [[1, 0], [1, 1]]


def test_bool_accumulator_does_not_wrap_at_256():
    assert batch_matmul(np.ones((2, 256), bool), np.ones((256, 2), bool)).all()


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype", "dtype"),
    [
        ("float32", "float64", None),
        ("float32", "float16", None),
        ("bfloat16", "float32", None),
        ("complex64", "float32", None),
        ("float64", "complex64", None),
        ("uint8", "int8", None),
        ("uint64", "int64", None),
        ("bool", "float32", None),
        ("int16", "uint32", None),
        ("int8", "int8", "int32"),
        ("int64", "uint8", "int8"),
        ("float16", "float16", "float32"),
        ("float64", "int8", "float16"),
        ("float32", "float32", "bfloat16"),
    ],
)
def test_operands_are_converted_to_result_dtype(rng, a_dtype, b_dtype, dtype):
    a, b = make_random_array(rng, (2, 7, 41), a_dtype), make_random_array(rng, (2, 41, 19), b_dtype)
    result = batch_matmul(a, b, dtype=dtype)
    assert result.dtype == (dtype or (a[:0] @ b[:0]).dtype)
    assert_matmul_close(result, a, b)


@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        ("int8", "int64"),
        ("int32", "float32"),
        ("bool", "int32"),
        ("float16", "float32"),
        ("float32", "float64"),
        ("float32", "complex64"),
        ("float64", "float32"),
        ("float32", "longdouble"),
        ("int8", "object"),
    ],
)
def test_out_dtype_does_not_change_compute_dtype(rng, dtype, out_dtype):
    a, b = make_random_array(rng, (2, 7, 41), dtype), make_random_array(rng, (2, 41, 19), dtype)
    out = make_poisoned_array((2, 7, 19), out_dtype)
    assert batch_matmul(a, b, out) is out
    assert np.array_equal(out, batch_matmul(a, b).astype(out_dtype))


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble])
def test_long_doubles_keep_their_precision(rng, dtype):
    a, b = make_random_array(rng, (2, 4, 3), dtype) / 3, make_random_array(rng, (5, 4), dtype) / 3
    result = batch_matmul(a, b, transpose_a=True, transpose_b=True)
    np.testing.assert_array_equal(result, a.mT @ b.T, strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int4"])
def test_other_narrow_dtypes_promote_as_in_numpy(dtype):
    a = np.arange(-4, 5).reshape(3, 3).astype(dtype)
    assert_bitwise_equal(batch_matmul(a, a), a @ a)


def test_long_and_long_long_preserve_scalar_type():
    for scalar_type in (np.long, np.longlong):
        assert type(batch_matmul(np.ones(2, scalar_type), np.ones(2, scalar_type))) is scalar_type


def test_objects_are_exact():
    a = np.array([[Fraction(1, 3), 2**70], [-1, Fraction(2, 7)]])
    assert (batch_matmul(a, pack(np.eye(2, dtype=int))) == a).all()
    assert (gemm(a, a, a, alpha=Fraction(1, 3), beta=2, activation="relu") == np.maximum(a @ a / 3 + 2 * a, 0)).all()
    expected = a @ a
    assert batch_matmul(a, a, out=a) is a
    assert (a == expected).all()


def test_long_double_gemm(rng):
    a, b, c = make_random_array(rng, (3, 4, 4), np.longdouble)
    result = gemm(a, b, c, alpha=0.5, beta=-2, activation="gelu")
    assert result.dtype == np.longdouble
    assert_matmul_close(result, a, b, c, alpha=0.5, beta=-2, activation="gelu", dtype=np.float64)


def test_dtype_narrows_long_double_to_kernel_dtype(rng):
    a = make_random_array(rng, (4, 4), np.longdouble)
    assert_bitwise_equal(batch_matmul(a, a, dtype=np.float32), batch_matmul(a.astype("f4"), a.astype("f4")))
