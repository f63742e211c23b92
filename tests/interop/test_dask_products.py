"""Vector products, `tensordot` and chains on Dask arrays."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitgemm import einsum, matvec, multi_dot, pack, tensordot, vecdot, vecmat
from tests.support.contractions import compute_chain, draw_contraction, draw_matrix_chain
from tests.support.lazy import compute_and_check_chunks
from tests.support.memory import measure_peak_bytes
from tests.support.operands import HALF_DTYPES, make_exact_array


def draw_chunked(data, arrays):
    """At least one array becomes lazy."""
    lazy_indices = data.draw(st.sets(st.integers(0, len(arrays) - 1), min_size=1))
    return [
        da.from_array(x, tuple(data.draw(st.integers(2, 5)) for _ in x.shape)) if index in lazy_indices else x
        for index, x in enumerate(arrays)
    ]


@settings(max_examples=120)
@given(data=st.data(), operand_count=st.integers(1, 4), optimize=st.booleans())
def test_einsum_with_any_subscripts_and_chunks(data, operand_count, optimize):
    subscripts, *shapes = data.draw(draw_contraction([3, 4, 5, 2, 1, 0], 3, operand_count))
    rng = np.random.default_rng(0)
    operands = [make_exact_array(rng, shape, float) for shape in shapes]
    result = compute_and_check_chunks(einsum(subscripts, *draw_chunked(data, operands), optimize=optimize))
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)


@settings(max_examples=80)
@given(data=st.data(), chain=draw_matrix_chain([3, 4, 2, 1, 0], 4))
def test_multi_dot_with_any_shapes_and_chunks(data, chain):
    (shapes, c_shape), rng, count = chain, np.random.default_rng(0), len(chain[0])
    arrays = [make_exact_array(rng, shape, float) for shape in (*shapes, c_shape) if shape is not None]
    lazy = draw_chunked(data, arrays)
    result = compute_and_check_chunks(multi_dot(lazy[:count], *lazy[count:]))
    np.testing.assert_array_equal(result, compute_chain(arrays[:count], *arrays[count:]), strict=True)


@pytest.mark.parametrize("chunks", [2, (2, -1, -1)])
def test_vector_products_and_tensordot(rng, chunks):
    a, b = make_exact_array(rng, (3, 5, 5), np.complex64), make_exact_array(rng, (3, 5), np.complex64)
    for multiply in [
        matvec,
        lambda a, b: vecmat(b, a),
        lambda a, b: vecdot(a, b, axis=0),
        lambda a, b: vecdot(a[0, 0], b[0]),
        lambda a, b: tensordot(a, b, ([2, 0], [1, 0])),
        lambda a, b: tensordot(a, b, 0),
    ]:
        for operands in [(da.from_array(a, chunks), b), (a, da.from_array(b, 2))]:
            np.testing.assert_array_equal(compute_and_check_chunks(multiply(*operands)), multiply(a, b), strict=True)
    packed = pack(b.T)
    for multiply in [lambda a: vecmat(a, packed), lambda a: tensordot(a, packed, 1), lambda a: a @ packed]:
        np.testing.assert_array_equal(compute_and_check_chunks(multiply(da.from_array(a, chunks))), multiply(a))


@pytest.mark.parametrize("dtype", [np.int8, bool, np.longdouble, object, *HALF_DTYPES], ids=str)
@pytest.mark.parametrize("chunks", [4, (2, -1, -1)])
def test_dtypes_match_the_eager_result(rng, dtype, chunks):
    a = make_exact_array(rng, (3, 7, 7), np.int8 if dtype is object else dtype).astype(dtype)
    x, c = da.from_array(a, chunks), None if dtype is bool else 3
    for multiply in [lambda a: multi_dot([a, a, a], c), lambda a: einsum("zab,zba->z", a, a)]:
        np.testing.assert_array_equal(compute_and_check_chunks(multiply(x)), multiply(a), strict=True)


def test_half_dtype_rounds_operands_first():
    a = da.full(2, 1 + 2**-11, chunks=1, dtype=np.float32)
    assert compute_and_check_chunks(einsum("a,a", a, a, dtype=np.float16)) == 2


def test_graph_of_a_long_chain_grows_linearly():
    shift = da.from_array(np.roll(np.eye(4), 1, 0), 2)
    result = multi_dot([shift] * 41)
    assert len(result.dask) < 41 * 30
    np.testing.assert_array_equal(compute_and_check_chunks(result), shift.compute())


@pytest.mark.parametrize(
    ("subscripts", "expected"), [("zab,zbc,zc->z", 64), ("zab,zbc,zc->a", 2**21), ("zab,zab,za->", 2**21)]
)
def test_memory_is_bounded_by_the_chunks(subscripts, expected):
    a = da.ones((2**17, 4, 4), chunks=(2**12, 4, 4)).map_blocks(np.array)
    result = einsum(subscripts, a, a, a[:, 0])
    assert measure_peak_bytes(lambda: result.compute(scheduler="synchronous")) < a.nbytes / 3
    assert (result.compute() == expected).all()


def test_different_operations_have_distinct_task_keys():
    a = da.from_array(np.arange(4.0).reshape(2, 2), 1)
    names = [einsum(x, a, a, dtype=dtype).name for x in ("ab,ab->ab", "ab,ba->ab", "ab,bc") for dtype in (None, "f4")]
    assert len(set(names)) == len(names)
    assert einsum("ab,bc", a, a).name == names[4]


def test_errors_are_raised_at_graph_construction():
    a = da.ones((4, 3), chunks=2)
    for error_type, message, call in [
        (ValueError, "label 'j' has size 3", lambda: einsum("ij,jk", a, a)),
        (ValueError, "K is 3 in the first", lambda: multi_dot([a, a, a])),
        (ValueError, "K is 3 in a and 4 in b", lambda: vecmat(a, a)),
        (ValueError, "sizes differ", lambda: tensordot(a, a, 1)),
        (ValueError, "b has chunks of unknown size", lambda: matvec(a, a[a > 0])),
        (ValueError, "a has chunks of unknown size", lambda: einsum("i", a[a > 0])),
        (TypeError, "dask.array.store", lambda: einsum("ij", a, out=np.empty((4, 3)))),
        (TypeError, "dask.array.store", lambda: vecdot(a, a, np.empty(4))),
        (TypeError, "a chunk of c is a masked array", lambda: multi_dot([a, a.T], da.ma.masked_less(a[:, 0], 0))),
    ]:
        with pytest.raises(error_type, match=message):
            call()
