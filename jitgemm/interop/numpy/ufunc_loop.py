"""Adapts a call of a ufunc's inner loop, `(args, dimensions, steps, data)`, to the compiled call path.

NumPy has converted the operands to the loop's dtype. It passes one batch axis, and may have released the GIL.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Annotated

from llvmlite import binding, ir

from jitgemm.dispatch.request import ABSENT, Request, Status, initialize_request
from jitgemm.dispatch.submit import submit_request
from jitgemm.interop.numpy.divided_loop import StackCall, plan_division
from jitgemm.interop.numpy.matmul_selection import LoopLayout, LoopTraits, is_numpy_faster, read_layout
from jitgemm.interop.numpy.special_values import LOOP_TYPE, LoopCall, call_numpy_loop, recompute_nonfinite_matrices
from jitgemm.interop.numpy.tiny_matmul import is_tiny_call, multiply_tiny_matrices
from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.cpu_state import FP_ERROR_FLAGS, FP_INEXACT_FLAG, get_fp_flags, set_fp_flags
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, load_acquire, load_word, never_inline
from jitgemm.jit.pointers import get_address, get_field_address, stack_allocate
from jitgemm.jit.structs import WORD, WORD_BYTES, Struct
from jitgemm.kernels.context import Operand
from jitgemm.runtime.cpython import call_python, raise_later

MAX_LOOP_COUNT = 4 * 16 + 2 * 10  # ufuncs times dtypes: the products, and the factorizations
NO_SITE = 0
FAILED_SITE = -1
_RUN_LOOP_SYMBOL = "jitgemm_run_ufunc_loop"


class Loop(Struct):
    """The state of one ufunc for one dtype."""

    entry_point: int  # the function that NumPy calls
    numpy_function: int  # the one that it replaces
    site: int  # address of a CallSite, NO_SITE or FAILED_SITE
    traits: LoopTraits  # of a product
    operand_count: int  # of a factorization, like the next; 0 for a product
    dimension_count: int


class _LoopTable(Struct):
    create_site: int  # Python callable: (index of a loop) -> 0; sets the loop's `site`
    loops: Annotated[list[Loop], MAX_LOOP_COUNT]


LOOP_TABLE, _get_loop_table = define_global("jitgemm_ufunc_loops", _LoopTable)


@cache
def load_entry_points() -> None:
    """Set `entry_point` of every loop. No code that depends on a dtype is compiled."""
    binding.add_symbol(_RUN_LOOP_SYMBOL, load_function(KernelSpec(_run_loop)))
    ctypes.CFUNCTYPE(ctypes.c_int64)(load_function(KernelSpec(_store_entry_points)))()


@jitable
def _store_entry_points() -> int:
    _emit_entry_points(get_address(_get_loop_table().loops))
    return 0


@make_intrinsic
def _emit_entry_points(e: ScalarEmitter, loops_address: Value) -> None:
    """NumPy's API replaces a loop's function but not its `data`, so each loop has a stub that passes its index."""
    for index in range(MAX_LOOP_COUNT):
        function = ir.Function(e.module, LOOP_TYPE, f"ufunc_loop_{index}")
        body = ScalarEmitter(function.append_basic_block())
        body.call_external(_RUN_LOOP_SYMBOL, WORD, *function.args[:3], WORD(index))
        body.ret_void()
        e.store_unaligned(e.offset_address(loops_address, index, ctypes.sizeof(Loop)), e.ptrtoint(function, WORD))


@jitable
def _run_loop(args: int, dimensions: int, steps: int, loop_index: int) -> int:
    loop = _get_loop_table().loops[loop_index]
    if loop.operand_count:
        is_done = _try_divided_loop(loop_index, args, dimensions, steps)
    else:
        is_done = _try_product(loop_index, args, dimensions, steps)
    if not is_done:
        call_numpy_loop(loop.numpy_function, args, dimensions, steps)
    return 0


@jitable
def _set_call(call: LoopCall, loop_index: int, args: int, dimensions: int, steps: int) -> None:
    always_inline()
    call.function = _get_loop_table().loops[loop_index].numpy_function
    call.args = args
    call.dimensions = dimensions
    call.steps = steps


@jitable
def _try_divided_loop(loop_index: int, args: int, dimensions: int, steps: int) -> bool:
    never_inline()
    loop = _get_loop_table().loops[loop_index]
    stack = stack_allocate(StackCall)
    _set_call(stack.call, loop_index, args, dimensions, steps)
    stack.operand_count = loop.operand_count
    stack.dimension_count = loop.dimension_count
    request = stack_allocate(Request)
    if not (plan_division(stack) and _initialize_loop_request(request, loop_index)):
        return False
    request.caller_state = get_address(stack)
    request.operands[Operand.OUT].ndim = ABSENT
    return _submit_loop_request(request)


@jitable
def _try_product(loop_index: int, args: int, dimensions: int, steps: int) -> bool:
    always_inline()
    traits = _get_loop_table().loops[loop_index].traits
    layout = stack_allocate(LoopLayout)
    read_layout(layout, traits, dimensions, steps)
    if is_tiny_call(layout, traits):
        multiply_tiny_matrices(layout, traits.itemsize, args)
        return True
    return not is_numpy_faster(layout, traits) and _try_gemm(loop_index, args, dimensions, steps)


@jitable
def _try_gemm(loop_index: int, args: int, dimensions: int, steps: int) -> bool:
    """Return whether the result has been written. The flags of earlier calls of the same ufunc are preserved."""
    never_inline()
    traits = _get_loop_table().loops[loop_index].traits
    layout = stack_allocate(LoopLayout)
    read_layout(layout, traits, dimensions, steps)  # again, so that the caller's copy can stay in registers
    initial_flags = get_fp_flags()
    if initial_flags & FP_ERROR_FLAGS:
        set_fp_flags(0)
    is_done = _submit_gemm(loop_index, layout, args)
    flags = get_fp_flags()
    if (flags ^ initial_flags) & ~FP_INEXACT_FLAG:
        set_fp_flags(initial_flags)
    has_error_flag = flags & FP_ERROR_FLAGS != 0
    if is_done and traits.float_bytes and (has_error_flag or traits.itemsize > traits.float_bytes):
        call = stack_allocate(LoopCall)
        _set_call(call, loop_index, args, dimensions, steps)
        recompute_nonfinite_matrices(call, layout, traits, has_error_flag)
    return is_done


@jitable
def _initialize_loop_request(request: Request, loop_index: int) -> bool:
    """Return False if the loop has no site."""
    always_inline()
    table = _get_loop_table()
    loop = table.loops[loop_index]
    if loop.site == NO_SITE and call_python(table.create_site, loop_index, get_field_address(request, "exception")) < 0:
        raise_later(request.exception)
        return False
    site = load_acquire(get_field_address(loop, "site"))
    if site == NO_SITE or site == FAILED_SITE:
        return False
    initialize_request(request, site)
    return True


@jitable
def _submit_loop_request(request: Request) -> bool:
    """A loop cannot raise, so the exception of a signal handler is raised once the ufunc has returned."""
    status = submit_request(request)
    if status == Status.PYTHON_ERROR:
        raise_later(request.exception)
    return status == Status.DONE


@jitable
def _submit_gemm(loop_index: int, layout: LoopLayout, args: int) -> bool:
    always_inline()
    loop = _get_loop_table().loops[loop_index]
    request = stack_allocate(Request)
    if not _initialize_loop_request(request, loop_index):
        return False
    first_axis = 1 if layout.operands[Operand.OUT].shape[0] == 1 else 0  # rank 2 can bypass the planner
    for operand in range(Operand.OUT + 1):
        view = request.operands[operand]
        view.data = load_word(args + WORD_BYTES * operand)
        view.ndim = 3 - first_axis
        view.itemsize = loop.traits.itemsize
        view.shape = get_address(layout.operands[operand].shape) + WORD_BYTES * first_axis
        view.strides = get_address(layout.operands[operand].strides) + WORD_BYTES * first_axis
    return _submit_loop_request(request)
