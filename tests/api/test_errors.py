"""Invalid input raises an error that names the argument, before anything is written or compiled."""

import numpy as np
import pytest
import scipy.sparse
from numpy.lib.stride_tricks import as_strided

from jitgemm import batch_matmul, describe, einsum, gather_matmul, gemm, matmul_integer, pack, plan, qlinear_matmul
from tests.support.dispatcher import assert_no_compilation
from tests.support.operands import assert_still_poisoned, make_poisoned_array


def run_dequantized_matmul(a, b, out=None):
    return qlinear_matmul(a, 1.0, 0, b, 1.0, 0, out=out)


parametrize_entry_points = pytest.mark.parametrize(
    "function", [batch_matmul, gemm, plan, matmul_integer, run_dequantized_matmul]
)


def make_ones(*shape, dtype=np.int8):
    return np.ones(shape, dtype)


def assert_rejected(error, message, function, *operands, **options):
    out = make_poisoned_array((2, 2))
    batch_matmul(make_ones(0, 0), make_ones(0, 0))  # loads the dispatch code that every call needs
    with assert_no_compilation(), pytest.raises(error, match=message):
        function(*operands, **{"out": out, **options})
    assert_still_poisoned(out)


@parametrize_entry_points
@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((2, 3), (4, 2), r"a of shape \(2, 3\).*b of shape \(4, 2\).*K is 3 in a and 4 in b"),
        ((2, 1), (3, 2), "K is 1 in a and 3 in b"),
        ((3,), (4,), r"\(3,\).*\(4,\)"),
        ((0, 3), (4, 0), "K is 3"),
        ((2, 2, 2), (3, 2, 2), r"\(2, 2, 2\).*\(3, 2, 2\).*batch"),
        ((0, 2, 2), (3, 2, 2), "batch"),
        ((), (2, 2), r"a has shape \(\)"),
        ((2, 2), (), r"b has shape \(\)"),
    ],
)
def test_incompatible_shapes(function, a, b, message):
    assert_rejected(ValueError, message, function, make_ones(*a), make_ones(*b))
    with pytest.raises(ValueError, match=message):
        describe(a, b)


def test_results_above_rank_64_are_rejected():
    x = np.ones((1,) * 40, np.float32)
    with pytest.raises(ValueError, match="64"):
        einsum("...,abcdefghijklmnopqrstuvwxyz", x, np.ones((1,) * 26, np.float32))
    with pytest.raises(ValueError, match="64"):
        gather_matmul(x, x, np.zeros((1,) * 30, int))


@pytest.mark.parametrize("subscripts", ["i" * 10**5, "ij," * 10**5, "ij->" + "k" * 10**5, "?" * 10**5], ids=range(4))
def test_error_message_abbreviates_long_subscripts(subscripts):
    with pytest.raises(ValueError, match=r"(?s)^.{1,400}$"):
        einsum(subscripts, np.ones((2, 2)))


def test_shape_error_names_transpose():
    assert_rejected(
        ValueError, r"b of shape \(3, 2\) transposed", gemm, make_ones(2, 3), make_ones(3, 2), transpose_b=True
    )


@parametrize_entry_points
@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize(
    ("operand", "error", "cause"),
    [
        (np.ma.masked_equal(make_ones(2, 2), 1), TypeError, "masked"),
        (scipy.sparse.csr_array(make_ones(2, 2)), TypeError, "sparse"),
        (scipy.sparse.coo_matrix(make_ones(2, 2)), TypeError, "sparse"),
        ([[1, 2], [3]], ValueError, "not an array"),
    ],
)
def test_unsupported_containers(function, name, operand, error, cause):
    operands = {"a": make_ones(2, 2), "b": make_ones(2, 2), name: operand}
    assert_rejected(error, f"^{name} is .*{cause}", function, *operands.values())


def test_c_out_and_pack_reject_masked_arrays():
    masked = np.ma.masked_equal(make_ones(2, 2), 1)
    assert_rejected(TypeError, "^c is a masked", gemm, make_ones(2, 2), make_ones(2, 2), masked)
    assert_rejected(TypeError, "^out is a masked", gemm, make_ones(2, 2), make_ones(2, 2), out=masked)
    with pytest.raises(TypeError, match=r"^b is a masked"):
        pack(masked)


