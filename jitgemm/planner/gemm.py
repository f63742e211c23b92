"""The planner's entry: completes a descriptor whose operands are bound to its axes."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.codegen.params import NO_DIAGONAL, IndexView
from jitgemm.jit.compiler import jitable
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, Strategy, get_context, set_view_strides
from jitgemm.planner.axes import coalesce_axes, is_contiguous
from jitgemm.planner.blocking import partition_output
from jitgemm.planner.cost import estimate_cycles
from jitgemm.planner.k_partition import partition_k
from jitgemm.planner.placement import choose_placement
from jitgemm.planner.scratch_layout import compute_scratch_layout
from jitgemm.planner.strategy import choose_strategy, get_vector_axis
from jitgemm.planner.tiling import choose_loop_order, choose_tile


@jitable
def plan_gemm(gemm: GemmDescriptor, thread_limit: int, is_specialized: bool) -> None:
    """The result must not be empty. On entry, `gemm.is_symmetric` says whether A and B have the same address.

    With `is_specialized`, plan for a macrokernel that will be compiled for the constants in `gemm.params`.
    """
    context = get_context(gemm)
    params = gemm.params
    tasks = gemm.tasks
    coalesce_axes(gemm, context)
    gemm.strategy = choose_strategy(gemm, context, is_specialized)
    choose_tile(gemm, context)
    gemm.is_symmetric = gemm.is_symmetric != 0 and _is_triangle_profitable(gemm, context)
    gemm.cycles = estimate_cycles(gemm, context)
    partition_k(gemm, context)
    choose_placement(gemm, context, is_specialized)
    partition_output(gemm, context, thread_limit)
    choose_loop_order(gemm, context, is_specialized)
    compute_scratch_layout(gemm, context)

    params.accumulate = False
    params.applies_epilogue = True
    params.diagonal = NO_DIAGONAL
    _set_index_view(params.a_indices, gemm, Operand.A)
    _set_index_view(params.b_indices, gemm, Operand.B)
    params.addend.batch_stride, params.addend.row_stride, params.addend.col_stride = 0, 0, 0
    if gemm.has_fused_epilogue and gemm.has_c:
        set_view_strides(params.addend, gemm, Operand.C, gemm.m_axis, gemm.n_axis)
    gemm.macrokernel_slot = _select_macrokernel(gemm, context)
    gemm.specialized_macrokernel = 0
    is_one_block = tasks.task_count == 1 and params.m == gemm.m_axis.size and params.k == gemm.k_axis.size
    gemm.is_direct = is_one_block and gemm.scratch.size | gemm.is_symmetric | gemm.is_indexed == 0
    gemm.kernel_mask = _collect_kernels(gemm, context)


@jitable
def _is_triangle_profitable(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether B is the transpose of A, and skipping the lower triangle saves more than mirroring costs."""
    n = gemm.n_axis.size
    a = gemm.lhs
    b = gemm.rhs
    if (
        not context.capabilities.can_compute_triangle
        or gemm.has_c
        or gemm.is_indexed
        or gemm.strategy != Strategy.OUTER
    ):
        return False
    if gemm.m_axis.size != n or n <= gemm.params.nr or gemm.k_axis.size < context.tuning.short_k:
        return False
    for level in range(gemm.batch_rank):
        if gemm.batch_axes[level].strides[a] != gemm.batch_axes[level].strides[b]:
            return False
    return gemm.m_axis.strides[a] == gemm.n_axis.strides[b] and gemm.k_axis.strides[a] == gemm.k_axis.strides[b]


@jitable
def _set_index_view(view: IndexView, gemm: GemmDescriptor, operand: int) -> None:
    view.scale = gemm.index_strides[operand] if gemm.params.batch_size > 1 else 0
    view.batch_stride = gemm.batch_axes[0].strides[Operand.A_INDICES + operand] if view.scale else 0


@jitable
def _select_macrokernel(gemm: GemmDescriptor, context: KernelContext) -> int:
    vector_axis = get_vector_axis(gemm.strategy)
    is_converting = gemm.scratch.b_offset == IN_PLACE and not context.traits[gemm.rhs].is_native
    if vector_axis == VectorAxis.BATCH:
        return KernelSlot.MACROKERNEL_BATCH
    if vector_axis == VectorAxis.K:
        return KernelSlot.MACROKERNEL_K_CONVERTING if is_converting else KernelSlot.MACROKERNEL_K
    if gemm.scratch.b_offset == IN_PLACE and not (
        gemm.prepacked_b.width or is_contiguous(gemm.n_axis, context, gemm.rhs)
    ):
        return KernelSlot.MACROKERNEL_N_STRIDED_FUSED if gemm.has_fused_epilogue else KernelSlot.MACROKERNEL_N_STRIDED
    if gemm.has_fused_epilogue:
        return KernelSlot.MACROKERNEL_N_FUSED
    return KernelSlot.MACROKERNEL_N_CONVERTING if is_converting else KernelSlot.MACROKERNEL_N


@jitable
def _collect_kernels(gemm: GemmDescriptor, context: KernelContext) -> int:
    """Return the mask of the slots that running the descriptor calls."""
    scratch = gemm.scratch
    pack = 1 << KernelSlot.PACK
    copy = 1 << KernelSlot.COPY_DISPATCH
    mask = 1 << gemm.macrokernel_slot | (0 if gemm.is_direct else 1 << KernelSlot.DRIVER)
    mask |= context.capabilities.required_kernel_mask
    if scratch.a_offset != IN_PLACE:
        mask |= pack | copy | 1 << context.traits[gemm.lhs].copy_slot
    if scratch.b_offset != IN_PLACE:
        traits = context.traits[gemm.rhs]
        is_along_n = get_vector_axis(gemm.strategy) == VectorAxis.N
        if not gemm.prepacked_b.width or scratch.unpack_offset != IN_PLACE:
            mask |= 1 << traits.interleave_slot if context.k_pack > 1 and is_along_n else copy | 1 << traits.copy_slot
        mask |= pack | context.prepacked.unpack_kernel_mask
    if scratch.acc_offset != IN_PLACE:
        mask |= 1 << KernelSlot.OUTPUT_STAGE | copy | 1 << KernelSlot.COPY_OUT
    if gemm.tasks.split_k_count > 1:
        mask |= 1 << KernelSlot.ADD_PARTIAL_SUMS
    if gemm.has_epilogue:
        mask |= 1 << KernelSlot.OUTPUT_STAGE | 1 << KernelSlot.EPILOGUE
        if gemm.has_c and context.capabilities.packs_addend:
            mask |= pack | 1 << KernelSlot.COPY_C
    if gemm.is_symmetric:
        mask |= 1 << KernelSlot.MIRROR | copy | 1 << KernelSlot.RAW_COPY_OUT
    return mask
