"""The shape of a product, and the checks that name what is wrong with one."""

from __future__ import annotations

from itertools import zip_longest
from math import prod
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
MAX_RANK = 64  # NumPy's limit


class Layout(NamedTuple):
    """An array without its data and dtype."""

    shape: Shape
    strides: Shape
    itemsize: int


def get_layout(array: np.ndarray) -> Layout:
    return Layout(array.shape, array.strides, array.itemsize)


class GemmShape(NamedTuple):
    """A vector counts as one row of `a` or one column of `b`, which `shape` leaves out."""

    shape: Shape
    batch_shape: Shape
    m: int
    n: int
    k: int


def infer_gemm_shape(a: Shape, b: Shape, transpose_a: bool = False, transpose_b: bool = False) -> GemmShape:
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise ValueError(f"{name} has shape (), but a matrix product needs at least one axis")
    m, k = (1, a[0]) if len(a) == 1 else (a[-1], a[-2]) if transpose_a else a[-2:]
    b_k, n = (b[0], 1) if len(b) == 1 else (b[-1], b[-2]) if transpose_b else b[-2:]
    batch = a[:-2] if a[:-2] == b[:-2] else broadcast_shapes(a[:-2], b[:-2])
    if k != b_k or batch is None:
        cause = f"K is {k} in a and {b_k} in b" if k != b_k else "their batch axes do not broadcast"
        operands = [
            f"{x} of shape {s}{' transposed' * t}" for x, s, t in (("a", a, transpose_a), ("b", b, transpose_b))
        ]
        raise ValueError(f"cannot multiply {operands[0]} by {operands[1]}: {cause}")
    return GemmShape(batch + (m,) * (len(a) > 1) + (n,) * (len(b) > 1), batch, m, n, k)


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """Return None unless they broadcast. `np.broadcast_shapes` is limited to rank 32."""
    sizes_by_axis = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in sizes_by_axis):
        return None
    return tuple(max(sizes, default=1) for sizes in reversed(sizes_by_axis))


def can_broadcast_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(x in (1, y) for x, y in pairs)


def check_addend(name: str, shape: Shape, result: Shape) -> None:
    if not can_broadcast_to(shape, result):
        raise ValueError(f"{name} of shape {shape} does not broadcast to the result's shape {result}")


def check_out(shape: Shape, result: Shape) -> None:
    if shape != result:
        raise ValueError(f"out has shape {shape}, but the result has shape {result}")


def check_allocatable(shape: Shape, dtype: np.dtype) -> None:
    """Pages that are never touched cost nothing."""
    try:
        np.empty(shape, dtype)
    except ValueError:
        raise MemoryError(f"a result of shape {shape} and dtype {dtype} is too large") from None


def check_no_self_overlap(out: Layout | None) -> None:
    if out is not None and _overlaps_itself(out):
        raise ValueError(format_self_overlap_error(out.shape, out.strides))


def _overlaps_itself(layout: Layout) -> bool:
    if 0 in layout.shape:
        return False
    axes = sorted((abs(stride), size) for stride, size in zip(layout.strides, layout.shape, strict=True) if size > 1)
    extent = layout.itemsize
    interleaved_count = 0
    for count, (stride, size) in enumerate(axes, 1):
        if stride < layout.itemsize:
            return True
        if stride < extent:
            interleaved_count = count
        extent += stride * (size - 1)
    # Interleaved axes come only from as_strided, and their elements may still be disjoint.
    offsets = np.zeros(1, np.int64)
    for stride, size in axes[:interleaved_count]:
        offsets = np.sort(np.add.outer(stride * np.arange(size), offsets), axis=None)
        if np.diff(offsets).min() < layout.itemsize:
            return True
    return False


def format_self_overlap_error(shape: Shape, strides: Shape) -> str:
    return f"out overlaps itself: its shape is {shape} and its strides are {strides}"


def get_contiguous_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def get_matrices_shape(shape: Shape) -> tuple[int, int, int]:
    """Return (matrix count, K, N) of a right operand. A vector is one column."""
    return (1, shape[0], 1) if len(shape) == 1 else (prod(shape[:-2]), shape[-2], shape[-1])
