"""How an operation that consists of several products runs each of them through the call path."""

from __future__ import annotations

from jitgemm.dispatch.request import ArrayView, CallSite, Flag, Request, Status, initialize_request
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, atomic_exchange, call_function
from jitgemm.jit.pointers import cast_to_struct, get_address, get_field_address
from jitgemm.jit.structs import Struct


class MatrixLayout(Struct):
    """Storage for the shape and strides of a 2-D view."""

    row_count: int
    col_count: int
    row_stride: int
    col_stride: int


@jitable
def set_matrix_view(
    view: ArrayView,
    layout: MatrixLayout,
    data: int,
    itemsize: int,
    row_count: int,
    col_count: int,
    row_stride: int,
    col_stride: int,
) -> None:
    always_inline()
    layout.row_count = row_count
    layout.col_count = col_count
    layout.row_stride = row_stride
    layout.col_stride = col_stride
    view.data = data
    view.ndim = 2
    view.itemsize = itemsize
    view.shape = get_address(layout)
    view.strides = get_field_address(layout, "row_stride")


@jitable
def run_subrequest(parent: Request, child: Request, site: int, thread_limit: int, worker_index: int) -> bool:
    """Run `child`, whose operands are set, at `site`. Return False if it or an earlier one has failed.

    The first failure becomes `parent.status`, which must start as DONE. The parent's handler resolves it, and the
    whole operation is repeated.
    """
    if parent.status != Status.DONE:
        return False
    initialize_request(child, site)
    child.flags = child.flags | Flag.OUT_IS_VALID
    child.prepacked_b = parent.prepacked_b
    child.thread_limit, child.first_scratch_slot = thread_limit, worker_index
    status = call_function(cast_to_struct(CallSite, site).function, get_address(child))
    if status != Status.DONE and report_failure(parent, status):
        parent.context, parent.missing_kernel_mask = child.context, child.missing_kernel_mask
    return status == Status.DONE


@jitable
def report_failure(parent: Request, status: int) -> bool:
    """Return whether this is the first failure."""
    previous = atomic_exchange(get_field_address(parent, "status"), status)
    if previous != Status.DONE:
        parent.status = previous
    return previous == Status.DONE
