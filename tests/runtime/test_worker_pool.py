"""The workers never break the user's own parallel code, a fork or the interpreter's exit."""

import os
import platform
import sys

import numpy as np
import pytest

import jitgemm
from tests.support.process import run_in_subprocess

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, signals, glibc or /proc")
LARGE_POOL = {"NUMBA_NUM_THREADS": 4}


@linux_only
def test_users_prange_works_in_forked_child_where_omp_is_the_default(numba_cache_directory):
    def multiply_then_fork():
        import numba
        import numpy as np

        import jitgemm
        from tests.support.cached_callers import sum_in_prange
        from tests.support.threads import assert_runs_in_parallel, hide_other_layers, run_in_forked_child

        def run_child():
            assert sum_in_prange(1000) == 499_500
            assert numba.threading_layer() == "omp"
            assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))

        hide_other_layers("omp")
        jitgemm.set_num_threads(4)
        a = np.ones((400, 400), np.float32)
        assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))
        run_in_forked_child(run_child)
        return jitgemm.batch_matmul(a, a).min().item()

    pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    assert run_in_subprocess(multiply_then_fork, NUMBA_CACHE_DIR=numba_cache_directory, **LARGE_POOL) == 400


@linux_only
@pytest.mark.parametrize("layer_environment", ["tbb"], indirect=True)  # the layer that jitgemm itself starts
@pytest.mark.parametrize("is_call_from_thread", [False, True])
def test_users_prange_works_in_forked_child_on_tbb(numba_cache_directory, layer_environment, is_call_from_thread):
    def multiply_then_fork(is_call_from_thread):
        from concurrent.futures import ThreadPoolExecutor

        import numpy as np

        import jitgemm
        from tests.support.cached_callers import sum_in_prange
        from tests.support.threads import assert_runs_in_parallel, run_in_forked_child

        def multiply():
            assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))

        def run_child():
            assert sum_in_prange(1000) == 499_500
            multiply()

        jitgemm.set_num_threads(4)
        a = np.ones((400, 400), np.float32)
        with ThreadPoolExecutor(1) as executor:
            for _ in range(2):
                executor.submit(multiply).result() if is_call_from_thread else multiply()
                run_in_forked_child(run_child)
        return sum_in_prange(10)

    environment = layer_environment | {"NUMBA_CACHE_DIR": numba_cache_directory}
    assert run_in_subprocess(multiply_then_fork, is_call_from_thread, **environment) == 45


@linux_only
@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_users_prange_chooses_the_layer_first_and_runs_concurrently(numba_cache_directory, layer):
    def run_concurrently(layer):
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import numba
        import numpy as np

        import jitgemm
        from jitgemm.runtime.threads import get_executor
        from tests.support.cached_callers import sum_in_prange
        from tests.support.threads import assert_runs_in_parallel, hide_other_layers, run_in_forked_child

        def run_prange_until_done():
            while not is_done.is_set():
                assert sum_in_prange(1000) == 499_500

        def check_product():
            assert (jitgemm.batch_matmul(a, a) == 200).all()

        hide_other_layers(layer)
        sum_in_prange(10)
        jitgemm.set_num_threads(4)
        a, is_done = np.ones((200, 200), np.float32), threading.Event()
        check_product()
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(run_prange_until_done)
            try:
                for _ in range(20):
                    assert_runs_in_parallel(check_product)
            finally:
                is_done.set()
            future.result()
        run_in_forked_child(lambda: assert_runs_in_parallel(check_product))
        return numba.threading_layer(), numba.get_num_threads(), get_executor()

    if layer == "omp":
        pytest.importorskip("numba.np.ufunc.omppool", exc_type=ImportError)
    result = run_in_subprocess(run_concurrently, layer, NUMBA_CACHE_DIR=numba_cache_directory, **LARGE_POOL)
    assert result == [layer, 4, "threads"]


