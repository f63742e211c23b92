"""Memory and compile time stay bounded, and sizes and offsets are 64-bit."""

import gc
import mmap
import sys
import weakref

import numpy as np
import pytest

from jitgemm import batch_matmul, gemm, pack, plan
from jitgemm.dispatch.specialization import specializer
from tests.support.dispatcher import (
    assert_no_compilation,
    count_loaded_kernels,
    plan_descriptor,
    specialize_immediately,
)
from tests.support.memory import measure_peak_bytes
from tests.support.operands import LAYOUTS, make_byte_swapped_copy, make_poisoned_array, make_random_array
from tests.support.reference import assert_matmul_close

MIB = 2**20


def test_new_shapes_do_not_compile(rng):
    plan((2, 2), (2, 2))
    values, layouts = make_random_array(rng, (2, 20, 70, 70)), list(LAYOUTS.values())
    shapes = {tuple(shape) for shape in rng.integers(1, [20, 70, 70, 70], (1000, 4)).tolist()}
    with assert_no_compilation():
        for batch, m, k, n in shapes:
            a, b = rng.choice(layouts)(values[0, :batch, :m, :k]), rng.choice(layouts)(values[1, :batch, :k, :n])
            assert_matmul_close(batch_matmul(a, b), a, b)


@pytest.mark.parametrize(("limit_name", "prepare"), [("MAX_AUTOMATIC_KERNELS", batch_matmul), ("MAX_KERNELS", plan)])
def test_specialized_kernel_count_is_bounded(rng, monkeypatch, limit_name, prepare):
    plan((2, 2), (2, 2))
    monkeypatch.setattr(specializer, "_kernels", {})
    monkeypatch.setattr(specializer, limit_name, 2)
    initial_kernel_count = count_loaded_kernels()
    for k in range(41, 46):
        a, b = make_random_array(rng, (23, 5, k)), make_random_array(rng, (23, k, 13 + (prepare is plan)))
        with specialize_immediately():
            prepare(a, b)
            for _ in range(5):
                assert_matmul_close(batch_matmul(a, b), a, b)
    assert count_loaded_kernels() == initial_kernel_count + 2


@pytest.mark.parametrize("is_planned", [False, True])
def test_dispatch_cache_memory_is_bounded(is_planned):
    a, b = np.ones((1500, 3), np.float32), np.ones((3, 2), np.float32)
    multiply, row_counts = plan(a, b) if is_planned else batch_matmul, iter(range(1, len(a)))

    def count_blocks_after_calls(call_count):
        for _ in range(call_count):
            multiply(a[: next(row_counts)], b)
        gc.collect()
        return sys.getallocatedblocks()

    baseline_block_count = count_blocks_after_calls(200)
    assert count_blocks_after_calls(1000) - baseline_block_count < 1000


def test_calls_keep_no_reference_to_their_operands(rng):
    a, out = make_random_array(rng, (2, 8, 8)).copy(), make_poisoned_array((2, 8, 8))
    packed = pack(a)
    reference_counts = [sys.getrefcount(x) for x in (a, packed, out)]
    results = [weakref.ref(gemm(a, packed, a)) for _ in range(3)]
    for _ in range(3):
        gemm(a, packed, a, out=out)
        batch_matmul(a, a, out=a)
    assert [sys.getrefcount(x) for x in (a, packed, out)] == reference_counts
    assert all(result() is None for result in results)


ALLOCATION_FREE_CASES = {
    "default": lambda a, b, out: (batch_matmul, a, b, {}),
    "transposed": lambda a, b, out: (batch_matmul, a, b, {"transpose_a": True, "transpose_b": True}),
    "broadcast": lambda a, b, out: (batch_matmul, a, np.broadcast_to(b[0, 0], b.shape), {}),
    "swapped": lambda a, b, out: (batch_matmul, make_byte_swapped_copy(a), b, {}),
    "mixed": lambda a, b, out: (batch_matmul, a, b.astype(np.float16), {}),
    "dtype": lambda a, b, out: (batch_matmul, a.astype(float), b, {"dtype": np.float32}),
    "accumulating": lambda a, b, out: (gemm, a, b, {"c": out}),
    "planned": lambda a, b, out: (plan(a, b), a, b, {}),
}


@pytest.mark.parametrize("case_name", ALLOCATION_FREE_CASES)
def test_with_out_no_array_is_allocated(rng, case_name, monkeypatch):
    monkeypatch.setattr(specializer, "specialize_pending_plan", lambda: None)  # compiling allocates
    a, b, out = make_random_array(rng, (3, 4, 150, 150))
    function, a, b, options = ALLOCATION_FREE_CASES[case_name](a, b, out)
    assert measure_peak_bytes(lambda: function(a, b, out=out, **options)) < a[0].nbytes // 8


@pytest.mark.parametrize("dtype", ["float32", "float16", "complex128", "int8"])
def test_scratch_does_not_grow_with_the_operands(dtype, tmp_path):
    """The operands are backed by a sparse file. The calls are planned, not run."""
    memory = map_sparse_file(tmp_path, 2**36)
    dimensions = [(1, 2**15, 2**15, 2**15), (1, 1, 2**30, 1), (1, 8, 2**27, 8), (1, 2**28, 3, 2), (1, 2, 3, 2**28)]
    dimensions += [(2**26, 3, 3, 3), (2**10, 2**10, 2**10, 2**10), (1, 2**15, 2, 2**15), (1, 3, 2**15, 2**15)]
    for batch, m, k, n in dimensions:
        for order in "CF":
            a, b, out = (np.ndarray((batch, *x), dtype, memory, order=order) for x in ((m, k), (k, n), (m, n)))
            descriptor = plan_descriptor(gemm, a, b, out, alpha=2, out=out)
            assert descriptor.scratch.size <= 4 * MIB
            assert (
                descriptor.tasks.split_k_count == 1
                or descriptor.tasks.task_count * descriptor.scratch.partial_sums_bytes <= 16 * MIB
            )


def map_sparse_file(directory, size_bytes):
    """Return a mapping of `size_bytes` zeros that use neither memory nor disk until they are written."""
    with open(directory / "sparse", "w+b") as file:
        file.truncate(size_bytes)
        return mmap.mmap(file.fileno(), size_bytes)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("sign", [1, -1])
def test_strides_beyond_32_bits(rng, tmp_path, axis, sign):
    memory, strides = map_sparse_file(tmp_path, 2**36), [1024, 64, 4]
    strides[axis] = 2**32 + 4096
    a, b, out = (
        np.ndarray((9, 9, 9), np.float32, memory, 2**16 * i, strides)[::sign, ::sign, ::sign] for i in range(3)
    )
    a[...], b[...] = make_random_array(rng, (2, 9, 9, 9))
    assert_matmul_close(batch_matmul(a, b, out), a, b)
    assert_matmul_close(gemm(a, b, b, out=out), a, b, b)


def test_k_beyond_31_bits():
    k = 2**31 + 5
    x = np.frombuffer(mmap.mmap(-1, k, mmap.MAP_PRIVATE), np.int8)
    x[[0, 2**31 - 1, 2**31, -1]] = 1
    assert batch_matmul(x, x) == 4
