import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

from jitgemm import Packed, batch_matmul, describe, einsum, gemm, pack, plan, qlinear_matmul
from tests.support.operands import KERNEL_DTYPES, LAYOUTS, make_byte_swapped_copy, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

FORMAT_1_PATH = Path(__file__).parents[1] / "fixtures" / "packed-format-1.pickle"


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
def test_pack_and_pickle_round_trip(rng, dtype):
    for shape in ((7,), (0,), (1, 1), (0, 5), (5, 0), (13, 70), (0, 3, 4), (2, 1, 3, 9, 17)):
        b = make_random_array(rng, shape, dtype)
        for packed in (pack(b), pickle.loads(pickle.dumps(pack(b))), copy.deepcopy(pack(b))):
            assert (type(packed), packed.shape, packed.dtype) == (Packed, shape, dtype)
            assert_bitwise_equal(packed.unpack(), b)


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), make_byte_swapped_copy], ids=[*LAYOUTS, "swapped"])
def test_packing_any_layout_with_or_without_a_transpose(rng, layout):
    b = make_random_array(rng, (2, 9, 37))
    assert_bitwise_equal(pack(layout(b)).unpack(), b)
    assert_bitwise_equal(pack(layout(b), transpose_b=True).unpack(), b.mT)


def test_format_1_pickle_loads():
    values = np.arange(2 * 3 * 5).reshape(2, 3, 5)
    stored = pickle.loads(FORMAT_1_PATH.read_bytes())
    assert list(stored) == ["float32", "bfloat16", "complex128", "int8", "bool"]
    for name, packed in stored.items():
        assert_bitwise_equal(packed.unpack(), values.astype(name))
    assert_matmul_close(batch_matmul(np.float32([1, 2, 3]), stored["float32"]), [1, 2, 3], values)


@pytest.mark.parametrize("rank", [63, 64])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_pack_at_the_highest_ranks(rng, rank, dtype):
    b = make_random_array(rng, (2,) + (1,) * (rank - 3) + (3, 5), dtype)
    a, packed = make_random_array(rng, (4, 3), dtype), pickle.loads(pickle.dumps(pack(b)))
    assert_bitwise_equal(packed.unpack(), b)
    assert_matmul_close(batch_matmul(a, packed), a, b)


def test_matmul_operator_takes_packed_on_the_right_only(rng):
    a, b = make_random_array(rng, (2, 5, 5))
    for lhs, packed in [(a, pack(b)), (a[0], pack(b)), (a, pack(b[0])), (a.tolist(), pack(b)), (a, pack(b, bits=4))]:
        assert_bitwise_equal(lhs @ packed, batch_matmul(lhs, packed))
    with pytest.raises(ValueError, match="K is 4"):
        a[:, :4] @ pack(b)
    with pytest.raises(TypeError):
        pack(a) @ b
    with pytest.raises(TypeError):
        np.ma.array(a, mask=a > 0) @ pack(b)


def test_unknown_pickle_format_is_rejected():
    restore, (_, *fields) = pack([1.0]).__reduce__()
    with pytest.raises(ValueError, match="format 99"):
        restore(99, *fields)


def test_packed_owns_its_data_and_is_immutable():
    b = np.ones((3, 3), np.float32)
    packed = pack(b)
    b[:] = 2
    packed.unpack()[:] = 3
    for name in ("shape", "dtype", "anything"):
        with pytest.raises(AttributeError):
            setattr(packed, name, None)
    assert pack(packed) is packed
    assert (batch_matmul(np.eye(3, dtype=np.float32), packed) == 1).all()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((20,), (20,)),
        ((3, 5, 20), (20,)),
        ((20,), (3, 20, 33)),
        ((4, 1, 5, 20), (3, 20, 33)),
        ((5, 0), (0, 33)),
        ((5, 20), (20, 0)),
    ],
)
def test_packed_is_accepted_as_b(rng, a_shape, b_shape):
    a, b = make_random_array(rng, a_shape), make_random_array(rng, b_shape)
    assert_matmul_close(batch_matmul(a, pack(b)), a, b)
    assert_matmul_close(gemm(a, pack(b), 1.5, alpha=2), a, b, 1.5, alpha=2)
    assert describe(a, pack(b)) == describe(a, b)


