"""`multi_dot` against `np.matmul` from left to right. Values are integral, so that every order gives one result."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import multi_dot, pack
from tests.support.chains import record_chains
from tests.support.contractions import compute_chain, draw_matrix_chain
from tests.support.operands import (
    HALF_DTYPES,
    LAYOUTS,
    assert_still_poisoned,
    make_byte_swapped_copy,
    make_exact_array,
    make_poisoned_array,
)
from tests.support.reference import assert_bitwise_equal


@settings(max_examples=300)
@given(data=st.data(), chain=draw_matrix_chain([2, 3, 7, 17, 1, 4, 0], 6))
def test_any_shapes_and_strides(data, chain):
    (shapes, c_shape), rng = chain, np.random.default_rng(0)
    arrays = [make_exact_array(rng, shape, float) for shape in shapes]
    c, layouts = (
        None if c_shape is None else make_exact_array(rng, c_shape, float),
        st.sampled_from(list(LAYOUTS.values())),
    )
    expected = compute_chain(arrays, c)
    *arrays, c = (None if x is None else data.draw(layouts)(x) for x in (*arrays, c))
    result = multi_dot(arrays, c)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert isinstance(result, np.generic) if expected.ndim == 0 else result.flags.c_contiguous
    out = data.draw(layouts)(make_poisoned_array(expected.shape, float))
    assert multi_dot(arrays, c, out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("batch_size", [1, 10_007])
@pytest.mark.parametrize("out_name", "fpq")
def test_out_may_be_any_operand(rng, batch_size, out_name):
    f, p, q = arrays = make_exact_array(rng, (3, batch_size, 4, 4), float)
    expected = f @ p @ f.mT + q
    np.testing.assert_array_equal(multi_dot([f, p, f.mT], q, out=arrays["fpq".index(out_name)]), expected)


@pytest.mark.parametrize("dtype", [np.complex64, np.int8, np.longdouble, *HALF_DTYPES], ids=str)
def test_dtypes(rng, dtype):
    *arrays, c = (make_exact_array(rng, shape, dtype) for shape in [(5,), (3, 5, 9), (9, 7), (3, 7, 4), (4,)])
    wide_dtype = float if dtype in HALF_DTYPES else dtype
    expected = compute_chain([x.astype(wide_dtype) for x in arrays], c.astype(wide_dtype)).astype(dtype)
    np.testing.assert_array_equal(multi_dot(arrays, c), expected, strict=True)


def test_bools_and_objects(rng):
    arrays = make_exact_array(rng, (3, 9, 9), bool)
    assert_bitwise_equal(multi_dot(arrays), compute_chain(arrays))
    third = np.full(2, Fraction(1, 3))
    assert multi_dot([third, np.eye(2, dtype=int), third], 1) == Fraction(11, 9)


def test_promotion(rng):
    a, b = make_exact_array(rng, (6, 6), np.int8), make_exact_array(rng, (6, 6), float)
    assert_bitwise_equal(multi_dot([a, a, make_byte_swapped_copy(b)]) + 0.0, a.astype(float) @ a @ b + 0.0)
    assert_bitwise_equal(multi_dot([a, a, a], 3), a @ a @ a + 3)
    assert_bitwise_equal(multi_dot([a, a, a], 0.5), a.astype(float) @ a @ a + 0.5)


def test_order_is_the_cheapest():
    """From left to right, the first product would need 80 GB."""
    column = np.ones((100_000, 1))
    assert_bitwise_equal(multi_dot([column, column.T, column]), 1e5 * column)


def test_large_batch_runs_in_blocks(rng, monkeypatch):
    chains = record_chains(monkeypatch)
    *arrays, c = make_exact_array(rng, (5, 50_021, 3, 3), float)
    np.testing.assert_array_equal(multi_dot(arrays, c), compute_chain(arrays, c))
    assert max(chain.shared_bytes + chain.private_bytes for chain in chains) < 2**18


@pytest.mark.parametrize("length", [32, 33, 100])
@pytest.mark.parametrize(
    ("first_shape", "last_shape"), [((4,), (4,)), ((4,), (4, 3)), ((3, 4), (4,)), ((5, 4), (2, 4, 3))]
)
def test_long_chain(rng, length, first_shape, last_shape):
    permutations = [np.eye(4)[[rng.permutation(4) for _ in range(2)]] for _ in range(length - 2)]
    arrays = [make_exact_array(rng, first_shape, float), *permutations, make_exact_array(rng, last_shape, float)]
    expected = compute_chain(arrays, 2)
    np.testing.assert_array_equal(multi_dot(iter(arrays), 2), expected, strict=True)
    np.testing.assert_array_equal(multi_dot(arrays, 2, out=make_poisoned_array(expected.shape)), expected)


@pytest.mark.parametrize(
    ("shapes", "c_shape", "message"),
    [
        ([], (), "at least two arrays, but was given 0"),
        ([(2, 2)], (), "at least two arrays, but was given 1"),
        ([(2, 2), (2,), (2, 2)], (), "operand 1 is a vector"),
        ([(2, 2), (2, 2), ()], (), r"operand 2 has shape \(\)"),
        ([(2, 2), (2, 1), (2, 2)], (), r"operand 1 of shape \(2, 1\) by operand 2 of shape \(2, 2\)"),
        ([(2, 1), (2, 2)], (), "K is 1 in the first and 2 in the second"),
        ([(2, 2, 2), (2, 2), (3, 2, 2)], (), "a batch axis has size 2 in operand 0 .* but 3 in operand 2"),
        ([(2, 2)] * 3, (3, 2, 2), r"c of shape \(3, 2, 2\)"),
        ([(2, 2), (2, 2), (2, 3)], (), r"out has shape \(2, 2\)"),
        ([(2, 2)] * 40 + [(3, 2)], (), "by operand 40"),
    ],
)
def test_error_names_invalid_shapes(shapes, c_shape, message):
    """A valid call with the same ranks comes first where there is one, so that the compiled path checks the shapes."""
    out = make_poisoned_array((2, 2), float)
    if len(shapes) > 1 and all(len(shape) == 2 for shape in shapes) and not c_shape:
        multi_dot([np.ones((2, 2))] * len(shapes), out=out.copy())
    with pytest.raises(ValueError, match=message):
        multi_dot([np.ones(shape) for shape in shapes], np.ones(c_shape) if c_shape else None, out=out)
    assert_still_poisoned(out)


@pytest.mark.parametrize("length", [3, 40])
def test_metadata_is_not_dropped(length):
    frame = pd.DataFrame(np.eye(2), index=["x", "y"], columns=["x", "y"])
    assert multi_dot([frame] * length, frame).tolist() == [[2, 0], [0, 2]]
    for error_type, message, last, c in [
        (ValueError, "differ from labels", frame[::-1], None),
        (ValueError, "differ from labels", frame, frame[::-1]),
        (TypeError, f"operand {length} is a masked array", np.ma.array(frame), None),
        (TypeError, "Packed", pack(np.eye(2)), None),
    ]:
        with pytest.raises(error_type, match=message):
            multi_dot([frame] * length + [last], c)


@pytest.mark.parametrize("layout", ["transposed", "padded", "reversed", "fortran"])
@pytest.mark.parametrize("shape", [(70, 70), (300, 5, 5), (40, 33, 33)])
def test_overlap_with_out_does_not_change_the_bits(rng, layout, shape):
    make_copy = np.asfortranarray if layout == "fortran" else LAYOUTS[layout]
    a, b, c = (make_copy(rng.standard_normal(shape, np.float32)) for _ in range(3))
    expected = multi_dot([a, b, c], out=make_copy(np.zeros(shape, np.float32)))
    assert np.array_equal(multi_dot([a, b, c], out=b), expected)
