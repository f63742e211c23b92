"""Dask arrays as operands."""

import os

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import jitgemm
from jitgemm import batch_matmul, gemm, pack
from tests.support.lazy import compute_and_check_chunks
from tests.support.operands import HALF_DTYPES, make_exact_array, make_random_array
from tests.support.reference import assert_bitwise_equal, assert_matmul_close


@settings(max_examples=150)
@given(st.data())
def test_any_shapes_and_chunks(data):
    def draw_chunks(x):
        return da.from_array(x, [data.draw(st.integers(1, 4)) for _ in x.shape])

    shapes = data.draw(mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=4, max_dims=2))
    trailing_shape = shapes.result_shape[data.draw(st.integers(0, len(shapes.result_shape))) :]
    rng, c_shape = np.random.default_rng(0), [data.draw(st.sampled_from([length, 1])) for length in trailing_shape]
    a, b, c = (make_exact_array(rng, shape, float) for shape in (*shapes.input_shapes, c_shape))
    transposes = {"transpose_a": data.draw(st.booleans()), "transpose_b": data.draw(st.booleans())}
    x, y = (
        z.mT if is_transposed and z.ndim > 1 else z
        for z, is_transposed in zip((a, b), transposes.values(), strict=True)
    )
    lazy = data.draw(st.sampled_from(["abc", "ab", "a", "b", "c"]))
    x, y, z = (draw_chunks(x) if name in lazy else x for name, x in zip("abc", (x, y, c), strict=True))
    result = compute_and_check_chunks(gemm(x, y, z, alpha=2, beta=-3, activation="relu", **transposes))
    assert_bitwise_equal(result + 0.0, np.maximum(2 * (a @ b) - 3 * c, 0) + 0.0)  # + 0.0 drops the sign of a zero
    if lazy != "c":
        assert_matmul_close(compute_and_check_chunks(batch_matmul(x, y, **transposes)), a, b)


def test_result_is_lazy():
    def raise_error(chunk):
        raise RuntimeError("computed")

    a = da.ones((6, 4, 4), chunks=2).map_blocks(raise_error, meta=np.empty((0, 0, 0)))
    result = gemm(a, a, a, activation="relu")
    assert (result.shape, result.dtype, result.chunksize) == ((6, 4, 4), np.float64, (2, 2, 2))
    with pytest.raises(RuntimeError, match="computed"):
        compute_and_check_chunks(result)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int8, np.uint64, bool, np.longdouble])
@pytest.mark.parametrize("k_chunk", [3, 40])
def test_dtypes(rng, dtype, k_chunk):
    a, b = make_exact_array(rng, (3, 5, 40), dtype), make_exact_array(rng, (40, 6), dtype)
    result = compute_and_check_chunks(batch_matmul(da.from_array(a, (2, 3, k_chunk)), b))
    np.testing.assert_array_equal(result, a @ b, strict=True)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
def test_half_types_round_once(rng, dtype):
    a, b, c = (abs(make_exact_array(rng, shape, dtype)) for shape in [(7, 2000), (2000, 9), (9,)])
    accumulators, x = a.astype(float) @ b.astype(float), da.from_array(a, (4, 150))
    assert_bitwise_equal(compute_and_check_chunks(batch_matmul(x, b)), accumulators.astype(dtype))
    expected = (0.75 * accumulators - 2048 * c.astype(float)).astype(dtype)
    assert_bitwise_equal(compute_and_check_chunks(gemm(x, b, c, alpha=0.75, beta=-2048)), expected)


def test_half_dtype_rounds_operands_first():
    a = da.full((1, 8), 1 + 2**-11, chunks=2, dtype=np.float32)
    assert compute_and_check_chunks(gemm(a, a, -8, transpose_b=True, dtype=np.float16)) == 0


