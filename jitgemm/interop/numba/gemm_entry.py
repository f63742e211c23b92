"""Adapts a `Request` of `abi.py`, from a `cache=True` function that 0.2.0 compiled, to `run_gemm`."""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np

from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.request import (
    ABSENT,
    Flag,
    Request,
    Status,
    initialize_request,
    set_prepare_function,
)
from jitgemm.dispatch.sites import SitePolicy
from jitgemm.dispatch.submit import submit_request
from jitgemm.interop.numba import abi as abi
from jitgemm.interop.numba.entry import set_view, store_result_shape
from jitgemm.jit.compiler import KernelSpec, jitable, load_function
from jitgemm.jit.pointers import cast_to_struct, get_address, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.runtime.cpython import raise_later
from jitgemm.targets import get_active_target

_sites: list[tuple[GemmSite, abi.DispatchTable]] = []  # two threads may each make one, and compiled code keeps either


@cache
def get_site_address(
    a: np.dtype,
    b: np.dtype,
    result: np.dtype,
    out: np.dtype,
    c: np.dtype | None,
    activation: str | None,
    conjugate_a: bool,
    conjugate_b: bool,
) -> int:
    """Load all kernels for these dtypes, and return the address of their DispatchTable."""
    key = KernelKey(
        get_active_target(), a, b, result, out, c, activation, conjugate_a=conjugate_a, conjugate_b=conjugate_b
    )
    site = GemmSite(key, SitePolicy(specializes_hot_shapes=False, raises_errors=False), Operand.OUT + 1)
    site.load_all_kernels()
    table = abi.DispatchTable(load_function(KernelSpec(_handle_request)), site.address)
    _sites.append((site, table))
    return ctypes.addressof(table)


@jitable
def _handle_request(address: int) -> int:
    caller = cast_to_struct(abi.Request, address)
    request = stack_allocate(Request)
    flags, operands = caller.flags, request.operands
    initialize_request(request, cast_to_struct(abi.DispatchTable, caller.dispatch_table).site)
    request.flags |= (Flag.TRANSPOSE_A if flags & abi.TRANSPOSE_A else 0) | (
        Flag.TRANSPOSE_B if flags & abi.TRANSPOSE_B else 0
    )
    set_view(operands[Operand.A], caller.a)
    set_view(operands[Operand.B], caller.b)
    set_view(operands[Operand.OUT], caller.out)
    if flags & (abi.HAS_C | abi.SCALES):
        request.operand_count = Operand.C + 1
        operands[Operand.SCALARS].data = get_address(caller.alpha)
        operands[Operand.SCALARS].ndim = 0
        operands[Operand.SCALARS].itemsize = 0
        set_view(operands[Operand.C], caller.c)
        if not flags & abi.HAS_C:
            operands[Operand.C].ndim = ABSENT
    if flags & abi.SHAPE_ONLY:
        operands[Operand.OUT].ndim = ABSENT
        set_prepare_function(request, _report_shape, address)
    status = submit_request(request)
    if status == Status.DONE or status == Status.SHAPE_REPORTED:
        return abi.DONE
    if status == Status.PYTHON_ERROR:  # from a signal handler; it replaces the error that the caller constructs
        raise_later(request.exception)
    return abi.NO_MEMORY if status == Status.OUT_OF_MEMORY or status == Status.RESULT_TOO_LARGE else abi.BAD_SHAPES


@jitable
def _report_shape(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    return store_result_shape(request, cast_to_struct(abi.Request, request.caller_state).out)
