"""Emits the code with which a user's function finds its dispatch tables, once per process."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.pythonapi import PythonAPI
from numba.core.typing import Signature
from numba.extending import intrinsic

from jitgemm.interop.resolver import resolve_call
from jitgemm.jit.numba_types import TypedIntrinsic

_INT64 = ir.IntType(64)


def make_table_getter(keys: Sequence[str]) -> Callable[[int], tuple[int, int]]:
    """Return an intrinsic from an index in `keys` to (the table's address, 0), or (0, a `ResolutionError` argument).

    `keys` are encoded calls. The first call resolves them all, so that no later one compiles.
    """
    result_type = types.UniTuple(types.int64, 2)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        exception = cgutils.alloca_once_value(builder, _INT64(0))
        selected = _INT64(0)
        addresses = {key: _emit_table_address(context, builder, key, exception) for key in dict.fromkeys(keys)}
        for index, key in enumerate(keys):
            is_selected = builder.icmp_signed("==", args[0], _INT64(index))
            selected = builder.select(is_selected, addresses[key], selected) if index else addresses[key]
        selected = builder.select(cgutils.is_null(builder, builder.load(exception)), selected, _INT64(0))
        return context.make_tuple(builder, result_type, [selected, builder.load(exception)])

    @intrinsic
    def get_table_address(typing_context: object, index: types.Type) -> TypedIntrinsic:
        return result_type(types.int64), generate

    return get_table_address


def _emit_table_address(context: BaseContext, builder: ir.IRBuilder, key: str, exception: ir.Value) -> ir.Value:
    """Load the address from a global variable, after resolving `key` if that is 0 and `exception` holds none."""
    name = f"jitgemm_dispatch_table_{hashlib.sha256(key.encode()).hexdigest()}"
    cached_address = builder.module.globals.get(name)
    if cached_address is None:
        cached_address = ir.GlobalVariable(builder.module, _INT64, name)
        cached_address.linkage = "internal"
        cached_address.initializer = _INT64(0)
    address = cgutils.alloca_once_value(builder, builder.load_atomic(cached_address, "acquire", 8))
    is_unresolved = cgutils.is_null(builder, builder.or_(builder.load(address), builder.load(exception)))
    with builder.if_then(is_unresolved, likely=False):
        _emit_resolver_call(context.get_python_api(builder), builder, key, address, exception)
        builder.store_atomic(builder.load(address), cached_address, "release", 8)
    return builder.load(address)


def _emit_resolver_call(
    python: PythonAPI, builder: ir.IRBuilder, key: str, address: ir.Value, exception: ir.Value
) -> None:
    """Store the address that `key` resolves to in `address`, or an owned reference to an exception in `exception`.

    This uses the C API because a ctypes callback discards exceptions, and no `try` in it can catch a
    KeyboardInterrupt that is pending on entry.
    """
    gil_state = python.gil_ensure()
    module = python.import_module(python.context.insert_const_string(builder.module, resolve_call.__module__))
    argument = python.string_from_string(python.context.insert_const_string(builder.module, key))
    result = python.call_method(module, resolve_call.__name__, [argument])
    with builder.if_else(cgutils.is_not_null(builder, result)) as (on_success, on_failure):
        with on_success:
            builder.store(python.long_as_longlong(result), address)
        with on_failure:
            builder.store(builder.ptrtoint(_emit_fetch_exception(python, builder), _INT64), exception)
    for reference in (module, argument, result):
        python.decref(reference)  # accepts NULL
    python.gil_release(gil_state)


def _emit_fetch_exception(python: PythonAPI, builder: ir.IRBuilder) -> ir.Value:
    """`PyErr_GetRaisedException`, which Python 3.11 lacks."""

    def call_api(name: str, return_type: ir.Type, *args: ir.Value) -> None:
        function_type = ir.FunctionType(return_type, [arg.type for arg in args])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)

    pointers = [cgutils.alloca_once(builder, python.pyobj) for _ in range(3)]
    python.err_fetch(*pointers)
    call_api("PyErr_NormalizeException", ir.VoidType(), *pointers)
    exception_type, exception, traceback = map(builder.load, pointers)
    with builder.if_then(cgutils.is_not_null(builder, traceback)):
        call_api("PyException_SetTraceback", ir.IntType(32), exception, traceback)
    python.decref(exception_type)
    python.decref(traceback)
    return exception
