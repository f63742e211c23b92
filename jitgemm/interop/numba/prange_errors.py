"""Propagates an exception from the body of a user's `prange` loop to the thread that runs the loop.

Numba outlines the body into a function that its threading layer calls, and discards that function's status: the
exception is lost on a worker thread, and becomes a SystemError on the calling thread. In functions that refer to
jitgemm, and in no others, a rewrite pass turns each outermost `prange` loop into

    slot = _allocate_error_slot()
    for index in prange(...):
        _redirect_errors(slot)
        ...
    _raise_stored_error(slot)

The slot is on the calling thread's stack, so concurrent loops are independent, and no Python code is involved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

import numba
from llvmlite import ir as llvm_ir
from numba.core import callconv, cgutils, errors, ir, types
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.base import BaseContext
from numba.core.compiler import StateDict
from numba.core.dispatcher import Dispatcher
from numba.core.rewrites import Rewrite, register_rewrite
from numba.core.typing import Signature
from numba.extending import intrinsic

from jitgemm.jit.numba_types import TypedIntrinsic

_OUTLINED_BODY_NAME = "__numba_parfor_gufunc"
_INT64 = llvm_ir.IntType(64)


@intrinsic
def _allocate_error_slot(typing_context: object) -> TypedIntrinsic:
    """Return the address of a stack variable that holds 0, or the address of Numba's description of an exception."""
    return types.int64(), lambda _, builder, *__: builder.ptrtoint(cgutils.alloca_once(builder, _INT64), _INT64)


@intrinsic
def _redirect_errors(typing_context: object, slot_address: types.Type) -> TypedIntrinsic:
    """Make each later return of the outlined body store its exception in the slot, unless the slot has one."""

    def generate(
        context: BaseContext, builder: llvm_ir.IRBuilder, signature: Signature, args: list[llvm_ir.Value]
    ) -> llvm_ir.Value:
        # The loop is serial if it was not outlined, or was inlined into a body that is already redirected.
        if _OUTLINED_BODY_NAME not in builder.function.name or "ret" in vars(builder):
            return context.get_dummy_value()
        slot_variable = cgutils.alloca_once_value(builder, args[0])  # 0 on a path that has not entered the body
        emit_return = builder.ret

        def emit_redirected_return(status_code: llvm_ir.Value) -> llvm_ir.Instruction:
            slot = builder.inttoptr(builder.load(slot_variable), _INT64.as_pointer())
            is_exception = builder.icmp_signed(">=", status_code, callconv.RETCODE_USEREXC)
            is_redirected = builder.and_(is_exception, cgutils.is_not_null(builder, slot))
            with builder.if_then(is_redirected, likely=False):
                exception_info = builder.load(context.call_conv._get_excinfo_argument(builder.function))
                builder.cmpxchg(slot, _INT64(0), builder.ptrtoint(exception_info, _INT64), "seq_cst")
            # RETCODE_EXC means "already raised", so Numba's wrapper stops this thread's chunk and raises nothing.
            return emit_return(builder.select(is_redirected, callconv.RETCODE_EXC, status_code))

        builder.ret = emit_redirected_return
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def _raise_stored_error(typing_context: object, slot_address: types.Type) -> TypedIntrinsic:
    """Clear the slot, and raise the exception that it held, if any."""

    def generate(
        context: BaseContext, builder: llvm_ir.IRBuilder, signature: Signature, args: list[llvm_ir.Value]
    ) -> llvm_ir.Value:
        slot = builder.inttoptr(args[0], _INT64.as_pointer())
        exception_info = builder.inttoptr(builder.load(slot), callconv.excinfo_ptr_t)
        with builder.if_then(cgutils.is_not_null(builder, exception_info), likely=False):
            builder.store(_INT64(0), slot)
            status = context.call_conv._get_return_status(builder, callconv.RETCODE_USEREXC, exception_info)
            context.call_conv.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return types.none(types.int64), generate


