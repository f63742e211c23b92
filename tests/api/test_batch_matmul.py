"""Every input that `np.matmul` accepts: ranks, broadcasting, containers, layouts and `out`."""

import array
import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from jitgemm import batch_matmul
from tests.support.operands import (
    LAYOUTS,
    make_byte_swapped_copy,
    make_poisoned_array,
    make_random_array,
    make_strided_copy,
)
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

BATCH_SHAPES = [(), (1,), (3,), (0,), (2, 1), (2, 3), (1, 1, 1)]


def test_every_pair_of_ranks_and_batch_shapes(rng):
    a_shapes, b_shapes = ([(5,), *((*batch, *matrix) for batch in BATCH_SHAPES)] for matrix in ((4, 5), (5, 6)))
    for a_shape, b_shape in itertools.product(a_shapes, b_shapes):
        a, b = make_random_array(rng, a_shape), make_random_array(rng, b_shape)
        if {*a_shape[-3:-2], *b_shape[-3:-2]} != {0, 3}:
            assert_matmul_close(batch_matmul(a, b), a, b)


def test_maximum_rank(rng):
    a, b = make_random_array(rng, (2, 1, 2, 1, 3, 4)), make_random_array(rng, (1, 2, 1, 2, 4, 5))
    ones = (1,) * 58
    result = batch_matmul(a.reshape(2, *ones, *a.shape[1:]), b.reshape(*ones, *b.shape))
    assert result.ndim == 64
    assert_matmul_close(result.reshape(2, 2, 2, 2, 3, 5), a, b)


def test_many_batch_axes_that_cannot_be_coalesced(rng):
    a, b = make_random_array(rng, (2, 1) * 6 + (2, 3)), make_random_array(rng, (1, 2) * 6 + (3, 2))
    assert_matmul_close(batch_matmul(a, b), a, b)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool"])
def test_every_combination_of_empty_axes(rng, dtype):
    for batch, m, k, n in itertools.product((0, 1, 3), repeat=4):
        a, b = make_random_array(rng, (batch, m, k), dtype), make_random_array(rng, (batch, k, n), dtype)
        assert_matmul_close(batch_matmul(a, b, make_poisoned_array((batch, m, n), dtype)), a, b)


def test_two_vectors_return_scalar_or_fill_0d_out():
    a, out = np.float32([1, 2, 3]), make_poisoned_array(())
    for _ in range(2):
        assert type(batch_matmul(a, a)) is np.float32
        assert batch_matmul(a, a, out) is out
    assert out == batch_matmul(a, a) == 14


@pytest.mark.parametrize(("batch", "m", "k", "n"), [(19, 3, 4, 2), (3, 13, 37, 21)])
@pytest.mark.parametrize("a_layout", LAYOUTS)
def test_every_combination_of_layouts(rng, a_layout, batch, m, k, n):
    a, b = LAYOUTS[a_layout](make_random_array(rng, (batch, m, k))), make_random_array(rng, (batch, k, n))
    for b_layout in LAYOUTS.values():
        result = batch_matmul(a, b_layout(b))
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous
        assert_matmul_close(result, a, b)
        for out_layout in LAYOUTS.values():
            assert_matmul_close(batch_matmul(a, b_layout(b), out_layout(make_poisoned_array(result.shape))), a, b)


def test_zero_strides_on_any_axes(rng):
    for a_axes, b_axes in itertools.product(itertools.product((False, True), repeat=3), repeat=2):
        a, b = (
            np.broadcast_to(make_random_array(rng, np.where(axes, shape, 1)), shape)
            for axes, shape in ((a_axes, (9, 5, 33)), (b_axes, (9, 33, 11)))
        )
        assert_matmul_close(batch_matmul(a, b), a, b)


def test_operand_may_overlap_itself(rng):
    windows = sliding_window_view(make_random_array(rng, (3, 60)), 17, axis=1)
    assert_matmul_close(batch_matmul(windows, windows.mT), windows, windows.mT)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "float16", "int32"])
def test_non_native_byte_order(rng, dtype):
    a, b = make_random_array(rng, (2, 9, 21), dtype), make_random_array(rng, (2, 21, 11), dtype)
    expected = batch_matmul(a, b)
    assert_bitwise_equal(batch_matmul(make_byte_swapped_copy(a), make_byte_swapped_copy(b)), expected)
    assert_bitwise_equal(
        batch_matmul(a, b, make_byte_swapped_copy(make_poisoned_array(expected.shape, dtype))).astype(dtype), expected
    )


