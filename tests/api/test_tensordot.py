"""`tensordot` against `np.tensordot`, and jitgemm as a backend of opt_einsum."""

import numpy as np
import opt_einsum
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import pack, tensordot
from jitgemm.operations.chain.site import build_chain
from tests.support.memory import measure_peak_bytes
from tests.support.operands import LAYOUTS, make_exact_array


def assert_matches_numpy(a, b, *axes):
    expected, result = np.tensordot(a, b, *axes)[()], tensordot(a, b, *axes)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.flags.c_contiguous if np.ndim(expected) else type(result) is type(expected)


@settings(max_examples=200)
@given(data=st.data(), layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2))
def test_any_axes_and_strides(data, layouts):
    sizes, rng = st.lists(st.sampled_from([2, 3, 5, 1, 0]), max_size=2), np.random.default_rng(0)
    k_shape, operands, axes = data.draw(sizes), [], []
    for layout in layouts:
        shape = k_shape + data.draw(sizes)
        order = data.draw(st.permutations(range(len(shape))))
        operands.append(LAYOUTS[layout](make_exact_array(rng, shape, float).transpose(order)))
        axes.append([order.index(axis) - len(shape) * data.draw(st.booleans()) for axis in range(len(k_shape))])
    assert_matches_numpy(*operands, axes)


@pytest.mark.parametrize(
    "axes", [(), (0,), (np.int64(1),), (3,), ((1, 2),), ([0, [1]],), (np.array([[0, 2], [1, 0]]),)]
)
@pytest.mark.parametrize("dtype", [np.float64, np.int8, object])
def test_every_form_of_axes(rng, axes, dtype):
    a, b = make_exact_array(rng, (2, 3, 3, 3), np.int8).astype(dtype)
    assert_matches_numpy(a, b, *axes)


def test_large_operand_without_a_matrix_view_is_not_expanded(rng):
    a = np.broadcast_to(make_exact_array(rng, (30, 1, 40), float), (30, 2000, 40))
    b = make_exact_array(rng, (40, 2), float)
    assert_matches_numpy(a, b, 1)
    assert_matches_numpy(a, a[:, 0], ([2, 0], [1, 0]))
    assert measure_peak_bytes(lambda: tensordot(a, b, 1)) < a.nbytes / 10


def test_new_shapes_are_not_planned_in_python():
    statistics = build_chain.cache_info()
    for size in range(300, 305):
        a = np.ones((size, 20, 30))
        assert tensordot(a, a, ([2, 1], [2, 1])).shape == (size, size)
        assert tensordot(a, a[:, 0], (0, 0)).shape == (20, 30, 30)
    assert build_chain.cache_info() == statistics


def test_packed_b(rng):
    a, b = make_exact_array(rng, (4, 7, 5), float), make_exact_array(rng, (7, 3), float)
    for rhs in (b, b[:, 0]):
        np.testing.assert_array_equal(tensordot(a, pack(rhs), (1, 0)), np.tensordot(a, rhs, (1, 0)), strict=True)
    for rhs, axes in [(b, (1, 1)), (b, 0), (a, (0, 0))]:
        with pytest.raises(TypeError, match="b is a Packed"):
            tensordot(a, pack(rhs), axes)


@pytest.mark.parametrize(
    ("axes", "error_type", "message"),
    [
        (1, ValueError, r"axis 2 of a of shape \(2, 3, 4\) with axis 0 of b of shape \(3, 4\)"),
        (([1, 2], [1, 0]), ValueError, "sizes differ"),
        (3, IndexError, "axes is 3, but b has only 2 axes"),
        ((3, 0), IndexError, "a: axis 3 is out of bounds"),
        (([1, 2], [0, -2]), ValueError, "repeated axis in `b`"),
        (([1, 2], [0]), ValueError, "2 axes of a, but 1 of b"),
        ((0, 1, 2), ValueError, "one entry for a and one for b"),
        (1.0, TypeError, "axes must be an integer"),
        (([1.0], [0]), TypeError, "axes must be an integer"),
    ],
)
def test_error_names_invalid_axes(axes, error_type, message):
    with pytest.raises(error_type, match=message):
        tensordot(np.ones((2, 3, 4)), np.ones((3, 4)), axes)


def test_labels_must_agree():
    frame = pd.DataFrame([[1.0, 2], [3, 4]], index=["r", "s"], columns=["x", "y"])
    assert tensordot(frame, frame) == 30
    with pytest.raises(ValueError, match="differ from labels"):
        tensordot(frame, frame, 1)


@pytest.mark.parametrize(
    "subscripts", ["ab,bc,cd,da->", "abc,cd,bde->ea", "zab,zbc,c->za", "aab,c,d->dcb", "αβ,βγ->γα"]
)
def test_opt_einsum_backend(rng, subscripts):
    shapes = [(5,) * len(term) for term in subscripts.partition("->")[0].split(",")]
    operands = [make_exact_array(rng, shape, float) for shape in shapes]
    expected = opt_einsum.contract(subscripts, *operands)
    np.testing.assert_array_equal(opt_einsum.contract(subscripts, *operands, backend="jitgemm"), expected, strict=True)
    expression = opt_einsum.contract_expression(subscripts, *shapes)
    np.testing.assert_array_equal(expression(*operands, backend="jitgemm"), expected, strict=True)
    if expected.ndim:
        out = np.full_like(expected, np.nan)
        np.testing.assert_array_equal(opt_einsum.contract(subscripts, *operands, out=out, backend="jitgemm"), expected)
