"""The subset of Python that a `jitable` function may use, and its normal form in Numba's IR.

- A value is a 64-bit word, a bool, a tuple of these, or a pointer to a `Struct`. Enum members are words.
- `//` and `%` are unsigned, so both operands must be non-negative. A shift count is from 0 to 63.
- Nothing raises an exception. An `assert` has an effect only in the checked mode of `checks.py`.
- Functions have the C calling convention. A `jitable` function that is passed as an argument becomes its address.
"""

from __future__ import annotations

import operator
from enum import EnumType
from types import ModuleType
from typing import NoReturn

from numba.core import ir
from numba.core.utils import OPERATORS_TO_BUILTINS

from jitgemm.jit.builder import Intrinsic
from jitgemm.jit.checks import check_condition
from jitgemm.jit.structs import Struct

# LLVM's instruction for each operator on words.
INSTRUCTIONS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.floordiv: "udiv",
    operator.mod: "urem",
    operator.lshift: "shl",
    operator.rshift: "ashr",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.xor: "xor",
}
_COMPARISONS = {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge}
_OPERATORS = {*INSTRUCTIONS, *_COMPARISONS, operator.neg, operator.invert, operator.not_}
_BUILTINS = (abs, bool, max, min, range)
_STATEMENTS = (ir.Assign, ir.Branch, ir.Jump, ir.Return, ir.SetAttr, ir.SetItem, ir.StaticSetItem)
_PLAIN_EXPRESSIONS = {"build_tuple", "cast", "exhaust_iter", "getattr", "getitem", "static_getitem"}
_PLAIN_EXPRESSIONS |= {"getiter", "iternext", "pair_first", "pair_second", "null", "undef"}


class SubsetError(TypeError):
    """A `jitable` function uses what is outside the subset."""


def reject(location: ir.Loc, construct: str) -> NoReturn:
    raise SubsetError(f"{location.filename}:{location.line}: jitable code cannot use {construct}")


def normalize_function(function_ir: ir.FunctionIR) -> None:
    """Rewrite assertions and constants, and raise SubsetError for the first construct outside the subset."""
    _rewrite_assertions(function_ir.blocks)
    for block in function_ir.blocks.values():
        _fold_constants(block)
        for statement in block.body:
            if not isinstance(statement, _STATEMENTS):
                reject(statement.loc, f"a statement of the kind {type(statement).__name__}")
            if isinstance(statement, ir.Assign):
                _check_value(statement.value)


def _check_value(value: ir.Inst) -> None:
    if isinstance(value, ir.Global | ir.FreeVar | ir.Const):
        if not _is_supported_constant(value.value):
            reject(value.loc, f"the value {value.value!r}")
    elif isinstance(value, ir.Expr) and value.op in ("binop", "inplace_binop", "unary"):
        function = value.immutable_fn if value.op == "inplace_binop" else value.fn
        if function not in _OPERATORS:
            reject(value.loc, f"the operator {OPERATORS_TO_BUILTINS.get(function, function.__name__)}")
    elif isinstance(value, ir.Expr) and value.op == "call":
        if value.kws or value.vararg or value.varkwarg:
            reject(value.loc, "keyword or starred arguments")
    elif not (isinstance(value, ir.Var | ir.Arg) or getattr(value, "op", None) in _PLAIN_EXPRESSIONS):
        reject(value.loc, f"an expression of the kind {getattr(value, 'op', type(value).__name__)}")


def _is_supported_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_supported_constant, value))
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    is_function = isinstance(value, Intrinsic) or hasattr(value, "is_jitable") or any(value is x for x in _BUILTINS)
    return is_function or isinstance(value, str | type(Struct) | None)


def _fold_constants(block: ir.Block) -> None:
    """Make integers and enum members plain int64 constants: literal types multiply the time of type inference.

    An attribute of a module is replaced by its value.
    """
    namespaces: dict[str, object] = {}
    for statement in block.find_insts(ir.Assign):
        source = statement.value
        if isinstance(source, ir.Global | ir.FreeVar | ir.Const):
            value = source.value
        elif isinstance(source, ir.Expr) and source.op == "getattr" and source.value.name in namespaces:
            value = getattr(namespaces[source.value.name], source.attr)
            statement.value = ir.Global(source.attr, value, source.loc)
        else:
            continue
        if isinstance(value, EnumType | ModuleType):
            namespaces[statement.target.name] = value
            value = 0
        if isinstance(value, int):
            statement.value = ir.Const(value if isinstance(value, bool) else int(value), source.loc, False)


def _rewrite_assertions(blocks: dict[int, ir.Block]) -> None:
    """Replace each branch to the failure of an `assert` by a check, and a jump to where its success continues."""
    failures = {label for label, block in blocks.items() if _raises_assertion_error(block)}
    for label, block in sorted(blocks.items(), reverse=True):
        if isinstance(block.terminator, ir.Jump) and block.terminator.target in failures:
            failures.add(label)
    for label in failures:
        del blocks[label]
    for block in blocks.values():
        branch = block.terminator
        if isinstance(branch, ir.Branch) and failures & {branch.truebr, branch.falsebr}:
            location = branch.loc
            expected = branch.falsebr in failures
            message = f"{location.filename}:{location.line}: assertion failed"
            block.body.pop()
            callee = _append_value(block, ir.Global("check_condition", check_condition, location))
            constants = [_append_value(block, ir.Const(value, location)) for value in (expected, message)]
            _append_value(block, ir.Expr.call(callee, [branch.cond, *constants], (), location))
            block.append(ir.Jump(branch.truebr if expected else branch.falsebr, location))


def _raises_assertion_error(block: ir.Block) -> bool:
    values = (x.value.value for x in block.find_insts(ir.Assign) if isinstance(x.value, ir.Global | ir.Const))
    return isinstance(block.terminator, ir.Raise) and any(value is AssertionError for value in values)


def _append_value(block: ir.Block, value: ir.Inst) -> ir.Var:
    variable = block.scope.redefine("$check", value.loc)
    block.append(ir.Assign(value, variable, value.loc))
    return variable
