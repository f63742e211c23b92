"""A copy with conversion between two arrays of any rank, as a step of a chain."""

from __future__ import annotations

from jitgemm.codegen.params import CopyParams, MatrixView
from jitgemm.dispatch.request import ArrayView, CallSite, Request, begin_work, get_size, get_stride
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import call_function
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for

_ELEMENTS_PER_CYCLE = 2


class CopyKernels(Struct):
    """`CallSite.parameters`."""

    copy_dispatch: int
    copy_function: int


@jitable
def run_copy(request_address: int) -> int:
    """Copy A to `out`. They have the same shape, of rank 3 or more, and are not empty. A task is one matrix."""
    request = cast_to_struct(Request, request_address)
    matrix_count = 1
    out = request.operands[Operand.OUT]
    for axis in range(out.ndim - 2):
        matrix_count *= get_size(out, axis)
    cycles = matrix_count * get_size(out, out.ndim - 2) * get_size(out, out.ndim - 1) // _ELEMENTS_PER_CYCLE
    thread_count = choose_thread_count(cycles, request.thread_limit)
    status = begin_work(request, cycles, thread_count)
    if not status:
        parallel_for(_copy_matrices, request_address, matrix_count, thread_count, cycles)
    return status


@jitable
def _copy_matrices(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    copy = stack_allocate(CopyParams)
    request = cast_to_struct(Request, worker.argument)
    kernels = cast_to_struct(CopyKernels, cast_to_struct(CallSite, request.site).parameters)
    out = request.operands[Operand.OUT]
    rank = request.operands[Operand.OUT].ndim
    while claim_tasks(worker):
        matrix = worker.first_task
        batch_size = get_size(out, rank - 3)
        while matrix < worker.stop_task:
            matrix_count = min(worker.stop_task - matrix, batch_size - matrix % batch_size)
            copy.batch_size = matrix_count
            copy.row_count = get_size(out, rank - 2)
            copy.col_count = get_size(out, rank - 1)
            _select_matrices(copy.source, request.operands[Operand.A], matrix)
            _select_matrices(copy.target, out, matrix)
            copy.copy_function = kernels.copy_function
            call_function(kernels.copy_dispatch, get_address(copy))
            matrix += matrix_count
    return 0


@jitable
def _select_matrices(matrices: MatrixView, view: ArrayView, index: int) -> None:
    rank = view.ndim
    matrices.address = view.data
    matrices.batch_stride, matrices.row_stride = get_stride(view, rank - 3), get_stride(view, rank - 2)
    matrices.col_stride = get_stride(view, rank - 1)
    for level in range(rank - 2):
        axis = rank - 3 - level
        matrices.address += index % get_size(view, axis) * get_stride(view, axis)
        index //= get_size(view, axis)
