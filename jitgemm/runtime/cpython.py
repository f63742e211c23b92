"""The parts of the CPython and NumPy C APIs that compiled code uses.

A compiled function is exposed as a builtin, because Numba's dispatcher would cost more than a small product.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np

from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.globals import make_immortal
from jitgemm.jit.intrinsics import bind_function, declare_function, never_inline, store_word
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import WORD_BYTES, Struct

OBJECT_HEADER_BYTES = object.__basicsize__
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x02

incref, decref, vectorcall = map(declare_function, ("Py_IncRef", "Py_DecRef", "PyObject_Vectorcall"))
release_gil, acquire_gil = map(declare_function, ("PyEval_SaveThread", "PyEval_RestoreThread"))
unbox_integer, _box_integer = map(declare_function, ("PyLong_AsLongLong", "PyLong_FromLongLong"))
hash_object = declare_function("PyObject_Hash")
new_bytes, get_bytes_data = map(declare_function, ("PyBytes_FromStringAndSize", "PyBytes_AsString"))
_ensure_gil, _restore_gil = map(declare_function, ("PyGILState_Ensure", "PyGILState_Release"))
_call_one_argument, _schedule_call = map(declare_function, ("PyObject_CallOneArg", "Py_AddPendingCall"))
_fetch_error, _normalize_error = map(declare_function, ("PyErr_Fetch", "PyErr_NormalizeException"))
_set_error, _set_traceback = map(declare_function, ("PyErr_SetObject", "PyException_SetTraceback"))
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def get_numpy_function_address(table_name: str, index: int) -> int:
    """Return an entry of one of NumPy's C API tables, whose numbering never changes."""
    get_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_void_p)
    capsule = getattr(np._core._multiarray_umath, table_name)  # type: ignore[attr-defined]
    return int(get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[index])


new_array = bind_function("PyArray_NewFromDescr", get_numpy_function_address("_ARRAY_API", 94))
convert_to_scalar_if_0d = bind_function("PyArray_Return", get_numpy_function_address("_ARRAY_API", 76))


class ArrayObject(Struct):
    """The start of NumPy's PyArrayObject, which is part of its stable ABI. `type` is valid for any object."""

    header: Annotated[list[int], OBJECT_HEADER_BYTES // 8 - 1]
    type: int
    data: int
    ndim: int  # a C int, like `flags`
    shape: int
    strides: int
    base: int
    descr: int
    flags: int


class DescrObject(Struct):
    """The start of NumPy 2's PyArray_Descr."""

    header: Annotated[list[int], OBJECT_HEADER_BYTES // 8]
    scalar_type: int
    type_word: int  # kind, type character, byte order and type number
    flags: int
    itemsize: int


class _MethodDefinition(Struct):
    name: int
    function: int
    flags: int
    doc: int


_BUILTIN_NAME = ctypes.create_string_buffer(b"jitgemm_kernel")


@cache
def _get_method_address(spec: KernelSpec, flags: int) -> int:
    method = _MethodDefinition(ctypes.addressof(_BUILTIN_NAME), load_function(spec), flags)
    make_immortal(method)  # builtins point at it until the process exits
    return ctypes.addressof(method)


def make_builtin(function: Callable[..., int], owner: object, takes_keywords: bool = False) -> Callable[..., Any]:
    """Return a Python callable for the `jitable` `function(owner, address of the arguments, their count)`.

    If it `takes_keywords`, a fourth argument is the tuple of their names, or 0.
    """
    flags = _METH_FASTCALL | _METH_KEYWORDS * takes_keywords
    return _new_builtin(_get_method_address(KernelSpec(function), flags), owner, None)


class _ErrorIndicator(Struct):
    type: int
    value: int
    traceback: int


@jitable
def call_python(callable_address: int, argument: int, exception_address: int) -> int:
    """Call a Python function from an integer to a non-negative integer, on any thread.

    If it raises, return -1, and store an owned reference to the exception at `exception_address`.
    """
    gil_state = _ensure_gil()
    boxed_argument = _box_integer(argument)
    boxed_result = _call_one_argument(callable_address, boxed_argument) if boxed_argument else 0
    result = unbox_integer(boxed_result) if boxed_result else -1
    if result < 0:
        store_word(exception_address, fetch_exception())
    decref(boxed_argument)
    decref(boxed_result)
    _restore_gil(gil_state)
    return result


@jitable
def fetch_exception() -> int:
    """`PyErr_GetRaisedException`, which Python 3.11 lacks."""
    never_inline()
    error = stack_allocate(_ErrorIndicator)
    address = get_address(error)
    _fetch_error(address, address + WORD_BYTES, address + 2 * WORD_BYTES)
    _normalize_error(address, address + WORD_BYTES, address + 2 * WORD_BYTES)
    if error.traceback:
        _set_traceback(error.value, error.traceback)
    decref(error.type)
    decref(error.traceback)
    return error.value


@jitable
def raise_exception(exception: int) -> int:
    """Set the error indicator, which takes the reference, and return -1. The GIL must be held."""
    _set_error(cast_to_struct(ArrayObject, exception).type, exception)
    decref(exception)
    return -1


@jitable
def _add_pending_call(function: Callable[[int], int], argument: int) -> None:
    _schedule_call(function, argument)


@jitable
def raise_later(exception: int) -> None:
    """Raise `exception` in the next Python code of the main thread, which is where a signal handler raises."""
    _add_pending_call(raise_exception, exception)
