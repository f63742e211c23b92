"""`batch_matmul` and `gemm` inside `@numba.njit`. Each new signature compiles, so the tests share a few."""

import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.core.errors import TypingError
from numpy.lib.stride_tricks import as_strided

import jitgemm
from jitgemm import batch_matmul, gemm
from tests.support.njit import assert_same_as_python, assert_same_error
from tests.support.operands import (
    HALF_DTYPES,
    KERNEL_DTYPES,
    LAYOUTS,
    assert_still_poisoned,
    make_poisoned_array,
    make_random_array,
)
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

NUMBA_DTYPES = [dtype for dtype in KERNEL_DTYPES if dtype not in HALF_DTYPES]
DIMENSION_SIZES = st.sampled_from([0, 1, 2, 3, 4, 7, 8, 13, 16, 17, 40, 70])


@numba.njit
def multiply(a, b):
    return batch_matmul(a, b)


@numba.njit
def multiply_into(a, b, out):
    return jitgemm.batch_matmul(a, b, out)


@numba.njit("f4[:, :, :, :](f4[:, :, :, :], f4[:, :, :], f4[:, :, :, :], b1, b1)")
def multiply_batches(a, b, out, transpose_a, transpose_b):
    return batch_matmul(a, b, out=out, transpose_a=transpose_a, transpose_b=transpose_b)


@numba.njit
def scale_and_add(a, b, c, alpha, beta):
    return gemm(a, b, c, alpha=alpha, beta=beta)


@numba.njit
def apply_dense_layer(a, b, c, out):
    return gemm(a, b, c, alpha=0.5, transpose_b=True, activation="gelu", out=out)


@numba.njit
def accumulate(a, b, c):
    gemm(a, b, c, out=c)
    return c


@pytest.mark.parametrize("dtype", NUMBA_DTYPES, ids=str)
def test_every_dtype(rng, dtype):
    for batch, m, k, n in [(1, 4, 4, 4), (40, 2, 3, 2), (2, 9, 37, 21), (2, 5, 300, 1)]:
        a, b = make_random_array(rng, (batch, m, k), dtype), make_random_array(rng, (batch, k, n), dtype)
        assert_matmul_close(assert_same_as_python(multiply, a, b), a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((3, 5), (2, 1, 5, 4)), ((2, 1, 3, 1, 2, 5), (4, 1, 2, 5, 3))],
)
def test_every_rank(rng, a_shape, b_shape):
    a, b = make_random_array(rng, a_shape, float), make_random_array(rng, b_shape, float)
    result = assert_same_as_python(multiply, a, b)
    assert_matmul_close(result, a, b)
    assert np.isscalar(result) or result.flags.c_contiguous


@given(
    dimensions=st.tuples(DIMENSION_SIZES, DIMENSION_SIZES, DIMENSION_SIZES),
    batch=st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 3, 20]), st.sampled_from(["a", "b", "ab"])),
    transposes=st.tuples(st.booleans(), st.booleans()),
    layouts=st.tuples(*[st.sampled_from([name for name in LAYOUTS if name not in ("unaligned", "records")])] * 3),
)
def test_any_strides_match_python_call_bitwise(dimensions, batch, transposes, layouts):
    (m, k, n), (outer, inner, batched_operands), rng = dimensions, batch, np.random.default_rng(0)
    a = make_random_array(rng, (outer, inner if "a" in batched_operands else 1, m, k))
    b = make_random_array(rng, (inner if "b" in batched_operands else 1, k, n))
    x, y = (
        LAYOUTS[name](z.mT if is_transposed else z)
        for z, is_transposed, name in zip((a, b), transposes, layouts, strict=False)
    )
    out, expected = (LAYOUTS[layouts[2]](make_poisoned_array((outer, inner, m, n))) for _ in range(2))
    multiply_batches(x, y, out, *transposes)
    assert_matmul_close(out, a, b)
    assert_bitwise_equal(out, multiply_batches.py_func(x, y, expected, *transposes))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_small_unbatched_matrices(rng, dtype):
    for m, k, n in [(size,) * 3 for size in range(1, 51)] + rng.integers(1, [20, 50, 20], (300, 3)).tolist():
        a, b = make_random_array(rng, (m, k), dtype), make_random_array(rng, (k, n), dtype)
        assert_matmul_close(assert_same_as_python(multiply_into, a, b, make_poisoned_array((m, n), dtype)), a, b)


@pytest.mark.parametrize("shape", [(1, 300, 200, 250), (1, 3, 200_000, 4), (3000, 8, 8, 8)])
def test_parallel_result_matches_serial_result(rng, shape):
    batch, m, k, n = shape
    a, b = make_random_array(rng, (batch, m, k)), make_random_array(rng, (batch, k, n))
    result = assert_same_as_python(multiply, a, b)
    jitgemm.set_num_threads(1)
    assert_bitwise_equal(multiply(a, b), result)


