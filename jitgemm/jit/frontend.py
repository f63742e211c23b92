"""Lowers a `jitable` function and its callees to one LLVM module, with Numba's front end, type inference and lowering.

`numba.njit` optimizes and assembles every callee separately and then again inside each caller, which takes 10 s for
the planner. Here LLVM sees each function once. `subset.py` defines the Python that is supported.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from llvmlite import binding, ir
from numba.core import (
    bytecode,
    callconv,
    cgutils,
    compiler,
    cpu,
    funcdesc,
    interpreter,
    lowering,
    targetconfig,
    types,
    typing,
)
from numba.core import ir as numba_ir
from numba.core.extending import models, register_model
from numba.core.typed_passes import type_inference_stage
from numba.core.typing import collections  # noqa: F401  registers the typing of tuple indexing
from numba.core.typing.templates import Registry, Signature, builtin_registry
from numba.core.utils import OPERATORS_TO_BUILTINS
from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401  registers their lowerings

from jitgemm.jit import checks
from jitgemm.jit.builder import Intrinsic
from jitgemm.jit.numba_types import StructPointer, type_intrinsic
from jitgemm.jit.structs import WORD
from jitgemm.jit.subset import INSTRUCTIONS, normalize_function, reject

_ArgumentTypes = tuple[types.Type, ...]
_Instance = tuple[Callable[..., object], _ArgumentTypes]


class _FunctionType(types.Function):
    """Numba's type for a `jitable` function, an intrinsic, `min` or `max`.

    Numba's own template for an intrinsic would import all of its registries, and keep each instantiation for ever.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.typing_key = function
        self.templates = ()
        types.Type.__init__(self, f"jitgemm.{function.__name__}@{id(function)}")

    @property
    def key(self) -> Callable[..., object]:
        return self.function

    def get_call_type(self, context: typing.BaseContext, args: _ArgumentTypes, kwargs: object) -> Signature:
        if isinstance(self.function, Intrinsic):
            return type_intrinsic(self.function, args)[0]
        args = tuple(types.int64 if isinstance(x, types.Integer | types.Boolean) else x for x in args)
        if self.function in (min, max):
            return types.int64(*args)
        return _infer_types(self.function, _as_words(args)).descriptor.restype(*args)


register_model(_FunctionType)(models.OpaqueModel)


def _as_words(argument_types: _ArgumentTypes) -> _ArgumentTypes:
    return tuple(types.int64 if isinstance(x, _FunctionType) else x for x in argument_types)


class _TypingContext(typing.BaseContext):
    """Holds Numba's builtin functions, and the attributes of structs. Importing all registries takes 0.5 s."""

    def init(self) -> None:
        self.resolve_getattr = cache(super().resolve_getattr)
        self._resolve_call = cache(super().resolve_function_type)

    def refresh(self) -> None:
        if not self._registries:
            registry = Registry()
            registry.functions, registry.globals = builtin_registry.functions, builtin_registry.globals
            registry.attributes = [x for x in builtin_registry.attributes if x.key is StructPointer]
            self.install_registry(registry)

    def resolve_value_type(self, value: object) -> types.Type:
        is_function = value is min or value is max or isinstance(value, Intrinsic) or hasattr(value, "is_jitable")
        return _FunctionType(value) if is_function else super().resolve_value_type(value)  # type: ignore[arg-type]

    def resolve_function_type(
        self, function: types.Type, args: Sequence[types.Type], kwargs: object
    ) -> Signature | None:
        return self._resolve_call(function, tuple(args), _NO_KEYWORDS)


class _NoKeywords(dict[str, types.Type]):
    __hash__ = object.__hash__  # type: ignore[assignment]


_NO_KEYWORDS = _NoKeywords()


