"""MatMulInteger and QLinearMatMul. Zero points stay out of the microkernel:

Σ(a - za)(b - zb) = Σab - zb·Σa - za·(Σb - K·zb)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import numpy as np

from jitgemm.codegen.arithmetic import Arithmetic, select_quantized_arithmetic
from jitgemm.codegen.element import FLOAT32, INT8, UINT8, Element
from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.codegen.params import MacrokernelParams, MatrixView, RequantizeParams
from jitgemm.codegen.requantize import COLUMN_TERM_COUNT, RequantizeEpilogue
from jitgemm.jit.builder import make_intrinsic
from jitgemm.jit.compiler import KernelSpec, jitable
from jitgemm.jit.intrinsics import load_byte, load_word
from jitgemm.jit.lock import cached_property
from jitgemm.jit.pointers import cast_to_struct, copy_struct, get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Capabilities, KernelContext, KernelSlot, Operand, call_kernel, make_kernel_mask
from jitgemm.kernels.descriptor import IN_PLACE, GemmDescriptor, TaskState, get_context
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.macrokernel import build_macrokernel
from jitgemm.kernels.variants.dense import KernelVariant

_SUM_BYTES = 4  # int32
_TABLE_COLUMNS = 512  # the epilogue tabulates the terms of this many columns at a time
_ONES = {size: np.ones(1 << 15, f"i{size}")[64:] for size in (1, 2)}  # a block of K, with one vector before it
_UNUSED_SLOTS = (KernelSlot.MIRROR, KernelSlot.ADD_PARTIAL_SUMS, KernelSlot.INTERLEAVE_A, KernelSlot.COPY_C)


class QuantizedKernel(KernelVariant):
    @classmethod
    def supports(cls, key: KernelKey) -> bool:
        return key.has_zero_points

    @cached_property
    def arithmetic(self) -> Arithmetic:
        is_small_b = self.key.b_format is not None and self.key.b_format.is_small
        return select_quantized_arithmetic(self.target, self.elements[Operand.B], is_small_b)

    def create_context(self) -> KernelContext:
        context = super().create_context()
        slots = KernelSlot.OPERAND_SUMS, KernelSlot.MACROKERNEL_K, KernelSlot.EPILOGUE
        context.capabilities = Capabilities(
            can_specialize=True, required_kernel_mask=make_kernel_mask(*slots), operand_sum_bytes=_SUM_BYTES
        )
        for itemsize, ones in _ONES.items():
            context.ones_addresses[itemsize] = ones.ctypes.data
        return context

    def list_specs(self) -> dict[KernelSlot, KernelSpec]:
        key = self.key
        a = self.elements[Operand.A]
        b = self.elements[Operand.B]
        a_shift = 0 if not self.flips_sign_bit(Operand.A) else 128 if a == INT8 else -128
        epilogue = RequantizeEpilogue(self.target, a, b, a_shift, self.result, key.c is not None, key.activation)
        specs = {slot: spec for slot, spec in super().list_specs().items() if slot not in _UNUSED_SLOTS}
        return specs | {
            KernelSlot.EPILOGUE: KernelSpec(build_requantize_epilogue, (epilogue,)),
            KernelSlot.OPERAND_SUMS: KernelSpec(compute_operand_sums),
            KernelSlot.MACROKERNEL_K: KernelSpec(build_macrokernel, (self.make_microkernel(VectorAxis.K),)),
        }

    def get_cast_chain(self, operand: Operand) -> tuple[Element, ...]:
        chain = super().get_cast_chain(operand)
        if operand == Operand.OUT:  # the epilogue works in place, and leaves float32 or int32 values
            return (FLOAT32, *chain[1:]) if self.result == FLOAT32 else chain
        return chain[0], chain[-1]

    def flips_sign_bit(self, operand: Operand) -> bool:
        """A dot-product instruction fixes the signedness of A, given that of B."""
        return operand == Operand.A and {self.elements[Operand.A], self.arithmetic.a_element} == {INT8, UINT8}


@jitable
def _is_b_zero_point_zero(gemm: GemmDescriptor, task: TaskState) -> bool:
    if task.params.batch_size > 1 and gemm.batch_axes[0].strides[Operand.B_ZERO]:
        return False
    address = task.origins[Operand.B_ZERO]
    bits = 0
    stop = address + (task.params.n if gemm.n_axis.strides[Operand.B_ZERO] else 1)
    while address < stop:
        is_word = address + 8 <= stop
        bits |= load_word(address) if is_word else load_byte(address)
        address += 8 if is_word else 1
    return bits == 0


@jitable
def compute_operand_sums(task_address: int) -> int:
    """Row sums of A and column sums of B are products with a matrix of ones, so the macrokernels compute them."""
    task = cast_to_struct(TaskState, task_address)
    params = stack_allocate(MacrokernelParams)
    gemm = cast_to_struct(GemmDescriptor, task.descriptor)
    context = get_context(gemm)
    scratch = gemm.scratch
    packed_ones = context.ones_addresses[context.packed_element_bytes]
    if not _is_b_zero_point_zero(gemm, task):  # otherwise Σa is multiplied by zero
        copy_struct(params, task.params)
        params.n, params.max_panel_span, params.b.batch_stride, params.b.row_stride = 1, 1, 0, 0
        params.acc.address = task.scratch_address + scratch.a_sums_offset + _SUM_BYTES * task.row_offset
        params.acc.batch_stride = _SUM_BYTES * gemm.tasks.mc
        params.acc.row_stride = _SUM_BYTES
        params.b.address = packed_ones
        slot = gemm.macrokernel_slot
        if params.k >= context.lane_count * context.k_pack:
            params.mr = context.dot_mr
            slot = KernelSlot.MACROKERNEL_K
        elif scratch.b_offset == IN_PLACE:
            params.b.address = context.ones_addresses[context.traits[Operand.B].itemsize]
        call_kernel(context, slot, get_address(params))
    if task.row_offset == 0 and not gemm.prepacked_b.width:
        copy_struct(params, task.params)
        params.m = 1
        params.a.address = packed_ones
        params.a.batch_stride = 0
        params.a.col_stride = 0
        params.acc.address = task.scratch_address + scratch.b_sums_offset
        params.acc.batch_stride = _SUM_BYTES * gemm.params.n
        call_kernel(context, gemm.macrokernel_slot, get_address(params))
    return 0


class _ColumnTable(Struct):
    words: Annotated[list[int], _TABLE_COLUMNS * COLUMN_TERM_COUNT // 2 + 8]  # with room for alignment


@jitable
def _set_parameter_view(view: MatrixView, task: TaskState, matrix: int, col: int, operand: int) -> None:
    gemm = cast_to_struct(GemmDescriptor, task.descriptor)
    if operand >= gemm.operand_count:  # MatMulInteger has no scales
        view.row_stride = 0
        return
    view.row_stride, view.col_stride = gemm.m_axis.strides[operand], gemm.n_axis.strides[operand]
    offset = matrix * gemm.batch_axes[0].strides[operand] + task.row_offset * view.row_stride + col * view.col_stride
    view.address = task.origins[operand] + offset


def build_requantize_epilogue(epilogue: RequantizeEpilogue) -> Callable[[int], int]:
    apply_epilogue = make_intrinsic(epilogue.apply)

    def requantize_row_block(task_address: int) -> int:
        task = cast_to_struct(TaskState, task_address)
        params = stack_allocate(RequantizeParams)
        gemm = cast_to_struct(GemmDescriptor, task.descriptor)
        block = task.params
        table_address = get_address(stack_allocate(_ColumnTable)) + 63 & -64
        a_sums = task.scratch_address + gemm.scratch.a_sums_offset
        b_sums = task.scratch_address + gemm.scratch.b_sums_offset
        params.row_count = block.m
        params.k = gemm.k_axis.size
        params.acc.row_stride = block.acc.row_stride
        params.a_sums.row_stride = _SUM_BYTES
        for matrix in range(block.batch_size):
            col = 0
            while col < block.n:
                params.col_count = min(_TABLE_COLUMNS, block.n - col)
                params.acc.address = block.acc.address + matrix * block.acc.batch_stride + _SUM_BYTES * col
                params.a_sums.address = a_sums + _SUM_BYTES * (matrix * gemm.tasks.mc + task.row_offset)
                _set_parameter_view(params.b_sums, task, matrix, col, Operand.B_SUMS)
                if not gemm.prepacked_b.width:
                    params.b_sums.address = b_sums + _SUM_BYTES * (matrix * gemm.params.n + col)
                    params.b_sums.col_stride = _SUM_BYTES
                _set_parameter_view(params.a_zero_point, task, matrix, col, Operand.A_ZERO)
                _set_parameter_view(params.b_zero_point, task, matrix, col, Operand.B_ZERO)
                _set_parameter_view(params.a_scale, task, matrix, col, Operand.A_SCALE)
                _set_parameter_view(params.b_scale, task, matrix, col, Operand.B_SCALE)
                _set_parameter_view(params.y_scale, task, matrix, col, Operand.Y_SCALE)
                _set_parameter_view(params.y_zero_point, task, matrix, col, Operand.Y_ZERO)
                _set_parameter_view(params.bias, task, matrix, col, Operand.C)
                apply_epilogue(params, table_address)
                col += _TABLE_COLUMNS
        return 0

    return requantize_row_block