def test_out_may_overlap_the_inputs(rng):
    a = np.array([[1.0, 2], [3, 4]])
    assert multiply_into(a, a, a).tolist() == [[7, 10], [15, 22]]
    for view in (np.s_[...], np.s_[:, ::-1], np.s_[..., ::-1, :], np.s_[..., ::-1]):
        a, b = make_random_array(rng, (2, 3, 20, 20)), make_random_array(rng, (3, 20, 20))
        original = a.copy()
        multiply_batches(a, b, a[view], False, False)
        assert_matmul_close(a[view], original, b)


def test_cached_descriptor_requires_equal_shapes_and_strides(rng):
    values = [make_random_array(rng, shape) for shape in [(2, 3, 6, 6), (3, 6, 6), (2, 3, 6, 6)]]
    for operand_index in range(3):
        for make_layout in (np.array, LAYOUTS["padded"], LAYOUTS["transposed"], LAYOUTS["reversed"]):
            a, b, out = (make_layout(x) if index == operand_index else x for index, x in enumerate(values))
            for transpose_b in (False, False, True):
                assert_matmul_close(multiply_batches(a, b, out, False, transpose_b), a, b.mT if transpose_b else b)
            for _ in range(2):
                assert_same_error(ValueError, multiply_batches, a, b, out[:, :2], False, False)


def test_out_is_returned_and_reference_counts_are_unchanged():
    """Covers successful calls only: any compiled function that raises leaks its arguments, as with `np.dot`."""
    arrays = _, _, out = [np.ones((2, 2)) for _ in range(3)]
    reference_counts = [sys.getrefcount(x) for x in arrays]
    assert multiply_into(*arrays) is out
    assert [sys.getrefcount(x) for x in arrays] == reference_counts


def test_mixed_operands_and_dtype(rng):
    @numba.njit
    def multiply_with_dtypes(a, b):
        return (
            batch_matmul(a, b, dtype=b.dtype),
            batch_matmul(a, b, dtype=np.float32),
            batch_matmul(a, b, dtype="int16"),
        )

    a, b = make_random_array(rng, (6, 20), np.int8), make_random_array(rng, (20, 5), np.int16)
    for result, dtype in zip(multiply_with_dtypes(a, b), (np.int16, np.float32, np.int16), strict=True):
        assert_bitwise_equal(result, batch_matmul(a, b, dtype=dtype))


def test_gemm_with_bias_and_activation(rng):
    a, b, c = (make_random_array(rng, shape) for shape in [(3, 9, 30), (21, 30), (21,)])
    result = assert_same_as_python(apply_dense_layer, a, b, c, make_poisoned_array((3, 9, 21)))
    assert_matmul_close(result, a, b.T, c, alpha=0.5, activation="gelu")


def test_gemm_accumulates_in_place(rng):
    a, b, c = (make_random_array(rng, shape) for shape in [(9, 700), (700, 21), (9, 21)])
    original = c.copy()
    assert_same_as_python(accumulate, a, b, c)
    assert_matmul_close(c, a, b, original)


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (-0.3, 2.5), (0.0, 1.0), (2.0, 0.0), (1.0, 0.0), (1j, 2 - 1j)])
def test_gemm_scalars(rng, alpha, beta):
    a, b = make_random_array(rng, (2, 5, 7)), make_random_array(rng, (7, 3))
    c = make_random_array(rng, (2, 1, 3)) if beta else make_poisoned_array((2, 1, 3))
    assert_matmul_close(assert_same_as_python(scale_and_add, a, b, c, alpha, beta), a, b, c, alpha=alpha, beta=beta)


@pytest.mark.parametrize(("c", "alpha", "beta"), [(-7, np.uint64(2**63 + 1), np.float32(-3)), (1, -(2.0**70), True)])
def test_gemm_on_integers_is_exact(rng, c, alpha, beta):
    a, b = make_random_array(rng, (4, 6), np.int64), make_random_array(rng, (6, 5), np.int64)
    assert_matmul_close(assert_same_as_python(scale_and_add, a, b, c, alpha, beta), a, b, c, alpha=alpha, beta=beta)


def test_scalar_c_preserves_dtype(rng):
    a = make_random_array(rng, (4, 4))
    assert assert_same_as_python(scale_and_add, a, a, 0.1, 1.0, 2.0).dtype == np.float32


