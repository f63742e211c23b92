"""One small matrix product, which bypasses the planner because planning would take longer than the product."""

from __future__ import annotations

from jitgemm.codegen.params import NO_DIAGONAL, LoopOrder, MacrokernelParams
from jitgemm.dispatch.hash_table import (
    mix_hash,
)
from jitgemm.dispatch.request import (
    ABSENT,
    Flag,
    Request,
    Status,
    begin_work,
    get_size,
    get_stride,
    require_kernels,
)
from jitgemm.dispatch.specialization.state import get_statistics
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline
from jitgemm.jit.pointers import get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand, call_kernel
from jitgemm.planner.strategy import MAX_SMALL_DIMENSION, wastes_lanes
from jitgemm.planner.tiling import choose_panel_width, set_outer_tile

NOT_SMALL = -1
_MAX_VOLUME_BYTES = 1 << 18  # M * N * K * itemsize; a larger product can use a second thread
_MIN_SPECIALIZED_VOLUME_BYTES = 1 << 13
_MIN_REPEAT_COUNT = 16
_SLOW_FLAGS = (
    Flag.TRANSPOSE_A | Flag.TRANSPOSE_B | Flag.A_IS_VECTOR | Flag.B_IS_VECTOR | Flag.HAS_SCALING | Flag.READS_C
)


class _MatrixShape(Struct):
    row_count: int
    col_count: int


@jitable
def try_small_gemm(request: Request, context: KernelContext) -> int:
    """Return a Status, or NOT_SMALL having done nothing.

    It accepts only products that the planner would sum in the order of K, so both paths give the same bits.
    """
    always_inline()
    a, b, out = request.operands[Operand.A], request.operands[Operand.B], request.operands[Operand.OUT]
    if a.ndim != 2 or b.ndim != 2 or request.flags & _SLOW_FLAGS or not context.has_plain_operands:
        return NOT_SMALL
    shape = stack_allocate(_MatrixShape)
    itemsize = context.acc_bytes
    k = get_size(a, 1)
    m, n = get_size(a, 0), get_size(b, 1)
    volume_bytes = m * n * k * itemsize
    if not 0 <= (m - 1) | (n - 2) | (k - 1) < MAX_SMALL_DIMENSION or volume_bytes > _MAX_VOLUME_BYTES:
        return NOT_SMALL
    if get_size(b, 0) != k or get_stride(b, 1) != itemsize or (n < m and wastes_lanes(context, n, k)):
        return NOT_SMALL
    if (n < context.lane_count and not context.supports_mask) or request.operand_count > Operand.A_INDICES:
        return NOT_SMALL
    if request.operand_count > Operand.C and request.operands[Operand.C].ndim != ABSENT:
        return NOT_SMALL
    if out.ndim != ABSENT:
        if out.ndim != 2 or get_size(out, 0) != m or get_size(out, 1) != n or get_stride(out, 1) != itemsize:
            return NOT_SMALL
        if get_stride(out, 0) < n * itemsize:  # `out` may overlap itself
            return NOT_SMALL
    if volume_bytes >= _MIN_SPECIALIZED_VOLUME_BYTES:
        is_counted = request.flags & Flag.AUTO_SPECIALIZE
        if request.flags & Flag.PREFER_SPECIALIZED or (is_counted and _is_repeated(request.context, m, n, k)):
            return NOT_SMALL

    shape.row_count, shape.col_count, request.result_ndim, request.result_shape = m, n, 2, get_address(shape)
    status = begin_work(request, volume_bytes // 64, 1) or require_kernels(request, 1 << KernelSlot.MACROKERNEL_N)
    if status != Status.DONE:
        return status
    params = stack_allocate(MacrokernelParams)
    params.batch_size = 1
    params.m = m
    params.n = n
    params.k = k
    params.accumulate = False
    set_outer_tile(params, context, m, choose_panel_width(context, n))
    params.panel_stride = params.nr * itemsize
    params.diagonal = NO_DIAGONAL
    params.a_indices.scale = 0
    params.b_indices.scale = 0
    params.loop_order = LoopOrder.M if m > params.mr else LoopOrder.N
    params.a.address = a.data
    params.a.row_stride = get_stride(a, 0)
    params.a.col_stride = get_stride(a, 1)
    params.b.address = b.data
    params.b.row_stride = get_stride(b, 0)
    params.acc.address = out.data
    params.acc.row_stride = get_stride(out, 0)
    params.acc.col_stride = itemsize
    return call_kernel(context, KernelSlot.MACROKERNEL_N, get_address(params))


@jitable
def _is_repeated(context: int, m: int, n: int, k: int) -> bool:
    """A shape that repeats goes to the planner, which times it for specialization."""
    signature = mix_hash(context, m << 16 | n << 8 | k)
    statistics = get_statistics(signature)
    if statistics.counted_signature != signature:
        statistics.counted_signature = signature
        statistics.call_count = 0
    if statistics.call_count < _MIN_REPEAT_COUNT:
        statistics.call_count += 1
        return False
    return True
