"""`GemmSite`: the Python side of `run_gemm`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from jitgemm.dispatch.gemm.entry import run_gemm
from jitgemm.dispatch.loader import get_kernel_loader, get_loader_of_context
from jitgemm.dispatch.request import Flag, Request, Status
from jitgemm.dispatch.sites import Site, SitePolicy
from jitgemm.dispatch.specialization import specializer
from jitgemm.dispatch.specialization.state import PlannedGemm
from jitgemm.jit.compiler import WordFunction
from jitgemm.kernels.context import KernelSlot, Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.variants import list_format_variants


class GemmSite(Site):
    """A site of `run_gemm`. `flags` say how A and B are bound."""

    def __init__(self, key: KernelKey, policy: SitePolicy, operand_count: int, flags: int = 0) -> None:
        super().__init__(run_gemm, policy, operand_count, key.result, key.out)
        self.key = key
        self.on_plan: Callable[[PlannedGemm], None] = lambda _: None
        loader, small_k_loader = (get_kernel_loader(x) for x in _list_k_variants(key))
        self.struct.context, self.struct.small_k_context = loader.context_address, small_k_loader.context_address
        self.struct.flags |= flags
        self.struct.flags |= Flag.C_MAY_BE_OUT * loader.context.capabilities.packs_addend

    def load_all_kernels(self) -> None:
        super().load_all_kernels()
        for key in {variant for x in list_format_variants(self.key) for variant in _list_k_variants(x)}:
            get_kernel_loader(key).load_all_kernels()

    def specialize_next_call(self) -> None:
        """That call also passes its plan to `on_plan`, before it writes anything."""
        self.struct.flags |= Flag.REPORT_PLAN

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
        loader = get_loader_of_context(request.context)
        plan = PlannedGemm()
        loader.load_kernels(1 << KernelSlot.PLANNER)
        run_planner = WordFunction(loader.context.kernel_table[KernelSlot.PLANNER])
        request.plan = ctypes.addressof(plan)
        request.flags = request.flags | flags
        while status := run_planner(ctypes.addressof(request)):
            request.status = status
            super().resolve_status(request)
        request.flags &= ~flags
        return plan


def _list_k_variants(key: KernelKey) -> tuple[KernelKey, KernelKey]:
    """Return the keys for a large K and for a small one. They are equal unless the arithmetic differs."""
    is_fixed = key.b_format is not None or key.has_zero_points or get_kernel_loader(key).context.k_pack == 1
    return key, key if is_fixed else replace(key, is_small_k=True)


@cache
def get_gemm_site(key: KernelKey, policy: SitePolicy, transpose_b: bool = False) -> GemmSite:
    return GemmSite(key, policy, Operand.OUT + 1 if key.c is None else Operand.C + 1, Flag.TRANSPOSE_B * transpose_b)
