"""Kernels that copy a block between any two layouts and dtypes, for packing, conversion and storing the output.

Each takes the address of a CopyParams. A tail is covered by a last vector or tile that overlaps the previous one.
"""

from __future__ import annotations

from collections.abc import Callable

from jitgemm.codegen.copy_emitter import K_GROUP_BYTES, SUBTILE_SIZE, CopyEmitter
from jitgemm.codegen.params import CopyParams
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.intrinsics import call_function, optimize_for_size, zero_memory
from jitgemm.jit.pointers import cast_to_struct

_UNIT_AXIS_SORT_KEY = 1 << 62  # above any stride, so that an axis of size 1 becomes the outermost


def build_copy_dispatch() -> Callable[[int], int]:
    """Return a kernel that reorders and coalesces the axes of its CopyParams in place, then calls `copy_function`.

    The axis with the smallest target stride becomes the columns. The kernel is the same for all dtypes.
    """

    def dispatch_copy(params_address: int) -> int:
        params = cast_to_struct(CopyParams, params_address)
        source, target = params.source, params.target
        # An axis is (size, source stride, target stride, sort key).
        outer = (
            params.batch_size,
            source.batch_stride,
            target.batch_stride,
            abs(target.batch_stride) if params.batch_size > 1 else _UNIT_AXIS_SORT_KEY,
        )
        middle = (
            params.row_count,
            source.row_stride,
            target.row_stride,
            abs(target.row_stride) if params.row_count > 1 else _UNIT_AXIS_SORT_KEY,
        )
        inner = (
            params.col_count,
            source.col_stride,
            target.col_stride,
            abs(target.col_stride) if params.col_count > 1 else _UNIT_AXIS_SORT_KEY,
        )
        if middle[3] < inner[3]:
            middle, inner = inner, middle
        if outer[3] < middle[3]:
            outer, middle = middle, outer
        if middle[3] < inner[3]:
            middle, inner = inner, middle
        # Coalesce adjacent axes that form a single strided axis in both the source and the target.
        if outer[1] == middle[0] * middle[1] and outer[2] == middle[0] * middle[2]:
            outer, middle = (1, 0, 0, 0), (outer[0] * middle[0], middle[1], middle[2], 0)
        if middle[1] == inner[0] * inner[1] and middle[2] == inner[0] * inner[2]:
            outer, middle, inner = (1, 0, 0, 0), outer, (middle[0] * inner[0], inner[1], inner[2], 0)
        # The transposing path needs the smallest source stride on the rows.
        if outer[0] > 1 and abs(outer[1]) < abs(middle[1]) and abs(outer[1]) < abs(inner[1]):
            outer, middle = middle, outer
        params.batch_size, source.batch_stride, target.batch_stride = outer[0], outer[1], outer[2]
        params.row_count, source.row_stride, target.row_stride = middle[0], middle[1], middle[2]
        params.col_count, source.col_stride, target.col_stride = inner[0], inner[1], inner[2]
        return call_function(params.copy_function, params_address)

    return dispatch_copy


def build_copy(copy_emitter: CopyEmitter) -> Callable[[int], int]:
    """Return a copy kernel for any strides. It is vectorized if the target's rows are contiguous."""
    copy_element = make_intrinsic(copy_emitter.copy_element)
    copy_contiguous = make_intrinsic(copy_emitter.copy_contiguous)
    copy_broadcast = make_intrinsic(copy_emitter.copy_broadcast)
    copy_stride_2 = make_intrinsic(copy_emitter.copy_stride_2)
    copy_stride_3 = make_intrinsic(copy_emitter.copy_stride_3)
    copy_gathered = make_intrinsic(copy_emitter.copy_gathered)
    transpose_wide = make_intrinsic(copy_emitter.transpose_wide)
    transpose_tall = make_intrinsic(copy_emitter.transpose_tall)
    transpose_square = make_intrinsic(copy_emitter.transpose_square)
    source_itemsize, target_itemsize = copy_emitter.source_element.itemsize, copy_emitter.target_element.itemsize
    lane_count, transpose_length = copy_emitter.lane_count, copy_emitter.transpose_length

    def copy_block(params_address: int) -> int:
        optimize_for_size()
        params = cast_to_struct(CopyParams, params_address)
        row_count, col_count = params.row_count, params.col_count
        row_stride, col_stride = params.source.row_stride, params.source.col_stride
        target_row_stride, target_col_stride = params.target.row_stride, params.target.col_stride
        is_target_contiguous = target_col_stride == target_itemsize
        for batch_index in range(params.batch_size):
            source = params.source.address + batch_index * params.source.batch_stride
            target = params.target.address + batch_index * params.target.batch_stride
            if is_target_contiguous and col_stride == source_itemsize and col_count > 1:
                copy_contiguous(params, source, target)
            elif (
                is_target_contiguous
                and row_stride == source_itemsize
                and row_count >= SUBTILE_SIZE
                and col_count >= SUBTILE_SIZE
            ):
                tile_rows = (
                    transpose_length
                    if row_count >= transpose_length
                    and (
                        col_count < transpose_length or (row_count > col_count and abs(col_stride) > target_row_stride)
                    )
                    else SUBTILE_SIZE
                )
                tile_cols = (
                    transpose_length if tile_rows == SUBTILE_SIZE and col_count >= transpose_length else SUBTILE_SIZE
                )
                j = 0
                while j < col_count:
                    j = min(j, col_count - tile_cols)
                    i = 0
                    while i < row_count:
                        i = min(i, row_count - tile_rows)
                        source_tile = source + i * source_itemsize + j * col_stride
                        target_tile = target + i * target_row_stride + j * target_itemsize
                        if tile_cols == transpose_length:
                            transpose_wide(source_tile, col_stride, target_tile, target_row_stride)
                        elif tile_rows == transpose_length:
                            transpose_tall(source_tile, col_stride, target_tile, target_row_stride)
                        else:
                            transpose_square(source_tile, col_stride, target_tile, target_row_stride)
                        i += tile_rows
                    j += tile_cols
            elif is_target_contiguous and col_stride == 0 and col_count >= lane_count:
                copy_broadcast(params, source, target)
            elif is_target_contiguous and col_stride == 2 * source_itemsize and col_count >= lane_count:
                copy_stride_2(params, source, target)
            elif is_target_contiguous and col_stride == 3 * source_itemsize and col_count >= lane_count:
                copy_stride_3(params, source, target)
            elif is_target_contiguous and col_count >= SUBTILE_SIZE:
                copy_gathered(params, source, target)
            elif col_count >= SUBTILE_SIZE:
                for i in range(row_count):
                    for j in range(col_count):
                        copy_element(
                            source + i * row_stride + j * col_stride,
                            target + i * target_row_stride + j * target_col_stride,
                        )
            else:  # with so few columns, the rows make the longer inner loop
                for j in range(col_count):
                    for i in range(row_count):
                        copy_element(
                            source + i * row_stride + j * col_stride,
                            target + i * target_row_stride + j * target_col_stride,
                        )
        return 0

    return copy_block


