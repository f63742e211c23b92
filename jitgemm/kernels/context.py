"""`KernelContext`: all that the planner and the driver know about one combination of dtypes on one CPU target."""

from __future__ import annotations

from enum import IntEnum
from typing import Annotated

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import call_function
from jitgemm.jit.structs import Struct
from jitgemm.kernels.tuning import Tuning


class Operand(IntEnum):
    """The order in which a call passes its operands. A call has a prefix of them."""

    A = 0
    B = 1
    OUT = 2
    SCALARS = 3  # alpha and beta
    C = 4  # or the bias of a quantized product
    A_INDICES = 5
    B_INDICES = 6
    A_ZERO = 7
    B_ZERO = 8
    B_SUMS = 9  # column sums of a prepacked B
    A_SCALE = 10
    B_SCALE = 11
    Y_SCALE = 12
    Y_ZERO = 13


OPERAND_COUNT = len(Operand)


class KernelSlot(IntEnum):
    """An index into `KernelContext.kernel_table`. Each function takes the address of the struct in its comment."""

    PLANNER = 0  # Request
    DRIVER = 1  # GemmArgs
    MIRROR = 2  # GemmArgs
    PACK = 3  # TaskState
    OUTPUT_STAGE = 4  # TaskState
    COPY_DISPATCH = 5  # CopyParams
    UNPACK_B = 6  # TaskState
    OPERAND_SUMS = 7  # TaskState
    EPILOGUE = 8  # TaskState
    ADD_PARTIAL_SUMS = 9  # ReductionParams
    MACROKERNEL_N = 10  # MacrokernelParams, like the next seven
    MACROKERNEL_K = 11
    MACROKERNEL_BATCH = 12
    MACROKERNEL_N_CONVERTING = 13  # widens or decodes B as it loads it
    MACROKERNEL_K_CONVERTING = 14
    MACROKERNEL_N_FUSED = 15  # adds C and applies relu in registers
    MACROKERNEL_N_STRIDED = 16  # loads the rows of B element by element
    MACROKERNEL_N_STRIDED_FUSED = 17
    COPY_A = 18  # CopyParams, like the next seven
    COPY_B = 19
    COPY_C = 20
    COPY_OUT = 21
    INTERLEAVE_A = 22
    INTERLEAVE_B = 23
    RAW_COPY_B = 24  # without conversion
    RAW_COPY_OUT = 25
    QUANTIZE_A = 26  # TaskState


def make_kernel_mask(*slots: KernelSlot) -> int:
    return sum(1 << slot for slot in slots)


class OperandTraits(Struct):
    """How an operand's dtype relates to the arithmetic."""

    itemsize: int
    is_native: bool  # the microkernel can use it in place
    is_convertible: bool  # as the right operand, a converting macrokernel can use it in place
    supports_mask: bool  # masked loads of it are cheap
    copy_slot: int
    interleave_slot: int


class PrepackedTraits(Struct):
    """How the layout of a prepacked B relates to the arithmetic."""

    is_readable: bool  # by a macrokernel, provided that the panel width fits its tile
    max_in_place_rows: int  # for a larger M, each block is unpacked once instead of being read by each tile
    max_in_place_tile_rows: int
    unpacks_to_panels: bool  # UNPACK_B gives the packed panels of a readable B; otherwise rows, which are then packed
    unpack_kernel_mask: int  # the slots that unpacking calls
    k_pack: int
    unpacked_itemsize: int


class Capabilities(Struct):
    """What a kernel variant allows the planner to do, and what it needs."""

    can_reorient: bool  # swap the operands, vectorize over the batch, or fold a batch axis into N
    can_split_k: bool
    can_specialize: bool
    can_compute_triangle: bool  # a @ a.mT is exactly symmetric
    packs_addend: bool  # the epilogue reads a copy of C, so that C may be `out`
    required_kernel_mask: int  # the slots that every product calls
    operand_sum_bytes: int  # of scratch for each row of A and each column of B, for OPERAND_SUMS


class KernelContext(Struct):
    """Filled by a `KernelVariant`. It lives until the process exits, so its address identifies it."""

    loaded_mask: int  # one bit per entry of `kernel_table` that is callable
    lane_count: int
    k_pack: int  # elements of K per lane
    k_alignment: int  # a row of A is padded with zeros to a multiple of this many elements
    k_granularity: int  # a block of K starts at a multiple of this
    packed_element_bytes: int
    acc_bytes: int
    supports_mask: bool  # masked loads of packed elements are cheap
    half_cycles_per_vector: int  # of multiply-adds

    tile_vector_count: int  # the widest tile with vectors along N
    tile_row_counts: Annotated[list[int], 5]  # by the tile's width in vectors
    panel_spans: Annotated[list[int], 4]  # by the tile's height, where 3 stands for any more
    dot_mr: int
    dot_nr: int
    batch_mr: int
    batch_nr: int

    has_plain_operands: bool  # A, B and `out` are arrays of the accumulator's dtype, and there is no activation
    has_c_dtype: bool
    has_activation: bool
    has_fused_epilogue: bool  # MACROKERNEL_N_FUSED exists
    capabilities: Capabilities
    ones_addresses: Annotated[list[int], 3]  # by element size: a block of K filled with ones

    traits: Annotated[list[OperandTraits], Operand.C + 1]
    prepacked: PrepackedTraits
    kernel_table: Annotated[list[int], len(KernelSlot)]
    tuning: Tuning


@jitable
def call_kernel(context: KernelContext, slot: int, argument: int) -> int:
    return call_function(context.kernel_table[slot], argument)