def test_sixteen_threads_give_the_bits_of_one(layer_environment):
    def compare_thread_counts():
        import numpy as np

        import jitgemm
        from jitgemm.runtime.threads import get_executor, start_numba_pool
        from tests.support.cases import make_gemm_cases
        from tests.support.operands import make_random_array
        from tests.support.reference import assert_bitwise_equal

        start_numba_pool()
        rng = np.random.default_rng(0)
        x, cases = make_random_array(rng, (4, 300, 100)), make_gemm_cases("float32").values()
        operands = [case._replace(batch_size=9 * case.batch_size).make_operands(rng, "float32") for case in cases]

        def compute_all(thread_count):
            jitgemm.set_num_threads(thread_count)
            products = [jitgemm.batch_matmul(a, b) for a, b in [*operands, (x, x.mT)]]
            grouped = jitgemm.grouped_matmul(x[0], x.mT, [100, 0, 199, 1])
            return [*products, grouped, jitgemm.attention(x, x, x, is_causal=True)]

        expected_results = compute_all(1)
        for thread_count in (16, 3, 16, 7):
            for result, expected in zip(compute_all(thread_count), expected_results, strict=True):
                assert_bitwise_equal(result, expected)
        return get_executor()

    layer = layer_environment["NUMBA_THREADING_LAYER"]
    executor = run_in_subprocess(compare_thread_counts, **layer_environment | {"NUMBA_NUM_THREADS": 16})
    assert executor == ("tbb" if layer == "tbb" else "threads")


@linux_only
@pytest.mark.parametrize("layer_environment", ["tbb", "omp", "workqueue"], indirect=True)
def test_fork_and_exit_while_daemon_threads_multiply(layer_environment):
    def fork_and_exit():
        import threading

        import numpy as np

        import jitgemm
        from jitgemm.runtime.threads import start_numba_pool
        from tests.support.threads import assert_runs_in_parallel, run_in_forked_child

        def check_product():
            assert (jitgemm.batch_matmul(a, a) == 200).all()

        def multiply_forever():
            while True:
                check_product()

        start_numba_pool()
        jitgemm.set_num_threads(4)
        a = np.ones((200, 200), np.float32)
        check_product()
        for _ in range(3):
            threading.Thread(target=multiply_forever, daemon=True).start()
        for _ in range(5):
            run_in_forked_child(lambda: assert_runs_in_parallel(check_product))
        return threading.active_count()

    assert run_in_subprocess(fork_and_exit, JITGEMM_SPECIALIZE=0, **layer_environment) == 4


def test_idle_process_uses_no_cpu(layer_environment):
    def multiply_then_idle():
        import time

        import numpy as np

        import jitgemm
        from jitgemm.runtime.threads import start_numba_pool
        from tests.support.threads import assert_runs_in_parallel, wait_until

        def measure_idle_cpu_seconds():
            start_seconds = time.process_time()
            time.sleep(0.1)
            return time.process_time() - start_seconds

        start_numba_pool()
        jitgemm.set_num_threads(4)
        a = np.ones((400, 400), np.float32)
        for _ in range(2):  # the second call must wake the blocked workers
            assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))
            wait_until(lambda: measure_idle_cpu_seconds() < 0.001)
        return measure_idle_cpu_seconds()

    assert run_in_subprocess(multiply_then_idle, **layer_environment) < 0.005


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR in glibc's fenv_t")
def test_workers_follow_the_callers_flush_to_zero_mode(layer_environment):
    def list_distinct_results():
        import ctypes

        import numpy as np

        import jitgemm
        from jitgemm.runtime.threads import start_numba_pool

        libm, environment = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        a, results = np.full((64, 64, 64), 1e-21, np.float32), []
        start_numba_pool()
        libm.fegetenv(environment)
        for _ in range(4):  # the workers start in one mode, and must follow each change
            environment[7] ^= 0x8040
            libm.fesetenv(environment)
            bit_patterns = set()
            for thread_count in (1, 2, 4, 4, 4):
                jitgemm.set_num_threads(thread_count)
                bit_patterns |= set(np.unique(jitgemm.batch_matmul(a, a).view(np.uint32)).tolist())
            results.append([pattern > 0 for pattern in bit_patterns])
        return results

    assert run_in_subprocess(list_distinct_results, **layer_environment) == [[False], [True]] * 2


