"""`matvec`, `vecmat` and `vecdot` against `np.einsum`, on integral values."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.lib.stride_tricks import as_strided

from jitgemm import batch_matmul, matvec, pack, vecdot, vecmat
from tests.support.memory import measure_peak_bytes
from tests.support.operands import (
    LAYOUTS,
    assert_still_poisoned,
    make_exact_array,
    make_poisoned_array,
    make_random_array,
)
from tests.support.reference import assert_bitwise_equal

SIGNATURES = {matvec: "(m,k),(k)->(m)", vecmat: "(k),(k,n)->(n)", vecdot: "(k),(k)->()"}
SUBSCRIPTS = {matvec: "...mk,...k->...m", vecmat: "...k,...kn->...n", vecdot: "...k,...k->..."}


def compute_expected(function, a, b):
    return np.einsum(SUBSCRIPTS[function], a if function is matvec else a.conj(), b)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
@pytest.mark.parametrize("function", SIGNATURES)
@given(data=st.data(), layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3))
def test_any_shapes_and_strides(function, dtype, data, layouts):
    strategy = mutually_broadcastable_shapes(signature=SIGNATURES[function], min_side=0, max_side=9, max_dims=3)
    rng, shapes = np.random.default_rng(0), data.draw(strategy).input_shapes
    a, b = (LAYOUTS[name](make_exact_array(rng, shape, dtype)) for shape, name in zip(shapes, layouts, strict=False))
    expected, result = compute_expected(function, a, b), function(a, b)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert isinstance(result, np.generic) if expected.ndim == 0 else result.flags.c_contiguous
    out = LAYOUTS[layouts[2]](make_poisoned_array(expected.shape, dtype))
    assert function(a, b, out) is out
    np.testing.assert_array_equal(out, expected)


def test_only_a_vector_a_is_conjugated():
    assert vecdot([1j], [1j]) == 1
    assert vecmat([1j], [[1j]]).tolist() == [1]
    assert matvec([[1j]], [1j]).tolist() == [-1]


def test_conjugation_copies_no_operand():
    a = np.ones((100, 1000), np.complex64)
    assert measure_peak_bytes(lambda: vecdot(a, a)) < a.nbytes / 10


@pytest.mark.parametrize("dtype", [np.int8, bool, np.float16, np.clongdouble, object])
def test_dtypes_match_vecdot_of_numpy(rng, dtype):
    a, b = (
        make_exact_array(rng, shape, complex if dtype is object else dtype).astype(dtype) for shape in [(4, 9), (9,)]
    )
    np.testing.assert_array_equal(vecdot(a, b), np.vecdot(a, b), strict=True)
    np.testing.assert_array_equal(vecmat(b, a.T), np.vecdot(b, a), strict=True)
    np.testing.assert_array_equal(matvec(a, b), a @ b, strict=True)
    assert type(vecdot(b, b)) is type(np.vecdot(b, b))


def test_dtype_sets_the_arithmetic():
    assert_bitwise_equal(vecdot(np.int8([30]), np.int8([5]), dtype=np.float64), np.float64(150))


@pytest.mark.parametrize(("b_shape", "axis"), [((3, 4, 5), 0), ((3, 4, 5), 1), ((4, 5), -2), ((3, 5), 0), ((3,), 0)])
def test_vecdot_axis_applies_to_each_operand(rng, b_shape, axis):
    a, b = make_exact_array(rng, (3, 4, 5), float), make_exact_array(rng, b_shape, float)
    np.testing.assert_array_equal(vecdot(a, b, axis=np.int64(axis)), np.vecdot(a, b, axis=axis), strict=True)


def test_out_may_be_an_operand(rng):
    a, b = make_exact_array(rng, (50, 3, 3), float), make_exact_array(rng, (50, 3), float)
    expected = compute_expected(matvec, a, b)
    np.testing.assert_array_equal(matvec(a, b, out=b), expected)


def test_packed_b(rng):
    a, b = make_exact_array(rng, (2, 5, 7), np.complex64), make_exact_array(rng, (5, 7, 3), np.complex64)
    for function, x, y in [
        (vecmat, a, b),
        (matvec, a, b[0, :, 0]),
        (vecdot, a, b[0, :, 0]),
        (vecdot, a[0, 0], a[0, 1]),
    ]:
        expected = compute_expected(function, x, y)
        np.testing.assert_array_equal(function(x, pack(y)), expected, strict=True)
        np.testing.assert_array_equal(function(x, pack(y), make_poisoned_array(expected.shape, x.dtype)), expected)
    with pytest.raises(TypeError, match="only as a single vector"):
        matvec(a, pack(a))


def test_matmul_operator_takes_a_packed(rng):
    a, b = make_random_array(rng, (2, 5, 7), float), pack(make_random_array(rng, (7, 3), float))
    assert_bitwise_equal(a @ b, batch_matmul(a, b))
    assert_bitwise_equal(a.tolist() @ b, batch_matmul(a, b))
    with pytest.raises(TypeError):
        b @ a.mT


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist])
@pytest.mark.parametrize(
    ("function", "a_shape", "b_shape", "out_shape", "message"),
    [
        (matvec, (3,), (3,), (), r"a has shape \(3,\), but matvec needs at least two axes"),
        (matvec, (2, 1), (), (2,), r"b has shape \(\), but matvec needs at least one axis"),
        (vecmat, (3,), (3,), (), r"b has shape \(3,\), but vecmat needs at least two axes"),
        (vecdot, (), (1,), (), r"a has shape \(\)"),
        (matvec, (2, 3), (1,), (2,), r"a of shape \(2, 3\) by b of shape \(1,\): K is 3 in a and 1 in b"),
        (vecmat, (2, 3), (4, 3, 5), (2, 5), "batch axes do not broadcast"),
        (matvec, (2, 3), (3,), (), r"out has shape \(\), but the result has shape \(2,\)"),
        (vecmat, (3,), (3, 1), (), r"out has shape \(\), but the result has shape \(1,\)"),
        (vecdot, (2, 3), (3,), (2, 1), r"out has shape \(2, 1\), but the result has shape \(2,\)"),
    ],
)
def test_error_names_the_shapes_of_the_caller(convert, function, a_shape, b_shape, out_shape, message):
    out = make_poisoned_array(out_shape, float)
    with pytest.raises(ValueError, match=message):
        function(convert(np.ones(a_shape)), np.ones(b_shape), out)
    assert_still_poisoned(out)


def test_error_names_invalid_argument():
    a = np.ones((2, 2))
    for error_type, message, call in [
        (np.exceptions.AxisError, "b: axis 1 is out of bounds", lambda: vecdot(a, a[0], axis=1)),
        (TypeError, "axis must be an integer", lambda: vecdot(a, a, axis=None)),
        (TypeError, "b is a masked array", lambda: matvec(a, np.ma.array(a))),
        (TypeError, "out's dtype", lambda: matvec(a, a, a.astype(int))),
        (ValueError, "read-only", lambda: matvec(a, a, as_strided(a.copy(), writeable=False))),
        (ValueError, r"its shape is \(2, 2\)", lambda: matvec(a, a, as_strided(a.copy(), strides=(0, 8)))),
    ]:
        with pytest.raises(error_type, match=message):
            call()


def test_labels_must_agree():
    frame = pd.DataFrame([[1.0, 2], [3, 4]], index=["r", "s"], columns=["x", "y"])
    row, column = frame.loc["r"], frame["x"]
    assert matvec(frame, row).tolist() == vecdot(frame, row).tolist() == [5, 11]
    assert vecmat(column, frame).tolist() == vecdot(column, frame, axis=0).tolist() == [10, 14]
    array = xr.DataArray(frame.to_numpy(), dims=("time", "x"))
    for function, a, b in [
        (matvec, frame, column),
        (vecmat, row, frame),
        (vecdot, frame, frame[::-1]),
        (vecdot, array, array.T),
    ]:
        with pytest.raises(ValueError, match="does not align labels"):
            function(a, b)
