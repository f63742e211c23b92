"""Observes the worker pool, and simulates platforms that lack some of Numba's threading layers."""

import multiprocessing
import sys
import time
import warnings
from importlib import metadata

from jitgemm.runtime.worker_pool import POOL

_TIMEOUT_SECONDS = 120  # reached only on failure


def wait_until(predicate):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def assert_runs_in_parallel(call):
    """Assert that `call` launches a team of several threads, and that a worker observes such a launch."""
    previous_launch = POOL.launch_state >> 16

    def call_and_check_worker():
        call()
        assert POOL.launch_state >> 16 > previous_launch
        return POOL.launchers[0].last_launch > previous_launch

    wait_until(call_and_check_worker)


def hide_other_layers(layer):
    """Make `layer`, "omp" or "workqueue", the platform's default. Call it before any parallel code runs."""
    list_files = metadata.files

    def list_files_without_tbb(name):
        return list_files("a-package-that-is-not-installed" if name == "tbb" else name)

    metadata.files = list_files_without_tbb
    for module in ["tbbpool"] + ["omppool"] * (layer != "omp"):
        sys.modules[f"numba.np.ufunc.{module}"] = None


def run_in_forked_child(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking with threads
        child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
        child.start()
    child.join(_TIMEOUT_SECONDS)
    assert child.exitcode == 0
