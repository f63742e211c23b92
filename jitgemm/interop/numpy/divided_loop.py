"""Runs NumPy's own loop of a factorization on parts of a stack, under `parallel_for`. The bits are unchanged."""

from __future__ import annotations

from typing import Annotated

from jitgemm.dispatch.request import Request, Status, begin_work
from jitgemm.interop.numpy.special_values import LoopCall, call_numpy_loop
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, load_word
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import WORD_BYTES, Struct
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for

_MAX_ORDER = 32  # LAPACK may use its own threads for a larger matrix
_MAX_WORD_COUNT = 4  # of a loop's operands, and of its dimensions
_MATRIX_CYCLES, _CYCLES_PER_MULTIPLY_ADD = 600, 8
_MIN_CYCLES = 100_000
_TASK_CYCLES = 40_000  # each call of the loop allocates LAPACK's workspace


class StackCall(Struct):
    call: LoopCall
    operand_count: int
    dimension_count: int  # with that of the stack
    cycles: int
    task_count: int


class _PartArguments(Struct):
    addresses: Annotated[list[int], _MAX_WORD_COUNT]
    dimensions: Annotated[list[int], _MAX_WORD_COUNT]


@jitable
def plan_division(stack: StackCall) -> bool:
    """Set `cycles` and `task_count`, and return whether dividing the stack is profitable."""
    always_inline()
    assert max(stack.operand_count, stack.dimension_count) <= _MAX_WORD_COUNT
    matrix_count = load_word(stack.call.dimensions)
    row_count = load_word(stack.call.dimensions + WORD_BYTES)
    col_count = load_word(stack.call.dimensions + 2 * WORD_BYTES) if stack.dimension_count > 2 else row_count
    if matrix_count < 2 or max(row_count, col_count) > _MAX_ORDER:
        return False
    matrix_cycles = _MATRIX_CYCLES + _CYCLES_PER_MULTIPLY_ADD * row_count * col_count * min(row_count, col_count)
    stack.cycles = matrix_count * matrix_cycles
    stack.task_count = min(matrix_count, stack.cycles // _TASK_CYCLES)
    return stack.cycles >= _MIN_CYCLES


@jitable
def run_divided_loop(request_address: int) -> int:
    """`request.caller_state` is a StackCall. The loop reports an error by a flag, which the workers hand back."""
    request = cast_to_struct(Request, request_address)
    stack = cast_to_struct(StackCall, request.caller_state)
    thread_count = choose_thread_count(stack.cycles, request.thread_limit)
    status = begin_work(request, stack.cycles, thread_count)
    if status == Status.DONE:
        parallel_for(_run_parts, request.caller_state, stack.task_count, thread_count, stack.cycles)
    return status


@jitable
def _run_parts(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    stack = cast_to_struct(StackCall, worker.argument)
    call = stack.call
    part = stack_allocate(_PartArguments)
    for axis in range(stack.dimension_count):
        part.dimensions[axis] = load_word(call.dimensions + WORD_BYTES * axis)
    matrix_count = part.dimensions[0]
    while claim_tasks(worker):
        first_matrix = matrix_count * worker.first_task // stack.task_count
        part.dimensions[0] = matrix_count * worker.stop_task // stack.task_count - first_matrix
        for operand in range(stack.operand_count):
            stride = load_word(call.steps + WORD_BYTES * operand)
            part.addresses[operand] = load_word(call.args + WORD_BYTES * operand) + first_matrix * stride
        call_numpy_loop(call.function, get_address(part.addresses), get_address(part.dimensions), call.steps)
    return 0
