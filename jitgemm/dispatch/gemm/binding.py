"""Validates the shapes of a request, and binds its operands to the axes of a descriptor."""

from __future__ import annotations

from typing import Annotated

from jitgemm.dispatch.overlap import may_overlap_itself
from jitgemm.dispatch.request import (
    ABSENT,
    VECTOR_AXIS_BIAS,
    VECTOR_AXIS_SHIFT,
    ArrayView,
    Flag,
    Request,
    Status,
    ViewLayout,
    get_size,
    get_stride,
    set_view_layout,
)
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import always_inline, multiply_saturating, never_inline
from jitgemm.jit.pointers import get_address, stack_allocate
from jitgemm.jit.structs import Struct
from jitgemm.kernels.context import Operand
from jitgemm.kernels.descriptor import Axis, GemmDescriptor, get_context
from jitgemm.planner.axes import reset_axis
from jitgemm.spec.shapes import MAX_RANK

_MAX_RESULT_BYTES = 1 << 62


class ResultLayout(Struct):
    ndim: int
    size: int  # elements
    shape: Annotated[list[int], MAX_RANK]
    strides: Annotated[list[int], MAX_RANK]  # C-contiguous


@jitable
def bind_request(request: Request, gemm: GemmDescriptor, result: ResultLayout) -> int:
    """Return a Status. `request.context` and the per-request flags must be set."""
    flags, operands = request.flags, request.operands
    gemm.context = request.context
    gemm.operand_count = request.operand_count
    gemm.batch_rank = 0
    gemm.prepacked_b = request.prepacked_b
    gemm.is_indexed = False
    gemm.has_c, gemm.has_scaling = flags & Flag.READS_C != 0, flags & Flag.HAS_SCALING != 0
    gemm.is_symmetric = flags & Flag.SAME_ADDRESS != 0
    reset_axis(gemm.m_axis, gemm.operand_count)
    reset_axis(gemm.n_axis, gemm.operand_count)
    reset_axis(gemm.k_axis, gemm.operand_count)
    if not (_bind_factor(request, gemm, Operand.A) and _bind_factor(request, gemm, Operand.B)):
        return Status.INVALID_SHAPES

    has_m_axis = operands[Operand.A].ndim > 1 and not flags & Flag.A_IS_VECTOR
    has_n_axis = operands[Operand.B].ndim > 1 and not flags & Flag.B_IS_VECTOR
    if not _compute_result_layout(gemm, result, has_m_axis, has_n_axis):
        return Status.RESULT_TOO_LARGE

    out = operands[Operand.OUT]
    is_out_absent = out.ndim == ABSENT
    if is_out_absent:
        out.ndim = result.ndim
        out.shape = get_address(result.shape)
        out.strides = get_address(result.strides)
        out.itemsize = get_context(gemm).traits[Operand.OUT].itemsize
    is_valid = out.ndim == result.ndim
    for axis in range(result.ndim if is_valid else 0):
        is_valid &= get_size(out, axis) == result.shape[axis]
    last_axis = gemm.n_axis if has_n_axis else gemm.m_axis
    matrix_rank = has_m_axis + has_n_axis
    is_valid = is_valid and _bind_operand(gemm, Operand.OUT, out, 0, gemm.m_axis, last_axis, matrix_rank, False)
    if is_out_absent:
        out.ndim = ABSENT

    gemm.is_c_like_out = False
    if gemm.operand_count > Operand.C and operands[Operand.C].ndim != ABSENT:
        c = operands[Operand.C]
        is_valid &= _bind_operand(gemm, Operand.C, c, 0, gemm.m_axis, last_axis, matrix_rank, False)
        if gemm.has_c:
            gemm.is_c_like_out = c.itemsize == out.itemsize and get_context(gemm).capabilities.packs_addend != 0
        else:  # beta is 0, so C must have a valid shape, but takes no part
            gemm.operand_count = Operand.C
    for operand in range(Operand.A_ZERO, gemm.operand_count):
        is_valid &= _bind_parameter(gemm, operand, operands[operand])
    if not is_valid:
        return Status.INVALID_SHAPES
    if not (is_out_absent or flags & Flag.OUT_IS_VALID or result.size == 0) and may_overlap_itself(out):
        return Status.POSSIBLE_SELF_OVERLAP
    return Status.DONE


@jitable
def find_k_axis(request: Request, operand: int) -> int:
    """Return the axis of K in A or B. It is outside [0, ndim) if the operand has too few axes."""
    always_inline()
    ndim = request.operands[operand].ndim
    if request.flags & Flag.A_IS_VECTOR << operand:
        axis = (request.flags >> VECTOR_AXIS_SHIFT & 0xFF) - VECTOR_AXIS_BIAS
        return axis + ndim if axis < 0 else axis
    if ndim == 1:
        return -1 if request.flags & (Flag.A_IS_VECTOR | Flag.B_IS_VECTOR) else 0
    is_transposed = request.flags & Flag.TRANSPOSE_A << operand != 0
    return ndim - 1 if (operand == Operand.A) != is_transposed else ndim - 2


