"""Adapts a `ChainRequest` from `@njit` code to `run_chain`."""

from __future__ import annotations

import ctypes

from jitgemm.dispatch.request import ABSENT, Request, Status, initialize_request, set_prepare_function
from jitgemm.dispatch.sites import SitePolicy
from jitgemm.dispatch.submit import submit_request
from jitgemm.interop.numba import abi as abi
from jitgemm.interop.numba.gemm_entry import set_view, store_result_shape
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.lock import cache_forever
from jitgemm.jit.structs import Struct, cast_to_struct, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.operations.chain.site import CHAIN_ADDEND, ChainKey, ChainSite

_ARRAY_BYTES = ctypes.sizeof(abi.Array)


class _ChainTable(Struct):
    table: abi.DispatchTable
    input_count: int
    has_c: bool


def get_table_address(key: ChainKey) -> int:
    """Load all kernels for `key`, and return the address of their DispatchTable."""
    return ctypes.addressof(_create_table(key)[0])


@cache_forever
def _create_table(key: ChainKey) -> tuple[_ChainTable, ChainSite]:
    site = ChainSite(key, SitePolicy(specializes_hot_shapes=False))
    site.load_all_kernels()
    table = abi.DispatchTable(load_function(KernelSpec(_handle_request)), site.address)
    return _ChainTable(table, len(key.input_dtypes), key.c is not None), site


@jitable
def _handle_request(address: int) -> int:
    caller = cast_to_struct(abi.ChainRequest, address)
    chain = cast_to_struct(_ChainTable, caller.dispatch_table)
    request = stack_allocate(Request)
    initialize_request(request, chain.table.site)
    operands = request.operands
    operands[Operand.B].ndim = operands[Operand.OUT].ndim = operands[CHAIN_ADDEND].ndim = ABSENT
    for index in range(chain.input_count):
        array = cast_to_struct(abi.Array, caller.inputs + index * _ARRAY_BYTES)
        set_view(operands[index if index < Operand.OUT else index + 2], array)
    if chain.has_c:
        set_view(operands[CHAIN_ADDEND], caller.c)
    if caller.flags:  # both requests of a call without `out` then have the same key, and so share a plan
        set_prepare_function(request, _prepare_result, address)
    else:
        set_view(operands[Operand.OUT], caller.out)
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
