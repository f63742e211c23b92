"""The thread limit, calls from many threads and forked children, and process state that a call must not modify."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import jitgemm
from jitgemm.runtime.quotas import get_cpu_quotas
from tests.support.operands import make_random_array
from tests.support.process import run_in_subprocess
from tests.support.reference import assert_bitwise_equal, assert_matmul_close

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, affinity and /proc")


def test_thread_limit_is_process_wide():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(jitgemm.set_num_threads, np.int64(3)).result()
        assert jitgemm.get_num_threads() == 3
        jitgemm.set_num_threads(1)
        assert executor.submit(jitgemm.get_num_threads).result() == 1


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (2.0, TypeError), (None, TypeError)])
def test_invalid_thread_limit_is_rejected(n, error):
    original_limit = jitgemm.get_num_threads()
    with pytest.raises(error, match="the number of threads must be"):
        jitgemm.set_num_threads(n)
    assert jitgemm.get_num_threads() == original_limit


def test_thread_limit_above_cpu_count(rng):
    a = make_random_array(rng, (300, 300))
    jitgemm.set_num_threads(10**30)
    assert_matmul_close(jitgemm.batch_matmul(a, a), a, a)


@linux_only
@pytest.mark.parametrize(
    ("environment", "affinity", "limit"),
    [
        ({"NUMBA_NUM_THREADS": 1}, 2, 1),
        ({"OMP_NUM_THREADS": "1,4"}, 2, 1),
        ({"NUMBA_NUM_THREADS": 8, "OMP_NUM_THREADS": 8}, 1, 1),
        ({"OMP_NUM_THREADS": "many"}, 2, 2),
    ],
)
def test_default_limit_follows_affinity_and_environment(environment, affinity, limit):
    def get_default_limit(cpus):
        import os

        os.sched_setaffinity(0, cpus)
        import jitgemm

        return jitgemm.get_num_threads()

    cpus = sorted(os.sched_getaffinity(0))[:affinity]
    assert run_in_subprocess(get_default_limit, cpus, **environment) == min(limit, len(cpus), *get_cpu_quotas())


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, []),
        ({"cpu.max": "max 100000\n"}, []),
        ({"cpu.max": "150000 100000\n"}, [2]),
        ({"pod/cpu.max": "300000 100000\n", "pod/app/cpu.max": "800000 100000\n", "other/cpu.max": "1 1\n"}, [3, 8]),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, [1]),
        ({"cpu/pod/cpu.cfs_quota_us": "-1\n", "cpu/pod/cpu.cfs_period_us": "100000\n"}, []),
    ],
)
def test_container_quotas(tmp_path, files, expected):
    for name, text in {**files, "membership": "4:cpu,cpuacct:/pod\n0::/pod/app\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(get_cpu_quotas(tmp_path, tmp_path / "membership")) == expected


def test_cpu_quota_lowers_default_limit(monkeypatch):
    monkeypatch.setattr("jitgemm.runtime.threads.get_cpu_quotas", lambda: [64, 1])
    assert jitgemm.runtime.threads._get_default_thread_count() == 1


def test_threadpoolctl_lists_and_limits_jitgemm():
    jitgemm.set_num_threads(3)
    [info] = [pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "jitgemm"]
    assert (info["user_api"], info["num_threads"], info["version"]) == ("blas", 3, jitgemm.__version__)
    for user_api, expected in [(None, 1), ("blas", 1), ("openmp", 3)]:
        with threadpoolctl.threadpool_limits(1, user_api):
            assert jitgemm.get_num_threads() == expected
        assert jitgemm.get_num_threads() == 3


@linux_only
def test_import_has_no_side_effects_and_limit_of_one_starts_no_threads():
    def import_and_call():
        import os
        import sys

        import numba.core.event
        import numpy as np
        import threadpoolctl

        def count_threads():
            return len(os.listdir("/proc/self/task"))

        threadpoolctl.threadpool_info()  # scans for thread pools before jitgemm registers its own
        thread_count, environment = count_threads(), dict(os.environ)
        with numba.core.event.install_recorder("numba:compiler_lock") as compilations:
            import jitgemm

            jitgemm.describe((2, 3), (3, 4))
        assert not compilations.buffer
        assert count_threads() == thread_count

        a = np.ones((400, 400), np.float32)
        jitgemm.set_num_threads(2)
        with threadpoolctl.threadpool_limits(1):
            thread_count = count_threads()
            jitgemm.batch_matmul(a, a)
            assert count_threads() == thread_count
        jitgemm.batch_matmul(a, a)
        assert count_threads() == thread_count + 1
        assert os.environ == environment
        return sorted({"onnx", "dask", "torch", "jax", "rich"} & set(sys.modules))

    assert run_in_subprocess(import_and_call, NUMBA_NUM_THREADS=2) == []


def test_kernels_release_the_gil():
    a, out = np.ones((2, 300, 300), np.float32)
    multiply, has_run, remaining_calls = jitgemm.plan(a, a), threading.Event(), iter(range(20_000))
    multiply(a, a, out=out)

    def multiply_until_main_thread_runs():
        while not has_run.is_set() and next(remaining_calls, None) is not None:
            multiply(a, a, out=out)

    interval, worker = sys.getswitchinterval(), threading.Thread(target=multiply_until_main_thread_runs)
    sys.setswitchinterval(1000)  # this thread now resumes only if a call releases the GIL
    try:
        worker.start()
        has_run.set()
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert next(remaining_calls, None) is not None


def test_threads_share_plans_and_packed_operands_while_limit_changes(rng):
    a, b = make_random_array(rng, (200, 160)), make_random_array(rng, (160, 120))
    packed = jitgemm.pack(b)
    shared_plan, expected = jitgemm.plan(a, packed), jitgemm.batch_matmul(a, packed)

    def check_rows(row_count):
        jitgemm.set_num_threads(1 + row_count % 3)
        assert_bitwise_equal(shared_plan(a[:row_count], packed), expected[:row_count])
        assert_matmul_close(jitgemm.gemm(a[:row_count], b, b[0]), a[:row_count], b, b[0])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_rows, range(200)))


def run_concurrent_calls_and_forks(is_first_call_from_thread):
    import multiprocessing
    import warnings
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    import jitgemm
    from jitgemm.runtime.threads import get_executor
    from tests.support import cached_callers
    from tests.support.threads import assert_runs_in_parallel

    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads
    jitgemm.set_num_threads(4)
    a, b = (np.random.default_rng(0).integers(-5, 6, shape) for shape in [(3, 150, 150), (150, 150)])
    a, b, expected = (x.astype(np.float32) for x in (a, b, a @ b))

    def check_calls(call_count=1):
        for _ in range(call_count):
            assert (jitgemm.batch_matmul(a, b) == expected).all()
            assert (cached_callers.multiply(a, b) == expected).all()

    def check_in_child():
        assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, b))
        assert_runs_in_parallel(lambda: cached_callers.multiply(a, b))
        assert (jitgemm.plan(a, b)(a, b) == expected).all()
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(check_calls, [2, 2]))

    def fork_and_check():
        child = multiprocessing.Process(target=check_in_child)
        child.start()
        child.join()
        assert child.exitcode == 0

    if not is_first_call_from_thread:
        check_calls()
        multiprocessing.set_start_method("fork")  # raises if a call has fixed the method, as the user's `prange` will
        assert (cached_callers.multiply_in_prange(a, b) == expected).all()
        assert cached_callers.multiply_in_prange.stats.cache_hits
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check_calls, [30] * 6))
        if is_first_call_from_thread:
            multiprocessing.set_start_method("fork")
        fork_and_check()
        pending = pool.map(check_calls, [100] * 3)
        fork_and_check()
        list(pending)
    check_calls()
    assert_runs_in_parallel(lambda: cached_callers.multiply(a, b))
    assert cached_callers.multiply.stats.cache_hits
    return get_executor()


@linux_only
@pytest.mark.parametrize(
    ("layer_environment", "is_first_call_from_thread"),
    [("tbb", False), ("tbb", True), ("omp", False), ("workqueue", False), ("workqueue", True)],
    indirect=["layer_environment"],
)
def test_threads_forks_and_cached_callers_on_each_layer(
    layer_environment, numba_cache_directory, is_first_call_from_thread
):
    executor = run_in_subprocess(
        run_concurrent_calls_and_forks,
        is_first_call_from_thread,
        NUMBA_CACHE_DIR=numba_cache_directory,
        **layer_environment,
    )
    # jitgemm's call comes first, and it may start only TBB, and only from the main thread.
    starts_tbb = layer_environment["NUMBA_THREADING_LAYER"] == "tbb" and not is_first_call_from_thread
    assert executor == ("tbb" if starts_tbb else "threads")


@linux_only
@pytest.mark.parametrize("layer_environment", ["omp"], indirect=True)
def test_first_import_in_forked_child(layer_environment):
    def import_after_fork():
        import multiprocessing
        import warnings

        import numba
        import numpy as np

        def run_child():
            import jitgemm
            from tests.support.threads import assert_runs_in_parallel

            jitgemm.set_num_threads(2)
            a = np.ones((400, 400), np.float32)
            assert (jitgemm.batch_matmul(a, a) == 400).all()
            assert_runs_in_parallel(lambda: jitgemm.batch_matmul(a, a))

        warnings.simplefilter("ignore", DeprecationWarning)
        numba.njit(parallel=True)(lambda x: x + 1)(np.ones(10))
        process = multiprocessing.get_context("fork").Process(target=run_child)
        process.start()
        process.join()
        return process.exitcode

    assert run_in_subprocess(import_after_fork, **layer_environment) == 0


@pytest.mark.parametrize("layer_environment", ["omp"], indirect=True)  # the layer that PyTorch uses too
def test_torch_thread_count_is_unchanged(layer_environment):
    def get_torch_thread_count_after_call():
        import numpy as np
        import torch

        import jitgemm

        torch.set_num_threads(3)
        jitgemm.set_num_threads(2)
        a = np.ones((400, 400), np.float32)
        jitgemm.batch_matmul(a, a)
        return torch.get_num_threads()

    pytest.importorskip("torch")
    assert run_in_subprocess(get_torch_thread_count_after_call, **layer_environment) == 3


@linux_only
def test_allocator_is_unaffected_by_later_symbols():
    def multiply_after_another_runtime():
        import numpy as np
        from llvmlite import binding

        import jitgemm

        a = np.ones((400, 400), np.float32)
        jitgemm.batch_matmul(a, a.T.copy().T)
        binding.add_symbol("free", 1)  # as another C runtime's `free` would be found first
        binding.add_symbol("malloc", 1)
        return jitgemm.multi_dot([a, a, a], out=a).min().item()

    assert run_in_subprocess(multiply_after_another_runtime) == 160_000
