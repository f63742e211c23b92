"""Calls from compiled code, compared with the same call from Python and with Numba's own alternatives."""

import numba
import numpy as np
import pytest

import jitgemm
from jitgemm.bench.libraries.with_numba import multiply_naive
from jitgemm.bench.workloads import make_batched_square, make_square

ITERATION_COUNT = 1000


@numba.njit
def call_from_njit(a, b, out):
    return jitgemm.batch_matmul(a, b, out)


@numba.njit
def run_jitgemm_loop(a, b, out):
    for _ in range(ITERATION_COUNT):
        jitgemm.batch_matmul(a, b, out)


@numba.njit
def run_dot_loop(a, b, out):
    for _ in range(ITERATION_COUNT):
        np.dot(a, b, out)


@numba.njit(fastmath=True)
def run_naive_loop(a, b, out):
    for _ in range(ITERATION_COUNT):
        multiply_naive(a, b, out)


def check_and_measure(measure_call, workload, function, group):
    a, b = workload.make_arguments()
    out = np.full_like(a, np.nan)
    function(a, b, out)
    assert workload.compute_expected(a, b).matches(out)
    measure_call(lambda: function(a, b, out), group, specialize=function is jitgemm.batch_matmul)


@pytest.mark.parametrize("caller", [call_from_njit, jitgemm.batch_matmul], ids=["njit", "python"])
@pytest.mark.parametrize(("batch_size", "size"), [(20_000, 4), (1000, 16), (10, 160)])
def test_batch_on_one_thread(measure_call, set_thread_count, batch_size, size, caller):
    set_thread_count(1)
    workload = make_batched_square(batch_size, size, "float64")
    check_and_measure(measure_call, workload, caller, f"njit: {workload}")


@pytest.mark.parametrize("loop", [run_jitgemm_loop, run_dot_loop, run_naive_loop], ids=lambda loop: loop.__name__)
@pytest.mark.parametrize("size", [3, 4, 6, 8, 16, 32])
def test_single_matmul_in_loop(measure_call, size, loop):
    workload = make_square(size, "float64")
    check_and_measure(measure_call, workload, loop, f"njit: {ITERATION_COUNT} times {workload}")