@register_rewrite("before-inference")
class _PropagatePrangeErrors(Rewrite):
    """Inserts the three calls, each at the start of a basic block."""

    def __init__(self, state: StateDict) -> None:
        super().__init__(state)
        self._pending_statements: dict[int, list[ir.Assign]] = defaultdict(list)  # by id() of the block
        function_ir, flags = state.func_ir, state.get("flags")  # None for a closure that is about to be inlined
        if flags is None or not flags.auto_parallel.enabled:
            return
        function = function_ir.func_id.func
        if function_ir.is_generator or _is_in_jitgemm(function):  # a generator's stack frame ends at each yield
            return
        loop_branches = _find_outermost_prange_branches(function_ir)
        if loop_branches and _refers_to_jitgemm([function, *(state.get("args") or ())]):
            slot = self._schedule_call(function_ir.blocks[min(function_ir.blocks)], _allocate_error_slot)
            for branch in loop_branches:
                self._schedule_call(function_ir.blocks[branch.truebr], _redirect_errors, slot)
                self._schedule_call(function_ir.blocks[branch.falsebr], _raise_stored_error, slot)

    def _schedule_call(self, block: ir.Block, function: Callable[..., object], *args: ir.Var) -> ir.Var:
        callee, result = (block.scope.redefine(name, block.loc) for name in ("$jitgemm_callee", "$jitgemm_result"))
        self._pending_statements[id(block)] += [
            ir.Assign(ir.Global(function.__name__, function, block.loc), callee, block.loc),
            ir.Assign(ir.Expr.call(callee, args, (), block.loc), result, block.loc),
        ]
        return result

    def match(self, func_ir: ir.FunctionIR, block: ir.Block, typemap: object, calltypes: object) -> bool:
        self._block = block
        return id(block) in self._pending_statements

    def apply(self) -> ir.Block:
        block = self._block
        argument_count = sum(isinstance(statement.value, ir.Arg) for statement in block.find_insts(ir.Assign))
        block.body[argument_count:argument_count] = self._pending_statements.pop(id(block))
        return block


def _find_outermost_prange_branches(function_ir: ir.FunctionIR) -> list[ir.Branch]:
    """Return the branch of each loop's header. Numba runs a nested `prange` serially."""
    blocks = function_ir.blocks
    loops = [
        loop
        for loop in compute_cfg_from_blocks(blocks).loops().values()
        if any(_is_prange_iterator(function_ir, step.value) for step in blocks[loop.header].find_exprs("iternext"))
    ]
    return [blocks[loop.header].terminator for loop in loops if sum(loop.header in other.body for other in loops) == 1]


def _is_prange_iterator(function_ir: ir.FunctionIR, iterator: ir.Var) -> bool:
    with suppress(KeyError, AttributeError, errors.ConstantInferenceError):  # not `iter(<constant>(...))`
        range_call = function_ir.get_definition(function_ir.get_definition(iterator).value)
        return function_ir.infer_constant(range_call.func) is numba.prange
    return False


def _is_in_jitgemm(function: FunctionType) -> bool:
    return str(function.__module__).partition(".")[0] == "jitgemm"


def _refers_to_jitgemm(roots: Iterable[object]) -> bool:
    """Search the functions that `roots`, which are values or Numba types, can call directly or indirectly."""
    stack = list(roots)
    visited = set()
    while stack:
        value = stack.pop()
        if isinstance(value, types.Dispatcher):
            stack.append(value.dispatcher)
        elif isinstance(value, types.ClassInstanceType):
            stack.extend(value.jit_methods.values())
        elif isinstance(value, Dispatcher):
            stack.append(value.py_func)
        elif isinstance(value, FunctionType) and value not in visited:
            if _is_in_jitgemm(value):
                return True
            visited.add(value)
            stack.extend(_iterate_referenced_values(value))
    return False


def _iterate_referenced_values(function: FunctionType) -> Iterator[object]:
    """Yield the closure variables, and each global or module attribute whose name occurs in the code."""
    code_objects = [function.__code__]
    for code in code_objects:
        code_objects.extend(constant for constant in code.co_consts if isinstance(constant, type(code)))
    names = {name for code in code_objects for name in code.co_names}
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    visited_modules = set()
    for value in values:
        if isinstance(value, ModuleType) and value not in visited_modules:
            visited_modules.add(value)
            values.extend(vars(value).get(name) for name in names)
        yield value
