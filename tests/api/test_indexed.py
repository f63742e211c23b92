"""`gather_matmul` and `grouped_matmul` against products of gathered copies."""

import itertools

import numpy as np
import pytest

from jitgemm import batch_matmul, gather_matmul, grouped_matmul, pack, set_num_threads
from tests.support.cases import copy_next_to_guard_pages, make_gemm_cases
from tests.support.memory import measure_peak_bytes
from tests.support.operands import (
    INTEGER_DTYPES,
    LAYOUTS,
    assert_still_poisoned,
    make_exact_array,
    make_poisoned_array,
    make_random_array,
)
from tests.support.reference import assert_bitwise_equal, assert_matmul_close, assert_matmul_exact

DTYPES = ["float32", "bfloat16", "complex64", "int8", "bool"]


def gather(x, indices):
    x = x if isinstance(x, np.ndarray) else x.unpack()
    return x if indices is None else x[np.asarray(indices, np.int64)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gather_with_every_strategy_next_to_guard_pages(rng, dtype):
    for case in make_gemm_cases(dtype).values():
        a, b = case._replace(batch_size=case.batch_size + 1).make_operands(rng, dtype, make_values=make_exact_array)
        a_indices, b_indices = rng.integers(-len(a), len(a), (2, len(a)))
        out = case._replace(batch_size=len(a)).make_poisoned_output(dtype)
        for indices in [(a_indices, None), (None, b_indices), (a_indices, b_indices)]:
            for *operands, target in copy_next_to_guard_pages(a, b, *indices, out):
                assert gather_matmul(*operands, out=target) is target
                assert_matmul_exact(target, gather(a, indices[0]), gather(b, indices[1]))


@pytest.mark.parametrize(
    ("a_shape", "a_index_shape", "b_shape", "b_index_shape"),
    [
        ((4, 3, 5), (), (6, 5, 2), ()),
        ((4, 3, 5), (7, 1), (6, 5, 2), (3,)),
        ((4, 3, 5), (7,), (5, 2), None),
        ((4, 3, 5), (7,), (5,), None),
        ((5,), None, (6, 5, 2), (2, 7)),
        ((3, 5), None, (6, 5, 2), (7,)),
        ((7, 1, 1, 5), None, (6, 5, 20), (7, 2)),
        ((4, 2, 3, 5), (7,), (6, 5, 2), (2,)),
        ((4, 2, 1, 3, 5), (3,), (6, 4, 5, 2), (2,)),
        ((1, 3, 5), (7,), (1, 5, 2), (7,)),
        ((4, 3, 5), (1,), (7, 5, 2), None),
        ((4, 3, 5), (0,), (6, 5, 2), (1,)),
        ((0, 3, 5), (0,), (5, 2), None),
        ((4, 3, 0), (7,), (6, 0, 2), (7,)),
        ((4, 0, 5), (7,), (6, 5, 2), (7,)),
    ],
)
def test_gather_shapes_broadcast(rng, a_shape, a_index_shape, b_shape, b_index_shape):
    a, b = make_exact_array(rng, a_shape), make_exact_array(rng, b_shape)
    a_indices, b_indices = (
        None if shape is None else rng.integers(0, max(len(x), 1), shape)
        for x, shape in ((a, a_index_shape), (b, b_index_shape))
    )
    expected = gather(a, a_indices) @ gather(b, b_indices) + 0
    for rhs in (b, pack(b)):
        assert_bitwise_equal(gather_matmul(a, rhs, a_indices, b_indices) + 0, expected)


@pytest.mark.parametrize("index_dtype", [*INTEGER_DTYPES, np.dtype(">i8")], ids=str)
def test_indices_of_any_integer_dtype_and_layout(rng, index_dtype):
    a, b = make_exact_array(rng, (2, 300, 2, 3, 3))[:, :, 0]
    indices = rng.integers(-128 * (index_dtype.kind == "i"), 128, (4, 5)).astype(index_dtype)
    for layout in [*LAYOUTS.values(), lambda x: np.broadcast_to(x[:1], x.shape)]:
        view = layout(indices)
        assert_matmul_exact(gather_matmul(a, b, view, indices), gather(a, view), gather(b, indices))


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("size", [5, 100])  # the indices of a large b are sorted
def test_gather_options(rng, transpose_a, transpose_b, size):
    a, b, indices = (
        make_exact_array(rng, (9, 2, size)),
        make_exact_array(rng, (4, size, size + 1)),
        rng.integers(-4, 3, 9),
    )
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    operands = a.mT.copy() if transpose_a else a, b.mT.copy() if transpose_b else b, None, indices
    assert_matmul_exact(gather_matmul(*operands, **options), a, b[indices])
    assert gather_matmul(*operands, dtype=np.float64, **options).dtype == np.float64
    out = LAYOUTS["reversed"](make_poisoned_array((9, 2, size + 1)))
    assert gather_matmul(*operands, out=out, **options) is out
    assert_matmul_exact(out, a, b[indices])


@pytest.mark.parametrize("size", [6, 100])
def test_gather_out_may_overlap_the_operands(rng, size):
    a, b, indices = make_exact_array(rng, (9, 2, size)), make_exact_array(rng, (9, size, size)), rng.permutation(9)
    for a_indices in (None, indices[::-1]):
        for get_out in (lambda a, b: a, lambda a, b: b[:, :2]):
            copies = a.copy(), b.copy()
            result = gather_matmul(*copies, a_indices, indices, out=get_out(*copies))
            assert_matmul_exact(result, gather(a, a_indices), b[indices])


def test_gather_out_may_overlap_the_last_matrix_or_the_indices(rng):
    a, b = make_exact_array(rng, (2, 9, 20, 20))
    expected = a[[8, 8, 8]] @ b[:3]
    assert np.array_equal(gather_matmul(a, b[:3], [8, 8, 8], out=a[:5:-1]), expected)
    out = np.zeros((3, 20, 20), np.float32)
    indices = out.reshape(-1).view(np.int64)[:3]
    indices[:] = 2, 0, 1
    assert_matmul_exact(gather_matmul(b, b[0], indices, out=out), b[[2, 0, 1]], b[0])


def test_gather_from_one_array_is_not_symmetric(rng):
    a = make_exact_array(rng, (3, 100, 100))
    assert_matmul_exact(gather_matmul(a, a, [0, 1], [2, 0], transpose_b=True), a[:2], a[[2, 0]].mT)


def test_gather_copies_no_matrix(rng):
    a, b, out = make_random_array(rng, (3, 50, 64, 64))
    indices = rng.permutation(50)
    assert measure_peak_bytes(lambda: gather_matmul(a, b, indices, indices, out=out)) < a.nbytes // 20


@pytest.mark.parametrize("bits", [None, 4])
def test_rows_with_packed_experts_have_the_bits_of_single_products(rng, bits):
    a, weights = make_random_array(rng, (40, 300)), make_random_array(rng, (4, 300, 70))
    indices = np.repeat(range(4), [1, 0, 36, 3])
    expected = np.stack([batch_matmul(a, pack(x, bits=bits)) for x in weights])[indices, range(40)]
    experts = pack(weights, bits=bits)
    for thread_count in (1, 2):
        set_num_threads(thread_count)
        assert_bitwise_equal(grouped_matmul(a, experts, [1, 0, 36, 3]), expected)
        assert_bitwise_equal(gather_matmul(a[:, None], experts, None, indices)[:, 0], expected)
        assert_bitwise_equal(gather_matmul(a[:, None], experts, range(40), indices)[:, 0], expected)


@pytest.mark.parametrize("dtype", [object, np.longdouble])
def test_dtypes_without_kernel(rng, dtype):
    a, b = make_exact_array(rng, (2, 3, 2, 2), np.int8).astype(dtype)
    assert np.array_equal(gather_matmul(a, b, [[2], [0]], [1, -1], transpose_a=True), a[[[2], [0]]].mT @ b[[1, -1]])
    assert np.array_equal(grouped_matmul(a[0], b, [1, 0, 1]), [a[0, 0] @ b[0], a[0, 1] @ b[2]])


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"b_indices": [0, 5]}, IndexError, "b_indices contains 5"),
        ({"b_indices": [0, -6]}, IndexError, "b_indices contains -6"),
        ({"a_indices": [2, 0]}, IndexError, "a_indices contains 2"),
        ({"b_indices": np.array([0, 2**64 - 1], np.uint64)}, IndexError, str(2**64 - 1)),
        ({"b_indices": [0, -(2**63)]}, IndexError, "out of range"),
        ({"b_indices": [0.0, 1.0]}, TypeError, "b_indices has dtype float64"),
        ({"b_indices": [True, False]}, TypeError, "b_indices has dtype bool"),
        ({"b_indices": np.ma.array([0, 1], mask=[0, 1])}, TypeError, "b_indices"),
        ({"b_indices": [0, 1, 2]}, ValueError, "broadcast"),
        ({"b": np.ones((4, 3), np.float32)}, ValueError, "at least 3 axes"),
        ({"b": np.ones((5, 3, 3), np.float32)}, ValueError, "K is"),
        ({"b": pack(np.ones((5, 4, 3), np.float32)), "transpose_b": True}, ValueError, "transpose_b"),
        ({"b_indices": [[0, 1]]}, ValueError, "out has shape"),
    ],
)
def test_invalid_gather_is_rejected(overrides, error, message):
    a, b, out = np.ones((2, 3, 4), np.float32), np.ones((5, 4, 3), np.float32), make_poisoned_array((2, 3, 3))
    gather_matmul(a, b, None, [0, 1], out=out.copy())
    with pytest.raises(error, match=message):
        gather_matmul(**{"a": a, "b": b, "b_indices": [0, 1], "out": out} | overrides)
    assert_still_poisoned(out)