def test_torch_flush_denormal_applies_to_every_thread():
    torch, a = pytest.importorskip("torch"), np.full((64, 64, 64), 1e-21, np.float32)
    jitgemm.set_num_threads(2)
    assert jitgemm.batch_matmul(a, a).view(np.uint32).all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        assert not any(jitgemm.batch_matmul(a, a).view(np.uint32).any() for _ in range(20))
    finally:
        torch.set_flush_denormal(False)


@linux_only
def test_workers_take_no_asynchronous_signal(layer_environment):
    def wait_for_signal():
        import os
        import signal
        import time

        import numpy as np

        import jitgemm
        from tests.support.threads import assert_runs_in_parallel

        jitgemm.set_num_threads(4)
        a = np.ones((400, 400), np.float32)
        assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))
        assert signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1}) == set()
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.05)  # for any thread that would take it
        return signal.sigwait({signal.SIGUSR1}) == signal.SIGUSR1

    assert run_in_subprocess(wait_for_signal, OPENBLAS_NUM_THREADS=1, **layer_environment)


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="has the system call number of x86-64")
def test_seccomp_filter_that_kills_on_sched_setaffinity():
    def multiply_under_filter():
        import ctypes
        import os
        import struct

        import numpy as np

        import jitgemm
        from tests.support.threads import assert_runs_in_parallel

        jitgemm.set_num_threads(2)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that a worker finds itself on the caller's CPU
        # Load the call's number; kill the process if it is 203; allow the call.
        instructions = [(0x20, 0, 0, 0), (0x15, 0, 1, 203), (0x06, 0, 0, 0x80000000), (0x06, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in instructions))
        prctl = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 4)(("prctl", ctypes.CDLL(None)))
        assert prctl(38, 1, 0, 0, 0) == 0  # PR_SET_NO_NEW_PRIVS
        assert prctl(22, 2, struct.pack("HP", len(instructions), ctypes.addressof(code)), 0, 0) == 0  # PR_SET_SECCOMP
        a = np.ones((400, 400), np.float32)
        assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))
        return jitgemm.batch_matmul(a, a).min().item()

    environment = {"NUMBA_NUM_THREADS": 300, "NUMBA_THREADING_LAYER": "workqueue"}
    assert run_in_subprocess(multiply_under_filter, **environment) == 400


@linux_only
def test_no_worker_starts_on_the_only_cpu_of_a_pinned_caller():
    def count_new_threads():
        import os

        import numpy as np

        import jitgemm

        a, cpus, counts = np.ones((400, 400), np.float32), os.sched_getaffinity(0), []
        jitgemm.plan(a, a)
        for allowed_cpus in ([min(cpus)], cpus):  # as `import torch` pins the main thread under OMP_PROC_BIND
            os.sched_setaffinity(0, allowed_cpus)
            thread_count = len(os.listdir("/proc/self/task"))
            assert (jitgemm.batch_matmul(a, a) == 400).all()
            counts.append(len(os.listdir("/proc/self/task")) - thread_count)
        return counts

    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    assert run_in_subprocess(count_new_threads, NUMBA_NUM_THREADS=2) == [0, 1]


@linux_only
def test_fork_while_other_threads_are_in_public_functions():
    def fork_repeatedly():
        import pickle
        import sys
        import threading

        import numpy as np

        import jitgemm
        from tests.support.threads import run_in_forked_child

        def call_functions():
            with jitgemm.patch_numpy():
                pickle.loads(pickle.dumps(jitgemm.pack(a)))  # imports ml_dtypes
            jitgemm.pack(a, bits=4)
            assert jitgemm.einsum("ij,jk,ki", a, a, a) == 27  # imports opt_einsum

        def call_forever():
            while True:
                call_functions()

        a = np.ones((3, 3), np.float32)
        sys.setswitchinterval(1e-5)
        threading.Thread(target=call_forever, daemon=True).start()
        for _ in range(40):
            run_in_forked_child(call_functions)
        return threading.active_count()

    assert run_in_subprocess(fork_repeatedly) == 2
