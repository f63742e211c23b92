"""Fills the kernel table of a `KernelContext` on demand, from the disk cache or the compiler."""

from __future__ import annotations

import ctypes
from functools import cache

from jitgemm.dispatch.gemm.planning import plan_request
from jitgemm.jit.compiler import KernelSpec, load_function
from jitgemm.jit.globals import publish_field
from jitgemm.jit.lock import COMPILER_LOCK, cached_property
from jitgemm.kernels.context import KernelSlot
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.variants import select_variant

_loaders_by_context: dict[int, KernelLoader] = {}


class KernelLoader:
    def __init__(self, key: KernelKey) -> None:
        self.variant = select_variant(key)
        self.context = self.variant.create_context()
        self.context_address = ctypes.addressof(self.context)
        _loaders_by_context[self.context_address] = self

    @cached_property
    def _specs(self) -> dict[KernelSlot, KernelSpec]:
        return {KernelSlot.PLANNER: KernelSpec(plan_request)} | self.variant.list_specs()

    def load_kernels(self, kernel_mask: int) -> None:
        for slot in KernelSlot:
            if (kernel_mask & ~self.context.loaded_mask) >> slot & 1:
                self.context.kernel_table[slot] = load_function(self._specs[slot])
                with COMPILER_LOCK:
                    publish_field(self.context, "loaded_mask", self.context.loaded_mask | 1 << slot)

    def load_all_kernels(self) -> None:
        self.load_kernels(sum(1 << slot for slot in self._specs))


@cache
def get_kernel_loader(key: KernelKey) -> KernelLoader:
    return KernelLoader(key)


def get_loader_of_context(context_address: int) -> KernelLoader:
    return _loaders_by_context[context_address]