def test_in_a_prange_body(rng):
    @numba.njit(parallel=True)
    def multiply_chain(a, b, out):
        for i in numba.prange(len(a)):
            gemm(batch_matmul(a[i], b), b, alpha=2, activation="relu", out=out[i])
        return out

    for batch, size in [(500, 5), (4, 200)]:
        a, b = make_random_array(rng, (batch, size, size)), make_random_array(rng, (size, size))
        assert_same_as_python(multiply_chain, a, b, make_poisoned_array(a.shape))


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "out_shape", "transpose_a"),
    [
        ((1, 2, 3, 4), (2, 5, 6), (1, 2, 3, 6), False),
        ((1, 2, 3, 4), (2, 4, 6), (1, 2, 3, 6), True),
        ((1, 2, 3, 4), (3, 4, 6), (1, 3, 3, 6), False),
        ((1, 2, 3, 4), (0, 4, 6), (1, 0, 3, 6), False),
        ((1, 2, 3, 4), (2, 4, 6), (2, 2, 3, 6), False),
        ((1, 2, 3, 4), (2, 4, 6), (1, 2, 6, 3), False),
        ((1, 2, 0, 4), (2, 4, 6), (1, 2, 1, 6), False),
    ],
)
def test_invalid_shapes_raise_same_error_as_python(a_shape, b_shape, out_shape, transpose_a):
    a, b, out = np.ones(a_shape, np.float32), np.ones(b_shape, np.float32), make_poisoned_array(out_shape)
    assert_same_error(ValueError, multiply_batches, a, b, out, transpose_a, False)
    assert_still_poisoned(out)


def test_invalid_operand_and_c_shapes():
    assert_same_error(ValueError, multiply, np.ones(3), np.ones(4))
    assert_same_error(ValueError, multiply_into, np.ones((2, 3)), np.ones((4, 2)), np.ones((2, 2)))
    a, b = np.ones((2, 5, 7), np.float32), np.ones((7, 1), np.float32)
    assert_same_error(ValueError, scale_and_add, a, b, np.ones((1, 1, 4), np.float32), 1.0, 0.0)
    assert_same_error(ValueError, scale_and_add, b.T.copy(), b, a, 1.0, 1.0)


def test_invalid_out():
    a, batched = np.ones((2, 2)), np.ones((1, 1, 2, 2), np.float32)
    assert_same_error(ValueError, multiply_into, a, a, np.ones((1, 2, 2)))
    assert_same_error(TypeError, multiply_into, a, a, np.ones((2, 2), int))
    assert_same_error(ValueError, multiply_into, a, a, as_strided(a.copy(), writeable=False))
    assert_same_error(
        ValueError, multiply_batches, batched, batched[0], as_strided(batched, strides=(0, 0, 4, 4)), False, False
    )


def test_invalid_dtypes_and_scalars():
    integers, booleans = np.ones((2, 2), np.int64), np.ones((2, 2), bool)
    assert_same_error(ValueError, multiply, np.ones(()), np.ones(1))
    assert_same_error(TypeError, accumulate, booleans, booleans, booleans)
    assert_same_error(TypeError, apply_dense_layer, integers, integers, integers, integers)
    assert_same_error(ValueError, scale_and_add, integers, integers, 1, 0.5, True)
    assert_same_error(ValueError, scale_and_add, integers, integers, 1, np.inf, True)
    assert_same_error(ValueError, scale_and_add, integers, integers, 1, np.uint64(1), np.float32(0.5))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda a, x: batch_matmul(a, x), (1.0, 2.0), "b must be an array of numbers"),
        (lambda a, x: batch_matmul(a, a, dtype=x), 3, "dtype must be a NumPy type"),
        (lambda a, x: gemm(a, a, activation=x), "relu", "activation must be None or a constant string"),
    ],
)
def test_typing_error_names_unsupported_argument(function, argument, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(np.ones((2, 2)), argument)


def test_numpy_matmul_is_not_overloaded():
    with pytest.raises(TypingError):
        numba.njit(lambda a: np.matmul(a, a))(np.ones((2, 2, 2), int))


def test_out_interleaved_with_a_matches_python_call_bitwise(rng):
    def make_operands():
        buffer = np.moveaxis(np.random.default_rng(0).standard_normal((2, 120, 64)), -1, 0)
        return buffer[..., :100], b, buffer[..., 100:]

    b = make_random_array(rng, (100, 20), np.float64)
    assert_bitwise_equal(multiply_into(*make_operands()), batch_matmul(*make_operands()))


def test_conjugation(rng):
    @numba.njit
    def multiply_conjugates(a, b, conjugate_a, conjugate_b):
        return batch_matmul(a, b, conjugate_a=conjugate_a, conjugate_b=conjugate_b)

    a, b = make_random_array(rng, (2, 9, 7), np.complex64), make_random_array(rng, (7, 5), np.complex64)
    for flags in [(False, False), (True, False), (False, True), (True, True)]:
        x, y = (z.conj() if is_conjugated else z for z, is_conjugated in zip((a, b), flags, strict=True))
        assert_matmul_close(assert_same_as_python(multiply_conjugates, a, b, *flags), x, y)
    result = assert_same_as_python(numba.njit(lambda a, b: gemm(a, b, alpha=2j, conjugate_b=True)), a, b)
    assert_matmul_close(result, a, b.conj(), alpha=2j)


def test_gelu_tanh_and_silu(rng):
    @numba.njit
    def apply_gated_layer(a, b):
        return gemm(gemm(a, b, activation="gelu_tanh"), b, activation="silu")

    assert_same_as_python(apply_gated_layer, make_random_array(rng, (9, 20)), make_random_array(rng, (20, 20)))