def assert_groups_close(result, a, b, group_sizes):
    assert result.shape == (len(a), b.shape[2])
    for matrix, size, stop in zip(b, group_sizes, np.cumsum(group_sizes), strict=True):
        assert_matmul_close(result[stop - size : stop], a[stop - size : stop], matrix)


@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_next_to_guard_pages(rng, dtype):
    for sizes, (k, n) in itertools.product(
        [[], [0, 0], [5], [2, 0, 1], [0, 130, 1, 0], rng.integers(0, 4, 40)],
        [(0, 3), (3, 0), (1, 1), (5, 3), (130, 67)],
    ):
        a, b = make_random_array(rng, (sum(sizes), k), dtype), make_random_array(rng, (len(sizes), k, n), dtype)
        for rhs in (b, pack(b)):
            for *operands, out in copy_next_to_guard_pages(a, rhs, make_poisoned_array((len(a), n), dtype)):
                assert grouped_matmul(*operands, sizes, out=out) is out
                assert_groups_close(out, a, b, sizes)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_groups_in_any_layout_skip_the_matrix_of_an_empty_group(rng, layout):
    a, b, sizes = make_random_array(rng, (30, 19)), make_random_array(rng, (3, 19, 21)), np.uint8([23, 0, 7])
    b[1] = np.nan
    out = layout(make_poisoned_array((30, 21)))
    assert_groups_close(grouped_matmul(layout(a), layout(b), layout(sizes), out=out), a, b, sizes)
    assert_groups_close(grouped_matmul(layout(a), layout(b.mT), sizes, transpose_b=True), a, b, sizes)


