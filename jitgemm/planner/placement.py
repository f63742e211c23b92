"""Decides which operands the microkernel uses in place, and which go through scratch."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, Strategy, is_rhs_shared
from jitgemm.planner.axes import is_contiguous
from jitgemm.planner.strategy import get_vector_axis, is_gathering_profitable
from jitgemm.planner.tiling import is_prepacked_b_readable
from jitgemm.targets import CACHE_LINE_BYTES


@jitable
def choose_placement(gemm: GemmDescriptor, context: KernelContext, is_specialized: bool) -> None:
    """Set each scratch offset to IN_PLACE, or provisionally to 0, and choose how the epilogue runs."""
    vector_axis = get_vector_axis(gemm.strategy)
    a_traits = context.traits[gemm.lhs]
    b_traits = context.traits[gemm.rhs]
    out_axis = gemm.n_axis
    if vector_axis == VectorAxis.BATCH:
        out_axis = gemm.batch_axes[0]
        # The elements of a matrix lie a whole batch apart, so larger matrices would evict their own cache lines.
        is_small = max(gemm.m_axis.size, gemm.n_axis.size) <= context.tuning.tiny_dimension
        can_load = is_small and gemm.strategy == Strategy.BATCH_CONTIGUOUS
        can_load = can_load and (context.supports_mask != 0 or out_axis.size % context.lane_count == 0)
        can_load = can_load and not _has_set_conflicts(gemm, context)
        is_a_in_place = can_load and is_contiguous(out_axis, context, gemm.lhs)
        is_b_in_place = can_load and b_traits.is_native != 0 and is_contiguous(out_axis, context, gemm.rhs)
    elif vector_axis == VectorAxis.K:
        is_a_in_place = is_contiguous(gemm.k_axis, context, gemm.lhs)
        is_b_readable = b_traits.is_native | b_traits.is_convertible != 0
        is_b_in_place = is_b_readable and is_contiguous(gemm.k_axis, context, gemm.rhs)
    else:
        is_a_in_place = _is_a_usable_in_place(gemm, context)
        is_b_in_place = _is_b_usable_in_place(gemm, context)
        if is_specialized and is_gathering_profitable(gemm, context):
            is_b_in_place = True
            gemm.params.max_panel_span = 1
    is_acc_in_place = context.traits[Operand.OUT].is_native != 0 and is_contiguous(out_axis, context, Operand.OUT)
    is_acc_in_place = is_acc_in_place and gemm.tasks.split_k_count == 1 and gemm.strategy != Strategy.STREAM

    is_epilogue_required = context.capabilities.required_kernel_mask >> KernelSlot.EPILOGUE & 1
    gemm.has_epilogue = gemm.has_scaling | gemm.has_c | context.has_activation | is_epilogue_required != 0
    gemm.has_fused_epilogue = False
    if gemm.has_epilogue and not is_epilogue_required:
        is_b_native = b_traits.is_native != 0 or not is_b_in_place
        if is_acc_in_place and is_b_native and vector_axis == VectorAxis.N and _can_fuse_epilogue(gemm, context):
            gemm.has_epilogue, gemm.has_fused_epilogue = False, True
        else:
            is_acc_in_place = False
    gemm.scratch.a_offset = IN_PLACE if is_a_in_place and a_traits.is_native else 0
    gemm.scratch.b_offset = IN_PLACE if is_b_in_place else 0
    gemm.scratch.acc_offset = IN_PLACE if is_acc_in_place else 0


@jitable
def _has_set_conflicts(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether a tile along the batch reads more cache lines from one set than the set has ways."""
    a_stride, b_stride = abs(gemm.k_axis.strides[gemm.lhs]), abs(gemm.k_axis.strides[gemm.rhs])
    line_count = gemm.params.k * (gemm.m_axis.size + gemm.n_axis.size)
    return (
        a_stride | b_stride
    ) % context.tuning.cache_way_bytes == 0 and line_count > context.tuning.max_conflicting_lines


@jitable
def _can_fuse_epilogue(gemm: GemmDescriptor, context: KernelContext) -> bool:
    if not context.has_fused_epilogue or gemm.has_scaling or gemm.has_c != context.has_c_dtype:
        return False
    if not gemm.has_c:
        return True
    may_overwrite_c = gemm.is_c_like_out != 0 and gemm.params.k < gemm.k_axis.size
    return not may_overwrite_c and is_contiguous(gemm.n_axis, context, Operand.C)


@jitable
def _is_a_usable_in_place(gemm: GemmDescriptor, context: KernelContext) -> bool:
    k = gemm.k_axis.size
    batch_axis = gemm.batch_axes[0]
    if context.k_alignment > 1:
        return is_contiguous(gemm.k_axis, context, gemm.lhs) and k % context.k_alignment == 0
    if batch_axis.size >= 4 and is_contiguous(batch_axis, context, gemm.lhs) and gemm.m_axis.size * k > 64:
        return False  # each element has a cache line of its own
    stride = abs(gemm.k_axis.strides[gemm.lhs])
    is_compact = stride <= CACHE_LINE_BYTES or stride * gemm.params.k <= 8 * context.tuning.l1_bytes
    return is_compact or gemm.n_axis.size <= gemm.params.nr or gemm.strategy == Strategy.STREAM


@jitable
def _is_b_usable_in_place(gemm: GemmDescriptor, context: KernelContext) -> bool:
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    traits = context.traits[gemm.rhs]
    tuning = context.tuning
    if gemm.prepacked_b.width:
        return m <= context.prepacked.max_in_place_rows and is_prepacked_b_readable(gemm, context)
    if context.k_pack > 1 or not is_contiguous(gemm.n_axis, context, gemm.rhs):
        return False
    if not (traits.supports_mask or n >= context.lane_count):
        return False
    if not traits.is_native:
        return traits.is_convertible != 0 and m <= 2 * tuning.row_block_size
    pass_count = ceil_div(m, gemm.params.mr) * (gemm.batch_axes[0].size if is_rhs_shared(gemm) else 1)
    row_stride = abs(gemm.k_axis.strides[gemm.rhs])
    has_conflicts = row_stride % tuning.conflict_stride_bytes == 0 and n > gemm.params.nr
    is_compact = row_stride * gemm.params.k <= (2 if pass_count <= 16 else 1) * tuning.l1_bytes
    return is_compact or pass_count <= (2 if has_conflicts else 4) or gemm.strategy == Strategy.STREAM
