"""The structs that the planner fills and the driver reads. Every stride and offset is in bytes."""

from __future__ import annotations

from enum import IntEnum
from typing import Annotated

from jitgemm.codegen.params import MacrokernelParams, MatrixView
from jitgemm.jit.compiler import jitable
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import OPERAND_COUNT, KernelContext, Operand
from jitgemm.spec.shapes import MAX_RANK

IN_PLACE = -1  # the scratch offset of an operand that is not packed


class Strategy(IntEnum):
    """`planner/strategy.py` chooses one, and says why."""

    PREPACKED = 0
    BATCH_CONTIGUOUS = 1
    BATCH_SMALL = 2
    DOT = 3
    STREAM = 4
    OUTER = 5


class Axis(Struct):
    size: int
    strides: Annotated[list[int], OPERAND_COUNT]  # 0 for an operand that is broadcast along the axis


class PanelLayout(Struct):
    """The panels of a prepacked B. Both fields are 0 for a plain array."""

    width: int  # columns
    stride: int


class TaskGrid(Struct):
    """A task is `params.batch_size` matrices, `mc` rows, up to `params.n` columns and `split_k_size` elements of K."""

    mc: int
    split_k_size: int
    batch_block_count: int  # along the first batch axis
    m_block_count: int
    n_block_count: int
    panel_count: int  # along all of N
    split_k_count: int
    task_count: int
    thread_count: int


class ScratchLayout(Struct):
    """Offsets into a worker's scratch buffer."""

    a_offset: int  # or IN_PLACE, like the next two
    b_offset: int
    acc_offset: int
    c_offset: int
    unpack_offset: int
    a_sums_offset: int
    b_sums_offset: int
    size: int
    partial_sums_bytes: int  # of one task, where K is split


class GemmDescriptor(Struct):
    """A planned GEMM without the addresses of its operands. Running it does not modify it."""

    context: int
    operand_count: int
    lhs: int  # A and B, or B and A where the transposed product is computed
    rhs: int
    strategy: int
    macrokernel_slot: int
    specialized_macrokernel: int  # address of a macrokernel with the constants of `params`, or 0
    kernel_mask: int  # one bit per `KernelSlot` that runs
    cycles: int  # estimated cost on one core
    is_direct: bool  # one call of the macrokernel computes everything
    has_c: bool
    is_c_like_out: bool  # C has the strides of `out`, so it may be `out` itself
    has_scaling: bool  # alpha, or the beta of a C that is read, is not 1
    has_epilogue: bool  # `KernelSlot.EPILOGUE` runs
    has_fused_epilogue: bool
    is_symmetric: bool  # only the upper triangle is computed, and then mirrored
    is_indexed: bool
    params: MacrokernelParams  # of a full block: one row block of a task over one block of K
    tasks: TaskGrid
    scratch: ScratchLayout
    prepacked_b: PanelLayout
    index_strides: Annotated[list[int], 2]  # of A and B per unit of their index arrays, or 0
    m_axis: Axis
    n_axis: Axis
    k_axis: Axis
    matrix_count: int
    batch_rank: int
    batch_axes: Annotated[list[Axis], MAX_RANK]  # innermost first; blocks run along the first


class GemmArgs(Struct):
    """One call of a descriptor."""

    descriptor: int
    first_scratch_slot: int  # the caller's worker index if it is itself a worker of a team, else 0
    partial_sums_address: int
    is_out_of_memory: bool
    addresses: Annotated[list[int], OPERAND_COUNT]


class PackedBlockKey(Struct):
    """Identifies the block in a scratch region, so that a broadcast block is packed once."""

    address: int
    batch_size: int
    row_count: int
    col_count: int


class TaskState(Struct):
    """A worker's position in the driver's loops."""

    args: int
    descriptor: int
    scratch_address: int
    task_index: int
    origins: Annotated[list[int], OPERAND_COUNT]  # each operand at the task's first matrix, row and column
    first_row: int
    first_col: int
    row_offset: int  # of the row block within the task
    k_offset: int
    operand_to_pack: int
    params: MacrokernelParams
    unpacked_b: MatrixView  # set by `KernelSlot.UNPACK_B`
    packed_keys: Annotated[list[PackedBlockKey], Operand.C + 1]


@jitable
def get_context(gemm: GemmDescriptor) -> KernelContext:
    return cast_to_struct(KernelContext, gemm.context)


@jitable
def is_rhs_shared(gemm: GemmDescriptor) -> bool:
    """Whether one right operand serves all matrices along the first batch axis."""
    batch_axis = gemm.batch_axes[0]
    return batch_axis.size > 1 and batch_axis.strides[gemm.rhs] == 0 and gemm.index_strides[gemm.rhs] == 0


@jitable
def get_outer_batch_offset(gemm: GemmDescriptor, operand: int, index: int) -> int:
    """The batch-index mapping: an operand's offset for a flat index over all batch axes but the first."""
    offset = 0
    for level in range(1, gemm.batch_rank):
        axis = gemm.batch_axes[level]
        offset += index % axis.size * axis.strides[operand]
        index //= axis.size
    return offset


@jitable
def set_view_strides(view: MatrixView, gemm: GemmDescriptor, operand: int, row_axis: Axis, col_axis: Axis) -> None:
    view.batch_stride = gemm.batch_axes[0].strides[operand]
    view.row_stride, view.col_stride = row_axis.strides[operand], col_axis.strides[operand]
