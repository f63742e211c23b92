"""Chooses the register tile, and the order in which tiles cover a block."""

from __future__ import annotations

from jitgemm.codegen.microkernel import MEDIUM_TILE_ROWS, VectorAxis
from jitgemm.codegen.params import LoopOrder, MacrokernelParams
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div, compute_block_size
from jitgemm.kernels.context import KernelContext
from jitgemm.kernels.descriptor import GemmDescriptor, Strategy
from jitgemm.planner.strategy import get_vector_axis


@jitable
def choose_panel_width(context: KernelContext, n: int) -> int:
    return compute_block_size(n, context.tile_vector_count * context.lane_count, context.lane_count)


@jitable
def is_prepacked_b_readable(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether B is prepacked, in a layout that the microkernel of this context can read."""
    width = gemm.prepacked_b.width
    if not (width and context.prepacked.is_readable):
        return False
    has_whole_vectors = width % context.lane_count == 0 or width >= gemm.n_axis.size
    return has_whole_vectors and width <= context.tile_vector_count * context.lane_count


@jitable
def set_outer_tile(params: MacrokernelParams, context: KernelContext, m: int, nr: int) -> None:
    """The tile for vectors along N and panels of width `nr`."""
    params.nr = nr
    params.mr = context.tile_row_counts[ceil_div(nr, context.lane_count)]
    if params.mr < m <= 2 * MEDIUM_TILE_ROWS:  # a tail tile of one or two rows would be bound by latency
        params.mr = min(params.mr, MEDIUM_TILE_ROWS)
    params.max_panel_span = (
        context.panel_spans[min(m, 3)] if nr == context.tile_vector_count * context.lane_count else 1
    )


@jitable
def choose_tile(gemm: GemmDescriptor, context: KernelContext) -> None:
    params = gemm.params
    vector_axis = get_vector_axis(gemm.strategy)
    n = gemm.n_axis.size
    params.max_panel_span = 1
    if vector_axis == VectorAxis.K:
        params.mr = context.dot_mr
        params.nr = context.dot_nr if n > 2 else 1
    elif vector_axis == VectorAxis.BATCH:
        params.mr, params.nr = context.batch_mr, context.batch_nr
    else:
        nr = gemm.prepacked_b.width if is_prepacked_b_readable(gemm, context) else choose_panel_width(context, n)
        set_outer_tile(params, context, gemm.m_axis.size, nr)
        if gemm.m_axis.size <= context.prepacked.max_in_place_rows:
            params.mr = min(params.mr, context.prepacked.max_in_place_tile_rows)


@jitable
def choose_loop_order(gemm: GemmDescriptor, context: KernelContext, is_specialized: bool) -> None:
    """A tile loop should be long, keep the operand that it reuses in the cache, and write few streams of results."""
    params, tuning = gemm.params, context.tuning
    row_tile_count = ceil_div(params.m, params.mr)
    col_tile_count = ceil_div(params.n, params.nr * params.max_panel_span)
    params.max_batch_tiles = params.batch_size
    if row_tile_count * col_tile_count > 1:
        matrix_bytes = (params.m * params.k + params.k * params.n + params.m * params.n) * context.acc_bytes
        matrix_bytes *= context.lane_count if get_vector_axis(gemm.strategy) == VectorAxis.BATCH else 1
        is_streamed = gemm.strategy == Strategy.BATCH_CONTIGUOUS  # the prefetcher needs long runs
        loop_bytes = tuning.l2_bytes // 4 if is_streamed else tuning.l1_block_bytes // 2
        params.max_batch_tiles = min(loop_bytes // matrix_bytes, params.batch_size)
    if params.k < tuning.short_k and (col_tile_count > tuning.few_panels or not is_specialized):
        prefers_rows = col_tile_count > tuning.few_panels
    else:
        prefers_rows = params.m > tuning.row_block_size
    can_loop_over_batch = not (is_specialized or gemm.is_indexed)
    if gemm.is_symmetric:  # the macrokernel ends each column of tiles at the diagonal
        params.loop_order = LoopOrder.M
    elif can_loop_over_batch and params.max_batch_tiles > max(row_tile_count, col_tile_count):
        params.loop_order = LoopOrder.BATCH
    elif row_tile_count == 1 or (col_tile_count > 1 and gemm.strategy != Strategy.DOT and prefers_rows):
        params.loop_order = LoopOrder.N
    else:
        params.loop_order = LoopOrder.M
