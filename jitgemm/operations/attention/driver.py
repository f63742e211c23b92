"""Attention as a chain of two products with an online softmax between them, over blocks of queries and keys.

A task is one block of query positions for a group of query heads that share a key head. Those heads fold into M.
"""

from __future__ import annotations

from enum import IntEnum

from jitgemm.codegen.params import CopyParams, MatrixView
from jitgemm.codegen.softmax import STATISTICS_BYTES
from jitgemm.dispatch.request import ABSENT, ArrayView, CallSite, Request, Status, begin_work, get_size, get_stride
from jitgemm.dispatch.subrequest import MatrixLayout, report_failure, run_subrequest, set_matrix_view
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import call_function, zero_memory
from jitgemm.jit.sizes import ceil_div, compute_block_size, round_up
from jitgemm.jit.structs import Struct, cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.kernels.finite import has_nonfinite
from jitgemm.kernels.softmax import SoftmaxBlock
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for
from jitgemm.runtime.scratch import ScratchSlot, acquire_scratch, release_scratch

# Block sizes set the summation order, so they depend on the shapes alone. Measured on a Zen 3.
_MAX_ROWS, _MAX_CAUSAL_ROWS = 192, 48  # half of a causal block on the diagonal is wasted
_MAX_KEYS, _MAX_KEYS_FOR_FEW_ROWS = 384, 2048
_FEW_ROWS = 16
_MIN_TASK_COUNT = 16
_ROW_ALIGNMENT_BYTES = 64


class AttentionOperand(IntEnum):
    """All arrays have the same rank, at least 3. An axis of size 1 broadcasts."""

    QUERY = 0
    KEY = 1
    OUT = 2
    VALUE = 3
    MASK = 4
    SCALE = 5  # one float64


class AttentionKernels(Struct):
    """`CallSite.parameters`."""

    scores_site: int  # queries @ keys.mT
    output_site: int  # weights @ values
    accumulating_site: int  # weights @ values + output
    softmax: int
    copy_dispatch: int
    copy_query: int  # to the accumulator's dtype, like the next
    copy_mask: int
    copy_out: int
    acc_bytes: int
    is_causal: bool
    checks_result: bool  # end with NONFINITE_RESULT if a value that is not finite has been summed


class _AttentionPlan(Struct):
    request: int
    kernels: AttentionKernels
    key_head_count: int
    heads_per_key: int  # query heads that share a key head
    group_size: int  # query heads per task
    groups_per_key: int
    positions_per_block: int
    position_block_count: int
    keys_per_block: int
    query_row_stride: int  # in scratch, like the next two
    scores_row_stride: int
    output_row_stride: int


