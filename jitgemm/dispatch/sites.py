"""`Site`: the Python side of a `CallSite`. It resolves the statuses that compiled code cannot."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, NoReturn

import numpy as np
from numba.core import config

from jitgemm.codegen.copy_emitter import CopyEmitter
from jitgemm.codegen.element import Element
from jitgemm.dispatch import specializer
from jitgemm.dispatch.array_copy import CopyKernels, run_copy
from jitgemm.dispatch.gemm import run_gemm
from jitgemm.dispatch.loader import get_kernel_loader, get_loader_of_context
from jitgemm.dispatch.request import ABSENT, CallSite, Flag, Request, Status
from jitgemm.dispatch.specialization import PlannedGemm
from jitgemm.jit.compiler import KernelSpec, WordFunction, load_function
from jitgemm.jit.globals import publish_field
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import cache_forever
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import KernelSlot, Operand
from jitgemm.kernels.copy import build_copy, build_copy_dispatch
from jitgemm.kernels.variants import list_format_variants
from jitgemm.kernels.variants.dense import KernelKey
from jitgemm.runtime.state import MAX_THREADS
from jitgemm.runtime.threads import load_worker_pool
from jitgemm.spec.shapes import Layout, check_allocatable, check_no_self_overlap
from jitgemm.targets import CpuTarget, get_active_target

Layouts = Sequence[Layout | None]  # by operand


class SitePolicy(NamedTuple):
    max_threads: int = MAX_THREADS
    is_planned: bool = False  # a specialized macrokernel is compiled ahead of the first call
    specializes_hot_shapes: bool = True
    raises_errors: bool = True  # otherwise a failed request returns its status to the compiled caller


class Site:
    def __init__(
        self,
        function: Callable[[int], int],
        policy: SitePolicy,
        operand_count: int,
        result_dtype: np.dtype,
        out_dtype: np.dtype | None = None,
    ) -> None:
        """`function` is the `jitable` entry that runs the site's requests. `out_dtype` defaults to `result_dtype`."""
        handle_status = weakref.WeakMethod(self._handle_status)
        self._handler = lambda address: handle_status()(Request.from_address(address))  # type: ignore[misc]
        self.policy = policy
        self.result_dtype = result_dtype
        self._out_dtype = out_dtype or result_dtype
        is_automatic = specializer.IS_AUTOMATIC and policy.specializes_hot_shapes
        self.struct = CallSite(
            function=load_function(KernelSpec(function)),
            handler=id(self._handler),
            flags=Flag.AUTO_SPECIALIZE * is_automatic | Flag.PREFER_SPECIALIZED * policy.is_planned,
            operand_count=operand_count,
            max_threads=policy.max_threads,
            result_dtype=id(result_dtype),
        )
        self.address = ctypes.addressof(self.struct)
        self.subsites: list[Site] = []  # at which it runs its subrequests

    def set_parameters(self, parameters: Struct) -> None:
        self._parameters, self.struct.parameters = parameters, ctypes.addressof(parameters)

    def load_all_kernels(self) -> None:
        """Load whatever a request can need, so that none compiles."""
        if self.policy.max_threads > 1 and config.NUMBA_NUM_THREADS > 1:
            load_worker_pool()
        self._load_copy_site()
        for site in self.subsites:
            site.load_all_kernels()

    def _load_copy_site(self) -> None:
        copy_site = get_copy_site(get_active_target(), self._out_dtype, self._out_dtype)
        publish_field(self.struct, "copy_site", copy_site.address)

    def specialize_next_call(self) -> None:
        pass

    def check_shapes(self, layouts: Layouts) -> None:
        """Raise the error that explains INVALID_SHAPES."""

    def resolve_status(self, request: Request) -> None:
        """Provide what `request.status` asks for, or raise."""
        match request.status:
            case Status.MISSING_KERNELS:
                get_loader_of_context(request.context).load_kernels(request.missing_kernel_mask)
            case Status.MISSING_WORKER_POOL:
                load_worker_pool()
            case Status.MISSING_COPY_SITE:
                self._load_copy_site()
            case Status.SPECIALIZATION_PENDING:
                specializer.specialize_pending_plan()
            case Status.POSSIBLE_SELF_OVERLAP:
                check_no_self_overlap(get_layouts(request)[Operand.OUT])
                request.flags |= Flag.OUT_IS_VALID
            case _:
                self._raise_error(request)

    def _raise_error(self, request: Request) -> NoReturn:
        if request.status == Status.OUT_OF_MEMORY:
            raise MemoryError("cannot allocate scratch memory for the matmul")
        layouts = get_layouts(request)
        self.check_shapes(layouts)
        shapes = ", ".join(str(layout.shape) for layout in layouts if layout is not None)
        if request.status == Status.RESULT_TOO_LARGE:
            raise MemoryError(f"the result of operands with shapes {shapes} is too large")
        raise ValueError(f"operands with shapes {shapes} are incompatible")

    def _handle_status(self, request: Request) -> bool:
        if self.policy.raises_errors:
            self.resolve_status(request)
            return True
        with defer_signals(), suppress(Exception):  # the exception of a signal handler is not suppressed
            self.resolve_status(request)
            return True
        return False


