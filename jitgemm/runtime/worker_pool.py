"""The workers behind `parallel_for`. They poll for a team for a short time, and then their threads block.

A launcher is a thread of ours that blocks on a lock. Once woken, it opens a region: it runs `_poll_for_teams` for each
of its workers, under `prange` if `WorkerPool.prange_function` is set. Otherwise each worker has its own launcher.
The caller runs tasks too and never waits for a worker to start, so a missing worker only costs time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from llvmlite import ir

from jitgemm.jit.builder import ScalarEmitter, make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.cpu_state import get_fp_flags, get_fp_mode, pause_cpu, read_clock, set_fp_flags, set_fp_mode
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import (
    atomic_add,
    atomic_exchange,
    atomic_or,
    call_function,
    declare_function,
    load_acquire,
    store_release,
)
from jitgemm.jit.lock import import_lazily
from jitgemm.jit.numba_runtime import import_numba
from jitgemm.jit.pointers import cast_to_struct, get_address, get_field_address
from jitgemm.jit.structs import Struct
from jitgemm.runtime.os_threads import (
    count_allowed_cpus,
    get_current_cpu,
    join_thread,
    migrate_off_cpu,
    start_thread,
    yield_cpu,
)
from jitgemm.runtime.parallel import ThreadTeam, run_worker
from jitgemm.runtime.state import MAX_THREADS, get_state

_POLL_NANOSECONDS = 100_000  # after the last team, before the region closes
_SPIN_NANOSECONDS = 4_000  # before a waiting thread starts to yield its CPU between polls
_WAKE_CYCLES = 48_000  # the least work, in one call or in a burst of calls, for which waking a launcher is profitable

# `WorkerPool.launch_state` is: launch number << 16 | _IS_OPEN | number of workers inside the team.
_IS_OPEN, _NEXT_LAUNCH = 1 << 15, 1 << 16


_allocate_lock, _acquire_lock = map(declare_function, ("PyThread_allocate_lock", "PyThread_acquire_lock"))
_release_lock, _free_lock = map(declare_function, ("PyThread_release_lock", "PyThread_free_lock"))


@make_intrinsic
def _set_numba_thread_count(e: ScalarEmitter, thread_count: ir.Value) -> None:
    e.call_external("set_num_threads", ir.VoidType(), e.trunc(thread_count, ir.IntType(32)))


class LauncherThread(Struct):
    is_blocked: int
    is_closing: int  # tells the workers of the open region to leave it
    first_worker: int
    worker_count: int  # of the next region
    lock: int  # 0 until the thread has been started
    thread: int  # its pthread_t, or 0
    poll_function: int
    last_launch: int  # the last launch number that its workers saw


class WorkerPool(Struct):
    launch_state: int  # this cache line is what workers poll
    team: int
    team_size: int
    fp_mode: int  # of the caller: flush-to-zero must not depend on which thread runs a task
    fp_flags: int  # raised in the workers
    caller_cpu: int
    padding: Annotated[list[int], 10]
    is_busy: int  # held by the one caller that has the pool; the others run serially
    last_launch_time: int
    burst_cycles: int
    prange_function: int
    is_stopping: int
    max_worker_count: int  # that the CPUs allowed when the threads were started
    more_padding: Annotated[list[int], 10]
    launchers: Annotated[list[LauncherThread], MAX_THREADS]


POOL, _get_pool = define_global("jitgemm_worker_pool", WorkerPool)


@jitable
def launch_team(team_address: int) -> int:
    team = cast_to_struct(ThreadTeam, team_address)
    pool = _get_pool()
    if atomic_exchange(get_field_address(pool, "is_busy"), 1):
        run_worker(team, 0)
        return 0
    pool.team = team_address
    pool.team_size = team.size
    pool.fp_mode = get_fp_mode()
    pool.fp_flags = 0
    pool.caller_cpu = get_current_cpu()
    atomic_add(get_field_address(pool, "launch_state"), _NEXT_LAUNCH + _IS_OPEN)
    is_burst = read_clock() - pool.last_launch_time < _POLL_NANOSECONDS // 2
    pool.burst_cycles = min(team.cycles + (pool.burst_cycles if is_burst else 0), _WAKE_CYCLES)
    if pool.burst_cycles == _WAKE_CYCLES:
        _wake_launchers(pool, team.size - 1)
    run_worker(team, 0)
    if atomic_add(get_field_address(pool, "launch_state"), -_IS_OPEN) & _IS_OPEN - 1:
        start_time = read_clock()
        while load_acquire(get_field_address(pool, "launch_state")) & _IS_OPEN - 1:
            _wait_briefly(read_clock() - start_time)
    if pool.fp_flags & ~get_fp_flags():
        set_fp_flags(pool.fp_flags | get_fp_flags())
    pool.last_launch_time = read_clock()
    store_release(get_field_address(pool, "is_busy"), 0)
    return 0


@jitable
def _wait_briefly(elapsed_nanoseconds: int) -> None:
    if elapsed_nanoseconds < _SPIN_NANOSECONDS:
        pause_cpu()
    else:
        yield_cpu()


@jitable
def _wake_launchers(pool: WorkerPool, worker_count: int) -> None:
    if worker_count > pool.max_worker_count and not get_state().may_oversubscribe:
        # An OpenMP runtime or the program may have pinned this thread since the limit was chosen.
        pool.max_worker_count = max(pool.max_worker_count, count_allowed_cpus() - 1)
        worker_count = min(worker_count, pool.max_worker_count)
    workers_per_launcher = max(worker_count, 1) if pool.prange_function else 1
    for index in range(worker_count // workers_per_launcher):
        launcher = pool.launchers[index]
        if launcher.worker_count < workers_per_launcher:
            launcher.first_worker = index + 1
            launcher.worker_count = workers_per_launcher
            launcher.is_closing = True
        if launcher.lock == 0:
            _start_launcher(launcher, _run_launcher, _poll_for_teams)
        elif launcher.is_blocked and atomic_exchange(get_field_address(launcher, "is_blocked"), 0):
            _release_lock(launcher.lock)


@jitable
def _start_launcher(
    launcher: LauncherThread, thread_function: Callable[[int], int], poll_function: Callable[[int], int]
) -> None:
    """If the system refuses a lock or a thread, the launcher stays absent."""
    launcher.lock, launcher.poll_function = _allocate_lock(), poll_function  # type: ignore[assignment]
    if launcher.lock:
        _acquire_lock(launcher.lock, 1)
        launcher.thread = start_thread(thread_function, get_address(launcher))


@jitable
def _run_launcher(launcher_address: int) -> int:
    launcher = cast_to_struct(LauncherThread, launcher_address)
    pool = _get_pool()
    while not pool.is_stopping:
        launcher.is_closing = False
        worker_count = launcher.worker_count
        if worker_count > 1:
            call_function(pool.prange_function, launcher_address)
        else:
            _poll_for_teams(launcher.first_worker)
        if launcher.worker_count == worker_count:
            atomic_exchange(get_field_address(launcher, "is_blocked"), 1)
            is_unseen = (
                pool.launch_state // _NEXT_LAUNCH != launcher.last_launch and launcher.first_worker < pool.team_size
            )
            if not ((is_unseen or pool.is_stopping) and atomic_exchange(get_field_address(launcher, "is_blocked"), 0)):
                _acquire_lock(launcher.lock, 1)
    return 0


def build_prange_region() -> Callable[[int], int]:
    prange = import_numba().prange
    export = import_lazily("jitgemm.jit.numba_types").export_to_njit
    cast, call, set_thread_count = map(export, (cast_to_struct, call_function, _set_numba_thread_count))

    def run_region(launcher_address: int) -> int:
        launcher = cast(LauncherThread, launcher_address)
        poll_function = launcher.poll_function
        first_worker = launcher.first_worker
        worker_count = launcher.worker_count
        set_thread_count(worker_count)  # applies to this thread only
        for index in prange(worker_count):
            call(poll_function, first_worker + index)
        return 0

    return run_region


@jitable
def _poll_for_teams(worker_index: int) -> int:
    """Join every team that includes `worker_index`, until the region closes. Its workers leave it together."""
    pool = _get_pool()
    launcher = pool.launchers[0 if pool.prange_function else worker_index - 1]
    closing_flag = get_field_address(launcher, "is_closing")
    last_launch = -1
    idle_start_time = read_clock()
    while not load_acquire(closing_flag):
        state = load_acquire(get_field_address(pool, "launch_state"))
        if state // _NEXT_LAUNCH != last_launch:
            last_launch = state // _NEXT_LAUNCH
            if worker_index < pool.team_size:
                migrate_off_cpu(pool.caller_cpu)
                if state & _IS_OPEN:
                    _join_team(pool, worker_index)
            if pool.prange_function or worker_index < pool.team_size:
                idle_start_time = read_clock()
        idle_nanoseconds = read_clock() - idle_start_time
        if idle_nanoseconds > _POLL_NANOSECONDS:
            store_release(closing_flag, 1)
        _wait_briefly(idle_nanoseconds)
    launcher.last_launch = last_launch
    return 0


@jitable
def _join_team(pool: WorkerPool, worker_index: int) -> None:
    """While this worker is counted in an open team, the caller waits, so the team's stack frame stays valid."""
    if atomic_add(get_field_address(pool, "launch_state"), 1) & _IS_OPEN and worker_index < pool.team_size:
        own_mode = get_fp_mode()  # a thread of Numba's pool also runs the user's code
        if own_mode != pool.fp_mode:
            set_fp_mode(pool.fp_mode)
        set_fp_flags(0)
        run_worker(cast_to_struct(ThreadTeam, pool.team), worker_index)
        atomic_or(get_field_address(pool, "fp_flags"), get_fp_flags())
        if own_mode != pool.fp_mode:
            set_fp_mode(own_mode)
    atomic_add(get_field_address(pool, "launch_state"), -1)


@jitable
def stop_launchers(_: int) -> int:
    """End and join all launchers. The next launch starts new ones. POSIX only."""
    pool = _get_pool()
    while atomic_exchange(get_field_address(pool, "is_busy"), 1):
        yield_cpu()
    atomic_exchange(get_field_address(pool, "is_stopping"), 1)
    for index in range(MAX_THREADS):
        launcher = pool.launchers[index]
        if launcher.thread:
            if atomic_exchange(get_field_address(launcher, "is_blocked"), 0):
                _release_lock(launcher.lock)
            join_thread(launcher.thread, 0)
            _free_lock(launcher.lock)
            launcher.thread, launcher.lock, launcher.worker_count = 0, 0, 0
    pool.is_stopping = False
    pool.max_worker_count = 0
    store_release(get_field_address(pool, "is_busy"), 0)
    return 0
