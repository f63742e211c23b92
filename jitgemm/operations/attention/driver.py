"""Attention as a chain of two products with an online softmax between them, over blocks of queries and keys.

A task is one block of query positions for a group of query heads that share a key head. Those heads fold into M.
"""

from __future__ import annotations

from enum import IntEnum

from jitgemm.codegen.params import CopyParams, MatrixView
from jitgemm.codegen.softmax import STATISTICS_BYTES
from jitgemm.dispatch.overlap import begin_result
from jitgemm.dispatch.request import (
    ABSENT,
    CallSite,
    Request,
    Status,
    ViewLayout,
    broadcast_sizes,
    get_trailing_size,
    get_trailing_stride,
)
from jitgemm.dispatch.subrequest import MatrixLayout, report_failure, run_subrequest, set_matrix_view
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import call_function, multiply_saturating, zero_memory
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.sizes import ceil_div, compute_block_size, round_up
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand
from jitgemm.kernels.finite import has_nonfinite
from jitgemm.kernels.softmax import SoftmaxBlock
from jitgemm.runtime.parallel import Worker, choose_thread_count, claim_tasks, parallel_for
from jitgemm.runtime.scratch import ScratchSlot, acquire_scratch, release_scratch
from jitgemm.targets import CACHE_LINE_BYTES

# Block sizes set the summation order, so they depend on the shapes alone. Measured on a Zen 3.
_MAX_ROWS, _MAX_CAUSAL_ROWS = 192, 48  # half of a causal block on the diagonal is wasted
_MAX_KEYS, _MAX_KEYS_FOR_FEW_ROWS = 384, 2048
_FEW_ROWS = 16
_MIN_TASK_COUNT = 16
_SIZE, _LENGTH, _HEADS = range(3)  # the axes, counted from the last


class AttentionOperand(IntEnum):
    """The arrays are (..., heads, length, head_size), and the leading axes broadcast."""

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
    checks_result: bool  # end with SUSPECT_RESULT if a value that is not finite has been summed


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
def _infer_result_shape(request: Request, result: ViewLayout) -> int:
    """Return the result's rank, or -1 if the shapes are invalid. Query, key and value have two axes or more."""
    query = request.operands[AttentionOperand.QUERY]
    key = request.operands[AttentionOperand.KEY]
    value = request.operands[AttentionOperand.VALUE]
    mask = request.operands[AttentionOperand.MASK]
    rank = max(query.ndim, key.ndim, value.ndim)
    is_valid = get_trailing_size(query, _SIZE) == get_trailing_size(key, _SIZE) and mask.ndim <= rank
    is_valid &= get_trailing_size(key, _LENGTH) == get_trailing_size(value, _LENGTH)
    for index in range(rank):
        size = get_trailing_size(query if index else key, max(index, _LENGTH))  # of the scores
        if index >= _HEADS:
            key_size = broadcast_sizes(get_trailing_size(key, index), get_trailing_size(value, index))
            is_grouped = index == _HEADS and 0 < key_size <= size and size % key_size == 0
            size = size if is_grouped else broadcast_sizes(size, key_size)
        is_valid &= size >= 0 and (get_trailing_size(mask, index) == 1 or get_trailing_size(mask, index) == size)
        result.shape[rank - 1 - index] = size if index else get_trailing_size(value, _SIZE)
    return rank if is_valid else -1


