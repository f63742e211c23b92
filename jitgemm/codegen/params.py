"""The argument structs that generated code reads. Strides are in bytes; sizes and counts are in elements."""

from __future__ import annotations

from enum import IntEnum

from jitgemm.jit.structs import Struct


class MatrixView(Struct):
    """A strided batch of matrices. A stride may be negative, or 0 along a broadcast axis."""

    address: int  # of element (0, 0) of the first matrix
    batch_stride: int
    row_stride: int
    col_stride: int


class IndexView(Struct):
    """Gathers the matrices of an operand: matrix i starts `scale * indices[i]` bytes further."""

    address: int  # of int64 indices; not read if `scale` is 0
    batch_stride: int
    scale: int


NO_DIAGONAL = 1 << 62


class LoopOrder(IntEnum):
    """The axis of the macrokernel's innermost loop over tiles."""

    N = 0
    M = 1
    BATCH = 2


class MacrokernelParams(Struct):
    """One cache block: `acc (+)= a @ b` for `batch_size` matrices, in tiles of `mr` x `nr`."""

    batch_size: int
    m: int
    n: int
    k: int
    accumulate: bool  # add to `acc` instead of overwriting it
    mr: int  # rows per tile
    nr: int  # columns per panel of B
    panel_stride: int  # from one panel of B to the next
    max_panel_span: int  # maximum number of panels per tile; a power of two
    loop_order: LoopOrder
    max_batch_tiles: int  # maximum trip count of the innermost loop under LoopOrder.BATCH
    a: MatrixView  # m x k
    b: MatrixView  # k x n; the row and column strides apply within a panel
    acc: MatrixView  # m x n
    addend: MatrixView  # m x n, for a fused epilogue; contiguous along N
    applies_epilogue: bool  # this is the last block of K
    diagonal: int  # under LoopOrder.M, columns [0, j) need only rows [0, j + diagonal); or NO_DIAGONAL
    a_indices: IndexView  # not under LoopOrder.BATCH
    b_indices: IndexView


class CopyParams(Struct):
    """A copy of `batch_size` x `row_count` x `col_count` elements. `source` and `target` must not overlap."""

    batch_size: int
    row_count: int
    col_count: int
    source: MatrixView
    target: MatrixView
    copy_function: int  # address of the `build_copy` kernel for the dtypes; only `build_copy_dispatch` reads it


class RequantizeParams(Struct):
    """A block of one matrix's int32 accumulators, and the operands that broadcast over it.

    Batch strides are ignored. An operand that varies by column must be contiguous along that axis.
    """

    row_count: int
    col_count: int
    k: int  # the whole contraction length
    acc: MatrixView  # updated in place
    a_sums: MatrixView  # int32 sum over K of each row of A
    b_sums: MatrixView  # int32 sum over K of each column of B
    a_zero_point: MatrixView  # per tensor or per row, in A's dtype
    b_zero_point: MatrixView  # per tensor or per column, in B's dtype
    a_scale: MatrixView  # float32, per tensor or per row
    b_scale: MatrixView  # float32, per tensor or per column
    y_scale: MatrixView  # float32, per tensor
    y_zero_point: MatrixView  # per tensor, in the result's dtype
    bias: MatrixView  # float32
