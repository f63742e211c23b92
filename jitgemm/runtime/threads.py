"""The thread limit, and the choice of the executor that provides the workers' threads."""

from __future__ import annotations

import atexit
import ctypes
import operator
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from typing import SupportsIndex

from jitgemm.jit.compiler import KernelSpec, WordFunction, load_function
from jitgemm.jit.globals import publish_field
from jitgemm.jit.lock import COMPILER_LOCK, import_lazily
from jitgemm.jit.numba_runtime import get_numba_setting, get_started_layer, import_numba, load_tbb
from jitgemm.runtime.os_threads import ASYNCHRONOUS_SIGNALS
from jitgemm.runtime.quotas import get_cpu_quotas
from jitgemm.runtime.state import MAX_THREADS, STATE
from jitgemm.runtime.worker_pool import POOL, build_prange_region, launch_team, stop_launchers

_requested_thread_count = 1
# A `multiprocessing` worker may import jitgemm after the fork, into a copy of its parent's pool.
_has_inherited_numba_pool = bool(get_started_layer() and import_lazily("multiprocessing").parent_process())
_CPU_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
POOL_SIZE = int(get_numba_setting("NUMBA_NUM_THREADS") or _CPU_COUNT)  # the most threads that a call can use


def set_num_threads(n: int) -> None:
    """Use at most `n` threads in every later call, from any thread of this process."""
    global _requested_thread_count
    if not isinstance(n, SupportsIndex):
        raise TypeError(f"the number of threads must be an integer, not {n!r}")
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    _requested_thread_count = min(operator.index(n), MAX_THREADS)
    STATE.thread_limit = min(_requested_thread_count, POOL_SIZE)


def get_num_threads() -> int:
    """Return the maximum number of threads that a call uses."""
    return _requested_thread_count


def _get_default_thread_count() -> int:
    limits = [POOL_SIZE, _CPU_COUNT, *get_cpu_quotas()]
    with suppress(ValueError):
        limits.append(int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0]))
    return min(limit for limit in limits if limit > 0)


@cache
def get_executor() -> str:
    """Return "tbb" if Numba's `prange` runs the workers, or "threads" if each has its own thread.

    Numba's OpenMP pool aborts in a forked child, and workqueue when two launches overlap. One worker needs no `prange`.
    """
    if POOL_SIZE <= 2 or _has_inherited_numba_pool:
        return "threads"
    config = import_numba().config
    prefers_tbb = config.THREADING_LAYER not in ("omp", "workqueue") and config.THREADING_LAYER_PRIORITY[0] == "tbb"
    has_tbb = not get_started_layer() and (config.THREADING_LAYER == "tbb" or prefers_tbb) and load_tbb()
    # Numba resets TBB for a fork only on the thread that started it.
    if has_tbb and threading.current_thread() is threading.main_thread():
        start_numba_pool()
    return "tbb" if get_started_layer() == "tbb" else "threads"


def start_numba_pool() -> None:
    """Start it on TBB if that is installed and no other layer was chosen."""
    multiprocessing = import_lazily("multiprocessing")
    start_method = multiprocessing.get_start_method(allow_none=True)
    load_tbb()
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):  # the pool's threads inherit the mask
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ASYNCHRONOUS_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        import_numba().get_num_threads()
    multiprocessing.set_start_method(start_method, force=True)  # Numba has fixed it by asking for it


def load_worker_pool() -> None:
    """Make `parallel_for` usable with several threads. The threads start with the first launch that needs them."""
    with COMPILER_LOCK:
        if STATE.launch_function:
            return
        if get_executor() != "threads":
            POOL.prange_function = load_function(KernelSpec(build_prange_region, uses_prange=True))
        if hasattr(os, "fork"):
            stop = WordFunction(load_function(KernelSpec(stop_launchers)))
            os.register_at_fork(before=lambda: stop(0))  # TBB cannot shut down for a fork while a launcher has used it
            atexit.register(stop, 0)
        publish_field(STATE, "launch_function", load_function(KernelSpec(launch_team)))


def _reset_pool_in_child() -> None:
    """Another thread may have launched a team during the fork. No thread but this one exists in the child."""
    global _has_inherited_numba_pool
    _has_inherited_numba_pool = get_started_layer() is not None
    get_executor.cache_clear()
    ctypes.memset(ctypes.addressof(POOL), 0, ctypes.sizeof(POOL))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_pool_in_child)
set_num_threads(_get_default_thread_count())
STATE.may_oversubscribe = POOL_SIZE > _CPU_COUNT