@pytest.mark.parametrize(
    "options", [{"activation": "gelu", "beta": 0.5}, {"alpha": 2j}, {"beta": 0}, {"dtype": np.float64, "alpha": -1}]
)
@pytest.mark.parametrize("k_chunk", [7, 30])
def test_epilogue_is_applied_once(rng, options, k_chunk):
    a, b, c = (make_random_array(rng, shape) for shape in [(2, 6, 30), (30, 5), (6, 1)])
    c = np.full_like(c, np.nan) if options.get("beta") == 0 else c
    result = compute_and_check_chunks(
        gemm(da.from_array(a, (1, 4, k_chunk)), da.from_array(b, (k_chunk, 3)), c, **options)
    )
    assert result.dtype == gemm(a, b, c, **options).dtype
    assert_matmul_close(result, a, b, c, **options)


def test_python_scalar_c_preserves_dtype():
    a = da.full((2, 6), 7, chunks=2, dtype=np.int8)
    assert_bitwise_equal(
        compute_and_check_chunks(gemm(a, a.T, 3, alpha=2)), np.full((2, 2), 2 * 294 + 3).astype(np.int8)
    )


@pytest.mark.parametrize("b_shape", [(300, 20), (4, 300, 20), (300,)])
def test_packed_b_result_is_bitwise_independent_of_chunks(rng, b_shape):
    a, b = make_random_array(rng, (4, 9, 300)), pack(make_random_array(rng, b_shape))
    c, x = make_random_array(rng, batch_matmul(a, b).shape[1:]), da.from_array(a, (3, 4, 70))
    assert_bitwise_equal(compute_and_check_chunks(batch_matmul(x, b)), batch_matmul(a, b))
    assert_bitwise_equal(compute_and_check_chunks(gemm(x, b, da.from_array(c, 5), alpha=3)), gemm(a, b, c, alpha=3))


def test_different_operations_have_distinct_task_keys():
    a = da.ones((2, 4), chunks=2)
    results = da.compute(*(gemm(a, a.T, alpha=alpha) for alpha in (2, 3)), batch_matmul(a, a.T), scheduler="threads")
    assert [x[0, 0] for x in results] == [8, 12, 4]


def test_errors_are_raised_at_graph_construction():
    a = da.ones((4, 3), chunks=2)
    for error_type, message, call in [
        (ValueError, "K is 3 in a and 4 in b", lambda: batch_matmul(a, a)),
        (ValueError, r"c of shape \(4, 3\)", lambda: gemm(a, a.T, a)),
        (ValueError, "a has chunks of unknown size", lambda: batch_matmul(a[a[:, 0] > 0], a.T)),
        (ValueError, "c has chunks of unknown size", lambda: gemm(a, a.T, a[a > 0])),
        (ValueError, "transpose_b", lambda: batch_matmul(a, pack(np.ones((3, 3))), transpose_b=True)),
        (ValueError, "activation", lambda: gemm(a, a.T, activation="tanh")),
        (TypeError, "cannot cast a", lambda: batch_matmul(a, a.T, dtype=int)),
        (TypeError, "dask.array.store", lambda: batch_matmul(a, a.T, np.empty((4, 4)))),
        (TypeError, "a chunk of b is a masked array", lambda: batch_matmul(a, da.ma.masked_less(a.T, 0))),
    ]:
        with pytest.raises(error_type, match=message):
            call()


def test_single_threaded_cluster_workers_start_no_threads(rng):
    def enable_threads():
        import jitgemm

        jitgemm.set_num_threads(2)
        return os.getpid()

    def has_started_threads():
        from numba.np.ufunc import parallel

        return parallel._is_initialized

    a, b, c = (make_random_array(rng, shape) for shape in [(4, 200, 400), (400, 200), (200,)])
    x, packed = da.from_array(a, (2, 200, 200)), jitgemm.pack(b)
    lazy = gemm(x, b, c, activation="relu"), batch_matmul(x, packed)
    expected = [compute_and_check_chunks(y) for y in lazy]
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        assert len({*client.run(enable_threads).values(), os.getpid()}) == 3
        results = da.compute(*lazy)
        assert not any(client.run(has_started_threads).values())
    assert_matmul_close(results[0], a, b, c, activation="relu")
    for result, expected_result in zip(results, expected, strict=True):
        assert_bitwise_equal(result, expected_result)
