"""What the workers need of the operating system: threads without signals, CPU counts, and migration between CPUs."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import declare_function
from jitgemm.jit.pointers import get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.runtime.state import MAX_THREADS

_IS_POSIX = os.name == "posix"
_IS_LINUX = sys.platform == "linux"
_INT_MASK = 0xFFFFFFFF  # the upper half of a C function's `int` result is undefined
_MASK_BITS = 1024  # of a `cpu_set_t`, and at least of a `sigset_t`
_PR_GET_SECCOMP = 21

# A thread's own faults. Blocking them would bypass `faulthandler`.
_FAULT_NAMES = ("SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
ASYNCHRONOUS_SIGNALS = {x for x in signal.valid_signals() if getattr(x, "name", "") not in _FAULT_NAMES}
_FAULT_BITS = sum(1 << number for number in signal.valid_signals() - ASYNCHRONOUS_SIGNALS)
_SIG_BLOCK, _SIG_SETMASK = (int(getattr(signal, name, 0)) for name in ("SIG_BLOCK", "SIG_SETMASK"))

yield_cpu = declare_function("sched_yield" if _IS_POSIX else "SwitchToThread")
join_thread = declare_function("pthread_join")
_create_pthread, _start_python_thread = map(declare_function, ("pthread_create", "PyThread_start_new_thread"))
_fill_signals, _remove_signal, _mask_signals = map(declare_function, ("sigfillset", "sigdelset", "pthread_sigmask"))
_get_affinity, _set_affinity = map(declare_function, ("sched_getaffinity", "sched_setaffinity"))
_get_cpu, _prctl = map(declare_function, ("sched_getcpu", "prctl"))


class _BitMask(Struct):
    words: Annotated[list[int], _MASK_BITS // 64]


class _ThreadHandle(Struct):
    value: int


@jitable
def start_thread(function: Callable[[int], int], argument: int) -> int:
    """Start a thread that takes no asynchronous signal. Return its pthread_t, or 0 on failure and on Windows."""
    if not _IS_POSIX:
        _start_python_thread(function, argument)
        return 0
    blocked = get_address(stack_allocate(_BitMask))
    previous = get_address(stack_allocate(_BitMask))
    _fill_signals(blocked)
    for number in range(1, 63):
        if _FAULT_BITS >> number & 1:
            _remove_signal(blocked, number)
    _mask_signals(_SIG_BLOCK, blocked, previous)  # the new thread inherits the mask
    thread = stack_allocate(_ThreadHandle)
    error = _create_pthread(get_address(thread), 0, function, argument) & _INT_MASK
    _mask_signals(_SIG_SETMASK, previous, 0)
    return 0 if error else thread.value


@jitable
def get_current_cpu() -> int:
    return _get_cpu() & _INT_MASK if _IS_LINUX else 0


@jitable
def count_allowed_cpus() -> int:
    """Return the size of this thread's affinity mask, which a new thread inherits, or MAX_THREADS if it is unknown."""
    allowed = stack_allocate(_BitMask)
    if not _IS_LINUX or _get_affinity(0, _MASK_BITS // 8, get_address(allowed)) & _INT_MASK:
        return MAX_THREADS
    cpu_count = 0
    for index in range(_MASK_BITS // 64):
        word = allowed.words[index]
        while word:
            word &= word - 1
            cpu_count += 1
    return cpu_count


@jitable
def migrate_off_cpu(cpu: int) -> None:
    """Linux often wakes a thread on the CPU of its waker, and takes milliseconds to migrate either of them.

    Under a seccomp filter the thread stays, because the filter may kill the process for `sched_setaffinity`.
    """
    if not _IS_LINUX or get_current_cpu() != cpu or cpu >= _MASK_BITS or _prctl(_PR_GET_SECCOMP) & _INT_MASK:
        return
    allowed = stack_allocate(_BitMask)
    if _get_affinity(0, _MASK_BITS // 8, get_address(allowed)) & _INT_MASK == 0:
        original = allowed.words[cpu // 64]
        allowed.words[cpu // 64] = original & ~(1 << cpu % 64)
        _set_affinity(0, _MASK_BITS // 8, get_address(allowed))
        allowed.words[cpu // 64] = original
        _set_affinity(0, _MASK_BITS // 8, get_address(allowed))
