"""A scalar loop for a few tiny real matrices, for which a BLAS call or the call path would take longer than the sums.

NumPy passes one batch axis at a time, so a stack with a short last batch axis makes very many such calls.
"""

from __future__ import annotations

from functools import partial

from llvmlite import ir

from jitgemm.codegen.element import FLOAT32, FLOAT64
from jitgemm.interop.numpy.matmul_selection import LoopLayout, LoopTraits
from jitgemm.jit.builder import ScalarEmitter, StructProxy, Value, make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, load_word
from jitgemm.jit.pointers import stack_allocate
from jitgemm.jit.structs import WORD, WORD_BYTES, Struct
from jitgemm.kernels.context import Operand

_MAX_K = 6
_MAX_MATRIX_VOLUME, _MAX_VOLUME = 64, 512  # multiply-adds of one matrix, and of the call


class _Sums(Struct):
    """A line of results: a column of `out`, from the rows of A and one column of B."""

    count: int
    a: int
    a_stride: int
    a_k_stride: int
    b: int
    b_k_stride: int
    out: int
    out_stride: int


@jitable
def is_tiny_call(layout: LoopLayout, traits: LoopTraits) -> bool:
    always_inline()
    a = layout.operands[Operand.A]
    n = layout.operands[Operand.B].shape[2]
    if traits.itemsize != traits.float_bytes or traits.itemsize < 4 or traits.min_volume == 0:
        return False
    if not 0 < a.shape[2] <= _MAX_K or a.shape[0] | a.shape[1] | n > _MAX_VOLUME:
        return False
    matrix_volume = a.shape[1] * a.shape[2] * n
    return matrix_volume <= _MAX_MATRIX_VOLUME and a.shape[0] * matrix_volume <= _MAX_VOLUME


@jitable
def multiply_tiny_matrices(layout: LoopLayout, itemsize: int, args: int) -> None:
    """It has no padding lanes, so the floating-point flags that it raises are those of the operands."""
    always_inline()
    a = layout.operands[Operand.A]
    b = layout.operands[Operand.B]
    out = layout.operands[Operand.OUT]
    sums = stack_allocate(_Sums)
    sums.count = a.shape[1]
    sums.a_stride = a.strides[1]
    sums.a_k_stride = a.strides[2]
    sums.b_k_stride = b.strides[1]
    sums.out_stride = out.strides[1]
    a_address = load_word(args + WORD_BYTES * Operand.A)
    b_address = load_word(args + WORD_BYTES * Operand.B)
    out_address = load_word(args + WORD_BYTES * Operand.OUT)
    for matrix in range(a.shape[0]):
        sums.a = a_address + matrix * a.strides[0]
        for col in range(b.shape[2]):
            sums.b = b_address + matrix * b.strides[0] + col * b.strides[2]
            sums.out = out_address + matrix * out.strides[0] + col * out.strides[2]
            _emit_sums(sums, a.shape[2], itemsize)


@make_intrinsic
def _emit_sums(e: ScalarEmitter, sums: StructProxy, k: Value, itemsize: Value) -> None:
    """Each K and each precision has its own loop, in which the column of B stays in registers."""
    exit_block = e.append_basic_block("sums.exit")
    switch = e.switch(e.offset_address(k, itemsize, _MAX_K), exit_block)
    for element in (FLOAT32, FLOAT64):
        for term_count in range(1, _MAX_K + 1):
            e.position_at_end(e.append_basic_block("sums"))
            switch.add_case(WORD(term_count + element.itemsize * _MAX_K), e.block)
            addresses = [e.offset_address(sums.b, index, sums.b_k_stride) for index in range(term_count)]
            column = [e.load_unaligned(address, element.lane_type) for address in addresses]
            e.emit_loop(sums.count, [], partial(_emit_sum, e, sums, column))
            e.branch(exit_block)
    e.position_at_end(exit_block)


def _emit_sum(e: ScalarEmitter, sums: StructProxy, column: list[Value], row: Value, state: list[Value]) -> list[Value]:
    row_address = e.offset_address(sums.a, row, sums.a_stride)
    total = ir.Constant(column[0].type, 0)
    for index, b in enumerate(column):
        a = e.load_unaligned(e.offset_address(row_address, index, sums.a_k_stride), b.type)
        total = e.call_external(f"llvm.fmuladd.{b.type.intrinsic_name}", b.type, a, b, total)
    e.store_unaligned(e.offset_address(sums.out, row, sums.out_stride), total)
    return state
