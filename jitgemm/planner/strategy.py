"""Chooses the strategy: the vectorized axis, and which operand goes on the left.

The strategy sets the summation order, so it never depends on the thread count or the alignment. Specialization only
chooses between BATCH_SMALL and OUTER, which add in the same order. That is why a call always gives the same bits.
"""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.jit.compiler import jitable
from jitgemm.kernels.context import KernelContext, Operand
from jitgemm.kernels.descriptor import Axis, GemmDescriptor, Strategy, is_rhs_shared
from jitgemm.planner.axes import is_contiguous, is_orientation_fixed, swap_axes

# The name in `Plan.kernel`, and the reason for the choice.
STRATEGIES = {
    Strategy.PREPACKED: ("packed", "b is prepacked, so every row takes the same path whatever M is"),
    Strategy.BATCH_CONTIGUOUS: ("across", "the batch axis is contiguous, so vectors lie along it"),
    Strategy.BATCH_SMALL: ("across", "a row would leave most lanes empty, so vectors lie along the batch"),
    Strategy.DOT: ("dot", "the result is skinny and K is long or contiguous, so vectors lie along K"),
    Strategy.STREAM: ("stream", "a few rows multiply a large matrix, which is read once, in memory order"),
    Strategy.OUTER: ("outer", "vectors lie along the rows of the result"),
}
MAX_SMALL_DIMENSION = 128  # of a product that may bypass the planner
_MIN_STREAMED_ROW_BYTES = 1024


@jitable
def get_vector_axis(strategy: int) -> int:
    if strategy == Strategy.DOT:
        return VectorAxis.K
    return VectorAxis.BATCH if Strategy.BATCH_CONTIGUOUS <= strategy <= Strategy.BATCH_SMALL else VectorAxis.N


@jitable
def choose_strategy(gemm: GemmDescriptor, context: KernelContext, is_specialized: bool) -> int:
    gemm.lhs, gemm.rhs = Operand.A, Operand.B
    if gemm.prepacked_b.width:
        return Strategy.PREPACKED
    if _is_batch_contiguous(gemm, context):
        return Strategy.BATCH_CONTIGUOUS
    if not is_orientation_fixed(gemm, context) and _is_transposition_profitable(gemm, context):
        gemm.lhs, gemm.rhs = Operand.B, Operand.A
        swap_axes(gemm, gemm.m_axis, gemm.n_axis)
    m, n, k = gemm.m_axis.size, gemm.n_axis.size, gemm.k_axis.size
    # So small a result is too few accumulators to hide the latency of a long K, and its B is cheap to transpose.
    is_latency_bound = (
        m <= context.tuning.max_latency_bound_rows
        and n <= context.tuning.max_latency_bound_cols
        and k > MAX_SMALL_DIMENSION
        and context.k_pack == 1
    )
    if is_latency_bound or _is_dot_profitable(gemm, context, m, gemm.n_axis, gemm.rhs):
        return Strategy.DOT
    has_contiguous_rows = is_contiguous(gemm.n_axis, context, gemm.rhs)
    tuning = context.tuning
    if _is_tiny_batch(gemm, context):
        is_b_readable = has_contiguous_rows or is_gathering_profitable(gemm, context)
        is_outer_faster = is_specialized and is_b_readable and k * m <= tuning.max_batch_kc * n
        return Strategy.OUTER if is_outer_faster else Strategy.BATCH_SMALL
    row_bytes = n * context.traits[gemm.rhs].itemsize
    is_large = row_bytes * k > tuning.nominal_l2_bytes // 2 and row_bytes >= _MIN_STREAMED_ROW_BYTES
    is_skinny = m <= tuning.max_skinny_rows and not is_rhs_shared(gemm)
    if is_large and is_skinny and has_contiguous_rows and k > tuning.prefetch_stream_count:
        return Strategy.STREAM
    return Strategy.OUTER


