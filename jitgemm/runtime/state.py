"""The process-wide words that compiled code shares with Python."""

from __future__ import annotations

from typing import Annotated

from jitgemm.jit.globals import define_global
from jitgemm.jit.structs import Struct

FLOAT64_ONE_BITS = 0x3FF0000000000000
MAX_THREADS = 256
SCRATCH_SLOT_COUNT = 3 * MAX_THREADS


class _IdleScratch(Struct):
    buffer: int
    padding: Annotated[list[int], 7]  # one cache line each


class RuntimeState(Struct):
    thread_limit: int  # the user's setting, lowered to the size of the pool
    launch_function: int  # address of `worker_pool.launch_team`, or 0 until it is loaded
    zero: int  # the value of an operand that is None
    unit_scalars: Annotated[list[int], 6]  # alpha = beta = 1, as `codegen.epilogue.SCALAR_DTYPE`
    may_oversubscribe: bool  # NUMBA_NUM_THREADS asks for more threads than there are CPUs
    padding: Annotated[list[int], 6]  # keeps the read-mostly fields off the cache lines of `idle_scratch`
    idle_scratch: Annotated[list[_IdleScratch], SCRATCH_SLOT_COUNT]


STATE, get_state = define_global("jitgemm_state", RuntimeState)
STATE.unit_scalars[:] = [FLOAT64_ONE_BITS, 0, 1] * 2