def load_copy(target: CpuTarget, source: np.dtype, result: np.dtype) -> int:
    emitter = CopyEmitter(target, (Element.from_dtype(source), Element.from_dtype(result)))
    return load_function(KernelSpec(build_copy, (emitter,)))


@cache_forever
def get_copy_site(target: CpuTarget, source: np.dtype, result: np.dtype) -> Site:
    site = Site(run_copy, SitePolicy(), Operand.OUT + 1, result)
    site.set_parameters(CopyKernels(load_function(KernelSpec(build_copy_dispatch)), load_copy(target, source, result)))
    return site


class GemmSite(Site):
    """A site of `run_gemm`. Each of its `shape_checks` raises for invalid shapes, and may return the result's."""

    def __init__(
        self,
        key: KernelKey,
        policy: SitePolicy,
        operand_count: int,
        transpose_a: bool = False,
        transpose_b: bool = False,
        check_shapes: Callable[[Layouts], object] = lambda _: None,
    ) -> None:
        super().__init__(run_gemm, policy, operand_count, key.result, key.out)
        self.key, self.shape_checks = key, [check_shapes]
        self.on_plan: Callable[[PlannedGemm], None] = lambda _: None
        loader, small_k_loader = (get_kernel_loader(x) for x in _list_k_variants(key))
        self.struct.context, self.struct.small_k_context = loader.context_address, small_k_loader.context_address
        self.struct.flags |= Flag.TRANSPOSE_A * transpose_a | Flag.TRANSPOSE_B * transpose_b
        self.struct.flags |= Flag.C_MAY_BE_OUT * (not key.has_zero_points)

    def load_all_kernels(self) -> None:
        super().load_all_kernels()
        for key in {variant for x in list_format_variants(self.key) for variant in _list_k_variants(x)}:
            get_kernel_loader(key).load_all_kernels()

    def specialize_next_call(self) -> None:
        """That call also passes its plan to `on_plan`, before it writes anything."""
        self.struct.flags |= Flag.REPORT_PLAN

    def check_shapes(self, layouts: Layouts) -> None:
        for check in self.shape_checks:
            if isinstance(shape := check(layouts), tuple):
                check_allocatable(shape, self.result_dtype)

    def resolve_status(self, request: Request) -> None:
        if request.status != Status.REPORT_PLAN:
            return super().resolve_status(request)
        plan = self.plan_request(request, Flag.FOR_SPECIALIZATION)
        if plan.signature:
            specializer.specialize(plan)
        self.struct.flags &= ~Flag.REPORT_PLAN
        request.flags &= ~Flag.REPORT_PLAN
        self.on_plan(self.plan_request(request))

    def plan_request(self, request: Request, flags: int = 0) -> PlannedGemm:
        loader, plan = get_loader_of_context(request.context), PlannedGemm()
        loader.load_kernels(1 << KernelSlot.PLANNER)
        run_planner = WordFunction(loader.context.kernel_table[KernelSlot.PLANNER])
        request.plan, request.flags = ctypes.addressof(plan), request.flags | flags
        while status := run_planner(ctypes.addressof(request)):
            request.status = status
            super().resolve_status(request)
        request.flags &= ~flags
        return plan


def _list_k_variants(key: KernelKey) -> tuple[KernelKey, KernelKey]:
    """Return the keys for a large K and for a small one. They are equal unless the arithmetic differs."""
    is_fixed = key.b_format is not None or key.has_zero_points or get_kernel_loader(key).context.k_pack == 1
    return key, key if is_fixed else replace(key, is_small_k=True)


def get_layouts(request: Request) -> list[Layout | None]:
    def read_words(address: int, count: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(address)) if count else ()

    return [
        None if x.ndim == ABSENT else Layout(read_words(x.shape, x.ndim), read_words(x.strides, x.ndim), x.itemsize)
        for x in request.operands[: request.operand_count]
    ]
