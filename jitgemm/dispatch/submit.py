"""`submit_request`: how every caller runs a request."""

from __future__ import annotations

from jitgemm.dispatch.overlap import overlaps_input, run_with_temporary_out
from jitgemm.dispatch.request import ABSENT, CallSite, Flag, Request, Status, call_handler
from jitgemm.dispatch.specialization.state import is_specialization_pending
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, call_function, never_inline
from jitgemm.jit.pointers import cast_to_struct, get_address
from jitgemm.kernels.context import Operand


@jitable
def submit_request(request: Request) -> int:
    """Run the request, and let the site's handler provide whatever is missing. The GIL may be held or not."""
    always_inline()
    can_specialize = request.flags & Flag.AUTO_SPECIALIZE and is_specialization_pending()
    if can_specialize and call_handler(request, Status.SPECIALIZATION_PENDING) < 0:
        return Status.PYTHON_ERROR
    status = _run_request(request)
    return status if status == Status.DONE or status == Status.SHAPE_REPORTED else _retry_request(request, status)


@jitable
def _run_request(request: Request) -> int:
    always_inline()
    has_out = request.operands[Operand.OUT].ndim != ABSENT
    if has_out and not request.flags & (Flag.OUT_IS_SEPARATE | Flag.REPORT_PLAN) and overlaps_input(request):
        return run_with_temporary_out(request)
    return call_function(cast_to_struct(CallSite, request.site).function, get_address(request))


@jitable
def _retry_request(request: Request, status: int) -> int:
    never_inline()
    while not (status == Status.DONE or status == Status.SHAPE_REPORTED or status == Status.PYTHON_ERROR):
        should_repeat = call_handler(request, status)
        if should_repeat <= 0:
            return status if should_repeat == 0 else Status.PYTHON_ERROR
        status = _run_request(request)
    return status
