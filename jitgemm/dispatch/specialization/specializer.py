"""The Python half of specialization: it compiles a macrokernel for the exact sizes and strides of a full block."""

from __future__ import annotations

import ctypes
import os
from dataclasses import replace
from operator import attrgetter

from jitgemm.codegen.microkernel import VectorAxis
from jitgemm.codegen.params import NO_DIAGONAL, MacrokernelParams
from jitgemm.dispatch.hash_table import (
    reduce_hash,
)
from jitgemm.dispatch.loader import get_loader_of_context
from jitgemm.dispatch.specialization.state import (
    IS_READY,
    NEVER,
    SIGNATURE_SLOT_COUNT,
    SPECIALIZATION,
    PlannedGemm,
    SpecializationKey,
    register_specialized_macrokernel,
)
from jitgemm.jit.compiler import KernelSpec, WordFunction, is_cached, load_function
from jitgemm.jit.globals import publish_field
from jitgemm.jit.lock import COMPILER_LOCK
from jitgemm.jit.sizes import ceil_div, compute_block_size
from jitgemm.kernels.context import KernelSlot
from jitgemm.kernels.macrokernel import build_macrokernel

# Machine code is never unloaded, so the number of specialized macrokernels per process is bounded.
MAX_KERNELS, MAX_AUTOMATIC_KERNELS = 256, 96
# The time spent on a shape that justifies loading its macrokernel from the disk cache, and for compiling it.
LOAD_SECONDS, COMPILE_SECONDS = 0.002, 0.15
_MAX_UNROLLED_PRODUCTS = 160
_CONSTANT_FIELDS = (
    *("m", "n", "k", "nr", "panel_stride", "max_panel_span", "loop_order"),
    *(f"{view}.{stride}" for view in ("a", "b", "acc", "addend") for stride in ("row_stride", "col_stride")),
    *(f"{view}.{field}" for view in ("a_indices", "b_indices") for field in ("batch_stride", "scale")),
)

IS_AUTOMATIC = os.environ.get("JITGEMM_SPECIALIZE") != "0"
SPECIALIZATION.initial_threshold_nanoseconds = int(LOAD_SECONDS * 1e9)
_kernels: dict[bytes, bool] = {}  # by SpecializationKey: whether it was automatic


def specialize(plan: PlannedGemm, is_automatic: bool = False) -> bool:
    """Make the plan's specialized macrokernel available to all calls. Return False if the limit has been reached."""
    with COMPILER_LOCK:
        is_full = len(_kernels) >= MAX_KERNELS or (is_automatic and sum(_kernels.values()) >= MAX_AUTOMATIC_KERNELS)
        if is_full and bytes(plan.key) not in _kernels:
            return False
        plan.gemm.specialized_macrokernel = load_function(_make_spec(plan.key))
        WordFunction(load_function(KernelSpec(register_specialized_macrokernel)))(ctypes.addressof(plan))
        _kernels.setdefault(bytes(plan.key), is_automatic)
    return True


def specialize_pending_plan() -> None:
    with COMPILER_LOCK:
        if not SPECIALIZATION.pending_state & IS_READY:
            return
        plan = SPECIALIZATION.pending
        statistics = SPECIALIZATION.statistics[reduce_hash(plan.signature, SIGNATURE_SLOT_COUNT)]
        try:
            statistics.threshold_nanoseconds = int(COMPILE_SECONDS * 1e9)
            if statistics.elapsed_nanoseconds > statistics.threshold_nanoseconds or is_cached(_make_spec(plan.key)):
                statistics.threshold_nanoseconds = NEVER
                if not specialize(plan, is_automatic=True):
                    SPECIALIZATION.initial_threshold_nanoseconds = NEVER
        finally:
            publish_field(SPECIALIZATION, "pending_state", 0)


def _make_spec(key: SpecializationKey) -> KernelSpec:
    """The tiles differ from the generic ones, but the order of each sum does not."""
    loader = get_loader_of_context(key.context)
    params = key.params
    width = min(key.params.nr, key.params.n)
    microkernel = loader.variant.microkernels[KernelSlot(key.macrokernel_slot)].narrow_vectors(width)
    arithmetic, lane_count, mr = microkernel.arithmetic, microkernel.lane_count, params.mr
    if microkernel.vector_axis == VectorAxis.N:
        width = ceil_div(width, lane_count)
        free_register_count = arithmetic.target.register_count - width - (4 if arithmetic.uses_pmaddubsw else 2)
        max_rows = free_register_count // (width * arithmetic.accumulators_per_output)
        mr = compute_block_size(params.m, min(loader.context.tuning.max_specialized_rows, max_rows), 1)
    heights = sorted({min(params.m, mr), params.m % mr or mr})
    tile_shapes = tuple((row_count, col_count) for col_count in _list_tile_widths(params) for row_count in heights)
    iteration_count = ceil_div(
        params.k, arithmetic.k_pack * (lane_count if microkernel.vector_axis == VectorAxis.K else 1)
    )
    product_count = min(mr, params.m) * width
    is_short = iteration_count * product_count <= _MAX_UNROLLED_PRODUCTS
    unroll_count = iteration_count if is_short else 2 if product_count < 16 else 1

    constants = {name: attrgetter(name)(params) for name in _CONSTANT_FIELDS} | {"mr": mr}
    if not key.has_k_blocks:
        constants |= {"accumulate": 0, "applies_epilogue": 1}
    if params.diagonal == NO_DIAGONAL:
        constants["diagonal"] = NO_DIAGONAL
    microkernel = replace(microkernel, tile_shapes=tile_shapes, unroll_count=unroll_count, is_specialized=True)
    return KernelSpec(build_macrokernel, (microkernel, tuple(constants.items())))


def _list_tile_widths(params: MacrokernelParams) -> list[int]:
    """As the macrokernel takes them: the most panels that still fit, and last a partial panel."""
    widths = set()
    remaining = params.n
    width = params.max_panel_span * params.nr
    while width >= params.nr:
        widths |= {width} if remaining >= width else set()
        remaining = remaining % width
        width = width // 2 if width > params.nr else 0
    return sorted(widths | {remaining} - {0})
