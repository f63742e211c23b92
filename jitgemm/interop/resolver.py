"""Resolves the dtypes of a call from `@njit` code to the address of its dispatch table, once per process.

Users' `cache=True` functions contain both encodings and the names of this module, `resolve_type_code`,
`resolve_chain_types`, `ResolutionError` and `RESOLVER_SYMBOL`, so none of them may change.
"""

from __future__ import annotations

import ctypes
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from jitgemm.api.chains import make_chain_key
from jitgemm.api.einsum import EINSUM
from jitgemm.api.multi_dot import MULTI_DOT
from jitgemm.interop.numba import entry as njit_chain_entry
from jitgemm.interop.numba import gemm_entry as njit_entry
from jitgemm.spec.dtypes import ACTIVATIONS

RESOLVER_SYMBOL = "jitgemm_resolve_1"
_TYPE_CODE_BYTES = 7
_INT64 = ir.IntType(64)


class GemmTypes(NamedTuple):
    a: np.dtype
    b: np.dtype
    result: np.dtype
    out: np.dtype
    c: np.dtype | None
    activation: str | None


class ChainTypes(NamedTuple):
    """The dtypes are characters, so that this is JSON."""

    subscripts: str | None  # None for `multi_dot`
    ranks: list[int]
    dtypes: Sequence[str]
    result: str
    out: str
    c: str | None
    optimize: bool  # has no effect


def encode_type_code(call: GemmTypes, conjugate_a: bool, conjugate_b: bool) -> int:
    """Big-endian bytes: a bit for each conjugation, each dtype's character (0 for no `c`), the activation's index."""
    characters = [0 if dtype is None else ord(dtype.char) for dtype in (call.a, call.b, call.result, call.out, call.c)]
    conjugations = (conjugate_a and call.a.kind == "c") | (conjugate_b and call.b.kind == "c") << 1
    return int.from_bytes([conjugations, *characters, ACTIVATIONS.index(call.activation)])


def resolve_type_code(type_code: int) -> int:
    """Load or compile the kernels for `type_code`, and return the address of their dispatch table."""
    conjugations, *characters, c_character, activation_index = type_code.to_bytes(_TYPE_CODE_BYTES)
    a, b, result, out = (np.dtype(chr(character)) for character in characters)
    c, activation = np.dtype(chr(c_character)) if c_character else None, ACTIVATIONS[activation_index]
    return njit_entry.get_site_address(a, b, result, out, c, activation, bool(conjugations & 1), bool(conjugations & 2))


def encode_chain_types(call: ChainTypes) -> str:
    return json.dumps(call)


def resolve_chain_types(encoded: str) -> int:
    """The same as `resolve_type_code`, for the result of `encode_chain_types`."""
    call = ChainTypes(*json.loads(encoded))
    kind = MULTI_DOT if call.subscripts is None else EINSUM
    subscripts, c = kind.get_subscripts(call.subscripts or "", tuple(call.ranks)), np.dtype(call.c) if call.c else None
    dtypes, result, out = list(map(np.dtype, call.dtypes)), np.dtype(call.result), np.dtype(call.out)
    return njit_chain_entry.get_table_address(make_chain_key(kind, subscripts, dtypes, result, out, c, None))


class ResolutionError(Exception):
    """Compiled code can raise only a constant class. Instantiating this one raises the original exception instead."""

    def __init__(self, exception_address: int) -> None:
        owned_reference = ctypes.cast(exception_address, ctypes.py_object)
        exception = owned_reference.value
        ctypes.pythonapi.Py_DecRef(owned_reference)
        raise exception


def make_table_getter(keys: Sequence[int | str]) -> Callable[[int], tuple[int, int]]:
    """Return an intrinsic from an index in `keys` to (the table's address, 0), or (0, a `ResolutionError` argument).

    `keys` are type codes or encoded chain types. The first call resolves them all, so that no later one compiles.
    """
    result_type = types.UniTuple(types.int64, 2)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        exception, selected = cgutils.alloca_once_value(builder, _INT64(0)), _INT64(0)
        addresses = {key: _emit_table_address(context, builder, key, exception) for key in dict.fromkeys(keys)}
        for index, key in enumerate(keys):
            is_selected = builder.icmp_signed("==", args[0], _INT64(index))
            selected = builder.select(is_selected, addresses[key], selected) if index else addresses[key]
        selected = builder.select(cgutils.is_null(builder, builder.load(exception)), selected, _INT64(0))
        return context.make_tuple(builder, result_type, [selected, builder.load(exception)])

    @intrinsic
    def get_table_address(typing_context: Any, index: Any) -> Any:
        return result_type(types.int64), generate

    return get_table_address


def _emit_table_address(context: Any, builder: ir.IRBuilder, key: int | str, exception: ir.Value) -> ir.Value:
    """Load the address from a global variable, after resolving `key` if that is 0 and `exception` holds none."""
    name = f"jitgemm_dispatch_table_{hashlib.sha256(str(key).encode()).hexdigest()}"
    cached_address = builder.module.globals.get(name)
    if cached_address is None:
        cached_address = ir.GlobalVariable(builder.module, _INT64, name)
        cached_address.linkage, cached_address.initializer = "internal", _INT64(0)
    address = cgutils.alloca_once_value(builder, builder.load_atomic(cached_address, "acquire", 8))
    is_unresolved = cgutils.is_null(builder, builder.or_(builder.load(address), builder.load(exception)))
    with builder.if_then(is_unresolved, likely=False):
        _emit_resolver_call(context.get_python_api(builder), builder, key, address, exception)
        builder.store_atomic(builder.load(address), cached_address, "release", 8)
    return builder.load(address)


def _emit_resolver_call(
    python: Any, builder: ir.IRBuilder, key: int | str, address: ir.Value, exception: ir.Value
) -> None:
    """Store the address that `key` resolves to in `address`, or an owned reference to an exception in `exception`.

    This uses the C API because a ctypes callback discards exceptions, and no `try` in it can catch a
    KeyboardInterrupt that is pending on entry.
    """
    gil_state = python.gil_ensure()
    module = python.import_module(python.context.insert_const_string(builder.module, __name__))
    if isinstance(key, int):
        method, argument = resolve_type_code.__name__, python.long_from_longlong(_INT64(key))
    else:
        characters = python.context.insert_const_string(builder.module, key)
        method, argument = resolve_chain_types.__name__, python.string_from_string(characters)
    result = python.call_method(module, method, [argument])
    with builder.if_else(cgutils.is_not_null(builder, result)) as (on_success, on_failure):
        with on_success:
            builder.store(python.long_as_longlong(result), address)
        with on_failure:
            builder.store(builder.ptrtoint(_emit_fetch_exception(python, builder), _INT64), exception)
    for reference in (module, argument, result):
        python.decref(reference)  # accepts NULL
    python.gil_release(gil_state)


def _emit_fetch_exception(python: Any, builder: ir.IRBuilder) -> ir.Value:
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


@ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))
def _resolve_in_place(pointer: Any) -> None:
    """`RESOLVER_SYMBOL`, for functions cached with jitgemm 0.1: replace a type code by the address, or by 0."""
    type_code, pointer[0] = pointer[0], 0
    pointer[0] = resolve_type_code(type_code)


binding.add_symbol(RESOLVER_SYMBOL, ctypes.cast(_resolve_in_place, ctypes.c_void_p).value)