def test_groups_in_place_and_with_another_dtype(rng):
    a, b, sizes = make_random_array(rng, (30, 20)), make_random_array(rng, (2, 20, 20)), [13, 17]
    expected, copy = grouped_matmul(a, b, sizes), a.copy()
    assert_bitwise_equal(grouped_matmul(copy, b, sizes, out=copy), expected)
    assert_bitwise_equal(grouped_matmul(a, b, sizes, out=np.empty((30, 20))), expected.astype(np.float64))
    result = grouped_matmul(a, b, sizes, dtype=np.float64)
    assert result.dtype == np.float64
    assert_groups_close(result, a, b, sizes)


@pytest.mark.parametrize(("sizes", "k", "n"), [([300, 1, 2], 200, 100), ([3] * 40, 200, 100), ([2, 1], 40_003, 9)])
def test_bits_of_groups_do_not_depend_on_thread_count(rng, sizes, k, n):
    a, b = make_random_array(rng, (sum(sizes), k)), make_random_array(rng, (len(sizes), k, n))
    set_num_threads(1)
    expected = grouped_matmul(a, b, sizes)
    assert_groups_close(expected, a, b, sizes)
    for thread_count in (2, 16):
        set_num_threads(thread_count)
        assert_bitwise_equal(grouped_matmul(a, b, sizes), expected)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"group_sizes": [2, 0, 1]}, ValueError, "sums to 3, but a has M = 4"),
        ({"group_sizes": [2, 2, 1]}, ValueError, "sums to 5"),
        ({"group_sizes": [3, -1, 2]}, ValueError, "contains -1"),
        ({"group_sizes": np.array([2**63, 2**63, 4], np.uint64)}, ValueError, f"contains {2**63}"),
        ({"group_sizes": [2, 2]}, ValueError, "b has 3 matrices"),
        ({"group_sizes": 4}, ValueError, "b has 3 matrices"),
        ({"group_sizes": [2.0, 1.0, 1.0]}, TypeError, "group_sizes has dtype float64"),
        ({"a": np.ones((1, 4, 2), np.float32)}, ValueError, r"\(M, K\) and \(G, K, N\)"),
        ({"a": np.ones((4, 3), np.float32)}, ValueError, "K is"),
        ({"b": np.ones((3, 2, 6), np.float32)}, ValueError, "out has shape"),
    ],
)
def test_invalid_groups_are_rejected(overrides, error, message):
    a, b, out = np.ones((4, 2), np.float32), np.ones((3, 2, 5), np.float32), make_poisoned_array((4, 5))
    with pytest.raises(error, match=message):
        grouped_matmul(**{"a": a, "b": b, "group_sizes": [2, 1, 1], "out": out} | overrides)
    assert_still_poisoned(out)
