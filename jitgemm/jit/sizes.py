"""Integer arithmetic on sizes, for compiled code and for Python."""

from __future__ import annotations

from jitgemm.jit.compiler import jitable


@jitable
def ceil_div(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


@jitable
def round_up(size: int, granularity: int) -> int:
    return ceil_div(size, granularity) * granularity


@jitable
def compute_block_size(size: int, max_block_size: int, granularity: int) -> int:
    """Return a balanced block size near `max_block_size`, rounded up to `granularity`, or `size` if one block does."""
    if size <= max_block_size or size <= granularity:
        return size
    return round_up(ceil_div(size, ceil_div(size, max(max_block_size, granularity))), granularity)
