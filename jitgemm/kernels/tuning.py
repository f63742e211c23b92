"""The planner's tunable thresholds: the same for all CPUs, apart from the cache sizes.

All values were measured on two cores of an AMD EPYC, Zen 3 (AVX2) and Zen 5 (AVX-512), except where a field says
otherwise. The Arm and baseline targets have the x86 values, unmeasured. A field marked [order] sets the summation
order, so changing it changes the bits of results.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path

from jitgemm.jit.structs import Struct
from jitgemm.targets import KIB, CpuTarget


class Tuning(Struct):
    l1_block_bytes: int  # the part of the L1 cache that one packed block may fill
    l1_bytes: int  # an operand block that spans no more stays in the L1 cache without packing
    l2_bytes: int
    nominal_l2_bytes: int  # [order] that of the CPU target, so that the order does not depend on the machine
    cache_way_bytes: int  # addresses that are a multiple of this apart share a set of the L1 cache
    max_conflicting_lines: int  # that a tile may read from one set
    conflict_stride_bytes: int  # rows that are a multiple of this apart map to few sets, so B is packed sooner
    padded_stride_bytes: int  # a packed row whose length is a multiple of this gets one more vector
    max_latency_bound_rows: int  # [order] a result up to this size has too few accumulators for a long K
    max_latency_bound_cols: int  # [order]
    tasks_per_thread: int  # enough for work stealing to balance the load
    max_row_splits: int  # of a task whose rows share a packed B
    long_cycles: int  # from here, balance matters more than the cost of planning and of extra tasks
    max_extra_blocks: int  # bounds the search for a partition among threads, like the next
    max_n_block_candidates: int
    balanced_share_percent: int  # of the mean, up to which the busiest thread's share has no penalty
    doubling_excess_percent: int  # the excess over that at which a partition's cost counts twice
    task_cycles: int  # the target cost of a task that consists of whole matrices

    max_kc: int  # [order] terms that one lane adds sequentially, which bounds the rounding error
    max_strided_kc: int  # [order] the same where the columns of A are a cache line or more apart (Zen 3 only)
    max_dot_kc: int  # [order] the same where vectors lie along K
    max_batch_kc: int  # [order] the same where vectors lie along the batch
    max_batch_stream_kc: int  # [order] the same for dot products whose elements of K are far apart (Zen 3 only)
    split_k_task_cycles: int  # [order] the minimum cost of one part of a split K
    max_split_k_count: int  # [order]
    max_split_k_result_bytes: int  # [order] K is split only for results up to this size

    tiny_dimension: int  # [order] elements; batches of matrices up to this size may be vectorized over the batch
    max_skinny_rows: int  # [order] rows up to which B is streamed or multiplied along K, instead of packed
    prefetch_stream_count: int  # [order] rows of B that the hardware prefetcher follows at once

    row_block_size: int  # rows that are packed, multiplied and stored together; a multiple of every tile height
    short_k: int  # below this K, the setup of tiles and panels takes much of the time
    few_panels: int  # up to this many panels, a tile loop along M beats one along N at short K
    max_buffered_bytes: int  # accumulators that wait in scratch for the next block of K
    max_operand_sum_count: int  # rows or columns of a task whose operand sums are kept
    max_decoded_rows: int  # up to this M, narrow weights are decoded in registers and not into scratch (Zen 3 only)

    # The cost model that divides one matrix among threads, in units of one multiply-add per output element.
    read_cost: int  # of an operand that is used in place
    pack_cost: int  # of an operand that is packed
    store_cost: int

    # The cost model that chooses the thread count.
    read_bytes_per_cycle: int
    write_bytes_per_cycle: int

    max_specialized_dimension: int  # specialization is faster if the block's K or N is at most this,
    max_specialized_rows: int  # or if M is at most this, which is also the height of the tallest specialized tile
    min_specialized_cycles: int  # below this, a call's time is not in the macrokernel


@cache
def read_cache_sizes(directory: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> tuple[int, int] | None:
    """Return the bytes of the L1 data cache and of the L2 cache, or None unless Linux reports them."""
    sizes = {}
    with suppress(OSError, ValueError):
        for index in directory.glob("index*"):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction":
                sizes[level] = int(size.removesuffix("K")) * KIB
    return (sizes["1"], sizes["2"]) if sizes.get("1") and sizes.get("2") else None


def get_tuning(target: CpuTarget) -> Tuning:
    l1_bytes, l2_bytes = read_cache_sizes() or (32 << 10, target.l2_bytes)
    return Tuning(
        l1_block_bytes=l1_bytes // 2,
        l1_bytes=l1_bytes,
        l2_bytes=l2_bytes,
        nominal_l2_bytes=target.l2_bytes,
        cache_way_bytes=4096,
        max_conflicting_lines=12,
        conflict_stride_bytes=512,
        padded_stride_bytes=1024,
        max_latency_bound_rows=3,
        max_latency_bound_cols=4,
        tasks_per_thread=8,
        max_row_splits=16,
        long_cycles=2_000_000,
        max_extra_blocks=12,
        max_n_block_candidates=64,
        balanced_share_percent=110,
        doubling_excess_percent=16,
        task_cycles=20_000,
        max_kc=384,
        max_strided_kc=128,
        max_dot_kc=256,
        max_batch_kc=64,
        max_batch_stream_kc=3,
        split_k_task_cycles=24_000,
        max_split_k_count=32,
        max_split_k_result_bytes=128 << 10,
        tiny_dimension=8,
        max_skinny_rows=16,
        prefetch_stream_count=40,
        row_block_size=48,
        short_k=32,
        few_panels=4,
        max_buffered_bytes=1 << 20,
        max_operand_sum_count=4096,
        max_decoded_rows=12,
        read_cost=8,
        pack_cost=32,
        store_cost=8,
        read_bytes_per_cycle=32,
        write_bytes_per_cycle=20,
        max_specialized_dimension=128,
        max_specialized_rows=12,
        min_specialized_cycles=150,
    )