@jitable
def run_attention(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    result = stack_allocate(ViewLayout)
    rank = _infer_result_shape(request, result)
    if rank < 0:
        return Status.INVALID_SHAPES
    matrix_count = 1
    for axis in range(rank - 2):
        matrix_count = multiply_saturating(matrix_count, result.shape[axis])
    query_length = result.shape[rank - 2]
    value_size = result.shape[rank - 1]
    if matrix_count == 0 or query_length == 0 or value_size == 0:
        return begin_result(request, result, rank, 0, 1)

    plan = stack_allocate(_AttentionPlan)
    plan.request = request_address
    plan.kernels = cast_to_struct(AttentionKernels, cast_to_struct(CallSite, request.site).parameters)
    acc_bytes = plan.kernels.acc_bytes
    is_causal = plan.kernels.is_causal
    key = request.operands[AttentionOperand.KEY]
    key_length = get_trailing_size(key, _LENGTH)
    head_size = get_trailing_size(key, _SIZE)
    value_head_count = get_trailing_size(request.operands[AttentionOperand.VALUE], _HEADS)
    plan.key_head_count = max(get_trailing_size(key, _HEADS), value_head_count)
    plan.heads_per_key = (result.shape[rank - 3] if rank > _HEADS else 1) // plan.key_head_count
    plan.group_size = compute_block_size(plan.heads_per_key, _MAX_ROWS, 1)
    plan.groups_per_key = ceil_div(plan.heads_per_key, plan.group_size)
    group_total = matrix_count // plan.heads_per_key * plan.groups_per_key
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
    if begin_result(request, result, rank, cycles, thread_count) == Status.DONE:
        parallel_for(_run_tasks, get_address(plan), task_count, thread_count, cycles)
    return request.status


@jitable
def _pad_row(size: int) -> int:
    """An odd number of cache lines, so that consecutive rows map to different cache sets."""
    return round_up(size, CACHE_LINE_BYTES) | CACHE_LINE_BYTES


@jitable
def _run_tasks(worker_address: int) -> int:
    worker = cast_to_struct(Worker, worker_address)
    plan = cast_to_struct(_AttentionPlan, worker.argument)
    slot = ScratchSlot.INTERMEDIATES + worker.index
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
def _select_heads(heads: MatrixView, plan: _AttentionPlan, operand: int, group_index: int, first_row: int) -> None:
    """View the heads of one group. `group_index` is flat, over the batch axes and the groups."""
    operands = cast_to_struct(Request, plan.request).operands
    view = operands[operand]
    out = operands[Operand.OUT]
    heads.batch_stride = get_trailing_stride(view, _HEADS)
    heads.row_stride = get_trailing_stride(view, _LENGTH)
    heads.col_stride = get_trailing_stride(view, _SIZE)
    index = group_index // plan.groups_per_key
    head = index % plan.key_head_count
    if operand != AttentionOperand.KEY and operand != AttentionOperand.VALUE:
        head = head * plan.heads_per_key + group_index % plan.groups_per_key * plan.group_size
    heads.address = view.data + head * heads.batch_stride + first_row * heads.row_stride
    index //= plan.key_head_count
    for axis in range(_HEADS + 1, out.ndim):
        heads.address += index % get_trailing_size(out, axis) * get_trailing_stride(view, axis)
        index //= get_trailing_size(out, axis)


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
    copy.batch_size = block.group_size
    copy.row_count = block.position_count
    copy.col_count = col_count
    copy.copy_function = function
    copy.source, copy.target = heads, heads
    rows = copy.source if is_store else copy.target
    rows.address = buffer
    rows.batch_stride = row_stride
    rows.row_stride = block.group_size * row_stride
    rows.col_stride = plan.kernels.acc_bytes
    call_function(plan.kernels.copy_dispatch, get_address(copy))


@jitable
def _run_task(plan: _AttentionPlan, task_index: int, scratch: int, worker_index: int) -> None:
    request = cast_to_struct(Request, plan.request)
    kernels = plan.kernels
    block = stack_allocate(SoftmaxBlock)
    query, key = request.operands[AttentionOperand.QUERY], request.operands[AttentionOperand.KEY]
    out = request.operands[Operand.OUT]
    row = block.first_row
    group_index = task_index // plan.position_block_count
    # Under a causal mask the last positions take longest, so they go first.
    first_position = (plan.position_block_count - 1 - task_index % plan.position_block_count) * plan.positions_per_block
    position_count = min(plan.positions_per_block, get_trailing_size(out, _LENGTH) - first_position)
    group_size = min(plan.group_size, plan.heads_per_key - group_index % plan.groups_per_key * plan.group_size)
    row_count = position_count * group_size
    head_size = get_trailing_size(query, _SIZE)
    row.value_size = get_trailing_size(out, _SIZE)
    key_stop = (
        min(get_trailing_size(key, _LENGTH), first_position + position_count)
        if kernels.is_causal
        else get_trailing_size(key, _LENGTH)
    )

    row.output = scratch + row_count * plan.query_row_stride
    row.scores = row.output + row_count * plan.output_row_stride
    row.mask = row.scores + row_count * plan.scores_row_stride
    row.statistics = row.mask + row_count * plan.scores_row_stride
    row.scale = request.operands[AttentionOperand.SCALE].data
    block.position_count = position_count
    block.group_size = group_size
    block.is_normalizing = False
    block.scores_row_stride, block.output_row_stride = plan.scores_row_stride, plan.output_row_stride

    heads, keys, values = stack_allocate(MatrixView), stack_allocate(MatrixView), stack_allocate(MatrixView)
    _select_heads(keys, plan, AttentionOperand.KEY, group_index, 0)
    _select_heads(values, plan, AttentionOperand.VALUE, group_index, 0)
    _select_heads(heads, plan, AttentionOperand.QUERY, group_index, first_position)
    if head_size:
        _copy_block(plan, block, heads, scratch, plan.query_row_stride, head_size, kernels.copy_query, False)
    child = stack_allocate(Request)
    acc_bytes = kernels.acc_bytes
    first_key = 0
    a, b, result = child.operands[Operand.A], child.operands[Operand.B], child.operands[Operand.OUT]
    a_layout = stack_allocate(MatrixLayout)
    b_layout = stack_allocate(MatrixLayout)
    result_layout = stack_allocate(MatrixLayout)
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
        row.key_count = key_count
        row.is_first_block = first_key == 0
        row.visible_count = first_position + 1 - first_key if kernels.is_causal else key_count
        call_function(kernels.softmax, get_address(block))

        address = values.address + first_key * values.row_stride
        itemsize = request.operands[AttentionOperand.VALUE].itemsize
        set_matrix_view(a, a_layout, row.scores, acc_bytes, row_count, key_count, plan.scores_row_stride, acc_bytes)
        set_matrix_view(b, b_layout, address, itemsize, key_count, row.value_size, values.row_stride, values.col_stride)
        set_matrix_view(
            result, result_layout, row.output, acc_bytes, row_count, row.value_size, plan.output_row_stride, acc_bytes
        )
        child.operands[Operand.C] = result
        child.operands[Operand.SCALARS].ndim = ABSENT
        if not run_subrequest(
            request, child, kernels.accumulating_site if first_key else kernels.output_site, 1, worker_index
        ):
            return
        first_key += key_count

    if key_stop == 0:
        zero_memory(row.statistics, row_count * STATISTICS_BYTES)
    elif kernels.checks_result and has_nonfinite(row.output, row.value_size, acc_bytes, acc_bytes):
        report_failure(request, Status.SUSPECT_RESULT)  # such a value reaches every row, so one row shows it
        return
    block.is_normalizing = True
    call_function(kernels.softmax, get_address(block))
    _select_heads(heads, plan, Operand.OUT, group_index, first_position)
    _copy_block(plan, block, heads, row.output, plan.output_row_stride, row.value_size, kernels.copy_out, True)
