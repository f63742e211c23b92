"""All that the tests know of the package's internals: its block boundaries, its plans, and what it has loaded."""

from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pytest

from jitgemm.dispatch import loader
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE
from jitgemm.dispatch.gemm.entry import PLAN_CACHE
from jitgemm.dispatch.gemm.site import get_gemm_site
from jitgemm.dispatch.hash_table import TableEntry
from jitgemm.dispatch.loader import get_kernel_loader
from jitgemm.dispatch.request import Flag, Status
from jitgemm.dispatch.specialization import specializer
from jitgemm.dispatch.specialization.state import SPECIALIZATION
from jitgemm.jit import compiler
from jitgemm.jit.checks import enable_checks
from jitgemm.kernels.context import KernelSlot
from jitgemm.kernels.key import KernelKey
from jitgemm.targets import get_active_target


class BoundarySizes(NamedTuple):
    """In elements."""

    lane_count: int  # accumulators in one vector
    k_per_vector: int  # elements of K in one vector
    k_block_size: int  # one block of K
    l2_element_count: int  # an operand that fills the second-level cache
    tile_sizes: list[int]  # 0, 1, and either side of each edge of a vector or a register tile
    block_sizes: list[int]  # either side of each edge of a cache block


def get_boundary_sizes(dtype, *, is_quantized=False):
    dtype = np.dtype(dtype)
    context = get_kernel_loader(KernelKey(get_active_target(), *[dtype] * 4, has_zero_points=is_quantized)).context
    tuning, lane_count, k_pack = context.tuning, context.lane_count, context.k_pack
    k_per_vector, kc, nr = lane_count * k_pack, tuning.max_kc * k_pack, lane_count * context.tile_vector_count
    tiles = [*range(1, 18), *range(lane_count, 2 * nr + 1, lane_count), *(k_per_vector * x for x in (1, 2, 4))]
    thresholds = [getattr(tuning, name) for name, _ in tuning._fields_ if getattr(tuning, name) < 1024]
    blocks = [threshold * unit for threshold in thresholds for unit in (1, 2, 4, k_pack, k_per_vector)]
    blocks.append(tuning.l2_bytes // 2 // (kc * context.packed_element_bytes))
    l2_element_count = tuning.l2_bytes // dtype.itemsize
    return BoundarySizes(lane_count, k_per_vector, kc, l2_element_count, _add_neighbors(tiles), _add_neighbors(blocks))


def _add_neighbors(sizes):
    return sorted({size + offset for size in sizes if size for offset in (-1, 0, 1)})


class _Planned(Exception):
    pass


@contextmanager
def _intercept_plans(on_plan, planner_flags=0, thread_limit=None):
    """Pass the descriptor of each non-empty `batch_matmul`, `gemm` or quantized product to `on_plan` before it runs."""

    def register_site(site):
        resolve_status = site.resolve_status

        def report_plan(request):
            if request.status != Status.REPORT_PLAN:
                return resolve_status(request)
            request.flags &= ~Flag.REPORT_PLAN
            request.thread_limit = thread_limit or request.thread_limit
            plan = site.plan_request(request, planner_flags)
            return on_plan(plan.gemm) if plan.result.size else None

        site.struct.flags |= Flag.REPORT_PLAN
        site.resolve_status = report_plan

    DEFAULT_CACHE.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DEFAULT_CACHE, "register_site", register_site)
        try:
            yield
        finally:
            DEFAULT_CACHE.clear()


@contextmanager
def record_descriptors():
    descriptors = []
    with _intercept_plans(descriptors.append):
        yield descriptors


def plan_descriptor(function, *operands, thread_limit=None, is_specialized=False, **options):
    """The descriptor of a call, which is neither compiled nor run."""
    descriptors = []

    def record_and_abort(descriptor):
        descriptors.append(descriptor)
        raise _Planned

    with _intercept_plans(record_and_abort, Flag.FOR_SPECIALIZATION * is_specialized, thread_limit), suppress(_Planned):
        function(*operands, **options)
    return descriptors[0]


@contextmanager
def use_cpu_target(name):
    """As if the process had started with JITGEMM_CPU set to `name`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JITGEMM_CPU", name)
        get_active_target.cache_clear()
        DEFAULT_CACHE.clear()
        try:
            yield
        finally:
            get_active_target.cache_clear()
            DEFAULT_CACHE.clear()


@contextmanager
def use_checked_kernels():
    """Load the call path, the planner and the driver anew, with their assertions and preconditions compiled in."""

    def clear_caches():
        get_kernel_loader.cache_clear()
        get_gemm_site.cache_clear()
        DEFAULT_CACHE.clear()
        SPECIALIZATION.generation += 1  # invalidates the cached descriptors

    clear_caches()
    old_loaders = set(loader._loaders_by_context.values())
    try:
        with enable_checks():
            yield
    finally:
        clear_caches()
    checked_addresses = {address for spec, address in compiler._addresses.items() if spec.is_checked}
    for slot in (KernelSlot.PLANNER, KernelSlot.DRIVER):
        addresses = {x.context.kernel_table[slot] for x in set(loader._loaders_by_context.values()) - old_loaders} - {0}
        assert addresses
        assert addresses <= checked_addresses


@contextmanager
def specialize_immediately():
    """As if the first call of a new shape took long enough to exceed the threshold for a specialized macrokernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SPECIALIZATION, "initial_threshold_nanoseconds", 0)
        patch.setattr(specializer, "COMPILE_SECONDS", 0)
        SPECIALIZATION.pending_state = 0
        try:
            yield
        finally:
            SPECIALIZATION.pending_state = 0


def count_loaded_kernels():
    """How many pieces of machine code have been compiled, or read from the disk."""
    return len(compiler._addresses)


@contextmanager
def assert_no_compilation():
    before = count_loaded_kernels()
    yield
    assert count_loaded_kernels() == before


def is_planner_bypassed(function, *operands):
    """Make the call. A plan that it made or used would be in the descriptor cache with the current generation."""
    SPECIALIZATION.generation += 1
    generation = SPECIALIZATION.generation
    function(*operands)
    addresses = (PLAN_CACHE.entries + index * PLAN_CACHE.entry_bytes for index in range(PLAN_CACHE.capacity))
    return all(TableEntry.from_address(address).key.words[2] < generation for address in addresses)


@contextmanager
def hide_specialized_kernels():
    """As if no earlier test had specialized a shape."""
    statistics = np.frombuffer(SPECIALIZATION.statistics, np.uint8)
    saved_statistics = statistics.copy()
    statistics[:] = 0
    SPECIALIZATION.generation += 1
    try:
        yield
    finally:
        statistics[:] = saved_statistics
        SPECIALIZATION.generation += 1