@parametrize_entry_points
@pytest.mark.parametrize("dtype", ["U1", "S4", "M8[s]", "m8[s]", "V4", "f4,f4"])
def test_non_numeric_dtypes(function, dtype):
    assert_rejected(TypeError, "a and b", function, np.zeros((2, 2), dtype), np.zeros((2, 2), dtype))


@parametrize_entry_points
@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (make_poisoned_array((2, 3)), ValueError, r"out has shape \(2, 3\).*\(2, 2\)"),
        (make_poisoned_array((1, 2, 2)), ValueError, "out has shape"),
        (make_poisoned_array((4,)), ValueError, "out has shape"),
        (make_poisoned_array((2, 2), bool), TypeError, "out.*bool"),
        (np.zeros((2, 2), "M8[s]"), TypeError, "out.*datetime"),
        (np.frombuffer(bytes(16), "f4").reshape(2, 2), ValueError, "out is read-only"),
        (as_strided(make_poisoned_array(2), (2, 2), (0, 4)), ValueError, "out overlaps itself"),
        (as_strided(make_poisoned_array(3), (2, 2), (4, 4)), ValueError, "out overlaps itself"),
        (as_strided(make_poisoned_array(4), (2, 2), (6, 4)), ValueError, "out overlaps itself"),
    ],
)
def test_invalid_out(function, out, error, message):
    original_bytes = out.tobytes()
    assert_rejected(error, message, function, make_ones(2, 2), make_ones(2, 2), out=out)
    assert out.tobytes() == original_bytes


@parametrize_entry_points
@pytest.mark.parametrize("out", [[[0, 0], [0, 0]], 0, (), pack(make_ones(2, 2))])
def test_out_must_be_an_array(function, out):
    assert_rejected(TypeError, "out must be a NumPy array", function, make_ones(2, 2), make_ones(2, 2), out=out)


def test_read_only_out_is_rejected_on_cached_signature():
    a, out = make_ones(2, 2, dtype="f4"), make_poisoned_array((2, 2))
    batch_matmul(a, a, out)
    out.flags.writeable = False
    assert_rejected(ValueError, "read-only", batch_matmul, 2 * a, a, out=out)
    assert (out == 2).all()


@parametrize_entry_points
@pytest.mark.parametrize("size", [2**25, 2**40])
def test_oversized_result_raises_memory_error(function, size):
    a = np.broadcast_to(np.int8(1), (size, 1))
    assert_rejected(MemoryError, f"{size}, {size}", function, a, a.T, out=None)


@pytest.mark.parametrize("function", [gemm, plan])
@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        ("f4", {"dtype": "i4"}, TypeError, "a from float32 to dtype int32"),
        ("c8", {"dtype": "f4"}, TypeError, "a from complex64 to dtype float32"),
        ("f4", {"dtype": "U3"}, TypeError, "dtype"),
        ("f4", {"c": make_ones(3)}, ValueError, r"c of shape \(3,\).*\(2, 2\)"),
        ("f4", {"c": make_ones(1, 2, 2)}, ValueError, "c of shape"),
        ("f4", {"c": make_ones(3), "beta": 0}, ValueError, "c of shape"),
        ("f4", {"c": "1"}, TypeError, r"\bc\b"),
        ("f4", {"c": 1j, "dtype": "f4"}, TypeError, "c from complex"),
        ("i4", {"c": 0.5, "dtype": "i4"}, TypeError, "c from float"),
        ("f4", {"alpha": 1j, "dtype": "f4"}, TypeError, "alpha"),
        ("f4", {"alpha": "2"}, TypeError, "alpha must be a number"),
        ("f4", {"alpha": None}, TypeError, "alpha must be a number"),
        ("f4", {"beta": np.ones(2)}, TypeError, "beta must be a number"),
        ("f4", {"beta": [1]}, TypeError, "beta must be a number"),
        ("i4", {"alpha": 0.5}, ValueError, "alpha must be an integer.*int32"),
        ("i4", {"alpha": np.nan}, ValueError, "alpha must be an integer"),
        ("i4", {"alpha": np.inf}, ValueError, "alpha must be an integer"),
        ("u1", {"c": 1, "beta": 1.5}, ValueError, "beta must be an integer"),
        ("f4", {"activation": "tanh"}, ValueError, "activation.*tanh"),
        ("f4", {"activation": ""}, ValueError, "activation"),
        ("f4", {"activation": np.tanh}, TypeError, "activation"),
        ("c8", {"activation": "relu"}, TypeError, "relu.*complex64"),
        ("f4", {"activation": "relu", "alpha": 1j}, TypeError, "relu.*complex64"),
        ("i4", {"activation": "gelu"}, TypeError, "gelu.*int32"),
        ("?", {"alpha": 2}, TypeError, "bool"),
        ("?", {"c": make_ones(2, dtype=bool)}, TypeError, "bool"),
    ],
)
def test_invalid_options(function, dtype, options, error, message):
    a = make_ones(2, 2, dtype=dtype)
    assert_rejected(error, message, function, a, a, **options)


