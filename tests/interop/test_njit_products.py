"""Vector products and chains inside `@numba.njit`. Each new signature compiles, so the tests share a few."""

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from numpy.lib.stride_tricks import as_strided

from jitgemm import einsum, matvec, multi_dot, vecdot, vecmat
from tests.support.njit import assert_same_as_python, assert_same_error
from tests.support.operands import LAYOUTS, assert_still_poisoned, make_poisoned_array, make_random_array
from tests.support.process import run_in_subprocess
from tests.support.reference import assert_bitwise_equal


@numba.njit
def apply_matrices(a, b):
    return matvec(a, vecmat(b, a))


@numba.njit
def multiply_vectors_into(a, b, out):
    return vecmat(a, b, out)


@numba.njit
def sum_along_axis(a, b, axis):
    return vecdot(a, b, axis=axis)


@numba.njit
def multiply_chain(a, b, c):
    return multi_dot((a, b, c))


@numba.njit
def propagate(f, p, q, out):
    return multi_dot((f, p, f), q, out=out)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_matvec_and_vecmat(rng, dtype):
    for batch, m, n in [(1, 3, 3), (1000, 3, 4), (2, 70, 33), (0, 2, 2), (2, 0, 3), (2, 1, 1)]:
        a, b = make_random_array(rng, (batch, m, n), dtype), make_random_array(rng, (3, 1, m), dtype)
        assert_same_as_python(apply_matrices, a, b)


def test_vecdot(rng):
    a, b = make_random_array(rng, (4, 4, 4), np.complex64), make_random_array(rng, (4, 4), np.complex64)
    for axis in (-2, -1, 0, 1):
        np.testing.assert_allclose(assert_same_as_python(sum_along_axis, a, b, axis), np.vecdot(a, b, axis=axis), 1e-4)
    for axis in (-3, 2, 100):
        assert_same_error(np.exceptions.AxisError, sum_along_axis, a, b, axis)
    assert_same_error(ValueError, sum_along_axis, a, b[:3], 0)
    assert sum_along_axis(np.complex64([1j]), np.complex64([1j]), 0) == 1


def test_vector_product_with_out(rng):
    a, b = make_random_array(rng, (5, 3), float), make_random_array(rng, (3, 3), float)
    expected = vecmat(a, b)
    assert multiply_vectors_into(a, b, a) is a
    assert_bitwise_equal(a, expected)
    out = make_poisoned_array((5, 3), float)
    for arguments in [
        (a, b[:2], out),
        (a, b, out[:4]),
        (a, b, out[0]),
        (a, b[0], out),
        (a, b, as_strided(out, strides=(8, 8))),
    ]:
        assert_same_error(ValueError, multiply_vectors_into, *arguments)
    assert_still_poisoned(out)


def test_multi_dot(rng):
    for batch, m, k, n in [(1, 3, 3, 3), (20_011, 3, 4, 2), (2, 90, 70, 5), (0, 2, 2, 2), (2, 3, 0, 3)]:
        a, b, c = (make_random_array(rng, shape, float) for shape in [(batch, m, k), (k, n), (n,)])
        np.testing.assert_allclose(assert_same_as_python(multiply_chain, a, b, c), a @ b @ c, atol=1e-10)
    assert_same_error(ValueError, multiply_chain, a, b, np.ones(4))
    assert_same_error(ValueError, multiply_chain, a, c, c)


def test_scalar_c_and_dtype(rng):
    a = make_random_array(rng, (4, 4))
    assert assert_same_as_python(numba.njit(lambda a: multi_dot((a, a + 1, a), 0.1)), a).dtype == np.float32
    assert assert_same_as_python(numba.njit(lambda a: einsum("ab->b", a, dtype=np.float64)), a).dtype == np.float64


