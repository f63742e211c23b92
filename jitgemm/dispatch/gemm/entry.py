"""`run_gemm`: the compiled entry for one batched product, whoever the caller is."""

from __future__ import annotations

from jitgemm.codegen.params import MacrokernelParams
from jitgemm.dispatch.gemm.binding import find_k_axis
from jitgemm.dispatch.gemm.small import NOT_SMALL, try_small_gemm
from jitgemm.dispatch.hash_table import (
    TableEntry,
    TableKey,
    acquire_entry,
    define_table,
    has_key,
    release_entry,
    store_key,
)
from jitgemm.dispatch.request import ABSENT, CallSite, Flag, Request, Status, begin_work, get_size, require_kernels
from jitgemm.dispatch.request_key import compute_request_key
from jitgemm.dispatch.specialization.state import (
    IS_CLAIMED,
    IS_READY,
    PlannedGemm,
    get_specialization_state,
    get_statistics,
)
from jitgemm.jit.compiler import jitable
from jitgemm.jit.cpu_state import read_clock
from jitgemm.jit.intrinsics import always_inline, atomic_or, call_function, load_word, never_inline, store_release
from jitgemm.jit.pointers import cast_to_struct, copy_struct, get_address, get_field_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import KernelContext, KernelSlot, Operand, call_kernel
from jitgemm.kernels.descriptor import GemmArgs, get_context
from jitgemm.runtime.state import FLOAT64_ONE_BITS, get_state

SMALL_K_THRESHOLD = 12  # below this K, `KernelKey.is_small_k` is set
_SCALAR_BYTES = 24  # `codegen.epilogue.SCALAR_DTYPE`
_CACHED_PLAN_COUNT = 256


class _CachedPlan(Struct):
    entry: TableEntry
    plan: PlannedGemm


PLAN_CACHE, _get_plan_cache = define_table("jitgemm_plan_cache", _CachedPlan, _CACHED_PLAN_COUNT)


@jitable
def run_gemm(request_address: int) -> int:
    request = cast_to_struct(Request, request_address)
    site = cast_to_struct(CallSite, request.site)
    a = request.operands[Operand.A]
    request.context = site.context
    if site.small_k_context != site.context:
        k_axis = find_k_axis(request, Operand.A)
        k = get_size(a, k_axis) if 0 <= k_axis < a.ndim else 0
        request.context = site.small_k_context if k < SMALL_K_THRESHOLD else site.context
    if a.data == request.operands[Operand.B].data:
        request.flags |= Flag.SAME_ADDRESS
    if request.operand_count > Operand.C:
        request.flags |= _classify_scalars(request)
    if site.is_shape_fixed and not _has_fixed_shape(request, site):
        return Status.INVALID_SHAPES
    if request.flags & Flag.REPORT_PLAN:
        return Status.REPORT_PLAN
    status = try_small_gemm(request, cast_to_struct(KernelContext, request.context))
    return _run_planned_gemm(request) if status == NOT_SMALL else status


@jitable
def _has_fixed_shape(request: Request, site: CallSite) -> bool:
    b = request.operands[Operand.B]
    return get_size(b, b.ndim - 1) == site.last_b_size and get_size(b, max(b.ndim - 2, 0)) == site.second_last_b_size


@jitable
def _classify_scalars(request: Request) -> int:
    has_c = request.operands[Operand.C].ndim != ABSENT
    scalars = request.operands[Operand.SCALARS]
    if scalars.ndim == ABSENT:
        return Flag.READS_C if has_c else 0
    alpha = scalars.data
    beta = scalars.data + _SCALAR_BYTES
    reads_c = has_c and (load_word(beta) | load_word(beta + 8)) << 1 != 0
    has_scaling = not _is_one(alpha) or (reads_c and not _is_one(beta))
    return (Flag.READS_C if reads_c else 0) | (Flag.HAS_SCALING if has_scaling else 0)


@jitable
def _is_one(scalar_address: int) -> bool:
    return load_word(scalar_address) == FLOAT64_ONE_BITS and load_word(scalar_address + 8) << 1 == 0


@jitable
def _run_planned_gemm(request: Request) -> int:
    never_inline()
    key = stack_allocate(TableKey)
    status: int = Status.DONE
    compute_request_key(key, request, request.context)
    entry = acquire_entry(_get_plan_cache(), key)
    plan = cast_to_struct(_CachedPlan, get_address(entry)).plan
    if not has_key(entry, key):
        entry.key.word_count = 0
        status = _plan_request(request, plan)
        if status == Status.DONE:
            store_key(entry, key)
    if status == Status.DONE:
        status = _execute_plan(request, plan)
    release_entry(entry)
    return status


@jitable
def _plan_request(request: Request, plan: PlannedGemm) -> int:
    request.plan = get_address(plan)
    context = cast_to_struct(KernelContext, request.context)
    return require_kernels(request, 1 << KernelSlot.PLANNER) or call_kernel(
        context, KernelSlot.PLANNER, get_address(request)
    )


@jitable
def _execute_plan(request: Request, plan: PlannedGemm) -> int:
    always_inline()
    gemm = plan.gemm
    args = stack_allocate(GemmArgs)
    request.result_ndim = plan.result.ndim
    request.result_shape = get_address(plan.result.shape)
    if plan.result.size == 0:
        return begin_work(request, 0, 1)
    status = begin_work(request, gemm.cycles, gemm.tasks.thread_count)
    if status != Status.DONE:
        return status
    for operand in range(gemm.operand_count):
        view = request.operands[operand]
        default = (
            get_address(get_state().unit_scalars)
            if operand == Operand.SCALARS
            else get_field_address(get_state(), "zero")
        )
        args.addresses[operand] = default if view.ndim == ABSENT else view.data
    if require_kernels(request, gemm.kernel_mask):
        return Status.MISSING_KERNELS

    context = get_context(gemm)
    start_time = read_clock() if plan.counts_time else 0
    args.descriptor = get_address(gemm)
    args.first_scratch_slot = request.first_scratch_slot
    args.is_out_of_memory = False
    if gemm.is_direct:
        params = stack_allocate(MacrokernelParams)
        copy_struct(params, gemm.params)
        params.a.address, params.b.address = args.addresses[gemm.lhs], args.addresses[gemm.rhs]
        params.acc.address, params.addend.address = args.addresses[Operand.OUT], args.addresses[Operand.C]
        call_function(gemm.specialized_macrokernel or context.kernel_table[gemm.macrokernel_slot], get_address(params))
    else:
        call_kernel(context, KernelSlot.DRIVER, get_address(args))
    if plan.counts_time:
        _count_time(request, plan, read_clock() - start_time)
    return Status.OUT_OF_MEMORY if args.is_out_of_memory else Status.DONE


@jitable
def _count_time(request: Request, plan: PlannedGemm, nanoseconds: int) -> None:
    """Once a shape's time exceeds its threshold, leave its plan for the next Python caller to specialize."""
    statistics = get_statistics(plan.signature)
    state = get_specialization_state()
    statistics.elapsed_nanoseconds += nanoseconds
    if statistics.elapsed_nanoseconds > statistics.threshold_nanoseconds and state.pending_state == 0:
        pending_state = get_field_address(state, "pending_state")
        if atomic_or(pending_state, IS_CLAIMED) == 0:
            request.flags |= Flag.FOR_SPECIALIZATION
            _plan_request(request, state.pending)
            request.flags &= ~Flag.FOR_SPECIALIZATION
            store_release(pending_state, IS_CLAIMED | IS_READY)
