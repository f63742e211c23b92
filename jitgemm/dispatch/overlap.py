"""The tests for an `out` that overlaps itself or an input, and the temporary that stands in for the latter."""

from __future__ import annotations

from jitgemm.dispatch.request import (
    ABSENT,
    ArrayView,
    CallSite,
    Flag,
    Request,
    Status,
    ViewLayout,
    begin_work,
    get_size,
    get_stride,
    set_view_layout,
)
from jitgemm.dispatch.subrequest import run_subrequest
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, call_function, load_acquire, multiply_saturating, never_inline
from jitgemm.jit.pointers import cast_to_struct, copy_struct, get_address, get_field_address, stack_allocate
from jitgemm.kernels.context import Operand
from jitgemm.runtime.scratch import free, malloc

_COPY_RANK = 3  # the least that `run_copy` takes


@jitable
def may_overlap_itself(view: ArrayView) -> bool:
    """False if each axis strides over all that the axes with smaller strides span."""
    for axis in range(view.ndim):
        span = view.itemsize
        stride = abs(get_stride(view, axis))
        for other in range(view.ndim):
            if other != axis and abs(get_stride(view, other)) <= stride:
                span += abs(get_stride(view, other)) * (get_size(view, other) - 1)
        if get_size(view, axis) > 1 and stride < span:
            return True
    return False


@jitable
def overlaps_input(request: Request) -> bool:
    """Whether the address range of `out` intersects that of an input, other than by being the addend itself."""
    always_inline()
    out = request.operands[Operand.OUT]
    out_start, out_end = _get_bounds(out)
    for operand in range(request.operand_count):
        view = request.operands[operand]
        if operand != Operand.OUT and view.ndim != ABSENT:
            start, end = _get_bounds(view)
            if start < out_end and out_start < end:
                is_addend = operand == Operand.C and request.flags & Flag.C_MAY_BE_OUT != 0
                if not (is_addend and _is_same_view(view, out)):
                    return True
    return False


@jitable
def _get_bounds(view: ArrayView) -> tuple[int, int]:
    """Return the first address and the one after the last, or (0, 0) for an empty array."""
    always_inline()
    start = view.data
    end = view.data + view.itemsize
    for axis in range(view.ndim):
        if get_size(view, axis) == 0:
            return 0, 0
        extent = (get_size(view, axis) - 1) * get_stride(view, axis)
        start += min(extent, 0)
        end += max(extent, 0)
    return start, end


@jitable
def _is_same_view(view: ArrayView, out: ArrayView) -> bool:
    """Whether `view`, once broadcast, has each element where `out` has it."""
    never_inline()
    is_same = view.data == out.data and view.itemsize == out.itemsize
    for out_axis in range(out.ndim):
        axis = out_axis + view.ndim - out.ndim
        if get_size(out, out_axis) > 1:
            is_same &= axis >= 0 and get_size(view, axis) > 1 and get_stride(view, axis) == get_stride(out, out_axis)
    return is_same


@jitable
def run_with_temporary_out(request: Request) -> int:
    """Run the request into a temporary, and copy that to `out`, which must not be empty."""
    never_inline()
    site = cast_to_struct(CallSite, request.site)
    temporary = request.operands[Operand.OUT]
    if not request.flags & Flag.OUT_IS_VALID and may_overlap_itself(temporary):
        return Status.POSSIBLE_SELF_OVERLAP
    if load_acquire(get_field_address(site, "copy_site")) == 0:
        return Status.MISSING_COPY_SITE

    out = stack_allocate(ArrayView)
    copy_struct(out, temporary)
    layout = stack_allocate(ViewLayout)
    byte_count = _compact_strides(out, layout)
    allocation = malloc(byte_count)
    if allocation == 0:
        return Status.OUT_OF_MEMORY
    temporary.strides = get_address(layout.strides)
    temporary.data = 0
    temporary.data = allocation - _get_bounds(temporary)[0]

    status = call_function(site.function, get_address(request))
    if status == Status.DONE:
        status = _copy_to_out(request, temporary, out)
    copy_struct(temporary, out)
    free(allocation)
    return status


@jitable
def _compact_strides(out: ArrayView, layout: ViewLayout) -> int:
    """Set `layout.strides` to those of `out` with each gap reduced to one element. Return the bytes that they span.

    The same axes are then contiguous and can be merged as in `out`, so the planner sums in the same order.
    """
    dense_stride = compact_stride = out.itemsize  # what the next axis has if no gap precedes it
    for position in range(out.ndim):
        axis = _find_axis_by_stride(out, position)
        size = get_size(out, axis)
        stride = get_stride(out, axis)
        layout.strides[axis] = 0
        if size > 1:
            compact_stride += 0 if abs(stride) == dense_stride else out.itemsize
            layout.strides[axis] = compact_stride if stride > 0 else -compact_stride
            dense_stride = abs(stride) * size
            compact_stride = multiply_saturating(compact_stride, size)
    return compact_stride


@jitable
def _find_axis_by_stride(view: ArrayView, position: int) -> int:
    """Return the axis at `position` in a stable sort by ascending absolute stride."""
    for axis in range(view.ndim):
        preceding_count = 0
        for other in range(view.ndim):
            preceding_count += abs(get_stride(view, other)) < abs(get_stride(view, axis)) + (other < axis)
        if preceding_count == position:
            return axis
    return 0


@jitable
def _copy_to_out(request: Request, temporary: ArrayView, out: ArrayView) -> int:
    child = stack_allocate(Request)
    _view_in_memory_order(child.operands[Operand.A], stack_allocate(ViewLayout), temporary, out)
    _view_in_memory_order(child.operands[Operand.OUT], stack_allocate(ViewLayout), out, out)
    request.status = Status.DONE
    run_subrequest(request, child, cast_to_struct(CallSite, request.site).copy_site, request.thread_limit, 0)
    return request.status


@jitable
def _view_in_memory_order(view: ArrayView, layout: ViewLayout, source: ArrayView, out: ArrayView) -> None:
    """View `source` with its axes in the memory order of `out`."""
    rank = max(out.ndim, _COPY_RANK)
    set_view_layout(view, layout, source.data, rank, source.itemsize)
    for position in range(rank):
        axis = _find_axis_by_stride(out, position)
        layout.shape[rank - 1 - position] = get_size(source, axis) if position < out.ndim else 1
        layout.strides[rank - 1 - position] = get_stride(source, axis) if position < out.ndim else 0


@jitable
def begin_result(request: Request, layout: ViewLayout, ndim: int, cycles: int, thread_count: int) -> int:
    """`begin_work` for a result of shape `layout.shape`, after checking `out` against it. Set `request.status`."""
    out = request.operands[Operand.OUT]
    request.result_ndim = ndim
    request.result_shape = get_address(layout.shape)
    request.status = Status.DONE if out.ndim == ABSENT or out.ndim == ndim else Status.INVALID_SHAPES
    is_empty = False
    for axis in range(min(ndim, max(out.ndim, 0))):
        is_empty |= get_size(out, axis) == 0
        if get_size(out, axis) != layout.shape[axis]:
            request.status = Status.INVALID_SHAPES
    if request.status == Status.DONE:
        is_suspect = not (is_empty or request.flags & Flag.OUT_IS_VALID) and may_overlap_itself(out)
        request.status = Status.POSSIBLE_SELF_OVERLAP if is_suspect else begin_work(request, cycles, thread_count)
    return request.status
