"""`grouped_matmul`: one product per group of rows, under one `parallel_for`."""

from __future__ import annotations

from jitgemm.dispatch.gemm.site import get_gemm_site
from jitgemm.dispatch.overlap import begin_result
from jitgemm.dispatch.request import CallSite, Flag, Request, Status, ViewLayout, get_size, get_stride
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.dispatch.subrequest import MatrixLayout, run_subrequest, set_matrix_view
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import load_word
from jitgemm.jit.pointers import cast_to_struct, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.runtime.cpython import DescrObject
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for

_ROW_OFFSETS = 3  # the operand with the G + 1 boundaries of the groups, as contiguous int64
_READ_COST_ROWS = 4  # reading a matrix of B takes as long as multiplying this many rows by it
_BYTES_PER_CYCLE = 64  # of multiply-adds


@jitable
def run_grouped(request_address: int) -> int:
    """The row offsets must be valid for A and B. `CallSite.parameters` is the site of one group's product."""
    request = cast_to_struct(Request, request_address)
    a = request.operands[Operand.A]
    b = request.operands[Operand.B]
    k_axis, n_axis = (2, 1) if request.flags & Flag.TRANSPOSE_B else (1, 2)
    if get_size(a, 1) != get_size(b, k_axis):
        return Status.INVALID_SHAPES
    result = stack_allocate(ViewLayout)
    result.shape[0] = get_size(a, 0)
    result.shape[1] = get_size(b, n_axis)
    group_count = get_size(b, 0)
    itemsize = cast_to_struct(DescrObject, cast_to_struct(CallSite, request.site).result_dtype).itemsize
    cycles = _get_total_cost(request) * get_size(a, 1) * result.shape[1] * itemsize // _BYTES_PER_CYCLE
    request.thread_limit = choose_thread_count(cycles, request.thread_limit)
    if begin_result(request, result, 2, cycles, request.thread_limit) == Status.DONE:
        for group in range(group_count):
            if _is_large_group(request, group):
                _multiply_group(request, group, request.thread_limit, 0)
        parallel_for(_multiply_small_groups, request_address, group_count, request.thread_limit, cycles)
    return request.status


@jitable
def _get_total_cost(request: Request) -> int:
    row_count = get_size(request.operands[Operand.A], 0)
    return row_count + _READ_COST_ROWS * min(row_count, get_size(request.operands[Operand.B], 0))


@jitable
def _get_first_row(request: Request, group: int) -> int:
    return load_word(request.operands[_ROW_OFFSETS].data + 8 * group)


@jitable
def _is_large_group(request: Request, group: int) -> bool:
    """A group that would unbalance the threads as one task uses all of them. That does not change its bits."""
    cost = _get_first_row(request, group + 1) - _get_first_row(request, group) + _READ_COST_ROWS
    return 8 * request.thread_limit * cost > _get_total_cost(request)


@jitable
def _multiply_small_groups(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    request = cast_to_struct(Request, worker.argument)
    while claim_tasks(worker):
        for group in range(worker.first_task, worker.stop_task):
            if not _is_large_group(request, group):
                _multiply_group(request, group, 1, worker.index)
    return 0


@jitable
def _multiply_group(request: Request, group: int, thread_limit: int, worker_index: int) -> None:
    child = stack_allocate(Request)
    first_row = _get_first_row(request, group)
    row_count = _get_first_row(request, group + 1) - first_row
    if row_count:
        _select_rows(request, child, Operand.A, stack_allocate(MatrixLayout), first_row, row_count)
        _select_rows(request, child, Operand.OUT, stack_allocate(MatrixLayout), first_row, row_count)
        batch, b = request.operands[Operand.B], child.operands[Operand.B]
        b.data = batch.data + group * get_stride(batch, 0)
        b.itemsize = batch.itemsize
        b.ndim = 2
        b.shape = batch.shape + 8
        b.strides = batch.strides + 8
        run_subrequest(request, child, cast_to_struct(CallSite, request.site).parameters, thread_limit, worker_index)


@jitable
def _select_rows(
    request: Request, child: Request, operand: int, layout: MatrixLayout, first_row: int, row_count: int
) -> None:
    view = request.operands[operand]
    row_stride, col_stride = get_stride(view, 0), get_stride(view, 1)
    data = view.data + first_row * row_stride
    set_matrix_view(
        child.operands[operand], layout, data, view.itemsize, row_count, get_size(view, 1), row_stride, col_stride
    )


class GroupedSite(Site):
    def __init__(self, key: KernelKey, policy: SitePolicy, transpose_b: bool) -> None:
        super().__init__(run_grouped, policy, Operand.OUT + 2, key.result, key.out)
        self.struct.flags |= Flag.TRANSPOSE_B * transpose_b
        self.subsites.append(get_gemm_site(key, policy, transpose_b))
        self.struct.parameters = self.subsites[0].address
