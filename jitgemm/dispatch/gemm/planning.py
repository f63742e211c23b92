"""The planner as the call path uses it: from a request to a `PlannedGemm`, specialized if such a kernel exists."""

from __future__ import annotations

from jitgemm.dispatch.gemm.binding import bind_request
from jitgemm.dispatch.request import Flag, Request, Status
from jitgemm.dispatch.specialization.state import (
    NEVER,
    PlannedGemm,
    compute_signature,
    find_specialized_macrokernel,
    get_specialization_state,
    get_statistics,
)
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import never_inline
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.kernels.descriptor import get_context
from jitgemm.planner.cost import is_specialization_profitable
from jitgemm.planner.gemm import plan_gemm


@jitable
def plan_request(request_address: int) -> int:
    """Fill the `PlannedGemm` at `request.plan`, and return a Status.

    With FOR_SPECIALIZATION, a plan whose `signature` is not 0 is for a specialized macrokernel that may not exist yet.
    """
    request = cast_to_struct(Request, request_address)
    plan = cast_to_struct(PlannedGemm, request.plan)
    gemm = plan.gemm
    plan.signature = 0
    plan.counts_time = False
    status = _bind_and_plan(request, plan, False)
    if status != Status.DONE or plan.result.size == 0 or not is_specialization_profitable(gemm, get_context(gemm)):
        return status
    plan.signature = compute_signature(gemm)
    statistics = get_statistics(plan.signature)
    if statistics.may_be_specialized or request.flags & Flag.FOR_SPECIALIZATION:
        _bind_and_plan(request, plan, True)
        gemm.specialized_macrokernel = find_specialized_macrokernel(plan)
        if gemm.specialized_macrokernel or request.flags & Flag.FOR_SPECIALIZATION:
            return Status.DONE
        _bind_and_plan(request, plan, False)
    if request.flags & Flag.AUTO_SPECIALIZE:
        if statistics.signature != plan.signature:
            statistics.signature = plan.signature
            statistics.elapsed_nanoseconds = 0
            statistics.threshold_nanoseconds = get_specialization_state().initial_threshold_nanoseconds
        plan.counts_time = statistics.threshold_nanoseconds != NEVER
    return Status.DONE


@jitable
def _bind_and_plan(request: Request, plan: PlannedGemm, is_specialized: bool) -> int:
    never_inline()
    status = bind_request(request, plan.gemm, plan.result)
    if status == Status.DONE and plan.result.size:
        plan_gemm(plan.gemm, request.thread_limit, is_specialized)
    return status
