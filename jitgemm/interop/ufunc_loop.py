"""Adapts a call of a ufunc's inner loop, `(args, dimensions, steps, data)`, to the compiled call path.

NumPy has converted the operands to the loop's dtype. It passes one batch axis, and may have released the GIL.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Annotated

from llvmlite import binding, ir

from jitgemm.dispatch.request import Flag, Request, Status, call_handler, initialize_request, submit_request
from jitgemm.dispatch.specialization import IS_READY, get_specialization_state
from jitgemm.interop.ufunc_fp_flags import filter_fp_flags
from jitgemm.interop.ufunc_selection import LoopLayout, LoopTraits, is_numpy_faster, read_layout
from jitgemm.jit.builder import ScalarEmitter, Value, make_intrinsic
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.cpu_state import get_fp_flags, set_fp_flags
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, declare_function, load_word, never_inline
from jitgemm.jit.structs import WORD, WORD_BYTES, Struct, get_address, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.runtime.cpython import call_python

MAX_LOOP_COUNT = 4 * 16  # ufuncs times dtypes
NO_SITE, FAILED_SITE = 0, -1
_RUN_LOOP_SYMBOL = "jitgemm_run_ufunc_loop"
_LOOP_TYPE = ir.FunctionType(ir.VoidType(), [WORD] * 4)

_ensure_gil, _restore_gil = map(declare_function, ("PyGILState_Ensure", "PyGILState_Release"))
_get_error_type, _clear_error = map(declare_function, ("PyErr_Occurred", "PyErr_Clear"))
_set_interrupt = declare_function("PyErr_SetInterrupt")


class Loop(Struct):
    """The state of one ufunc for one dtype."""

    entry_point: int  # the function that NumPy calls
    numpy_function: int  # the one that it replaces
    site: int  # address of a CallSite, NO_SITE or FAILED_SITE
    traits: LoopTraits


class _LoopTable(Struct):
    create_site: int  # Python callable: (index of a loop) -> 0; sets the loop's `site`
    interrupt_type: int  # Python object: KeyboardInterrupt
    loops: Annotated[list[Loop], MAX_LOOP_COUNT]


LOOP_TABLE, _get_loop_table = define_global("jitgemm_ufunc_loops", _LoopTable)
LOOP_TABLE.interrupt_type = id(KeyboardInterrupt)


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
        function = ir.Function(e.module, _LOOP_TYPE, f"ufunc_loop_{index}")
        body = ScalarEmitter(function.append_basic_block())
        body.call_external(_RUN_LOOP_SYMBOL, WORD, *function.args[:3], WORD(index))
        body.ret_void()
        e.store_unaligned(e.offset_address(loops_address, index, ctypes.sizeof(Loop)), e.ptrtoint(function, WORD))


@make_intrinsic
def _call_numpy_loop(e: ScalarEmitter, function: Value, args: Value, dimensions: Value, steps: Value) -> None:
    e.call(e.inttoptr(function, _LOOP_TYPE.as_pointer()), [args, dimensions, steps, WORD(0)])


@jitable
def _run_loop(args: int, dimensions: int, steps: int, loop_index: int) -> int:
    loop, layout = _get_loop_table().loops[loop_index], stack_allocate(LoopLayout)
    read_layout(layout, loop.traits, dimensions, steps)
    if is_numpy_faster(layout, loop.traits) or not _try_gemm(loop_index, layout, args):
        _call_numpy_loop(loop.numpy_function, args, dimensions, steps)
    return 0


@jitable
def _try_gemm(loop_index: int, layout: LoopLayout, args: int) -> bool:
    """Return whether the result has been written. The flags of earlier calls of the same ufunc are preserved."""
    never_inline()
    table, request, initial_flags = _get_loop_table(), stack_allocate(Request), get_fp_flags()
    loop = table.loops[loop_index]
    if loop.site == NO_SITE and call_python(table.create_site, loop_index) < 0:
        _clear_python_error()
    site = loop.site
    if site != NO_SITE and site != FAILED_SITE:
        initialize_request(request, site)
        can_specialize = get_specialization_state().pending_state & IS_READY and request.flags & Flag.AUTO_SPECIALIZE
        if can_specialize and call_handler(request, Status.SPECIALIZATION_PENDING) < 0:
            _clear_python_error()
        is_single_matrix = 1 if layout.operands[Operand.OUT].shape[0] == 1 else 0  # rank 2 can bypass the planner
        for operand in range(Operand.OUT + 1):
            _set_view(request, operand, layout, args, loop.traits.itemsize, is_single_matrix)
        status = submit_request(request)
        if status == Status.DONE:
            _set_view(request, Operand.OUT, layout, args, loop.traits.itemsize, 0)
            filter_fp_flags(initial_flags, request.operands[Operand.OUT], loop.traits.float_bytes)
            return True
        if status == Status.PYTHON_ERROR:
            _clear_python_error()
    set_fp_flags(initial_flags)
    return False


@jitable
def _set_view(request: Request, operand: int, layout: LoopLayout, args: int, itemsize: int, first_axis: int) -> None:
    always_inline()
    view, source = request.operands[operand], layout.operands[operand]
    view.data, view.ndim, view.itemsize = load_word(args + WORD_BYTES * operand), 3 - first_axis, itemsize
    view.shape = get_address(source.shape) + WORD_BYTES * first_axis
    view.strides = get_address(source.strides) + WORD_BYTES * first_axis


@jitable
def _clear_python_error() -> None:
    """A loop cannot raise. A KeyboardInterrupt is raised again once the ufunc has returned."""
    never_inline()
    gil_state = _ensure_gil()
    if _get_error_type() == _get_loop_table().interrupt_type:
        _set_interrupt()
    _clear_error()
    _restore_gil(gil_state)