@pytest.mark.parametrize("batch_size", [1, 10_007])
def test_out_may_overlap_any_operand(rng, batch_size):
    for out_index in range(4):
        arrays = make_random_array(rng, (4, batch_size, 4, 4), float)
        expected = multi_dot((arrays[0], arrays[1], arrays[0]), arrays[2])
        out = arrays[out_index, ::-1, ::-1]
        assert propagate(*arrays[:3], out) is out
        np.testing.assert_allclose(out, expected, atol=1e-12)


def test_invalid_out_and_c():
    a, out = np.ones((2, 4, 4)), LAYOUTS["stepped"](make_poisoned_array((2, 4, 4), float))
    assert_same_error(ValueError, propagate, a, a, a, out[:, :3])
    assert_same_error(ValueError, propagate, a, a, a, a[:, :3])
    assert_same_error(ValueError, propagate, a, a, np.ones((3, 4, 4)), out)
    assert_same_error(ValueError, propagate, a, a, a, as_strided(out, strides=(0, 64, 16)))
    assert_same_error(ValueError, propagate, a, a, a, as_strided(a, strides=(0, 32, 8)))
    assert_same_error(TypeError, propagate, a, a, a, a.astype(int))
    assert_still_poisoned(out)
    assert (a == 1).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: einsum("zii->", a),
        lambda a, b: einsum("zij,jk->kzi", a, b),
        lambda a, b: einsum("...ab,bc,...cd,da", a, b, a, b, optimize="greedy"),
        lambda a, b: einsum("ab,zbc,cd->zda", b, a, b, optimize=False, out=a),
    ],
)
def test_einsum(rng, function):
    compiled = numba.njit(function)
    for batch_size, size in [(3, 5), (5003, 3), (0, 2)]:
        a, b = make_random_array(rng, (batch_size, size, size), float), make_random_array(rng, (size, size), float)
        assert_same_as_python(compiled, a, b)
    assert_same_error(ValueError, compiled, np.ones((2, 3, 4)), b)


def test_invalid_subscripts_raise_the_same_error():
    assert_same_error(ValueError, numba.njit(lambda a: einsum("ij,jk->iz", a, a)), np.ones((2, 2)))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda a, x: einsum(x, a), "ii", "subscripts must be a constant string"),
        (lambda a, x: einsum("ii", a, optimize=x), True, "optimize must be a constant"),
        (lambda a, x: einsum("ii,", a, x), 2.0, "b must be an array of numbers"),
        (lambda a, x: multi_dot([a, a]), None, "takes a tuple of arrays"),
    ],
)
def test_typing_error_names_unsupported_argument(function, argument, message):
    with pytest.raises(TypingError, match=message):
        numba.njit(function)(np.ones((2, 2)), argument)


def run_cached_prange_loop():
    """Return the cache hit count, and the kernels that were loaded after the first call."""
    import numpy as np
    import pytest

    from jitgemm.jit import compiler
    from tests.support.cached_chain_callers import propagate_states

    rng, first_kernels = np.random.default_rng(0), None
    for count, size in [(1, 1), (500, 4), (3, 200), (2, 17)]:
        f, p, x = (rng.standard_normal(shape) for shape in [(size, size), (count, size, size), (count, size)])
        expected = f @ p @ f.T + f
        np.testing.assert_allclose(propagate_states(f, p, x), np.einsum("zii", expected) + x @ f[0], atol=1e-9)
        np.testing.assert_allclose(p, expected, atol=1e-9)
        first_kernels = first_kernels or set(compiler._addresses)
    with pytest.raises(ValueError, match="K is 17 in the first and 3 in the second"):
        propagate_states(f, np.ones((2, 3, 3)), x)
    return sum(propagate_states.stats.cache_hits.values()), [
        x.cache_key for x in set(compiler._addresses) - first_kernels
    ]


def test_cached_prange_loop_never_compiles_after_its_first_call(tmp_path):
    assert [run_in_subprocess(run_cached_prange_loop, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)] == [[0, []], [1, []]]
