"""Copies a block of A, B or C to a worker's scratch, in the layout and the dtype in which it is used."""

from __future__ import annotations

from jitgemm.codegen.params import CopyParams
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import zero_memory
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, TaskState, get_context


@jitable
def pack_block(task_address: int) -> int:
    """Pack the block of `task.operand_to_pack`. For A and B, redirect its view in `task.params` to the copy."""
    task = cast_to_struct(TaskState, task_address)
    gemm = cast_to_struct(GemmDescriptor, task.descriptor)
    params = task.params
    operand = task.operand_to_pack
    context = get_context(gemm)
    scratch = gemm.scratch
    if operand == gemm.lhs:
        view, offset, row_axis, col_axis = params.a, scratch.a_offset, gemm.m_axis, gemm.k_axis
        row_count, col_count = params.m, params.k
    elif operand == gemm.rhs:
        view, offset, row_axis, col_axis = params.b, scratch.b_offset, gemm.k_axis, gemm.n_axis
        row_count, col_count = params.k, params.n
    else:
        view, offset, row_axis, col_axis = params.acc, scratch.c_offset, gemm.m_axis, gemm.n_axis
        row_count, col_count = params.m, params.n
    source = view.address
    target = task.scratch_address + offset
    row_stride, col_stride = row_axis.strides[operand], col_axis.strides[operand]
    if operand == Operand.C:
        source = task.origins[Operand.C] + task.row_offset * row_stride

    batch_size = params.batch_size if view.batch_stride else 1
    key = task.packed_keys[operand]
    is_prepacked = operand == Operand.B and gemm.prepacked_b.width != 0
    if is_prepacked:  # blocks that start in the same panel differ by their first column
        source += task.first_col % gemm.prepacked_b.width
    is_done = key.address == source and key.batch_size == batch_size
    is_done = is_done and key.row_count == row_count and key.col_count == col_count
    key.address, key.batch_size, key.row_count, key.col_count = source, batch_size, row_count, col_count
    if is_prepacked and not is_done:
        call_kernel(context, KernelSlot.UNPACK_B, task_address)
        source, row_stride, col_stride = task.unpacked_b.address, task.unpacked_b.row_stride, task.unpacked_b.col_stride
        is_done = scratch.unpack_offset == IN_PLACE  # it was decoded straight into panels
    if operand != Operand.C:
        view.address = target
    if is_done:
        return 0

    if operand == gemm.lhs and col_count % context.k_alignment:
        padding_bytes = context.k_alignment * context.packed_element_bytes
        padding = target + col_count // context.k_alignment * padding_bytes
        for matrix in range(batch_size):
            for row in range(row_count):
                zero_memory(padding + matrix * view.batch_stride + row * view.row_stride, padding_bytes)

    # B is copied panel by panel, unless its panels lie side by side as one matrix.
    is_rhs = operand == gemm.rhs
    traits = context.traits[operand]
    width = params.nr if is_rhs and params.panel_stride != params.nr * view.col_stride else col_count
    is_interleaved = is_rhs and gemm.kernel_mask >> traits.interleave_slot & 1
    copy = stack_allocate(CopyParams)
    col = 0
    while col < col_count:
        copy.batch_size = batch_size
        copy.row_count = row_count
        copy.col_count = min(width, col_count - col)
        copy.source.address = source + col * col_stride
        copy.source.batch_stride = gemm.batch_axes[0].strides[operand]
        copy.source.row_stride, copy.source.col_stride = row_stride, col_stride
        copy.target = view
        copy.copy_function = context.kernel_table[traits.copy_slot]
        copy.target.address = target
        call_kernel(context, traits.interleave_slot if is_interleaved else KernelSlot.COPY_DISPATCH, get_address(copy))
        col = col + width
        target = target + params.panel_stride
    if operand == Operand.A and gemm.kernel_mask >> KernelSlot.QUANTIZE_A & 1:
        call_kernel(context, KernelSlot.QUANTIZE_A, task_address)
    return 0
