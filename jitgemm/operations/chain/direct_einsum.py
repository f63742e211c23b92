"""A two-operand einsum that is a matrix product of transposed views, which needs no planning in Python per shape."""

from __future__ import annotations

from typing import Annotated

from jitgemm.dispatch.overlap import begin_result
from jitgemm.dispatch.request import (
    ABSENT,
    ArrayView,
    Request,
    Status,
    ViewLayout,
    broadcast_sizes,
    get_size,
    get_stride,
    set_view_layout,
)
from jitgemm.dispatch.subrequest import run_subrequest
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import multiply_saturating
from jitgemm.jit.pointers import stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand

NOT_DIRECT = -1
MAX_DIRECT_RANK = 8
_MAX_SIZE = 1 << 40
_PRODUCTS_PER_CYCLE = 8


class AxisMap(Struct):
    operand: int  # of the request
    axes: Annotated[list[int], MAX_DIRECT_RANK]  # the operand's axis for each axis of the matrix product, or ABSENT


class DirectEinsum(Struct):
    site: int  # of the matrix product; 0 if the subscripts are not of this kind
    rank: int  # of the batch, plus 2
    result_ndim: int
    maps: Annotated[list[AxisMap], Operand.OUT + 1]


@jitable
def try_direct_einsum(request: Request, direct: DirectEinsum) -> int:
    """Return a Status, or NOT_DIRECT for shapes that are invalid or that broadcast along K."""
    child, a, b = stack_allocate(Request), stack_allocate(ViewLayout), stack_allocate(ViewLayout)
    _transpose_view(request, child.operands[Operand.A], a, direct.maps[Operand.A], direct.rank)
    _transpose_view(request, child.operands[Operand.B], b, direct.maps[Operand.B], direct.rank)
    rank = direct.rank
    result = stack_allocate(ViewLayout)
    is_valid = a.shape[rank - 1] == b.shape[rank - 2]
    product_count = max(1, a.shape[rank - 1])
    for axis in range(rank):
        a_size, b_size = 1 if axis == rank - 1 else a.shape[axis], 1 if axis == rank - 2 else b.shape[axis]
        size = broadcast_sizes(a_size, b_size)
        result_axis = direct.maps[Operand.OUT].axes[axis]
        is_valid &= size >= 0
        product_count = multiply_saturating(product_count, size)
        if result_axis != ABSENT:
            result.shape[result_axis] = size
    if not is_valid or product_count > _MAX_SIZE:
        return NOT_DIRECT
    if begin_result(request, result, direct.result_ndim, product_count // _PRODUCTS_PER_CYCLE, 1) == Status.DONE:
        _transpose_view(request, child.operands[Operand.OUT], result, direct.maps[Operand.OUT], rank)
        run_subrequest(request, child, direct.site, request.thread_limit, 0)
    return request.status


@jitable
def _transpose_view(request: Request, view: ArrayView, layout: ViewLayout, axis_map: AxisMap, rank: int) -> None:
    source = request.operands[axis_map.operand]
    set_view_layout(view, layout, source.data, rank, source.itemsize)
    for axis in range(rank):
        source_axis = axis_map.axes[axis]
        layout.shape[axis] = 1 if source_axis == ABSENT else get_size(source, source_axis)
        layout.strides[axis] = 0 if source_axis == ABSENT else get_stride(source, source_axis)
