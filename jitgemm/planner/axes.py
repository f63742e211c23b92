"""Reduces a descriptor's axes to as few as their strides allow."""

from __future__ import annotations

from jitgemm.jit.compiler import jitable
from jitgemm.kernels.context import KernelContext, Operand
from jitgemm.kernels.descriptor import Axis, GemmDescriptor

_NEARLY_CONTIGUOUS_BYTES = 16
_LONG_AXIS_SIZE = 4


@jitable
def reset_axis(axis: Axis, operand_count: int) -> None:
    axis.size = 1
    for operand in range(operand_count):
        axis.strides[operand] = 0


@jitable
def swap_axes(gemm: GemmDescriptor, first: Axis, second: Axis) -> None:
    first.size, second.size = second.size, first.size
    for operand in range(gemm.operand_count):
        first.strides[operand], second.strides[operand] = second.strides[operand], first.strides[operand]


@jitable
def is_contiguous(axis: Axis, context: KernelContext, operand: int) -> bool:
    return axis.size <= 1 or axis.strides[operand] == context.traits[operand].itemsize


@jitable
def is_orientation_fixed(gemm: GemmDescriptor, context: KernelContext) -> bool:
    """Whether the operands may not be swapped, vectorized over the batch, or have a batch axis folded into N."""
    return gemm.is_indexed != 0 or not context.capabilities.can_reorient


@jitable
def coalesce_axes(gemm: GemmDescriptor, context: KernelContext) -> None:
    """Drop batch axes of size 1, fold those that only one operand has into M or N, merge the others where their
    strides allow it, and put first the one along which blocks should run."""
    kept_count = 0
    gemm.matrix_count = 1
    if gemm.is_c_like_out:
        gemm.is_c_like_out = _is_c_like_out(gemm.m_axis) and _is_c_like_out(gemm.n_axis)
    for level in range(gemm.batch_rank):
        axis = gemm.batch_axes[level]
        if gemm.is_c_like_out:
            gemm.is_c_like_out = _is_c_like_out(axis)
        if axis.size == 1 or _try_fold_axis(gemm, context, axis):
            continue
        gemm.matrix_count *= axis.size
        if kept_count > 0:
            previous = gemm.batch_axes[kept_count - 1]
            if _try_merge_axes(gemm, previous, axis):
                continue
            if _try_merge_axes(gemm, axis, previous):
                swap_axes(gemm, axis, previous)
                continue
        swap_axes(gemm, gemm.batch_axes[kept_count], axis)
        kept_count += 1
    if kept_count == 0:
        reset_axis(gemm.batch_axes[0], gemm.operand_count)
    gemm.batch_rank = max(kept_count, 1)
    for level in range(1, kept_count):
        if _get_axis_priority(gemm.batch_axes[level]) > _get_axis_priority(gemm.batch_axes[0]):
            swap_axes(gemm, gemm.batch_axes[level], gemm.batch_axes[0])


@jitable
def _is_c_like_out(axis: Axis) -> bool:
    return axis.strides[Operand.C] == axis.strides[Operand.OUT]


@jitable
def _try_fold_axis(gemm: GemmDescriptor, context: KernelContext, axis: Axis) -> bool:
    """Indices apply to whole matrices, and the quantization parameters of B must not come to vary by row."""
    strides = axis.strides
    b_strides = strides[Operand.B]
    for operand in range(Operand.A_INDICES, gemm.operand_count):
        b_strides |= 0 if operand == Operand.A_ZERO or operand == Operand.A_SCALE else strides[operand]
    if b_strides == 0 and _try_merge_axes(gemm, gemm.m_axis, axis):
        return True
    return (
        strides[Operand.A] == 0 and not is_orientation_fixed(gemm, context) and _try_merge_axes(gemm, gemm.n_axis, axis)
    )


@jitable
def _try_merge_axes(gemm: GemmDescriptor, inner: Axis, outer: Axis) -> bool:
    """Merge `outer` into `inner` if every operand's strides traverse the two as one axis."""
    for operand in range(gemm.operand_count):
        if inner.size == 1:
            inner.strides[operand] = outer.strides[operand]
        elif outer.strides[operand] != inner.size * inner.strides[operand]:
            return False
    inner.size *= outer.size
    return True


@jitable
def _get_axis_priority(axis: Axis) -> int:
    """An axis along which an operand is nearly contiguous ranks first, then one long enough to fill a block."""
    a_stride, b_stride = abs(axis.strides[Operand.A]), abs(axis.strides[Operand.B])
    if axis.size < _LONG_AXIS_SIZE:
        return axis.size
    return _LONG_AXIS_SIZE + (0 < a_stride <= _NEARLY_CONTIGUOUS_BYTES or 0 < b_stride <= _NEARLY_CONTIGUOUS_BYTES)
