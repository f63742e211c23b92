"""The softmax step of attention, for a block of queries and a block of keys."""

from __future__ import annotations

from collections.abc import Callable

from jitgemm.codegen.softmax import STATISTICS_BYTES, Softmax, SoftmaxParams
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.pointers import cast_to_struct, copy_struct, stack_allocate
from jitgemm.jit.structs import Struct


class SoftmaxBlock(Struct):
    """Rows are ordered by query position, and within a position by the query heads that share a key head."""

    first_row: SoftmaxParams  # its `visible_count` may be negative, and grows by one per position
    position_count: int
    group_size: int
    scores_row_stride: int  # of the mask too
    output_row_stride: int
    is_normalizing: bool  # all keys have been processed


def build_softmax(softmax: Softmax) -> Callable[[int], int]:
    update_row, normalize_row = make_intrinsic(softmax.update_row), make_intrinsic(softmax.normalize_row)

    def run_softmax(block_address: int) -> int:
        block = cast_to_struct(SoftmaxBlock, block_address)
        row = stack_allocate(SoftmaxParams)
        copy_struct(row, block.first_row)
        for position in range(block.position_count):
            row.visible_count = max(0, min(block.first_row.visible_count + position, row.key_count))
            for _ in range(block.group_size):
                if block.is_normalizing:
                    normalize_row(row)
                else:
                    update_row(row)
                row.scores, row.mask = row.scores + block.scores_row_stride, row.mask + block.scores_row_stride
                row.output = row.output + block.output_row_stride
                row.statistics = row.statistics + STATISTICS_BYTES
        return 0

    return run_softmax