def build_interleave(copy_emitter: CopyEmitter) -> Callable[[int], int]:
    """Return a kernel that packs B for a dot-product instruction: each `k_pack` rows become one row of K groups.

    The rows are the K axis, and the last K group is padded with zeros. The group that starts at row k is stored at
    the offset `k * target.row_stride`. Each target row must have capacity for a whole number of vectors.
    """
    copy_element = make_intrinsic(copy_emitter.copy_element)
    gather_k_groups = make_intrinsic(copy_emitter.gather_k_groups)
    interleave_rows = make_intrinsic(copy_emitter.interleave_rows)
    interleave_rows_masked = make_intrinsic(copy_emitter.interleave_rows_masked)
    source_itemsize, target_itemsize = copy_emitter.source_element.itemsize, copy_emitter.target_element.itemsize
    k_pack, lane_count = copy_emitter.k_pack, copy_emitter.k_groups_per_vector
    supports_mask = copy_emitter.target.supports_mask(copy_emitter.source_element.real.itemsize)

    def interleave_block(params_address: int) -> int:
        optimize_for_size()
        params = cast_to_struct(CopyParams, params_address)
        row_count, col_count = params.row_count, params.col_count
        row_stride, col_stride = params.source.row_stride, params.source.col_stride
        target_row_stride = params.target.row_stride
        for batch_index in range(params.batch_size):
            k = 0
            while k < row_count:
                source = params.source.address + batch_index * params.source.batch_stride + k * row_stride
                target = params.target.address + batch_index * params.target.batch_stride + k * target_row_stride
                k_count = min(k_pack, row_count - k)
                j = 0
                if col_stride == source_itemsize and k_count == k_pack and col_count >= lane_count:
                    while j < col_count:  # passing the constant k_pack eliminates the padding code
                        j = min(j, col_count - lane_count)
                        interleave_rows(source + j * source_itemsize, row_stride, target + K_GROUP_BYTES * j, k_pack)
                        j += lane_count
                elif col_stride == source_itemsize and col_count >= lane_count:
                    while j < col_count:
                        j = min(j, col_count - lane_count)
                        interleave_rows(source + j * source_itemsize, row_stride, target + K_GROUP_BYTES * j, k_count)
                        j += lane_count
                elif supports_mask and col_stride == source_itemsize:
                    while j < col_count:
                        interleave_rows_masked(
                            source + j * source_itemsize,
                            row_stride,
                            target + K_GROUP_BYTES * j,
                            min(lane_count, col_count - j),
                            k_count,
                        )
                        j += lane_count
                elif row_stride == source_itemsize and k_count == k_pack and col_count >= SUBTILE_SIZE:
                    while j < col_count:
                        j = min(j, col_count - SUBTILE_SIZE)
                        gather_k_groups(source + j * col_stride, col_stride, target + K_GROUP_BYTES * j)
                        j += SUBTILE_SIZE
                else:
                    zero_memory(target, K_GROUP_BYTES * col_count)
                    for i in range(k_count):
                        for j in range(col_count):
                            copy_element(
                                source + i * row_stride + j * col_stride,
                                target + K_GROUP_BYTES * j + i * target_itemsize,
                            )
                k += k_pack
        return 0

    return interleave_block
