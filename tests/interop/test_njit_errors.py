"""Exceptions from `prange` bodies and from a first call reach the Python caller as themselves."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest

import jitgemm
from jitgemm.interop.numba import entry
from tests.support.process import run_in_subprocess


def count_prange_errors():
    from concurrent.futures import ThreadPoolExecutor

    import numba
    import numpy as np
    import pytest

    from tests.support.prange_callers import multiply_with_wrong_k

    a, expected = np.ones((8, 3, 3)), "K is 2 in a and 3 in b"

    def count_errors(wrong_indices):
        error_count = 0
        for start, stop in wrong_indices * 10:
            if start == stop:
                assert (multiply_with_wrong_k(a, start, stop) == 3).all()
                continue
            with pytest.raises(ValueError, match=expected):
                multiply_with_wrong_k(a, start, stop)
            error_count += 1
        return error_count

    cases = [(0, 1), (0, 0), (7, 8), (0, 8), (0, 0)]  # the first thread, none, the last thread, every thread
    counts = [count_errors(cases)]
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(count_errors, cases)
        if numba.threading_layer() != "workqueue":  # which forbids concurrent launches
            counts[0] += count_errors([(0, 0)] * 20)
        counts.append(future.result())
    return counts


@pytest.fixture(scope="module")
def numba_cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("numba")


@pytest.mark.parametrize("layer", ["tbb", "omp", "workqueue"])
def test_prange_error_reaches_only_the_calling_thread(layer, numba_cache_directory):
    counts = run_in_subprocess(
        count_prange_errors,
        NUMBA_THREADING_LAYER=layer,
        NUMBA_NUM_THREADS=2,
        NUMBA_CACHE_DIR=numba_cache_directory,
        LD_LIBRARY_PATH=Path(sys.prefix, "lib"),  # where pip installs TBB
    )
    assert counts == [30, 30]


@numba.njit
def multiply(a, b):
    return jitgemm.batch_matmul(a, b)


def test_prange_error_in_a_helper_stops_the_function_after_the_loop():
    @numba.njit(parallel=True)
    def sum_products(a, b, step_counts):
        total = 0.0
        for _ in range(3):
            if len(a):
                for row in numba.prange(len(a)):
                    for _col in numba.prange(2):
                        total += multiply(a[row], b)[0, 0]
            step_counts[0] += 1
        return total

    a, step_counts = np.ones((4, 2, 2)), np.zeros(1)
    with pytest.raises(ValueError, match="K is 2 in a and 3 in b"):
        sum_products(a, np.ones((3, 2)), step_counts)
    assert step_counts == 0
    assert sum_products(a, a[0], step_counts) == 48
    assert "numba_parallel_for" in sum_products.inspect_llvm(sum_products.signatures[0])


def test_prange_error_in_an_inlined_function():
    @numba.njit(inline="always")
    def multiply_each(a, b):
        for index in numba.prange(len(a)):
            multiply(a[index], b)

    @numba.njit(parallel=True)
    def multiply_twice(a, b, nested_b):
        multiply_each(a[0], b)
        for index in numba.prange(len(a)):
            multiply_each(a[index], nested_b)

    valid, invalid = np.ones((2, 2)), np.ones((3, 2))
    for operands in [(invalid, valid), (valid, invalid)]:
        with pytest.raises(ValueError, match="K is 2 in a and 3 in b"):
            multiply_twice(np.ones((4, 4, 2, 2)), *operands)


def test_prange_without_jitgemm_is_not_rewritten():
    @numba.njit(parallel=True)
    def fill(out):
        def double(value):  # Numba runs the rewrite passes on a closure with an incomplete compiler state
            return 2 * value

        for index in numba.prange(len(out)):
            out[index] = double(index)

    fill(np.empty(4))
    assert "jitgemm" not in str(fill.overloads[fill.signatures[0]].type_annotation)


def test_exception_during_resolution_propagates_and_a_retry_works(monkeypatch):
    @numba.njit(nogil=True)
    def square(a):
        return jitgemm.gemm(a, a)

    @numba.njit(parallel=True)
    def square_each(a):
        for index in numba.prange(len(a)):
            square(a[index])

    a = np.ones((4, 2, 2))
    with monkeypatch.context() as patch, ThreadPoolExecutor(1) as executor:
        for error in (KeyboardInterrupt(), MemoryError(), OSError(28, "No space left")):

            def fail(*args, error=error):
                raise error

            patch.setattr(entry, "get_table_address", fail)
            for call in (lambda: square(a[0]), lambda: square_each(a), lambda: executor.submit(square, a[0]).result()):
                with pytest.raises(type(error)) as caught:
                    call()
                assert caught.value is error
                assert caught.traceback[-1].name == "fail"
    assert (square(a[0]) == 2).all()
    square_each(a)
