"""The builtin through which Python enters the call path.

It finds a `CallSite` by the dtypes and ranks of the arrays and the identity of all other arguments, fills a `Request`
from the array headers, allocates the result, and releases the GIL.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Annotated

import numpy as np

from jitgemm.dispatch.hash_table import (
    MAX_KEY_WORDS,
    HashTable,
    TableKey,
    find_value,
    finish_key,
    insert_value,
)
from jitgemm.dispatch.request import (
    ABSENT,
    MAX_OPERANDS,
    ArrayView,
    Request,
    Status,
    initialize_request,
    set_prepare_function,
)
from jitgemm.dispatch.submit import submit_request
from jitgemm.jit.compiler import jitable
from jitgemm.jit.globals import define_global
from jitgemm.jit.intrinsics import always_inline, declare_function, load_word, never_inline, store_word
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import WORD_BYTES, Struct
from jitgemm.kernels.descriptor import PanelLayout
from jitgemm.runtime.cpython import (
    OBJECT_HEADER_BYTES,
    ArrayObject,
    DescrObject,
    acquire_gil,
    convert_to_scalar_if_0d,
    decref,
    fetch_exception,
    get_bytes_data,
    incref,
    make_builtin,
    new_array,
    new_bytes,
    raise_exception,
    release_gil,
    unbox_integer,
    vectorcall,
)

_MAX_GIL_CYCLES = 2000  # releasing and acquiring the GIL costs more than such a product
_KEY_FLAGS = 0x401  # NPY_ARRAY_WRITEABLE and NPY_ARRAY_C_CONTIGUOUS


_new_tuple, _set_tuple_item = map(declare_function, ("PyTuple_New", "PyTuple_SetItem"))


class SiteAddress(int):
    """What a resolver returns to have the call run at a `CallSite`. Any other object is the call's result."""


class PrepackedHeader(Struct):
    """What the call path reads of a prepacked operand."""

    key_word: int  # identifies its `PanelFormat` and rank
    layout: PanelLayout
    view: ArrayView


class PrepackedOperand:
    """A direct subclass may stand in for B. Its only slot holds a PrepackedHeader, as the data of an ndarray."""

    __slots__ = ("_header",)
    _header: np.ndarray


class SiteTableOwner:
    """The builtin's `self`. Compiled code reads the slots by position, which is in the order of their names."""

    __slots__ = ("resolve", "table")
    resolve: Callable[..., object]
    table: np.ndarray  # its data is a HashTable


_RESOLVE_SLOT, _TABLE_SLOT = range(2)


class _PythonObjects(Struct):
    none: int
    ndarray_type: int
    prepacked_type: int
    site_address_type: int


class _CallerState(Struct):
    new_result_count: int
    thread_state: int  # nonzero while the GIL is released
    new_results: Annotated[list[int], MAX_OPERANDS]  # owned references


OBJECTS, _get_objects = define_global("jitgemm_python_objects", _PythonObjects)
OBJECTS.none = id(None)
OBJECTS.ndarray_type = id(np.ndarray)
OBJECTS.site_address_type = id(SiteAddress)


@jitable
def call_from_python(owner: int, arguments: int, argument_count: int) -> int:
    """The first `CallSite.operand_count` arguments are operands: ndarrays, None, or a prepacked B."""
    key = stack_allocate(TableKey)
    objects = _get_objects()
    assert argument_count <= MAX_KEY_WORDS
    for index in range(argument_count):
        key.words[index] = _compute_key_word(load_word(arguments + WORD_BYTES * index))
    finish_key(key, argument_count, 0)
    table = cast_to_struct(HashTable, _get_slot_data(owner, _TABLE_SLOT))
    site = find_value(table, key)
    if site:
        return _run_site(site, arguments)

    result = vectorcall(get_slot(owner, _RESOLVE_SLOT), arguments, argument_count, 0)
    if result == 0 or cast_to_struct(ArrayObject, result).type != objects.site_address_type:
        return result
    site = unbox_integer(result)
    insert_value(table, key, site)
    site_owner = result
    result = _run_site(site, arguments)
    decref(site_owner)
    return result


