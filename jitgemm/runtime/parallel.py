"""`parallel_for`, the one entry to parallel execution, and the work stealing that its workers use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import atomic_add, call_function
from jitgemm.jit.pointers import cast_to_struct, get_address, get_field_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.runtime.state import MAX_THREADS, get_state

MIN_CYCLES_PER_THREAD = 7000  # a worker that is polling starts and reports back in about half of this
_CLAIMS_PER_THREAD = 16  # bounds the number of atomic operations where tasks are many


class WorkPartition(Struct):
    """Task indices [next, stop) of one worker. It runs them first, for cache locality, then steals from the others."""

    next: int
    stop: int
    padding: Annotated[list[int], 6]  # one cache line each


class ThreadTeam(Struct):
    function: int  # called with the address of a `Worker`
    argument: int
    size: int
    cycles: int  # estimated cost of all tasks on one core
    tasks_per_claim: int
    padding: Annotated[list[int], 3]
    partitions: Annotated[list[WorkPartition], MAX_THREADS]


class Worker(Struct):
    """One thread's view of a team."""

    team: int
    argument: int
    index: int
    exhausted_count: int  # partitions that it has found empty
    first_task: int  # the range that `claim_tasks` returned
    stop_task: int


@jitable
def choose_thread_count(cycles: int, thread_limit: int) -> int:
    return max(1, min(thread_limit, cycles // MIN_CYCLES_PER_THREAD))


@jitable
def parallel_for(
    function: Callable[[int], int], argument: int, task_count: int, thread_count: int, cycles: int
) -> None:
    """Run `function(worker_address)` on this thread and on up to `thread_count - 1` others, and wait for all of them.

    `function` must loop on `claim_tasks`. Any worker but the caller may be absent. If `thread_count` exceeds 1,
    `RuntimeState.launch_function` must be loaded.
    """
    team = stack_allocate(ThreadTeam)
    team.function, team.argument, team.cycles = function, argument, cycles  # type: ignore[assignment]
    team.size = max(1, min(thread_count, task_count))
    team.tasks_per_claim = task_count if team.size == 1 else 1 + task_count // (2 * _CLAIMS_PER_THREAD * team.size)
    first_task = 0
    for index in range(team.size):
        partition = team.partitions[index]
        partition.next = first_task
        partition.stop = task_count * (index + 1) // team.size
        first_task = partition.stop
    if team.size == 1:
        run_worker(team, 0)
    else:
        call_function(get_state().launch_function, get_address(team))


@jitable
def run_worker(team: ThreadTeam, index: int) -> None:
    worker = stack_allocate(Worker)
    worker.team = get_address(team)
    worker.argument = team.argument
    worker.index = index
    worker.exhausted_count = 0
    call_function(team.function, get_address(worker))


@jitable
def claim_tasks(worker: Worker) -> bool:
    """Set `worker.first_task` and `worker.stop_task` to unclaimed tasks, or return False if there are none."""
    team = cast_to_struct(ThreadTeam, worker.team)
    while worker.exhausted_count < team.size:
        index = worker.index + worker.exhausted_count
        partition = team.partitions[index if index < team.size else index - team.size]
        if partition.next < partition.stop:
            worker.first_task = atomic_add(get_field_address(partition, "next"), team.tasks_per_claim)
            worker.stop_task = min(worker.first_task + team.tasks_per_claim, partition.stop)
            if worker.first_task < worker.stop_task:
                return True
        worker.exhausted_count += 1
    return False
