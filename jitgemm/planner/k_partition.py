"""Partitions K into blocks and parts. These set the summation order, so they ignore threads and specialization."""

from __future__ import annotations

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.jit.compiler import jitable
from jitgemm.jit.sizes import ceil_div, compute_block_size, round_up
from jitgemm.kernels.context import KernelContext
from jitgemm.kernels.descriptor import GemmDescriptor, Strategy
from jitgemm.planner.strategy import get_vector_axis
from jitgemm.targets import CACHE_LINE_BYTES

_MAX_SPLIT_K_MATRICES = 16  # a larger batch has enough tasks


@jitable
def _has_long_strided_k(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether a tile reads a cache line of A per element of K, and the result is small enough to be revisited."""
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    tuning = context.tuning
    is_strided = abs(gemm.k_axis.strides[gemm.lhs]) >= CACHE_LINE_BYTES and not gemm.prepacked_b.width
    return is_strided and k > tuning.max_kc and m * n * context.acc_bytes <= tuning.nominal_l2_bytes // 2


@jitable
def _has_batch_streams(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether the product is dot products along the batch, with a long row of memory for each element of K."""
    stride = abs(gemm.k_axis.strides[gemm.lhs]) | abs(gemm.k_axis.strides[gemm.rhs])
    has_many_streams = 2 * gemm.k_axis.size > context.tuning.prefetch_stream_count
    is_dot_product = gemm.strategy == Strategy.BATCH_CONTIGUOUS and gemm.m_axis.size * gemm.n_axis.size == 1
    is_long = stride >= context.tuning.cache_way_bytes // 2
    return is_dot_product and is_long and (has_many_streams or stride % context.tuning.cache_way_bytes == 0)


@jitable
def partition_k(gemm: GemmDescriptor, context: KernelContext) -> None:
    m = gemm.m_axis.size
    n = gemm.n_axis.size
    k = gemm.k_axis.size
    params = gemm.params
    tasks = gemm.tasks
    tuning = context.tuning
    granularity = context.k_granularity
    is_stream = gemm.strategy == Strategy.STREAM
    is_along_batch = get_vector_axis(gemm.strategy) == VectorAxis.BATCH
    has_batch_streams = _has_batch_streams(gemm, context)
    if gemm.strategy == Strategy.DOT:
        granularity = context.lane_count * context.k_pack
        # A single row leaves room in the cache, and each block boundary interrupts the prefetcher.
        max_kc = tuning.max_dot_kc * granularity * (2 if m == 1 else 1)
    elif is_stream:  # each row of B in the block is one prefetch stream
        max_kc = (8 if m <= 2 else 16 if m <= 8 else 32) * context.k_pack
    elif has_batch_streams:  # so that the rows of a block fit in the ways of one cache set
        granularity = 1
        max_kc = tuning.max_batch_stream_kc
    elif is_along_batch:
        max_kc = tuning.max_batch_kc
    else:
        max_kc = (tuning.max_strided_kc if _has_long_strided_k(gemm, context) else tuning.max_kc) * context.k_pack
    params.k = compute_block_size(k, max_kc, granularity)
    tasks.split_k_size = k
    tasks.split_k_count = 1

    can_split = context.capabilities.can_split_k != 0 and not is_along_batch and params.k != k
    result_bytes = gemm.matrix_count * m * n * context.acc_bytes
    is_result_small = result_bytes <= tuning.max_split_k_result_bytes * (2 if is_stream else 1)
    if (
        can_split
        and is_result_small
        and (is_stream or k >= 8 * max(m, n))
        and gemm.matrix_count < _MAX_SPLIT_K_MATRICES
    ):
        part_count = min(
            tuning.max_split_k_count,
            gemm.cycles // (gemm.matrix_count * tuning.split_k_task_cycles),
            k // ((16 if is_stream else 2) * params.k),
        )
        if part_count > 1:
            tasks.split_k_size = round_up(ceil_div(k, round_up(part_count, 2)), granularity)
            tasks.split_k_count = ceil_div(k, tasks.split_k_size)
            params.k = compute_block_size(tasks.split_k_size, max_kc, granularity)
    if (
        is_stream or has_batch_streams
    ):  # the blocks are added sequentially too, so their number is bounded like that of the terms
        min_kc = min(tasks.split_k_size // tuning.max_kc, tuning.max_kc)
        params.k = max(params.k, compute_block_size(tasks.split_k_size, min_kc, granularity))
