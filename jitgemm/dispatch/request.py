"""`Request`: one call as every caller hands it to the compiled call path."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Annotated

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, call_function, load_acquire, load_word
from jitgemm.jit.pointers import cast_to_struct, get_address, get_field_address
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import KernelContext, Operand
from jitgemm.kernels.descriptor import PanelLayout
from jitgemm.runtime.cpython import call_python
from jitgemm.runtime.state import get_state
from jitgemm.spec.shapes import MAX_RANK

MAX_OPERANDS = 66
ABSENT = -1  # the rank of an operand that is None


# Above the bits of `Flag`, a byte holds the axis of K in a stack of vectors, plus VECTOR_AXIS_BIAS.
VECTOR_AXIS_SHIFT, VECTOR_AXIS_BIAS = 16, 128


class Status(IntEnum):
    """What a site's function returns. After any status but DONE, `out` is unwritten or will be written again."""

    DONE = 0  # the first three are part of the binary interface of `interop/numba/abi.py`
    INVALID_SHAPES = 1
    OUT_OF_MEMORY = 2
    PYTHON_ERROR = 3  # the caller must raise `Request.exception`
    SHAPE_REPORTED = 4  # `prepare_function` needed no more than the result's shape
    RESULT_TOO_LARGE = 5
    MISSING_KERNELS = 6  # the site's handler resolves this one and those below, and the call is repeated
    MISSING_WORKER_POOL = 7
    MISSING_CHAIN = 8
    POSSIBLE_SELF_OVERLAP = 9
    REPORT_PLAN = 10
    SPECIALIZATION_PENDING = 11
    MISSING_COPY_SITE = 12
    SUSPECT_RESULT = 13  # the kernel has met values for which Python must compute the result
    MISSING_ITEM_KERNEL = 14


class Flag(IntEnum):
    """The bits of `CallSite.flags` and `Request.flags`."""

    TRANSPOSE_A = 1
    TRANSPOSE_B = 2
    AUTO_SPECIALIZE = 4  # count the time spent on a shape towards a specialized macrokernel
    PREFER_SPECIALIZED = 8  # a specialized macrokernel may exist even for a small product
    REPORT_PLAN = 16
    C_MAY_BE_OUT = 32  # each element of C is read before that of `out` is written
    OUT_IS_SEPARATE = 64  # the caller has shown that `out` overlaps no input
    A_IS_VECTOR = 128  # a stack of vectors, without an M axis
    B_IS_VECTOR = 256
    HAS_SCALING = 512  # the remaining ones are set per request
    READS_C = 1024
    SAME_ADDRESS = 2048  # of A and B
    OUT_IS_VALID = 4096  # an exact test has shown that `out` does not overlap itself
    FOR_SPECIALIZATION = 8192


class ArrayView(Struct):
    data: int
    ndim: int  # or ABSENT
    itemsize: int
    shape: int  # address of `ndim` words
    strides: int


class ViewLayout(Struct):
    """Storage for the shape and strides of an `ArrayView`."""

    shape: Annotated[list[int], MAX_RANK]
    strides: Annotated[list[int], MAX_RANK]


class CallSite(Struct):
    """What Python has resolved for one combination of dtypes, ranks and options."""

    function: int  # takes the address of a Request, and returns a Status
    handler: int  # Python callable: (address of the Request) -> whether to repeat the call
    flags: int
    operand_count: int
    max_threads: int
    result_dtype: int  # Python object
    context: int
    small_k_context: int
    is_shape_fixed: bool  # for a `Plan`: the last two axes of B must have these sizes; a vector's has both
    last_b_size: int
    second_last_b_size: int
    copy_site: int  # copies a temporary to `out`; 0 until a request needs it
    parameters: int  # address of a struct that `function` defines


class Request(Struct):
    site: int
    flags: int
    operand_count: int
    thread_limit: int
    first_scratch_slot: int
    prepacked_b: PanelLayout
    prepare_function: int  # or 0; called with the request once it is valid, to provide an absent `out`
    caller_state: int  # for `prepare_function`
    cycles: int  # estimated cost, set before `prepare_function` is called, like the next four
    result_operand: int
    result_dtype: int  # Python object
    result_ndim: int
    result_shape: int
    context: int  # of the kernels, for this K
    plan: int  # address of the `PlannedGemm` that the planner fills, or of a chain's cache entry
    status: int  # for the handler
    missing_kernel_mask: int
    exception: int  # an owned reference; set with PYTHON_ERROR
    operands: Annotated[list[ArrayView], MAX_OPERANDS]


@jitable
def get_size(view: ArrayView, axis: int) -> int:
    always_inline()
    return load_word(view.shape + 8 * axis)


@jitable
def get_stride(view: ArrayView, axis: int) -> int:
    always_inline()
    return load_word(view.strides + 8 * axis)


@jitable
def get_trailing_size(view: ArrayView, index: int) -> int:
    """`index` counts axes from the last. A missing axis has the size 1."""
    always_inline()
    return get_size(view, view.ndim - 1 - index) if index < view.ndim else 1


@jitable
def get_trailing_stride(view: ArrayView, index: int) -> int:
    """An axis that is missing, or has the size 1, broadcasts with the stride 0."""
    always_inline()
    return get_stride(view, view.ndim - 1 - index) if get_trailing_size(view, index) != 1 else 0


@jitable
def broadcast_sizes(first: int, second: int) -> int:
    """Return -1 unless they broadcast."""
    always_inline()
    return second if first == 1 else first if second == 1 or second == first else -1


@jitable
def set_view_layout(view: ArrayView, layout: ViewLayout, data: int, ndim: int, itemsize: int) -> None:
    always_inline()
    view.data = data
    view.ndim = ndim
    view.itemsize = itemsize
    view.shape = get_address(layout.shape)
    view.strides = get_address(layout.strides)


@jitable
def initialize_request(request: Request, site_address: int) -> None:
    """Leaves the operands to the caller."""
    always_inline()
    site = cast_to_struct(CallSite, site_address)
    request.site = site_address
    request.result_operand = Operand.OUT
    request.result_dtype = site.result_dtype
    request.flags = site.flags
    request.operand_count = site.operand_count
    request.thread_limit = min(site.max_threads, get_state().thread_limit)
    request.first_scratch_slot = 0
    request.prepacked_b.width, request.prepacked_b.stride, request.prepare_function = 0, 0, 0


@jitable
def set_prepare_function(request: Request, function: Callable[[int], int], caller_state: int) -> None:
    always_inline()
    request.prepare_function, request.caller_state = function, caller_state  # type: ignore[assignment]


@jitable
def call_handler(request: Request, status: int) -> int:
    request.status = status
    handler = cast_to_struct(CallSite, request.site).handler
    return call_python(handler, get_address(request), get_field_address(request, "exception"))


@jitable
def require_kernels(request: Request, kernel_mask: int) -> int:
    always_inline()
    context = cast_to_struct(KernelContext, request.context)
    request.missing_kernel_mask = kernel_mask & ~load_acquire(get_field_address(context, "loaded_mask"))
    return Status.MISSING_KERNELS if request.missing_kernel_mask else Status.DONE


@jitable
def begin_work(request: Request, cycles: int, thread_count: int) -> int:
    """Call once the request is valid. For an absent `out`, `result_ndim` and `result_shape` must be set."""
    always_inline()
    request.cycles = cycles
    status = call_function(request.prepare_function, get_address(request)) if request.prepare_function else Status.DONE
    if (
        status == Status.DONE
        and thread_count > 1
        and load_acquire(get_field_address(get_state(), "launch_function")) == 0
    ):
        return Status.MISSING_WORKER_POOL
    return status
