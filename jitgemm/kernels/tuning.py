"""The planner's tunable thresholds: one record per CPU target.

All values were measured on two cores of an AMD EPYC, Zen 3 (AVX2) and Zen 5 (AVX-512), except where a field says
otherwise. The Arm and baseline targets have the x86 values, unmeasured. A field marked [order] sets the summation
order, so changing it changes the bits of results.
"""

from __future__ import annotations

from jitgemm.jit.structs import Struct
from jitgemm.targets import CpuTarget


class Tuning(Struct):
    l1_block_bytes: int  # the part of the L1 cache that one packed block may fill
    l1_bytes: int  # an operand block that spans no more stays in the L1 cache without packing
    l2_bytes: int
    task_cycles: int  # the target cost of a task that consists of whole matrices

    max_kc: int  # [order] terms that one lane adds sequentially, which bounds the rounding error
    max_strided_kc: int  # [order] the same where the columns of A are a cache line or more apart (Zen 3 only)
    max_dot_kc: int  # [order] the same where vectors lie along K
    max_batch_kc: int  # [order] the same where vectors lie along the batch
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

    max_specialized_dimension: int  # specialization pays if the block's K or N is at most this,
    max_specialized_rows: int  # or if M is at most this, which is also the height of the tallest specialized tile
    min_specialized_cycles: int  # below this, a call's time is not in the macrokernel


def get_tuning(target: CpuTarget) -> Tuning:
    return Tuning(
        l1_block_bytes=16 << 10,
        l1_bytes=32 << 10,
        l2_bytes=target.l2_bytes,
        task_cycles=20_000,
        max_kc=384,
        max_strided_kc=128,
        max_dot_kc=256,
        max_batch_kc=64,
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
