"""Labelled operands are ordinary arrays unless their labels disagree."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from jitgemm import batch_matmul, einsum, gemm, matmul_integer, pack, plan, qlinear_matmul
from jitgemm.operands.labels import check_labels

FRAME = pd.DataFrame([[1.0, 10.0], [100.0, 1000.0]], index=["p", "q"], columns=["x", "y"])
ALIGNED, PERMUTED = pd.Series([3.0, 2.0], ["x", "y"]), pd.Series([2.0, 3.0], ["y", "x"])
FUNCTIONS = {
    "batch_matmul": batch_matmul,
    "gemm": gemm,
    "einsum": lambda a, b: einsum("ij,j->i", a, b),
    "plan": lambda a, b: plan(np.ones((2, 2)), np.ones(2))(a, b),
    "matmul_integer": lambda a, b: matmul_integer(a.astype(np.uint8), b.astype(np.uint8)),
    "qlinear_matmul": lambda a, b: qlinear_matmul(a.astype(np.uint8), 1.0, 0, b.astype(np.uint8), 1.0, 0),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.parametrize("convert", [lambda x: x, xr.DataArray], ids=["pandas", "xarray"])
def test_contracted_labels_must_agree(function, convert):
    a = convert(FRAME.iloc[:1])
    assert function(a, convert(ALIGNED)).tolist() == [23]
    assert function(a, PERMUTED.to_numpy()).tolist() == [32]
    with pytest.raises(ValueError, match=r"labels \['x', 'y'\] of a differ from labels \['y', 'x'\] of b"):
        function(a, convert(PERMUTED))


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_transposes_select_the_compared_axes(transpose_a, transpose_b):
    b = pd.DataFrame(np.eye(2), index=["x", "y"], columns=["u", "v"])
    c = FRAME @ b
    a, b = FRAME.T if transpose_a else FRAME, b.T if transpose_b else b
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    np.testing.assert_array_equal(gemm(a, b, c, **options), 2 * c)
    for operands, names in [((a, b.T, c), "a .* b"), ((a, b, c[::-1]), "a .* c"), ((a, b, c[["v", "u"]]), "b .* c")]:
        with pytest.raises(ValueError, match=f"of {names}:"):
            gemm(*operands, **options)


def test_addend_axes_follow_a_vector_operand():
    row_addend = pd.Series([1.0, 2.0], ["p", "q"])
    gemm(FRAME, np.ones(2), row_addend)
    gemm(np.ones(2), FRAME, ALIGNED)
    gemm(FRAME, pack(np.ones((2, 2))), PERMUTED)
    for operands in [(FRAME, [1, 1], row_addend[::-1]), (np.ones(2), FRAME, PERMUTED)]:
        with pytest.raises(ValueError, match="of c"):
            gemm(*operands)


def test_axes_of_different_lengths_broadcast_or_raise_the_shape_error():
    assert gemm(FRAME, np.eye(2), pd.DataFrame([[1.0, 2.0]])).tolist() == [[2, 12], [101, 1002]]
    with pytest.raises(ValueError, match="K is 2 in a and 3 in b"):
        batch_matmul(FRAME, pd.Series([1.0, 2.0, 3.0]))


def test_xarray_dimension_names_and_batch_coordinates():
    a = xr.DataArray(np.ones((2, 2, 2)), {"time": [1, 2]}, ("time", "i", "k"))
    b = a.rename(i="k", k="j")
    assert (batch_matmul(a, b) == 2).all()
    with pytest.raises(ValueError, match="dimension 'k' of a is paired with dimension 'j' of b"):
        batch_matmul(a, b.transpose("time", "j", "k"))
    with pytest.raises(ValueError, match=r"\[1, 2\] of a differ from labels \[2, 1\] of b"):
        batch_matmul(a, b[::-1])


def test_labelled_arrays_in_a_list():
    assert batch_matmul([FRAME, FRAME[::-1]], ALIGNED).tolist() == [[23, 2300], [2300, 23]]
    with pytest.raises(ValueError, match="differ from labels"):
        batch_matmul([ALIGNED, PERMUTED], ALIGNED)


def test_quantization_parameters():
    a, b = FRAME.clip(0, 9).astype(np.uint8), np.ones((2, 2), np.uint8)
    row_scale = pd.Series([1.0, 2.0], ["p", "q"])
    assert qlinear_matmul(a, row_scale, 0, b, 1.0, 0).tolist() == [[10, 10], [36, 36]]
    for name, call in {
        "a_scale": lambda: qlinear_matmul(a, row_scale[::-1], 0, b, 1.0, 0),
        "b_scale": lambda: qlinear_matmul(b, 1.0, 0, a, PERMUTED, 0),
        "bias": lambda: qlinear_matmul(b, 1.0, 0, a, 1.0, 0, bias=PERMUTED),
        "b_zero_point": lambda: matmul_integer(b, a, None, PERMUTED.astype(np.uint8)),
    }.items():
        with pytest.raises(ValueError, match=f"of {name}:"):
            call()


def test_the_message_is_short_and_shows_the_first_difference():
    first, second = pd.Series(0, range(1000)), pd.Series(0, [*range(500), -1, *range(501, 1000)])
    with pytest.raises(ValueError, match=r"\[\.\.\., 500, 501, .*\[\.\.\., -1, 501, ") as error:
        check_labels([("a", first, "k"), ("b", second, "k")])
    assert len(str(error.value)) < 300


def test_missing_labels_are_equal():
    a = pd.Series([1.0, 2.0], [0.5, np.nan])
    assert batch_matmul(a, a.copy()) == 5