@jitable
def _compute_key_word(argument: int) -> int:
    """Encode the dtype, rank and flags of an ndarray, the format of a prepacked operand, or any other identity."""
    always_inline()
    objects = _get_objects()
    word = argument
    array = cast_to_struct(ArrayObject, word)
    if array.type == objects.ndarray_type:  # the sign bit distinguishes the word from an address
        layout_bits = array.ndim & 0xFF | (array.flags & _KEY_FLAGS) << 8 | 1 << 19
        word = cast_to_struct(DescrObject, array.descr).type_word ^ layout_bits << 44
    elif array.type == objects.prepacked_type:
        word = cast_to_struct(PrepackedHeader, _get_slot_data(word, 0)).key_word
    return word


@jitable
def _build_key(owner: int, arguments: int, argument_count: int) -> int:
    key = new_bytes(0, WORD_BYTES * argument_count)
    if key:
        words = get_bytes_data(key)
        for index in range(argument_count):
            store_word(words + WORD_BYTES * index, _compute_key_word(load_word(arguments + WORD_BYTES * index)))
    return key


@cache
def load_key_function() -> Callable[..., bytes]:
    """Return a function that gives the key of its arguments, for a cache that is a Python dictionary."""
    return make_builtin(_build_key, None)


@jitable
def is_ndarray(python_object: int) -> bool:
    always_inline()
    return cast_to_struct(ArrayObject, python_object).type == _get_objects().ndarray_type


@jitable
def get_slot(python_object: int, index: int) -> int:
    always_inline()
    return load_word(python_object + OBJECT_HEADER_BYTES + WORD_BYTES * index)


@jitable
def _get_slot_data(python_object: int, index: int) -> int:
    """Return the address of the data of the ndarray in a slot."""
    always_inline()
    return cast_to_struct(ArrayObject, get_slot(python_object, index)).data


@jitable
def _set_view(view: ArrayView, array_address: int) -> None:
    always_inline()
    array = cast_to_struct(ArrayObject, array_address)
    view.data = array.data
    view.ndim = array.ndim & 0xFF
    view.shape = array.shape
    view.strides = array.strides
    view.itemsize = cast_to_struct(DescrObject, array.descr).itemsize


@jitable
def _run_site(site: int, arguments: int) -> int:
    never_inline()
    request = stack_allocate(Request)
    caller = stack_allocate(_CallerState)
    objects = _get_objects()
    initialize_request(request, site)
    for operand in range(request.operand_count):
        argument = load_word(arguments + 8 * operand)
        view = request.operands[operand]
        if argument == objects.none:
            view.ndim = ABSENT
        elif is_ndarray(argument):
            _set_view(view, argument)
        else:
            header = cast_to_struct(PrepackedHeader, _get_slot_data(argument, 0))
            request.operands[operand] = header.view
            request.prepacked_b = header.layout
    caller.new_result_count = 0
    caller.thread_state = 0
    set_prepare_function(request, _prepare_result, get_address(caller))
    status = submit_request(request)
    if caller.thread_state:
        acquire_gil(caller.thread_state)
    if status != Status.DONE:
        for index in range(caller.new_result_count):
            decref(caller.new_results[index])
        raise_exception(request.exception)
        return 0
    if caller.new_result_count > 1:
        return _pack_results(caller)
    if caller.new_result_count:
        return caller.new_results[0] if request.result_ndim else convert_to_scalar_if_0d(caller.new_results[0])
    out = load_word(arguments + WORD_BYTES * request.result_operand)
    incref(out)
    return out


@jitable
def _pack_results(caller: _CallerState) -> int:
    never_inline()
    results = _new_tuple(caller.new_result_count)
    for index in range(caller.new_result_count):
        if results:
            _set_tuple_item(results, index, convert_to_scalar_if_0d(caller.new_results[index]))
        else:
            decref(caller.new_results[index])
    return results


@jitable
def _prepare_result(request_address: int) -> int:
    """Allocate an absent result, and release the GIL for a long call. A repeated request calls this again."""
    request = cast_to_struct(Request, request_address)
    caller = cast_to_struct(_CallerState, request.caller_state)
    out = request.operands[request.result_operand]
    if out.ndim == ABSENT:
        incref(request.result_dtype)  # the array takes this reference
        array_type = _get_objects().ndarray_type
        array = new_array(array_type, request.result_dtype, request.result_ndim, request.result_shape, 0, 0, 0, 0)
        if array == 0:
            request.exception = fetch_exception()
            return Status.PYTHON_ERROR
        caller.new_results[caller.new_result_count] = array
        caller.new_result_count += 1
        _set_view(out, array)
    if request.cycles > _MAX_GIL_CYCLES and caller.thread_state == 0:
        caller.thread_state = release_gil()
    return Status.DONE
