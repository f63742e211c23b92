"""Sets the strides of each block as the macrokernel sees it, and assigns scratch to the blocks that are packed."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.codegen.params import MatrixView
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div, round_up
from jitgemm.kernels.context import KernelContext, Operand
from jitgemm.kernels.descriptor import IN_PLACE, Axis, GemmDescriptor, set_view_strides
from jitgemm.planner.strategy import get_vector_axis
from jitgemm.planner.tiling import is_prepacked_b_readable
from jitgemm.targets import CACHE_LINE_BYTES


@jitable
def compute_scratch_layout(gemm: GemmDescriptor, context: KernelContext) -> None:
    params, scratch = gemm.params, gemm.scratch
    scratch.size = 0
    scratch.unpack_offset = IN_PLACE
    if scratch.a_offset == IN_PLACE:
        set_view_strides(params.a, gemm, gemm.lhs, gemm.m_axis, gemm.k_axis)
    else:
        scratch.a_offset = _allocate_scratch_region(gemm, _set_packed_a_strides(gemm, context))
    if scratch.b_offset == IN_PLACE:
        set_view_strides(params.b, gemm, gemm.rhs, gemm.k_axis, gemm.n_axis)
        params.panel_stride = gemm.prepacked_b.stride if gemm.prepacked_b.width else params.nr * params.b.col_stride
    else:
        is_unpacked_to_panels = context.prepacked.unpacks_to_panels != 0 and is_prepacked_b_readable(gemm, context)
        scratch.b_offset = _allocate_scratch_region(gemm, _set_packed_b_strides(gemm, context, is_unpacked_to_panels))
        if gemm.prepacked_b.width and not is_unpacked_to_panels:  # whole panels and vectors may overhang the block
            col_count = params.n + 2 * gemm.prepacked_b.width + context.lane_count
            size = round_up(params.k, 8) * col_count * context.prepacked.unpacked_itemsize
            scratch.unpack_offset = _allocate_scratch_region(gemm, size)
    if scratch.acc_offset == IN_PLACE:
        set_view_strides(params.acc, gemm, Operand.OUT, gemm.m_axis, gemm.n_axis)
    else:
        row_block_bytes = _set_buffer_strides(gemm, context)
        scratch.partial_sums_bytes = round_up(row_block_bytes, CACHE_LINE_BYTES)
        if gemm.tasks.split_k_count == 1:
            row_block_count = ceil_div(gemm.tasks.mc, params.m) if params.k < gemm.k_axis.size else 1
            scratch.acc_offset = _allocate_scratch_region(gemm, row_block_bytes * row_block_count)
        if gemm.has_c and context.capabilities.packs_addend:
            scratch.c_offset = _allocate_scratch_region(gemm, row_block_bytes)
    sum_bytes = context.capabilities.operand_sum_bytes
    if sum_bytes:
        scratch.a_sums_offset = _allocate_scratch_region(gemm, sum_bytes * params.batch_size * gemm.tasks.mc)
        scratch.b_sums_offset = _allocate_scratch_region(gemm, sum_bytes * params.batch_size * params.n)


@jitable
def _allocate_scratch_region(gemm: GemmDescriptor, size: int) -> int:
    """Regions are a cache line apart, because a vector store may overhang its region."""
    offset = gemm.scratch.size
    gemm.scratch.size += round_up(size, CACHE_LINE_BYTES) + CACHE_LINE_BYTES
    return offset


@jitable
def _pad_stride(size: int, context: KernelContext) -> int:
    """Short rows are dense. Long ones are aligned, and avoid strides that map to few cache sets."""
    vector_bytes = context.lane_count * context.acc_bytes
    if size < 4 * vector_bytes:
        return size
    size = round_up(size, vector_bytes)
    return size + (vector_bytes if size % context.tuning.padded_stride_bytes == 0 else 0)


@jitable
def _set_batch_stride(view: MatrixView, gemm: GemmDescriptor, operand: int, matrix_bytes: int) -> int:
    """Packed matrices are consecutive, and a broadcast one is packed once. Return the size of all."""
    is_shared = gemm.params.batch_size == 1 or gemm.batch_axes[0].strides[operand] == 0
    view.batch_stride = 0 if is_shared else matrix_bytes
    return matrix_bytes * (1 if is_shared else gemm.params.batch_size)


@jitable
def _set_batch_last_strides(
    view: MatrixView, gemm: GemmDescriptor, context: KernelContext, row_count: int, col_count: int, is_by_column: bool
) -> int:
    stride = _pad_stride(round_up(gemm.params.batch_size, context.lane_count) * context.acc_bytes, context)
    view.batch_stride = context.acc_bytes
    view.row_stride, view.col_stride = (stride, row_count * stride) if is_by_column else (col_count * stride, stride)
    return row_count * col_count * stride


@jitable
def _is_column_major(operand: int, row_axis: Axis, col_axis: Axis) -> bool:
    return row_axis.size > 1 and abs(row_axis.strides[operand]) < abs(col_axis.strides[operand])


@jitable
def _set_packed_a_strides(gemm: GemmDescriptor, context: KernelContext) -> int:
    params = gemm.params
    a = gemm.params.a
    itemsize = context.packed_element_bytes
    is_column_major = _is_column_major(gemm.lhs, gemm.m_axis, gemm.k_axis)
    vector_axis = get_vector_axis(gemm.strategy)
    if vector_axis == VectorAxis.BATCH:
        return _set_batch_last_strides(a, gemm, context, params.m, params.k, is_column_major)
    # Once a column-major row block exceeds the L1 cache, each panel of B would fetch a line of it per element of K.
    needs_transpose = params.n > params.nr and params.m * params.k * itemsize > context.tuning.l1_bytes
    if is_column_major and not needs_transpose and vector_axis == VectorAxis.N and context.k_alignment == 1:
        a.row_stride = itemsize
        a.col_stride = _pad_stride(params.m * itemsize, context)
        return _set_batch_stride(a, gemm, gemm.lhs, params.k * a.col_stride)
    a.row_stride = _pad_stride(round_up(params.k, context.k_alignment) * itemsize, context)
    a.col_stride = itemsize
    return _set_batch_stride(a, gemm, gemm.lhs, params.m * a.row_stride)


@jitable
def _set_packed_b_strides(gemm: GemmDescriptor, context: KernelContext, is_unpacked_to_panels: bool) -> int:
    params = gemm.params
    b = gemm.params.b
    itemsize = context.packed_element_bytes
    vector_axis = get_vector_axis(gemm.strategy)
    is_plain = context.k_pack == 1 and not is_unpacked_to_panels
    if vector_axis == VectorAxis.BATCH:
        is_column_major = _is_column_major(gemm.rhs, gemm.k_axis, gemm.n_axis)
        size = _set_batch_last_strides(b, gemm, context, params.k, params.n, is_column_major)
    elif vector_axis == VectorAxis.K:
        b.row_stride = itemsize
        b.col_stride = _pad_stride(params.k * itemsize, context)
        size = _set_batch_stride(b, gemm, gemm.rhs, params.n * b.col_stride)
    elif is_plain and 2 * params.k <= context.tuning.short_k and params.n > params.nr:  # one copy for all panels
        b.row_stride = _pad_stride(params.n * itemsize, context)
        b.col_stride = itemsize
        size = _set_batch_stride(b, gemm, gemm.rhs, params.k * b.row_stride)
    else:
        width = params.nr if is_plain and params.nr < context.lane_count else round_up(params.nr, context.lane_count)
        b.row_stride = width * itemsize
        b.col_stride = context.k_pack * itemsize
        params.panel_stride = round_up(params.k, context.k_alignment) * b.row_stride
        return _set_batch_stride(b, gemm, gemm.rhs, ceil_div(params.n, params.nr) * params.panel_stride)
    params.panel_stride = params.nr * b.col_stride
    return size


@jitable
def _set_buffer_strides(gemm: GemmDescriptor, context: KernelContext) -> int:
    """Return the size of the accumulators of one row block."""
    params = gemm.params
    acc = gemm.params.acc
    if get_vector_axis(gemm.strategy) == VectorAxis.BATCH:
        return _set_batch_last_strides(acc, gemm, context, params.m, params.n, False)
    acc.row_stride = params.n * context.acc_bytes
    acc.col_stride = context.acc_bytes
    if params.k < gemm.k_axis.size or gemm.tasks.n_block_count > 1:  # the epilogue's vectors must end with the rows
        acc.row_stride = _pad_stride(round_up(acc.row_stride, context.lane_count * context.acc_bytes), context)
    acc.batch_stride = params.m * acc.row_stride if params.batch_size > 1 else 0
    return params.batch_size * params.m * acc.row_stride
