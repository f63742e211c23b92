"""Gives a patched product NumPy's infinities, NaNs and floating-point flags.

A kernel also computes padding lanes, which can raise any flag, and a BLAS turns some complex infinities into NaNs. So
the kernel's flags are discarded, and NumPy's loop computes each matrix again whose result is suspect.
"""

from __future__ import annotations

from typing import Annotated

from llvmlite import ir

from jitgemm.interop.numpy.matmul_selection import LoopLayout, LoopTraits, OperandLayout
from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, load_word, never_inline
from jitgemm.jit.pointers import get_address, stack_allocate
from jitgemm.jit.structs import WORD, WORD_BYTES, Struct
from jitgemm.kernels.context import Operand
from jitgemm.kernels.finite import has_nonfinite

LOOP_TYPE = ir.FunctionType(ir.VoidType(), [WORD] * 4)


class LoopCall(Struct):
    """NumPy's own loop, and the arguments that NumPy passed."""

    function: int
    args: int
    dimensions: int
    steps: int


class _MatrixArguments(Struct):
    addresses: Annotated[list[int], Operand.OUT + 1]
    dimensions: Annotated[list[int], 4]


@make_intrinsic
def call_numpy_loop(e: ScalarEmitter, function: Value, args: Value, dimensions: Value, steps: Value) -> None:
    e.call(e.inttoptr(function, LOOP_TYPE.as_pointer()), [args, dimensions, steps, WORD(0)])


@jitable
def recompute_nonfinite_matrices(call: LoopCall, layout: LoopLayout, traits: LoopTraits, has_error_flag: bool) -> None:
    """Without an error flag, only an operand's infinity or NaN is suspect, and it fills a whole row or column."""
    never_inline()
    out = layout.operands[Operand.OUT]
    for matrix in range(out.shape[0]):
        address = load_word(call.args + WORD_BYTES * Operand.OUT) + matrix * out.strides[0]
        if has_error_flag:
            is_suspect = _has_nonfinite_element(address, out, traits)
        else:
            is_suspect = has_nonfinite(address, out.shape[1], out.strides[1], traits.float_bytes)
            is_suspect |= has_nonfinite(address + out.strides[2], out.shape[2] - 1, out.strides[2], traits.float_bytes)
        if is_suspect:
            _recompute_matrix(call, layout, traits, matrix)


@jitable
def _has_nonfinite_element(address: int, out: OperandLayout, traits: LoopTraits) -> bool:
    always_inline()
    for row in range(out.shape[1]):
        for component in range(traits.itemsize // traits.float_bytes):
            row_address = address + row * out.strides[1] + component * traits.float_bytes
            if has_nonfinite(row_address, out.shape[2], out.strides[2], traits.float_bytes):
                return True
    return False


@jitable
def _recompute_matrix(call: LoopCall, layout: LoopLayout, traits: LoopTraits, matrix: int) -> None:
    never_inline()
    arguments = stack_allocate(_MatrixArguments)
    for operand in range(Operand.OUT + 1):
        first_address = load_word(call.args + WORD_BYTES * operand)
        arguments.addresses[operand] = first_address + matrix * layout.operands[operand].strides[0]
    arguments.dimensions[0] = 1
    for axis in range(1, 2 + traits.has_m + traits.has_n):
        arguments.dimensions[axis] = load_word(call.dimensions + WORD_BYTES * axis)
    call_numpy_loop(call.function, get_address(arguments.addresses), get_address(arguments.dimensions), call.steps)