@jitable
def is_gathering_profitable(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether loading the strided rows of a tiny B element by element is faster than packing them."""
    m, n, k, tiny_dimension = gemm.m_axis.size, gemm.n_axis.size, gemm.k_axis.size, context.tuning.tiny_dimension
    if context.k_pack > 1 or gemm.prepacked_b.width or not context.traits[gemm.rhs].is_native or is_rhs_shared(gemm):
        return False
    is_tiny = max(m, 2 * n, k) <= 2 * tiny_dimension and m <= context.tuning.max_specialized_rows
    return is_tiny and not is_contiguous(gemm.n_axis, context, gemm.rhs)


@jitable
def _can_vectorize_batch(gemm: GemmDescriptor, context: KernelContext) -> bool:
    batch_size = gemm.batch_axes[0].size
    fills_lanes = batch_size > 1 and 2 * batch_size >= context.lane_count
    return fills_lanes and context.k_pack == 1 and not is_orientation_fixed(gemm, context)


@jitable
def _is_batch_contiguous(gemm: GemmDescriptor, context: KernelContext) -> bool:
    if not _can_vectorize_batch(gemm, context):
        return False
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    axis = gemm.batch_axes[0]
    tuning = context.tuning
    is_a_contiguous, is_b_contiguous = is_contiguous(axis, context, Operand.A), is_contiguous(axis, context, Operand.B)
    is_a_shared, is_b_shared = axis.strides[Operand.A] == 0, axis.strides[Operand.B] == 0
    if not ((is_a_contiguous and (is_b_contiguous or is_b_shared)) or (is_b_contiguous and is_a_shared)):
        return False
    block_bytes = ((m + n) * min(k, tuning.max_batch_kc) + m * n) * context.lane_count * context.acc_bytes
    is_outer_cheaper = n >= context.lane_count and (is_b_shared or m >= 2 * k)
    return block_bytes <= 2 * tuning.nominal_l2_bytes and (
        not is_outer_cheaper or is_contiguous(axis, context, Operand.OUT)
    )


@jitable
def _is_transposition_profitable(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Computing the transposed product turns a skinny N into a skinny M."""
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    lane_count = context.lane_count
    tiny_dimension = context.tuning.tiny_dimension
    if n >= m:  # a tiny vector times a transposed matrix is that matrix times the vector
        is_short_row = m == 1 and k < lane_count * context.k_pack
        return is_short_row and not is_contiguous(gemm.n_axis, context, Operand.B) and _is_tiny_batch(gemm, context)
    if _is_dot_profitable(gemm, context, n, gemm.m_axis, Operand.A):
        return True
    if (
        n == 1
        and k <= tiny_dimension
        and m >= 16 * lane_count
        and _is_dense(gemm.m_axis, gemm.k_axis, context, Operand.A)
    ):
        return True  # transposing A costs less than storing the results one at a time
    is_skinny = n == 1 or (2 * n <= lane_count <= m and k >= lane_count)
    return is_skinny and m > tiny_dimension and is_contiguous(gemm.m_axis, context, Operand.A)


@jitable
def _is_dot_profitable(
    gemm: GemmDescriptor, context: KernelContext, skinny_dim: int, long_axis: Axis, operand: int
) -> bool:
    """`operand` is the one with `long_axis`. Each result ends in a reduction over the lanes, which K must amortize."""
    k = gemm.k_axis.size
    k_per_vector = context.lane_count * context.k_pack
    if not is_contiguous(gemm.k_axis, context, operand):
        return False
    if long_axis.size > 1 and is_contiguous(long_axis, context, operand):
        return False
    if k < k_per_vector:  # one masked vector, where vectors along N would need padding or a transposition
        supports_mask = context.supports_mask & context.traits[Operand.A].supports_mask
        supports_mask &= context.traits[Operand.B].supports_mask
        fills_lanes = 2 * k >= skinny_dim * k_per_vector or (context.k_pack > 1 and skinny_dim <= 2)
        return supports_mask != 0 and fills_lanes and not _is_tiny_batch(gemm, context)
    if operand == Operand.B:  # the alternative transposes B, once for all matrices that share it
        skinny_dim *= gemm.batch_axes[0].size if is_rhs_shared(gemm) else 1
        return skinny_dim <= context.tuning.max_skinny_rows and 8 * k >= k_per_vector * skinny_dim * max(skinny_dim, 4)
    return wastes_lanes(context, skinny_dim, k)


@jitable
def wastes_lanes(context: KernelContext, n: int, k: int) -> bool:
    """Whether vectors along N would leave more lanes unused than vectors along K."""
    return 4 * n <= 3 * context.lane_count + 4 and k >= context.lane_count * context.k_pack * (2 * n - 1)


@jitable
def _is_tiny_batch(gemm: GemmDescriptor, context: KernelContext) -> bool:
    m, n, k, tiny_dimension = gemm.m_axis.size, gemm.n_axis.size, gemm.k_axis.size, context.tuning.tiny_dimension
    if max(m, 2 * n, k) > 2 * tiny_dimension or not _can_vectorize_batch(gemm, context):
        return False
    if not _is_dense(gemm.m_axis, gemm.k_axis, context, gemm.lhs):
        return False
    is_outer_slow = n <= 3 or m * n * k <= 64 or not is_contiguous(gemm.n_axis, context, gemm.rhs)
    return is_outer_slow and _is_dense(gemm.k_axis, gemm.n_axis, context, gemm.rhs)


@jitable
def _is_dense(first: Axis, second: Axis, context: KernelContext, operand: int) -> bool:
    itemsize = context.traits[operand].itemsize
    if is_contiguous(first, context, operand) and (
        second.size == 1 or second.strides[operand] == first.size * itemsize
    ):
        return True
    return is_contiguous(second, context, operand) and (
        first.size == 1 or first.strides[operand] == second.size * itemsize
    )