class _CallConvention(callconv.BaseCallConv):
    """The C calling convention, without Numba's status code and exception pointer."""

    def get_function_type(self, return_type: types.Type, argument_types: _ArgumentTypes) -> ir.FunctionType:
        return ir.FunctionType(
            self.context.get_return_type(return_type), map(self.context.get_argument_type, argument_types)
        )

    def decorate_function(self, function: ir.Function, *args: object, **kwargs: object) -> None:
        function.attributes.add("nounwind")

    def _make_call_helper(self, builder: ir.IRBuilder) -> None:
        pass

    def return_user_exc(self, builder: ir.IRBuilder, *args: object, **kwargs: object) -> None:
        """Numba emits this for a `range` whose step is 0."""
        builder.unreachable()

    def get_arguments(self, function: ir.Function) -> Sequence[ir.Value]:
        return function.args

    def return_value(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        builder.ret(value)


class _TargetContext(cpu.CPUContext):
    @property
    def call_conv(self) -> _CallConvention:
        return _CallConvention(self)

    def load_additional_registries(self) -> None:
        pass

    def post_lowering(self, module: ir.Module, library: _Library) -> None:
        pass

    def get_function(self, function: object, signature: Signature, _firstcall: bool = True) -> Callable[..., ir.Value]:
        key = function.typing_key if isinstance(function, types.Function) else function
        if key in (min, max):
            return partial(_emit_extremum, "llvm.smin.i64" if key is min else "llvm.smax.i64")
        if key is checks.check_condition and not self.active_code_library.is_checked:
            return lambda builder, args, loc=None: self.get_dummy_value()
        if isinstance(key, Intrinsic):
            generate = type_intrinsic(key, signature.args)[1]
            return lambda builder, args, loc=None: generate(self, builder, signature, args)
        if isinstance(function, _FunctionType):
            return partial(self._emit_call, function.function, signature)
        return super().get_function(function, signature, _firstcall)

    def _emit_call(
        self,
        function: Callable[..., object],
        signature: Signature,
        builder: ir.IRBuilder,
        args: Sequence[ir.Value],
        loc: object = None,
    ) -> ir.Value:
        args = [
            builder.ptrtoint(self._declare(builder, _get_entry_instance(kind.function)), WORD)
            if isinstance(kind, _FunctionType)
            else value
            for kind, value in zip(signature.args, args, strict=True)
        ]
        result = builder.call(self._declare(builder, (function, _as_words(signature.args))), args)
        return self.get_returned_value(builder, signature.return_type, result)

    def _declare(self, builder: ir.IRBuilder, instance: _Instance) -> ir.Function:
        self.active_code_library.callees.append(instance)
        return self.declare_function(builder.module, _infer_types(*instance).descriptor)


class _Interpreter(interpreter.Interpreter):
    def post_process(self, peepholes: object, function_ir: numba_ir.FunctionIR) -> numba_ir.FunctionIR:
        """The peephole passes are for `with`, containers and starred calls, which the subset lacks."""
        return function_ir


class _Lower(lowering.Lower):
    def lower_expr(self, result_type: types.Type, expression: numba_ir.Expr) -> ir.Value:
        if expression.op == "unary" and expression.fn is operator.invert and result_type == types.boolean:
            reject(self.loc, "the operator ~ on a bool")  # Numba computes `not`, and Python -1 or -2
        return super().lower_expr(result_type, expression)

    def lower_binop(
        self, result_type: types.Type, expression: numba_ir.Expr, function: Callable[[int, int], int]
    ) -> ir.Value:
        """Each operator is one instruction on words. Numba would search its overloads again for every use."""
        lhs, rhs = (self._load_word(x.name) for x in (expression.lhs, expression.rhs))
        if function in INSTRUCTIONS:
            if self.library.is_checked:
                rhs = self._check_operands(function, lhs, rhs)
            result = getattr(self.builder, INSTRUCTIONS[function])(lhs, rhs)
            return self.builder.trunc(result, ir.IntType(1)) if result_type == types.boolean else result
        return self.builder.icmp_signed(OPERATORS_TO_BUILTINS[function], lhs, rhs)

    def _check_operands(self, function: Callable[[int, int], int], lhs: ir.Value, rhs: ir.Value) -> ir.Value:
        """Return `rhs`, or 1 if the check fails: a division by 0 would trap before the failure is reported."""
        builder = self.builder
        if function in (operator.floordiv, operator.mod):
            has_failed = builder.or_(builder.icmp_signed("<", lhs, WORD(0)), builder.icmp_signed("<=", rhs, WORD(0)))
            reason = "a dividend is negative, or a divisor is not positive"
        elif function in (operator.lshift, operator.rshift):
            has_failed = builder.icmp_unsigned(">=", rhs, WORD(WORD.width))
            reason = "a shift count is not from 0 to 63"
        else:
            return rhs
        checks.emit_check(builder, has_failed, f"{self.loc.filename}:{self.loc.line}: {reason}")
        return builder.select(has_failed, WORD(1), rhs)

    def _load_word(self, name: str) -> ir.Value:
        if not isinstance(self.typeof(name), types.Integer | types.Boolean):
            reject(self.loc, f"an operator on a value of type {self.typeof(name)}")
        value = self.loadvar(name)
        return value if value.type == WORD else self.builder.zext(value, WORD)


def _emit_extremum(name: str, builder: ir.IRBuilder, args: Sequence[ir.Value], loc: object = None) -> ir.Value:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(WORD, [WORD, WORD]), name)
    return reduce(lambda left, right: builder.call(function, [left, right]), args)


