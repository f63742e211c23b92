"""Dask arrays, compared with `dask.array.matmul`, and memory-mapped files at two sizes."""

import tracemalloc

import numpy as np
import pytest

import jitgemm
from jitgemm.bench.workloads import make_batched_square

da = pytest.importorskip("dask.array")


@pytest.mark.parametrize("multiply", [jitgemm.batch_matmul, da.matmul], ids=["jitgemm", "dask"])
@pytest.mark.parametrize(("batch_size", "size"), [(800_000, 4), (50_000, 16)])
def test_batch(measure_call, batch_size, size, multiply):
    workload = make_batched_square(batch_size, size)
    a, b = workload.make_arguments()
    lazy = multiply(*(da.from_array(x, chunks=(batch_size // 8, size, size)) for x in (a, b)))
    assert workload.compute_expected(a, b).matches(lazy.compute())
    measure_call(lazy.persist, f"dask: {workload}", specialize=multiply is jitgemm.batch_matmul)


@pytest.mark.parametrize("chunk_count", [8, 80], ids="{}-chunks".format)
@pytest.mark.parametrize("chunk_size", [5000, 20_000], ids="{}-matrices".format)
def test_memory_mapped(measure_call, report_value, tmp_path, chunk_size, chunk_count):
    workload = make_batched_square(chunk_size, 8)
    a, b = workload.make_arguments()
    files = [
        np.memmap(tmp_path / name, a.dtype, "w+", shape=(chunk_count * chunk_size, 8, 8)) for name in ("a", "b", "out")
    ]
    for file, values in zip(files[:2], (a, b), strict=True):
        file.reshape(chunk_count, *values.shape)[...] = values
    lazy = jitgemm.batch_matmul(*(da.from_array(x, chunks=a.shape, name=False) for x in files[:2]))

    def store_result():
        da.store(lazy, files[2], lock=False)

    store_result()
    expected = workload.compute_expected(a, b)
    assert all(expected.matches(chunk) for chunk in np.split(files[2], chunk_count))
    measure_call(store_result, f"dask: memory-mapped chunks of {workload}", specialize=True)
    tracemalloc.start()
    store_result()
    report_value(f"peak with chunks of {a.nbytes / 1e6:.1f} MB", tracemalloc.get_traced_memory()[1] / 1e6, "MB")
    tracemalloc.stop()
    for file in files:
        (tmp_path / file.filename).unlink()  # pytest would keep them for three runs
