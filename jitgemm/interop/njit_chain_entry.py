"""Adapts a `ChainRequest` from `@njit` code to `run_chain`."""

from __future__ import annotations

import ctypes
from functools import cache

from jitgemm.api.chains import make_chain_key
from jitgemm.api.einsum import EINSUM
from jitgemm.dispatch.composite_sites import CHAIN_ADDEND, ChainKey, ChainSite
from jitgemm.dispatch.request import ABSENT, Request, Status, initialize_request, set_prepare_function, submit_request
from jitgemm.dispatch.sites import SitePolicy
from jitgemm.interop import request as abi
from jitgemm.interop.njit_entry import set_view, store_result_shape
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.intrinsics import multiply_saturating, never_inline
from jitgemm.jit.structs import Struct, cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.runtime.scratch import free, malloc
from jitgemm.spec.subscripts import Subscripts

_ARRAY_BYTES = ctypes.sizeof(abi.Array)
_owners: list[object] = []  # two threads may each make a table, and compiled code keeps either


class _ChainSites(Struct):
    """The last two are for an `out` that overlaps an input."""

    input_count: int
    has_c: bool
    result_itemsize: int
    into_out: int  # the address of a CallSite
    into_temporary: int  # the same chain, into an array of the result's dtype
    copy_to_out: int


class _NjitChainSite(ChainSite):
    """Hands an exception to the compiled caller, whose thread may have no Python state that could hold it."""

    def resolve_status(self, request: Request) -> None:
        try:
            super().resolve_status(request)
        except Exception as error:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
            abi.ChainRequest.from_address(request.caller_state).exception = id(error)
            raise


@cache
def get_table_address(key: ChainKey) -> int:
    """Load all kernels for `key`, and return the address of their DispatchTable."""
    output = key.subscripts.output
    copy_key = make_chain_key(EINSUM, Subscripts((output,), output), [key.result], key.result, key.out, None, True)
    sites = [_NjitChainSite(x, SitePolicy(raises_errors=False)) for x in (key, key._replace(out=key.result), copy_key)]
    for site in sites:
        site.load_all_kernels()
    struct = _ChainSites(len(key.input_dtypes), key.c is not None, key.result.itemsize, *(x.address for x in sites))
    table = abi.DispatchTable(load_function(KernelSpec(_handle_request)), ctypes.addressof(struct))
    _owners.append((sites, struct, table))
    return ctypes.addressof(table)


@jitable
def _handle_request(address: int) -> int:
    caller = cast_to_struct(abi.ChainRequest, address)
    sites = cast_to_struct(_ChainSites, cast_to_struct(abi.DispatchTable, caller.dispatch_table).site)
    caller.exception = 0
    if caller.flags == 0 and _overlaps_input(caller, sites):
        return _run_with_temporary(caller, sites)
    return _submit_chain(caller, sites.into_out, caller.inputs, sites.input_count, sites.has_c, caller.out)


@jitable
def _submit_chain(
    caller: abi.ChainRequest, site: int, inputs: int, input_count: int, has_c: int, out: abi.Array
) -> int:
    never_inline()
    request = stack_allocate(Request)
    initialize_request(request, site)
    operands, request.caller_state = request.operands, get_address(caller)
    operands[Operand.B].ndim, operands[Operand.OUT].ndim, operands[CHAIN_ADDEND].ndim = ABSENT, ABSENT, ABSENT
    for index in range(input_count):
        array = cast_to_struct(abi.Array, inputs + index * _ARRAY_BYTES)
        set_view(operands[index if index < Operand.OUT else index + 2], array)
    if has_c:
        set_view(operands[CHAIN_ADDEND], caller.c)
    if caller.flags:  # both requests of a call without `out` then have the same key, and so share a plan
        set_prepare_function(request, _prepare_result, get_address(caller))
    else:
        set_view(operands[Operand.OUT], out)
    status = submit_request(request)
    if status == Status.DONE or status == Status.SHAPE_REPORTED:
        return abi.DONE
    return abi.BAD_SHAPES if caller.exception else abi.NO_MEMORY


@jitable
def _prepare_result(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    caller = cast_to_struct(abi.ChainRequest, request.caller_state)
    if caller.flags & abi.SHAPE_ONLY:
        return store_result_shape(request, caller.out)
    set_view(request.operands[Operand.OUT], caller.out)
    return Status.DONE


@jitable
def _run_with_temporary(caller: abi.ChainRequest, sites: _ChainSites) -> int:
    out, temporary, byte_count = caller.out, stack_allocate(abi.Array), sites.result_itemsize
    temporary.ndim, temporary.itemsize = out.ndim, sites.result_itemsize
    for index in range(out.ndim):
        axis = out.ndim - 1 - index
        temporary.shape[axis], temporary.strides[axis] = out.shape[axis], byte_count
        byte_count = multiply_saturating(byte_count, out.shape[axis])
    temporary.data = malloc(byte_count)
    if temporary.data == 0:
        return abi.NO_MEMORY
    status = _submit_chain(caller, sites.into_temporary, caller.inputs, sites.input_count, sites.has_c, temporary)
    if status == abi.DONE:
        status = _submit_chain(caller, sites.copy_to_out, get_address(temporary), 1, 0, out)
    free(temporary.data)
    return status


@jitable
def _overlaps_input(caller: abi.ChainRequest, sites: _ChainSites) -> bool:
    """Compares address ranges, as `np.may_share_memory` does for the Python caller."""
    out_start, out_end = _get_bounds(caller.out)
    for index in range(sites.input_count + sites.has_c):
        address = caller.inputs + index * _ARRAY_BYTES if index < sites.input_count else get_address(caller.c)
        start, end = _get_bounds(cast_to_struct(abi.Array, address))
        if start < out_end and out_start < end:
            return True
    return False


@jitable
def _get_bounds(array: abi.Array) -> tuple[int, int]:
    """Return the first address and the one after the last, or (0, 0) for an empty array."""
    start, end = array.data, array.data + array.itemsize
    for axis in range(array.ndim):
        if array.shape[axis] == 0:
            return 0, 0
        extent = (array.shape[axis] - 1) * array.strides[axis]
        start, end = start + min(extent, 0), end + max(extent, 0)
    return start, end