@cache
def _get_context() -> _TargetContext:
    return _TargetContext(_TypingContext())


class _TypedFunction(NamedTuple):
    function_ir: numba_ir.FunctionIR
    descriptor: funcdesc.FunctionDescriptor


class _Library:
    """The part of Numba's `CodeLibrary` that lowering uses. It keeps the IR as text and compiles nothing."""

    def __init__(self, is_checked: bool) -> None:
        self.is_checked = is_checked
        self.source = ""
        self.callees: list[_Instance] = []

    def create_ir_module(self, name: str) -> ir.Module:
        return _get_context().create_module(name)

    def add_ir_module(self, module: ir.Module) -> None:
        self.source = str(module)


def _run_type_inference(function: Callable[..., object], argument_types: _ArgumentTypes) -> _TypedFunction:
    context = _get_context()
    identity = bytecode.FunctionIdentity.from_function(function)
    function_ir = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
    normalize_function(function_ir)
    typed = type_inference_stage(context.typing_context, context, function_ir, argument_types, None)
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        function_ir, typed.typemap, typed.return_type, typed.calltypes, context.mangler, False, False, ()
    )
    return _TypedFunction(function_ir, descriptor)


_infer_types = cache(_run_type_inference)


@cache
def _lower_callee(instance: _Instance, is_checked: bool) -> _Library:
    return _lower_function(*_infer_types(*instance), is_checked)


def _lower_function(
    function_ir: numba_ir.FunctionIR, descriptor: funcdesc.FunctionDescriptor, is_checked: bool
) -> _Library:
    context = _get_context()
    library = _Library(is_checked)
    with context.push_code_library(library):
        _Lower(context, library, descriptor, function_ir, metadata={}).lower()
    return library


def _get_entry_instance(function: Callable[..., object]) -> _Instance:
    return function, (types.int64,) * function.__code__.co_argcount


def lower_module(function: Callable[..., int], is_checked: bool) -> tuple[binding.ModuleRef, str]:
    """Return the unoptimized module of a function of words, and the name of its only exported symbol."""
    _get_context().refresh()
    module = binding.parse_assembly("")
    lowered = set[_Instance]()
    with targetconfig.ConfigStack().enter(compiler.Flags()):
        entry = _run_type_inference(*_get_entry_instance(function))  # not cached: each builder makes a new closure
        libraries = [_lower_function(*entry, is_checked)]
        for library in libraries:  # grows as callees are found
            module.link_in(binding.parse_assembly(library.source))
            libraries += [_lower_callee(x, is_checked) for x in dict.fromkeys(library.callees) if x not in lowered]
            lowered.update(library.callees)
    name = entry.descriptor.mangled_name
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    return module, name