def test_gemm_rejects_bools_after_batch_matmul_cached_them():
    a = make_ones(2, 2, dtype=bool)
    batch_matmul(a, a)
    assert_rejected(TypeError, "bool", gemm, a, a, out=None)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"a": make_ones(2, 3, dtype="i2")}, TypeError, "int8 or uint8.*int16"),
        ({"b": pack(make_ones(3, 2, dtype="f4"))}, TypeError, "int8 or uint8.*float32"),
        ({"a_zero_point": 128}, ValueError, "a_zero_point.*128.*int8"),
        ({"b_zero_point": -1}, ValueError, "b_zero_point.*-1.*uint8"),
        ({"b_zero_point": [0, 256]}, ValueError, "b_zero_point.*256"),
        ({"y_zero_point": 200}, ValueError, "y_zero_point.*200.*int8"),
        ({"a_zero_point": 1.5}, TypeError, "a_zero_point"),
        ({"a_zero_point": [0, 0.5]}, TypeError, "a_zero_point"),
        ({"a_zero_point": np.uint8(1)}, TypeError, "a_zero_point has dtype uint8"),
        ({"y_zero_point": np.int32(1)}, TypeError, "y_zero_point has dtype int32"),
        ({"a_zero_point": [1, 2, 3]}, ValueError, r"a_zero_point has shape \(3,\)"),
        ({"a_zero_point": make_ones(1, 2)}, ValueError, "a_zero_point has shape"),
        ({"b_zero_point": [[1], [2]]}, ValueError, "b_zero_point has shape"),
        ({"y_zero_point": [1, 2]}, ValueError, "y_zero_point has shape"),
        ({"a_scale": np.ones((2, 3))}, ValueError, "a_scale has shape"),
        ({"b_scale": np.ones((4, 1, 2))}, ValueError, "b_scale has shape"),
        ({"b_scale": []}, ValueError, "b_scale has shape"),
        ({"a_scale": None}, TypeError, "a_scale"),
        ({"a_scale": "1"}, TypeError, "a_scale"),
        ({"b_scale": 1j}, TypeError, "b_scale"),
        ({"y_scale": [1.0, 2.0]}, ValueError, "y_scale has shape"),
        *(
            ({"y_scale": x}, ValueError, "y_scale must be finite and not zero")
            for x in (0, np.nan, -np.inf, 1e-50, 1e50)
        ),
        ({"y_scale": None}, ValueError, "y_zero_point.*without y_scale"),
        ({"bias": np.ones(3)}, ValueError, r"bias of shape \(3,\)"),
        ({"bias": make_ones(2, dtype="i4")}, TypeError, "bias.*int32"),
        ({"activation": "tanh"}, ValueError, "activation"),
    ],
)
def test_invalid_quantization_parameters(overrides, error, message):
    valid_arguments = {"a": make_ones(2, 3), "a_scale": 1.0, "a_zero_point": 0, "y_scale": 1.0, "y_zero_point": 0}
    valid_arguments |= {"b": make_ones(3, 2, dtype="u1"), "b_scale": 1.0, "b_zero_point": 0}
    assert_rejected(error, message, qlinear_matmul, **valid_arguments | overrides)