@jitable
def run_attention(request_address: int) -> int:
    """The shapes must be valid, and `out` must not be empty."""
    request, plan = cast_to_struct(Request, request_address), stack_allocate(_AttentionPlan)
    query, key, out = (
        request.operands[AttentionOperand.QUERY],
        request.operands[AttentionOperand.KEY],
        request.operands[Operand.OUT],
    )
    plan.request, plan.kernels = (
        request_address,
        cast_to_struct(AttentionKernels, cast_to_struct(CallSite, request.site).parameters),
    )
    rank, acc_bytes, is_causal = out.ndim, plan.kernels.acc_bytes, plan.kernels.is_causal
    plan.key_head_count = max(get_size(key, rank - 3), get_size(request.operands[AttentionOperand.VALUE], rank - 3))
    plan.heads_per_key = get_size(out, rank - 3) // plan.key_head_count
    plan.group_size = compute_block_size(plan.heads_per_key, _MAX_ROWS, 1)
    plan.groups_per_key = ceil_div(plan.heads_per_key, plan.group_size)
    group_total = plan.key_head_count * plan.groups_per_key
    for axis in range(rank - 3):
        group_total *= get_size(out, axis)
    query_length, key_length = get_size(out, rank - 2), get_size(key, rank - 2)
    head_size, value_size = get_size(query, rank - 1), get_size(out, rank - 1)

    max_rows = max(_MAX_CAUSAL_ROWS, query_length * plan.group_size * group_total // _MIN_TASK_COUNT)
    max_rows = min(max_rows, max(_MAX_CAUSAL_ROWS, query_length // 12) if is_causal else _MAX_ROWS, _MAX_ROWS)
    plan.positions_per_block = compute_block_size(
        query_length, max_rows // plan.group_size, max(1, 6 // plan.group_size)
    )
    plan.position_block_count = ceil_div(query_length, plan.positions_per_block)
    row_count = plan.positions_per_block * plan.group_size
    plan.keys_per_block = min(key_length, _MAX_KEYS if row_count > _FEW_ROWS else _MAX_KEYS_FOR_FEW_ROWS)
    plan.query_row_stride, plan.output_row_stride = _pad_row(head_size * acc_bytes), _pad_row(value_size * acc_bytes)
    plan.scores_row_stride = _pad_row(plan.keys_per_block * acc_bytes)

    task_count = group_total * plan.position_block_count
    cycles = task_count * (row_count + 2) * key_length * (head_size + value_size + 16) * acc_bytes // 64
    thread_count = choose_thread_count(cycles, request.thread_limit)
    request.status = begin_work(request, cycles, thread_count)
    if request.status == Status.DONE:
        parallel_for(_run_tasks, get_address(plan), task_count, thread_count, cycles)
    return request.status


@jitable
def _pad_row(size: int) -> int:
    """An odd number of cache lines, so that consecutive rows map to different cache sets."""
    return round_up(size, _ROW_ALIGNMENT_BYTES) | _ROW_ALIGNMENT_BYTES


@jitable
def _run_tasks(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    plan, slot = cast_to_struct(_AttentionPlan, worker.argument), ScratchSlot.INTERMEDIATES + worker.index
    row_bytes = plan.query_row_stride + 2 * plan.scores_row_stride + plan.output_row_stride + STATISTICS_BYTES
    scratch = acquire_scratch(slot, plan.positions_per_block * plan.group_size * row_bytes)
    if scratch == 0:
        report_failure(cast_to_struct(Request, plan.request), Status.OUT_OF_MEMORY)
        return 0
    while claim_tasks(worker):
        for task_index in range(worker.first_task, worker.stop_task):
            _run_task(plan, task_index, scratch, worker.index)
    release_scratch(slot, scratch)
    return 0


@jitable
def _get_broadcast_stride(view: ArrayView, axis: int) -> int:
    return get_stride(view, axis) if get_size(view, axis) != 1 else 0


@jitable
def _select_heads(heads: MatrixView, plan: _AttentionPlan, operand: int, group_index: int, first_row: int) -> None:
    """View the heads of one group. `group_index` is flat, over the batch axes and the groups."""
    operands = cast_to_struct(Request, plan.request).operands
    view, out, rank = operands[operand], operands[Operand.OUT], operands[Operand.OUT].ndim
    heads.batch_stride, heads.row_stride = _get_broadcast_stride(view, rank - 3), _get_broadcast_stride(view, rank - 2)
    heads.col_stride = _get_broadcast_stride(view, rank - 1)
    index = group_index // plan.groups_per_key
    head = index % plan.key_head_count
    if operand != AttentionOperand.KEY and operand != AttentionOperand.VALUE:
        head = head * plan.heads_per_key + group_index % plan.groups_per_key * plan.group_size
    heads.address = view.data + head * heads.batch_stride + first_row * heads.row_stride
    index //= plan.key_head_count
    for level in range(rank - 3):
        axis = rank - 4 - level
        heads.address += index % get_size(out, axis) * _get_broadcast_stride(view, axis)
        index //= get_size(out, axis)


@jitable
def _copy_block(
    plan: _AttentionPlan,
    block: SoftmaxBlock,
    heads: MatrixView,
    buffer: int,
    row_stride: int,
    col_count: int,
    function: int,
    is_store: bool,
) -> None:
    """Copy `heads` to the rows of a scratch buffer, or if `is_store` the other way."""
    copy = stack_allocate(CopyParams)
    copy.batch_size, copy.row_count, copy.col_count, copy.copy_function = (
        block.group_size,
        block.position_count,
        col_count,
        function,
    )
    copy.source, copy.target = heads, heads
    rows = copy.source if is_store else copy.target
    rows.address, rows.batch_stride, rows.row_stride = buffer, row_stride, block.group_size * row_stride
    rows.col_stride = plan.kernels.acc_bytes
    call_function(plan.kernels.copy_dispatch, get_address(copy))


@jitable
def _run_task(plan: _AttentionPlan, task_index: int, scratch: int, worker_index: int) -> None:
    request, kernels, block = cast_to_struct(Request, plan.request), plan.kernels, stack_allocate(SoftmaxBlock)
    query, key = request.operands[AttentionOperand.QUERY], request.operands[AttentionOperand.KEY]
    out, rank, row = request.operands[Operand.OUT], key.ndim, block.first_row
    group_index = task_index // plan.position_block_count
    # Under a causal mask the last positions take longest, so they go first.
    first_position = (plan.position_block_count - 1 - task_index % plan.position_block_count) * plan.positions_per_block
    position_count = min(plan.positions_per_block, get_size(out, rank - 2) - first_position)
    group_size = min(plan.group_size, plan.heads_per_key - group_index % plan.groups_per_key * plan.group_size)
    row_count, head_size, row.value_size = (
        position_count * group_size,
        get_size(query, rank - 1),
        get_size(out, rank - 1),
    )
    key_stop = (
        min(get_size(key, rank - 2), first_position + position_count) if kernels.is_causal else get_size(key, rank - 2)
    )

    row.output = scratch + row_count * plan.query_row_stride
    row.scores = row.output + row_count * plan.output_row_stride
    row.mask = row.scores + row_count * plan.scores_row_stride
    row.statistics, row.scale = (
        row.mask + row_count * plan.scores_row_stride,
        request.operands[AttentionOperand.SCALE].data,
    )
    block.position_count, block.group_size, block.is_normalizing = position_count, group_size, False
    block.scores_row_stride, block.output_row_stride = plan.scores_row_stride, plan.output_row_stride

    heads, keys, values = stack_allocate(MatrixView), stack_allocate(MatrixView), stack_allocate(MatrixView)
    _select_heads(keys, plan, AttentionOperand.KEY, group_index, 0)
    _select_heads(values, plan, AttentionOperand.VALUE, group_index, 0)
    _select_heads(heads, plan, AttentionOperand.QUERY, group_index, first_position)
    if head_size:
        _copy_block(plan, block, heads, scratch, plan.query_row_stride, head_size, kernels.copy_query, False)
    child, acc_bytes, first_key = stack_allocate(Request), kernels.acc_bytes, 0
    a, b, result = child.operands[Operand.A], child.operands[Operand.B], child.operands[Operand.OUT]
    a_layout, b_layout, result_layout = (
        stack_allocate(MatrixLayout),
        stack_allocate(MatrixLayout),
        stack_allocate(MatrixLayout),
    )
    keys_per_block = compute_block_size(key_stop, plan.keys_per_block, 16)
    while first_key < key_stop:
        key_count = min(keys_per_block, key_stop - first_key)
        address = keys.address + first_key * keys.row_stride
        set_matrix_view(a, a_layout, scratch, acc_bytes, row_count, head_size, plan.query_row_stride, acc_bytes)
        set_matrix_view(b, b_layout, address, key.itemsize, head_size, key_count, keys.col_stride, keys.row_stride)
        set_matrix_view(
            result, result_layout, row.scores, acc_bytes, row_count, key_count, plan.scores_row_stride, acc_bytes
        )
        if not run_subrequest(request, child, kernels.scores_site, 1, worker_index):
            return

        if request.operands[AttentionOperand.MASK].ndim != ABSENT:
            _select_heads(heads, plan, AttentionOperand.MASK, group_index, first_position)
            heads.address += first_key * heads.col_stride
            _copy_block(plan, block, heads, row.mask, plan.scores_row_stride, key_count, kernels.copy_mask, False)
        row.key_count, row.is_first_block = key_count, first_key == 0
        row.visible_count = first_position + 1 - first_key if kernels.is_causal else key_count
        call_function(kernels.softmax, get_address(block))

        address, itemsize = (
            values.address + first_key * values.row_stride,
            request.operands[AttentionOperand.VALUE].itemsize,
        )
        set_matrix_view(a, a_layout, row.scores, acc_bytes, row_count, key_count, plan.scores_row_stride, acc_bytes)
        set_matrix_view(b, b_layout, address, itemsize, key_count, row.value_size, values.row_stride, values.col_stride)
        set_matrix_view(
            result, result_layout, row.output, acc_bytes, row_count, row.value_size, plan.output_row_stride, acc_bytes
        )
        child.operands[Operand.C], child.operands[Operand.SCALARS].ndim = result, ABSENT
        if not run_subrequest(
            request, child, kernels.accumulating_site if first_key else kernels.output_site, 1, worker_index
        ):
            return
        first_key += key_count

    if key_stop == 0:
        zero_memory(row.statistics, row_count * STATISTICS_BYTES)
    elif kernels.checks_result and has_nonfinite(row.output, row.value_size, acc_bytes, acc_bytes):
        report_failure(request, Status.NONFINITE_RESULT)  # such a value reaches every row, so one row shows it
        return
    block.is_normalizing = True
    call_function(kernels.softmax, get_address(block))
    _select_heads(heads, plan, Operand.OUT, group_index, first_position)
    _copy_block(plan, block, heads, row.output, plan.output_row_stride, row.value_size, kernels.copy_out, True)