def test_read_only_memory_mapped_files(rng, tmp_path):
    a = make_random_array(rng, (3, 20, 20))
    np.save(tmp_path / "a.npy", a)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=a.shape)
    assert type(batch_matmul(mapped, mapped)) is np.ndarray
    assert batch_matmul(mapped, mapped, out) is out
    assert_matmul_close(out, a, a)


class ArrayWrapper:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("container", [np.ndarray.tolist, lambda x: tuple(x), memoryview, ArrayWrapper, np.asmatrix])
def test_array_likes(rng, container):
    a, b = make_random_array(rng, (3, 4), float), make_random_array(rng, (4, 2), float)
    result = batch_matmul(container(a), container(b))
    assert type(result) is np.ndarray
    assert_bitwise_equal(result, batch_matmul(a, b))


def test_list_operand_is_converted_on_each_call():
    row = [1, 2]
    assert batch_matmul(row, range(2)) == 2
    row[1] = 5
    assert batch_matmul(row, array.array("l", [0, 1])) == 5


@pytest.mark.parametrize("transpose_a", [False, True, 1, np.True_])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_transposes_never_conjugate(rng, transpose_a, transpose_b):
    a, b = make_random_array(rng, (2, 2, 6, 6), np.complex64)
    result = batch_matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
    assert_matmul_close(result, a.mT if transpose_a else a, b.mT if transpose_b else b)


def test_transposes_do_not_affect_vectors(rng):
    vector, batched = make_random_array(rng, (4,)), make_random_array(rng, (2, 4, 4))
    assert_matmul_close(batch_matmul(vector, batched, transpose_a=True, transpose_b=True), vector, batched.mT)
    assert_matmul_close(batch_matmul(batched, vector, transpose_a=True, transpose_b=True), batched.mT, vector)


def test_out_may_be_one_element_tuple(rng):
    a, out = make_random_array(rng, (3, 3)), make_poisoned_array((3, 3))
    assert batch_matmul(a, a, out=(out,)) is out
    assert_matmul_close(out, a, a)


@pytest.mark.parametrize("n", [1, 3, 8, 17, 50])
def test_no_writes_outside_out(rng, n):
    a, b, buffer = (
        make_random_array(rng, (9, 7, 5)),
        make_random_array(rng, (9, 5, n)),
        make_poisoned_array((11, 9, n + 2)),
    )
    batch_matmul(a, b, buffer[1:-1, 1:-1, 1:-1])
    assert_matmul_close(buffer[1:-1, 1:-1, 1:-1], a, b)
    assert np.isnan(buffer).sum() == buffer.size - 9 * 7 * n


OVERLAPS = {
    "a": lambda x: (x[:3], x[3:], x[:3]),
    "b": lambda x: (x[:3], x[3:], x[3:]),
    "both": lambda x: (x, x, x),
    "transposed": lambda x: (x, x, x.mT),
    "shifted": lambda x: (x[:-1], x[:-1], x[1:]),
    "reversed": lambda x: (x, x, x[::-1, ::-1]),
    "broadcast": lambda x: (x, x[2], x),
    "vector": lambda x: (x[0], x[0, 0], x[0, :, 0]),
    "interleaved": lambda x: (x[::2], x[::2], x[1::2]),
    "one-element": lambda x: (x[0, :2, :2], x[5, :2, :2], x[0, 1:3, 1:3]),
}


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_the_inputs(rng, overlap, size):
    a, b, out = OVERLAPS[overlap](make_random_array(rng, (6, size, size)))
    for _ in range(2):
        originals = a.copy(), b.copy()
        assert batch_matmul(a, b, out) is out
        assert_matmul_close(out, *originals)


def test_overlap_is_detected_on_cached_signature(rng):
    a, b = make_random_array(rng, (2, 40, 40))
    expected = batch_matmul(a, b, make_poisoned_array(a.shape))
    assert_bitwise_equal(batch_matmul(a, b, out=b), expected)


def test_out_axes_may_interleave_without_overlap(rng):
    a, b = make_random_array(rng, (3, 4)), make_random_array(rng, (4, 2))
    out = as_strided(make_poisoned_array(8), (3, 2), (8, 12))
    assert_matmul_close(batch_matmul(a, b, out), a, b)


def test_inputs_are_not_modified(rng):
    a, b = make_strided_copy(make_random_array(rng, (5, 9, 9)), padding=1), make_random_array(rng, (5, 9, 9))
    originals = a.base.copy(), b.copy()
    batch_matmul(a, b)
    assert_bitwise_equal(a.base, originals[0])
    assert_bitwise_equal(b, originals[1])