@jitable
def _bind_factor(request: Request, gemm: GemmDescriptor, operand: int) -> bool:
    """Bind A, or after it B, with its index array if it has one."""
    never_inline()
    view = request.operands[operand]
    k_axis = find_k_axis(request, operand)
    if not 0 <= k_axis < view.ndim or (operand == Operand.B and get_size(view, k_axis) != gemm.k_axis.size):
        return False
    own_axis = gemm.m_axis if operand == Operand.A else gemm.n_axis
    gemm.index_strides[operand] = 0
    if request.flags & Flag.A_IS_VECTOR << operand:
        moved = stack_allocate(ArrayView)
        _move_axis_last(moved, stack_allocate(ViewLayout), view, k_axis)
        return _bind_operand(gemm, operand, moved, 0, own_axis, gemm.k_axis, 1, True)
    indices_operand = Operand.A_INDICES + operand
    first_axis = 0
    if gemm.operand_count > indices_operand and request.operands[indices_operand].ndim != ABSENT:
        gemm.is_indexed = True
        gemm.index_strides[operand] = get_stride(view, 0)
        first_axis = 1
        if not _bind_operand(gemm, indices_operand, request.operands[indices_operand], 0, own_axis, own_axis, 0, True):
            return False
    outer, inner = (own_axis, gemm.k_axis) if k_axis == view.ndim - 1 else (gemm.k_axis, own_axis)
    return _bind_operand(gemm, operand, view, first_axis, outer, inner, min(view.ndim, 2), True)


@jitable
def _move_axis_last(moved: ArrayView, layout: ViewLayout, view: ArrayView, moved_axis: int) -> None:
    set_view_layout(moved, layout, view.data, view.ndim, view.itemsize)
    for axis in range(view.ndim):
        source_axis = moved_axis if axis == view.ndim - 1 else axis + (axis >= moved_axis)
        layout.shape[axis] = get_size(view, source_axis)
        layout.strides[axis] = get_stride(view, source_axis)


@jitable
def _bind_operand(
    gemm: GemmDescriptor,
    operand: int,
    view: ArrayView,
    first_axis: int,
    outer: Axis,
    inner: Axis,
    matrix_rank: int,
    can_extend: bool,
) -> bool:
    """Bind the last `matrix_rank` axes to `outer` and `inner`, and the others from `first_axis` to the batch.

    Return whether they broadcast. Unless `can_extend`, they must broadcast to the sizes that are already bound.
    """
    never_inline()
    for index in range(view.ndim):  # from the last axis
        size = get_size(view, view.ndim - 1 - index)
        stride = get_stride(view, view.ndim - 1 - index)
        level = index - matrix_rank
        if index < view.ndim - first_axis:
            axis = gemm.batch_axes[level] if level >= 0 else outer if index else inner
            if level == gemm.batch_rank:
                if not can_extend:
                    return False
                reset_axis(axis, gemm.operand_count)
                gemm.batch_rank += 1
            if size != 1:
                if axis.size != size and not (can_extend and axis.size == 1):
                    return False
                axis.size = size
                axis.strides[operand] = stride
    return True


@jitable
def _bind_parameter(gemm: GemmDescriptor, operand: int, view: ArrayView) -> bool:
    """A quantization parameter is one number, or varies by row if it belongs to A, or by column if it belongs to B."""
    if view.ndim == ABSENT:
        return True
    if operand >= Operand.Y_SCALE:
        is_one_number = True
        for axis in range(view.ndim):
            is_one_number &= get_size(view, axis) == 1
        return is_one_number
    is_per_row = operand == Operand.A_ZERO or operand == Operand.A_SCALE
    if view.ndim > 1 and get_size(view, view.ndim - (1 if is_per_row else 2)) != 1:
        return False
    inner = gemm.m_axis if is_per_row and view.ndim == 1 else gemm.n_axis
    return _bind_operand(gemm, operand, view, 0, gemm.m_axis, inner, 2, False)


@jitable
def _compute_result_layout(gemm: GemmDescriptor, result: ResultLayout, has_m_axis: bool, has_n_axis: bool) -> bool:
    """Return False if the result's rank or size exceeds what an ndarray can have."""
    matrix_rank = has_m_axis + has_n_axis
    stride = get_context(gemm).traits[Operand.OUT].itemsize
    result.ndim = gemm.batch_rank + matrix_rank
    result.size = 1
    if result.ndim > MAX_RANK:
        return False
    for index in range(result.ndim):  # from the last axis
        if index >= matrix_rank:
            size = gemm.batch_axes[index - matrix_rank].size
        else:
            size = gemm.n_axis.size if index == 0 and has_n_axis else gemm.m_axis.size
        result.shape[result.ndim - 1 - index], result.strides[result.ndim - 1 - index] = size, stride
        result.size = multiply_saturating(result.size, size)
        stride = multiply_saturating(stride, size)
    return stride < _MAX_RESULT_BYTES