@pytest.mark.parametrize(
    ("a_dtype", "b_dtype"),
    [("float64", "float32"), ("float32", "float16"), ("float32", "int8"), ("uint8", "int8"), ("float32", "complex64")],
)
def test_packed_b_with_different_a_dtype(rng, a_dtype, b_dtype):
    for m, k, n in ((1, 3, 2), (7, 41, 75), (60, 901, 35)):
        a, b = make_random_array(rng, (2, m, k), a_dtype), make_random_array(rng, (2, k, n), b_dtype)
        assert_matmul_close(batch_matmul(a, pack(b)), a, b)


def test_packed_operands_of_equal_shape_do_not_share_data():
    one = np.ones((1, 1), np.float32)
    assert [batch_matmul(one, pack(value * one)).item() for value in range(50)] == list(range(50))


def assert_batch_invariant(multiply, a):
    expected = multiply(a)
    for rows in (0, slice(1), slice(3, 5), slice(7), slice(10, 27), slice(None, None, -3), slice(50)):
        assert_bitwise_equal(multiply(a[rows]), expected[rows])
    for layout in ("contiguous", "transposed", "batch-last"):
        for batch_size in (2, 40, len(a)):
            batched = LAYOUTS[layout](a.reshape(batch_size, -1, a.shape[-1]))
            assert_bitwise_equal(multiply(batched).reshape(expected.shape), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize(("k", "n"), [(3, 2), (1001, 1), (130, 45), (1001, 300), (9001, 5)])
def test_packed_matmul_is_batch_invariant(rng, dtype, k, n):
    packed = pack(make_random_array(rng, (k, n), dtype))
    assert_batch_invariant(lambda a: batch_matmul(a, packed), make_random_array(rng, (120, k), dtype))


def test_epilogues_plans_and_batched_weights_are_batch_invariant(rng):
    a, b, bias = (make_random_array(rng, shape) for shape in ((120, 500), (3, 500, 37), (37,)))
    packed, packed_int8 = pack(b[1]), pack(make_random_array(rng, (500, 37), np.int8))
    assert_batch_invariant(lambda a: gemm(a, packed, bias, alpha=0.1, activation="gelu"), a)
    assert_batch_invariant(
        lambda a: qlinear_matmul(a, 0.01, 128, packed_int8, 0.002, 0, bias=bias, activation="gelu"),
        make_random_array(rng, a.shape, np.uint8),
    )
    assert_bitwise_equal(plan(a[:5], packed)(a[:5], packed), batch_matmul(a, packed)[:5])
    assert_bitwise_equal(batch_matmul(a, pack(b))[1], batch_matmul(a, packed))


@pytest.mark.parametrize("function", [batch_matmul, gemm, describe, plan, lambda _, b, **options: pack(b, **options)])
def test_packed_rejects_transpose_b(function):
    with pytest.raises(ValueError, match=r"transpose_b.*Packed"):
        function(np.eye(2), pack(np.eye(2)), transpose_b=True)


@pytest.mark.parametrize(
    "invalid_call",
    [lambda p: batch_matmul(p, p), lambda p: gemm(np.eye(2), p, p), lambda p: einsum("ij,jk", np.eye(2), p)],
)
def test_packed_is_rejected_as_other_operands(invalid_call):
    with pytest.raises(TypeError, match="Packed"):
        invalid_call(pack(np.eye(2)))


@pytest.mark.parametrize(("b", "error"), [(1.0, ValueError), (np.eye(2, dtype=object), TypeError), (["x"], TypeError)])
def test_pack_rejects_invalid_input(b, error):
    with pytest.raises(error, match=r"^b has"):
        pack(b)
