"""Adapts a `ChainRequest` from `@njit` code to the site of any operation."""

from __future__ import annotations

import ctypes
import json
from typing import Annotated

from jitgemm.dispatch.request import (
    ABSENT,
    MAX_OPERANDS,
    ArrayView,
    Request,
    Status,
    initialize_request,
    set_prepare_function,
)
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.dispatch.submit import submit_request
from jitgemm.interop.numba import abi
from jitgemm.interop.numba.calls import EncodedCall, parse_call
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.intrinsics import always_inline, load_word
from jitgemm.jit.lock import cache_forever
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.jit.structs import WORD_BYTES, Struct
from jitgemm.kernels.context import Operand

_ARRAY_BYTES = ctypes.sizeof(abi.Array)
_NO_SOURCE, _C_SOURCE = -1, -2


class _CallTable(Struct):
    table: abi.DispatchTable
    sources: Annotated[list[int], MAX_OPERANDS]  # by operand of the site: an input's index, _NO_SOURCE or _C_SOURCE


def get_table_address(encoded: str) -> int:
    return ctypes.addressof(_create_table(encoded)[0])


@cache_forever
def _create_table(encoded: str) -> tuple[_CallTable, Site]:
    call = EncodedCall(*json.loads(encoded))
    operation, operands, inputs = parse_call(call)
    site = operation.create_checked_site(
        operands, operation.infer_dtype(operands), SitePolicy(specializes_hot_shapes=False)
    )
    site.load_all_kernels()
    table = _CallTable(abi.DispatchTable(load_function(KernelSpec(_handle_request)), site.address))
    input_indices = {id(x): index for index, x in enumerate(inputs)}
    for operand, (name, x) in enumerate(zip(operation.name_operands(), operands, strict=False)):
        if name == "scalars" and "alpha" in call.numbers:
            table.sources[operand] = len(inputs)
        else:
            table.sources[operand] = (
                _C_SOURCE if name == "c" and x is not None else input_indices.get(id(x), _NO_SOURCE)
            )
    return table, site


@jitable
def set_view(view: ArrayView, array: abi.Array) -> None:
    always_inline()
    view.data = array.data
    view.ndim = array.ndim
    view.itemsize = array.itemsize
    view.shape = get_address(array.shape)
    view.strides = get_address(array.strides)


@jitable
def _handle_request(address: int) -> int:
    caller = cast_to_struct(abi.ChainRequest, address)
    table = cast_to_struct(_CallTable, caller.dispatch_table)
    request = stack_allocate(Request)
    initialize_request(request, table.table.site)
    for operand in range(request.operand_count):
        source = table.sources[operand]
        if source == _NO_SOURCE:
            request.operands[operand].ndim = ABSENT
        else:
            array = (
                caller.c if source == _C_SOURCE else cast_to_struct(abi.Array, caller.inputs + source * _ARRAY_BYTES)
            )
            set_view(request.operands[operand], array)
    if caller.flags:  # both requests of a call without `out` then have the same key, and so share a plan
        set_prepare_function(request, _prepare_result, address)
    else:
        set_view(request.operands[Operand.OUT], caller.out)
    if submit_request(request) != Status.PYTHON_ERROR:  # the site's handler raises for every failure
        return abi.DONE
    caller.exception = request.exception
    return abi.BAD_SHAPES


@jitable
def _prepare_result(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    caller = cast_to_struct(abi.ChainRequest, request.caller_state)
    if caller.flags & abi.SHAPE_ONLY:
        return store_result_shape(request, caller.out)
    set_view(request.operands[Operand.OUT], caller.out)
    return Status.DONE


@jitable
def store_result_shape(request: Request, out: abi.Array) -> int:
    for axis in range(request.result_ndim):
        out.shape[axis] = load_word(request.result_shape + WORD_BYTES * axis)
    return Status.SHAPE_REPORTED
