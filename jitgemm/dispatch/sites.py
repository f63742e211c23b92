"""`Site`: the Python side of a `CallSite`. It resolves the statuses that compiled code cannot."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

import numpy as np

from jitgemm.codegen.copy_emitter import CopyEmitter
from jitgemm.codegen.element import Element
from jitgemm.dispatch.copy import CopyKernels, run_copy
from jitgemm.dispatch.loader import get_loader_of_context
from jitgemm.dispatch.request import ABSENT, CallSite, Flag, Request, Status
from jitgemm.dispatch.specialization import specializer
from jitgemm.jit.compiler import KernelSpec, load_function
from jitgemm.jit.globals import publish_field
from jitgemm.jit.interrupts import defer_signals
from jitgemm.jit.lock import cache_forever
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand
from jitgemm.kernels.copy import build_copy, build_copy_dispatch
from jitgemm.runtime.state import MAX_THREADS
from jitgemm.runtime.threads import POOL_SIZE, load_worker_pool
from jitgemm.spec.shapes import Layout, Shape, check_no_self_overlap
from jitgemm.targets import CpuTarget, get_active_target

Shapes = Sequence[Shape | None]  # by operand
ShapeCheck = Callable[[Shapes], object]


class SitePolicy(NamedTuple):
    max_threads: int = MAX_THREADS
    is_planned: bool = False  # a specialized macrokernel is compiled ahead of the first call
    specializes_hot_shapes: bool = True
    raises_errors: bool = True  # otherwise a failed request returns its status to the compiled caller


class SuspectResultError(Exception):
    """Raised for SUSPECT_RESULT, and caught by the public function. Part of `out` may have been written."""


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
        self.on_failure: Callable[[int], None] = lambda status: None  # unless `policy.raises_errors`
        self.shape_checks: list[ShapeCheck] = []  # each raises the error that explains INVALID_SHAPES, if it finds one

    def set_parameters(self, parameters: Struct) -> None:
        self._parameters = parameters
        self.struct.parameters = ctypes.addressof(parameters)

    def load_all_kernels(self) -> None:
        """Load whatever a request can need, so that none compiles."""
        if self.policy.max_threads > 1 and POOL_SIZE > 1:
            load_worker_pool()
        self._load_copy_site()
        for site in self.subsites:
            site.load_all_kernels()

    def _load_copy_site(self) -> None:
        copy_site = get_copy_site(get_active_target(), self._out_dtype, self._out_dtype)
        publish_field(self.struct, "copy_site", copy_site.address)

    def specialize_next_call(self) -> None:
        pass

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
            case Status.SUSPECT_RESULT:
                raise SuspectResultError
            case _:
                self._raise_error(request)

    def _raise_error(self, request: Request) -> NoReturn:
        if request.status == Status.OUT_OF_MEMORY:
            raise MemoryError("cannot allocate scratch memory for the matmul")
        operand_shapes = [layout and layout.shape for layout in get_layouts(request)]
        for check in self.shape_checks:
            check(operand_shapes)
        shapes = ", ".join(str(shape) for shape in operand_shapes if shape is not None)
        if request.status == Status.RESULT_TOO_LARGE:
            raise MemoryError(f"the result of operands with shapes {shapes} is too large")
        raise ValueError(f"operands with shapes {shapes} are incompatible")

    def _handle_status(self, request: Request) -> bool:
        if self.policy.raises_errors:
            self.resolve_status(request)
            return True
        with defer_signals():  # so the exception of a signal handler is not taken for a failure
            with suppress(Exception):
                self.resolve_status(request)
                return True
            self.on_failure(request.status)
        return False


def load_copy(target: CpuTarget, source: np.dtype, result: np.dtype) -> int:
    emitter = CopyEmitter(target, (Element.from_dtype(source), Element.from_dtype(result)))
    return load_function(KernelSpec(build_copy, (emitter,)))


@cache_forever
def get_copy_site(target: CpuTarget, source: np.dtype, result: np.dtype) -> Site:
    site = Site(run_copy, SitePolicy(), Operand.OUT + 1, result)
    site.set_parameters(CopyKernels(load_function(KernelSpec(build_copy_dispatch)), load_copy(target, source, result)))
    return site


def get_layouts(request: Request) -> list[Layout | None]:
    def read_words(address: int, count: int) -> tuple[int, ...]:
        return tuple((ctypes.c_int64 * count).from_address(address)) if count else ()

    return [
        None if x.ndim == ABSENT else Layout(read_words(x.shape, x.ndim), read_words(x.strides, x.ndim), x.itemsize)
        for x in request.operands[: request.operand_count]
    ]
