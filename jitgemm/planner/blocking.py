"""Partitions the result into cache blocks and tasks."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div, compute_block_size, round_up
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, Strategy, is_rhs_shared
from jitgemm.planner.axes import is_contiguous
from jitgemm.planner.strategy import get_vector_axis
from jitgemm.runtime.parallel import choose_thread_count


@jitable
def partition_output(gemm: GemmDescriptor, context: KernelContext, thread_limit: int) -> None:
    """Choose the blocks of the batch, M and N: first for the caches, then for the threads."""
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    params = gemm.params
    tasks = gemm.tasks
    scratch = gemm.scratch
    is_along_batch = get_vector_axis(gemm.strategy) == VectorAxis.BATCH
    batch_size = gemm.batch_axes[0].size
    tasks.thread_count = choose_thread_count(gemm.cycles, thread_limit)
    tasks.n_block_count = 1
    tasks.mc = m
    tasks.panel_count = ceil_div(n, params.nr)
    if not is_along_batch:
        _partition_for_caches(gemm, context)
        is_b_reused = is_rhs_shared(gemm) and m <= context.tuning.row_block_size
        min_task_count = (2 if is_b_reused else context.tuning.tasks_per_thread) * tasks.thread_count
        if tasks.thread_count > 1 and gemm.matrix_count * tasks.split_k_count < min_task_count:
            _partition_for_threads(gemm, context)
    tasks.m_block_count = ceil_div(m, tasks.mc)
    params.n = min(n, ceil_div(tasks.panel_count, tasks.n_block_count) * params.nr)
    params.m = tasks.mc if is_along_batch or tasks.split_k_count > 1 else _choose_row_block_size(gemm, context)

    is_one_block = tasks.m_block_count * tasks.split_k_count == 1 and params.m == m
    # Unpacking and gathering copy one matrix at a time.
    is_b_copied_singly = scratch.b_offset != IN_PLACE and gemm.prepacked_b.width | gemm.index_strides[Operand.B] != 0
    is_a_copied_singly = scratch.a_offset != IN_PLACE and gemm.index_strides[Operand.A] != 0
    params.batch_size = 1
    if batch_size > 1 and is_one_block and (tasks.n_block_count == 1 or is_rhs_shared(gemm)):
        params.batch_size = 1 if is_a_copied_singly or is_b_copied_singly else _choose_batch_block_size(gemm, context)
    tasks.batch_block_count = ceil_div(batch_size, params.batch_size)
    tasks.task_count = gemm.matrix_count // batch_size * tasks.batch_block_count
    tasks.task_count *= tasks.m_block_count * tasks.n_block_count * tasks.split_k_count
    tasks.thread_count = min(tasks.thread_count, tasks.task_count)


@jitable
def _partition_for_caches(gemm: GemmDescriptor, context: KernelContext) -> None:
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    params = gemm.params
    tasks = gemm.tasks
    tuning = context.tuning
    is_a_packed, is_b_packed = gemm.scratch.a_offset != IN_PLACE, gemm.scratch.b_offset != IN_PLACE
    is_buffered = gemm.scratch.acc_offset != IN_PLACE
    has_k_blocks = params.k < gemm.k_axis.size
    row_block_size = tuning.row_block_size
    column_bytes = max(params.k, 1) * context.packed_element_bytes
    is_a_quantized = context.capabilities.required_kernel_mask >> KernelSlot.QUANTIZE_A & 1  # again for each block of N
    max_nc = tuning.l2_bytes // 2 // column_bytes if is_b_packed or (m > row_block_size and not is_a_quantized) else n
    if is_a_packed and m > row_block_size and is_contiguous(gemm.m_axis, context, gemm.lhs):
        max_nc *= 4  # A is transposed again for each block of N, which costs more than reading B from the L3 cache
    is_b_transposed = is_b_packed and is_contiguous(gemm.k_axis, context, gemm.rhs) and not gemm.prepacked_b.width
    if is_b_transposed and m <= row_block_size and not is_a_packed:  # so few rows use B best from the L1 cache
        max_nc = tuning.l1_bytes // column_bytes
    if is_buffered or has_k_blocks:  # a row block of accumulators must stay in the cache
        max_nc = min(max_nc, tuning.l2_bytes // 4 // (min(m, row_block_size) * context.acc_bytes))
    nc = compute_block_size(n, max_nc, params.nr)
    if is_buffered and has_k_blocks:
        tasks.mc = compute_block_size(m, tuning.max_buffered_bytes // (nc * context.acc_bytes), row_block_size)
    if context.capabilities.operand_sum_bytes:
        tasks.mc = compute_block_size(tasks.mc, tuning.max_operand_sum_count, row_block_size)
        nc = compute_block_size(nc, tuning.max_operand_sum_count, params.nr)
    tasks.n_block_count = ceil_div(n, nc)


@jitable
def _partition_for_threads(gemm: GemmDescriptor, context: KernelContext) -> None:
    """Partition M and N further, in the way that minimizes the cost of the busiest thread."""
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    params = gemm.params
    tasks = gemm.tasks
    tuning = context.tuning
    is_b_packed = gemm.scratch.b_offset != IN_PLACE
    copy_count = gemm.matrix_count
    copy_count *= tasks.split_k_count
    # Tasks of a triangle are unequal, and half of them are empty.
    is_triangle_divided = gemm.is_symmetric != 0 and (tasks.split_k_count == 1 or copy_count < 4 * tasks.thread_count)
    thread_count = tasks.thread_count * (
        min(2 * tasks.thread_count, tuning.max_extra_blocks) if is_triangle_divided else 1
    )
    is_long = gemm.cycles >= context.tuning.long_cycles
    # What a task spends on A is counted as extra columns, and what it spends on B as extra rows. Two threads that
    # share the rows of a result also contend for a few cache lines of each row.
    a_cost = (tuning.read_cost if gemm.scratch.a_offset == IN_PLACE else tuning.pack_cost) * k
    a_cost = (a_cost + tuning.pack_cost * context.lane_count * tuning.store_cost) // (k + tuning.store_cost)
    b_cost = (tuning.pack_cost if is_b_packed else tuning.read_cost) * k // (k + tuning.store_cost)
    best_cost = -1
    min_m_blocks = ceil_div(m, tasks.mc)
    min_n_blocks = tasks.n_block_count
    for n_block_count in range(
        min_n_blocks, min(min_n_blocks + min(thread_count, tuning.max_n_block_candidates), tasks.panel_count + 1)
    ):
        column_count = copy_count * n_block_count
        m_block_count = max(min_m_blocks, round_up(column_count * min_m_blocks, thread_count) // column_count)
        for extra_m_blocks in range(min(thread_count, tuning.max_extra_blocks) if is_long else 2):
            mc = min(m, round_up(ceil_div(m, m_block_count + extra_m_blocks), params.mr))
            task_count = ceil_div(column_count * ceil_div(m, mc), thread_count)
            col_count = min(task_count * n, ceil_div(task_count * tasks.panel_count, n_block_count) * params.nr)
            cost = (mc + b_cost) * (col_count + task_count * a_cost)
            if is_long and not gemm.is_symmetric:
                share = mc * task_count * ceil_div(tasks.panel_count, n_block_count) * params.nr
                share_percent = 100 * share // max(1, m * n * copy_count // thread_count)
                excess_percent = max(0, share_percent - tuning.balanced_share_percent)
                cost += cost * excess_percent // tuning.doubling_excess_percent
            if best_cost < 0 or cost < best_cost:
                best_cost = cost
                tasks.mc = mc
                tasks.n_block_count = n_block_count
    if tasks.mc >= 4 * tuning.row_block_size and not (is_b_packed and params.k < k):
        # Consecutive tasks reuse the packed B, so smaller ones cost nothing, and they balance the load.
        split_count = min(tasks.mc // tuning.row_block_size, gemm.cycles // (4 * tuning.task_cycles * thread_count))
        tasks.mc = compute_block_size(
            tasks.mc, tasks.mc // max(1, min(split_count, context.tuning.max_row_splits)), params.mr
        )


@jitable
def _choose_row_block_size(gemm: GemmDescriptor, context: KernelContext) -> int:
    """The packed A and the buffered accumulators of a row block should stay in the L1 cache."""
    params = gemm.params
    tuning = context.tuning
    mc = gemm.tasks.mc
    is_dot = gemm.strategy == Strategy.DOT
    is_buffered = gemm.scratch.acc_offset != IN_PLACE
    row_block_size = tuning.row_block_size
    a_row_bytes = params.k * context.packed_element_bytes if gemm.scratch.a_offset != IN_PLACE else 0
    acc_row_bytes = params.n * context.acc_bytes if is_buffered else 0
    if params.nr < params.n <= tuning.few_panels * params.nr and params.k < tuning.short_k and not is_buffered:
        acc_row_bytes = params.n * context.acc_bytes // 2  # tile loops run along M, so they revisit each row
    if (a_row_bytes + acc_row_bytes) * mc <= tuning.l1_bytes and (not is_dot or mc <= row_block_size):
        return mc
    row_count = tuning.l1_block_bytes // max(a_row_bytes + acc_row_bytes, 1)
    is_store_bound = is_buffered and acc_row_bytes >= tuning.store_cost * params.k and not is_dot
    if is_store_bound and row_count < row_block_size < mc:
        return (
            row_block_size // 2
            if 4 * row_count >= row_block_size or context.capabilities.operand_sum_bytes
            else params.mr
        )
    return min(mc, max(1, row_count // row_block_size) * row_block_size)


@jitable
def _choose_batch_block_size(gemm: GemmDescriptor, context: KernelContext) -> int:
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = max(gemm.params.k, 1)
    axis = gemm.batch_axes[0]
    tuning = context.tuning
    scratch = gemm.scratch
    thread_count = gemm.tasks.thread_count
    lane_count = context.lane_count
    is_along_batch = get_vector_axis(gemm.strategy) == VectorAxis.BATCH
    # Along the batch, a shared B is repeated in every lane.
    is_b_packed_once = scratch.b_offset != IN_PLACE and is_rhs_shared(gemm) and not is_along_batch
    line_count = (m if scratch.a_offset != IN_PLACE else 0) + (
        0 if scratch.b_offset == IN_PLACE or is_b_packed_once else n
    )
    matrix_bytes = line_count * k * context.packed_element_bytes + (m + n) * context.capabilities.operand_sum_bytes
    matrix_bytes += m * n * context.acc_bytes if scratch.acc_offset != IN_PLACE else 0
    granularity = 1
    is_innermost = is_contiguous(axis, context, Operand.A) or is_contiguous(axis, context, Operand.B)
    if is_innermost and matrix_bytes * lane_count <= tuning.l2_bytes:  # whole vectors, and whole cache lines
        granularity = lane_count * (4 if 8 * lane_count * matrix_bytes <= tuning.l2_bytes else 1)
        while granularity > 1 and gemm.matrix_count < 2 * granularity * thread_count and thread_count > 1:
            granularity //= 2
    if is_along_batch:
        granularity = max(granularity, lane_count)
    max_size = axis.size
    if thread_count > 1:
        tasks_per_thread = context.tuning.tasks_per_thread if gemm.cycles >= context.tuning.long_cycles else 2
        task_cycles = min(tuning.task_cycles, gemm.cycles // (tasks_per_thread * thread_count))
        max_size = task_cycles * gemm.matrix_count * gemm.tasks.n_block_count // gemm.cycles
    if gemm.strategy == Strategy.BATCH_CONTIGUOUS:  # the prefetcher needs long runs
        max_size = max(max_size, min(ceil_div(axis.size, thread_count), tuning.cache_way_bytes // context.acc_bytes))
    if matrix_bytes:
        max_size = min(max_size, tuning.l1_block_bytes // matrix_bytes)
    if is_b_packed_once and k < gemm.k_axis.size:  # B is packed again for each task
        max_size = min(ceil_div(axis.size, thread_count), 8 * tuning.row_block_size // m)
        max_size = min(max_size, tuning.l2_bytes // 2 // max(matrix_bytes, 1))
    return min(axis.size, compute_block_size(axis.size, max_size, granularity))
