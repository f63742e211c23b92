"""The macrokernel: the loops that cover one cache block with microkernel tiles."""

from __future__ import annotations

from collections.abc import Callable

from jitgemm.codegen.microkernel import Microkernel, StridedPointer, TileLoop, VectorAxis
from jitgemm.codegen.params import IndexView, LoopOrder, MacrokernelParams, MatrixView
from jitgemm.jit.builder import FieldConstants, ScalarEmitter, StructProxy, make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, count_whole_blocks, load_word
from jitgemm.jit.pointers import cast_to_struct, stack_allocate


@jitable
def _get_matrix_address(view: MatrixView, indices: IndexView, matrix: int) -> int:
    always_inline()
    address = view.address + matrix * view.batch_stride
    return (
        address + load_word(indices.address + matrix * indices.batch_stride) * indices.scale
        if indices.scale
        else address
    )


@jitable
def _set_tile_pointer(
    pointer: StridedPointer,
    view: MatrixView,
    matrix: int,
    i: int,
    j: int,
    batch_step: int,
    row_step: int,
    col_step: int,
) -> None:
    always_inline()
    pointer.address = view.address + matrix * view.batch_stride + i * view.row_stride + j * view.col_stride
    pointer.stride = batch_step * view.batch_stride + row_step * view.row_stride + col_step * view.col_stride


def build_macrokernel(microkernel: Microkernel, constants: FieldConstants = ()) -> Callable[[int], int]:
    """Return a kernel that takes the address of a MacrokernelParams.

    `constants` pairs field paths, such as "a.row_stride", with values that are compiled in. The kernel then ignores
    those fields of its argument.
    """
    run_microkernel = make_intrinsic(microkernel.emit_tiles)
    has_addend = microkernel.fuses_addend
    matrices_per_tile = microkernel.lane_count if microkernel.vector_axis == VectorAxis.BATCH else 1
    # A specialized microkernel has no setup cost to amortize, and LLVM optimizes it better with one tile per call.
    groups_tiles = not microkernel.is_specialized

    @make_intrinsic
    def bind_constants(e: ScalarEmitter, params: StructProxy) -> StructProxy:
        return params.bind_constants(constants) if constants else params

    def run_macrokernel(params_address: int) -> int:
        """Each inner iteration runs one TileLoop: consecutive tiles of one shape along the axis `loop_order`."""
        params = bind_constants(cast_to_struct(MacrokernelParams, params_address))
        loop = stack_allocate(TileLoop)
        a = params.a
        b = params.b
        matrix = 0
        while matrix < params.batch_size:
            a_address = _get_matrix_address(a, params.a_indices, matrix)
            b_address = _get_matrix_address(b, params.b_indices, matrix)
            loop.matrix_count = min(matrices_per_tile, params.batch_size - matrix)
            batch_tile_count = 1
            if params.loop_order == LoopOrder.BATCH:
                whole_tile_count = count_whole_blocks(params.batch_size - matrix, loop.matrix_count)
                batch_tile_count = min(params.max_batch_tiles, whole_tile_count)
            i, j, panel_offset = 0, 0, 0  # the tile's first row and column, and the byte offset of its panel of B
            while i < params.m and j < params.n:
                panel_span = params.max_panel_span
                while panel_span > 1 and j + panel_span * params.nr > params.n:  # a multi-panel tile has no tail
                    panel_span >>= 1
                col_count = min(panel_span * params.nr, params.n - j)
                span_bytes = panel_span * params.panel_stride
                row_stop = min(params.m, max(j + col_count + params.diagonal, 1))
                row_count = min(params.mr, (row_stop if groups_tiles else params.m) - i)
                loop.row_count, loop.col_count = row_count, col_count
                loop.a.address = a_address + i * a.row_stride
                loop.b.address = b_address + panel_offset
                tile_i = i
                tile_j = j
                batch_step = 0
                row_step = 0
                col_step = 0
                if params.loop_order == LoopOrder.N:
                    loop.tile_count = count_whole_blocks(params.n - j, col_count) if groups_tiles else 1
                    col_step = col_count
                    loop.a.stride = 0
                    loop.b.stride = span_bytes
                    j, panel_offset = j + loop.tile_count * col_count, panel_offset + loop.tile_count * span_bytes
                    if j >= params.n:
                        i = i + row_count
                        j = 0
                        panel_offset = 0
                else:
                    if params.loop_order == LoopOrder.M:
                        loop.tile_count = count_whole_blocks(row_stop - i, row_count) if groups_tiles else 1
                        row_step = row_count
                        loop.a.stride = row_count * a.row_stride
                        loop.b.stride = 0
                        i += loop.tile_count * row_count
                    else:
                        loop.tile_count = batch_tile_count
                        batch_step = matrices_per_tile
                        loop.a.stride, loop.b.stride = batch_step * a.batch_stride, batch_step * b.batch_stride
                        i += row_count
                    if i >= row_stop:
                        i = 0
                        j = j + col_count
                        panel_offset = panel_offset + span_bytes
                _set_tile_pointer(loop.acc, params.acc, matrix, tile_i, tile_j, batch_step, row_step, col_step)
                if has_addend:
                    _set_tile_pointer(
                        loop.addend, params.addend, matrix, tile_i, tile_j, batch_step, row_step, col_step
                    )
                run_microkernel(params, loop)
            matrix += batch_tile_count * matrices_per_tile
        return 0

    return run_macrokernel
