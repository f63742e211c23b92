"""`tensordot`: `batch_matmul` on reshaped views, or `einsum` where large operands have no such views."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

from jitgemm.api.annotations import LazyT
from jitgemm.api.arguments import as_array_or_lazy, is_lazy
from jitgemm.api.einsum import einsum
from jitgemm.api.matmul import batch_matmul
from jitgemm.operands.labels import check_labels
from jitgemm.operands.packed import Packed
from jitgemm.spec.shapes import Shape

_Axes: TypeAlias = SupportsIndex | Iterable[SupportsIndex | Iterable[SupportsIndex]]
_MAX_COPIED_SIZE = 1 << 16  # elements; copying this many takes less time than planning an einsum for a new shape


class _AxisOrder(NamedTuple):
    a_axes: tuple[int, ...]  # the free axes, then the summed ones
    b_axes: tuple[int, ...]  # the summed axes, then the free ones
    a_free_count: int
    summed_count: int
    a_keys: tuple[int, ...]  # one per axis: equal for two axes that are summed together, and ascending in the result
    b_keys: tuple[int, ...]


@overload
def tensordot(a: LazyT, b: ArrayLike | Packed, axes: _Axes = 2) -> LazyT: ...
@overload
def tensordot(a: ArrayLike, b: LazyT, axes: _Axes = 2) -> LazyT: ...
@overload
def tensordot(a: ArrayLike, b: ArrayLike | Packed, axes: _Axes = 2) -> NDArray[Any]: ...
def tensordot(a: Any, b: Any, axes: _Axes = 2) -> Any:
    """`np.tensordot`: sum over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes.

    A `Packed` must be one matrix or vector, with the sum over its first axis.
    """
    are_ndarrays = type(a) is type(b) is np.ndarray
    lhs = a if are_ndarrays else as_array_or_lazy("a", a)
    rhs = b if are_ndarrays or isinstance(b, Packed) else as_array_or_lazy("b", b)
    order = _order_axes(lhs.ndim, len(rhs.shape), axes if type(axes) is int else _parse_axes(axes))
    a_axes, b_axes, free_count, summed_count, _, _ = order
    x = lhs.transpose(a_axes)
    y: Any = rhs if isinstance(rhs, Packed) else rhs.transpose(b_axes)
    if isinstance(rhs, Packed) and (summed_count != 1 or b_axes not in ((0,), (0, 1))):
        raise TypeError(f"b is a Packed of shape {rhs.shape}, which tensordot can only sum over K, with no batch axes")
    m_shape = x.shape[:free_count]
    k_shape = x.shape[free_count:]
    n_shape = y.shape[summed_count:]
    if k_shape != y.shape[:summed_count]:
        raise ValueError(_format_size_error(lhs.shape, rhs.shape, order))
    if not are_ndarrays:
        check_labels([("a", a, order.a_keys), ("b", b, order.b_keys)])
        if isinstance(rhs, Packed):
            return batch_matmul(x, rhs)
        if is_lazy(lhs) or is_lazy(rhs):
            return einsum(_format_subscripts(order), lhs, rhs)
    k = prod(k_shape)
    can_copy = lhs.ndim + rhs.ndim - summed_count > len(ascii_letters)  # einsum has too few labels
    try:
        x = x.reshape((prod(m_shape), k), copy=None if can_copy or x.size <= _MAX_COPIED_SIZE else False)
        y = y.reshape((k, prod(n_shape)), copy=None if can_copy or y.size <= _MAX_COPIED_SIZE else False)
    except ValueError:
        return einsum(_format_subscripts(order), lhs, rhs)
    result = batch_matmul(x, y)
    return result.reshape(m_shape + n_shape) if m_shape or n_shape else result[0, 0]


def _parse_axes(axes: Any) -> int | tuple[tuple[int, ...], ...]:
    try:
        if not np.iterable(axes):
            return operator.index(axes)
        pair = tuple([tuple(map(operator.index, x if np.iterable(x) else (x,))) for x in axes])
    except TypeError:
        raise TypeError(f"axes must be an integer or a pair of lists of integers, not {axes!r:.100}") from None
    if len(pair) != 2:
        raise ValueError(f"axes must have one entry for a and one for b, but has {len(pair)}")
    return pair


@lru_cache(1024)
def _order_axes(a_rank: int, b_rank: int, axes: int | tuple[tuple[int, ...], ...]) -> _AxisOrder:
    if isinstance(axes, int):
        for name, rank in (("a", a_rank), ("b", b_rank)):
            if axes > rank:
                raise np.exceptions.AxisError(f"axes is {axes}, but {name} has only {rank} axes")
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    a_summed, b_summed = normalize_axis_tuple(axes[0], a_rank, "a"), normalize_axis_tuple(axes[1], b_rank, "b")
    if len(a_summed) != len(b_summed):
        raise ValueError(f"axes lists {len(a_summed)} axes of a, but {len(b_summed)} of b")
    paired_axes = dict(sorted(zip(a_summed, b_summed, strict=True)))  # in the order of a's axes, which may then merge
    a_free = [axis for axis in range(a_rank) if axis not in a_summed]
    b_free = [axis for axis in range(b_rank) if axis not in b_summed]
    b_keys = dict(zip(b_summed, a_summed, strict=True)) | {axis: a_rank + index for index, axis in enumerate(b_free)}
    return _AxisOrder(
        (*a_free, *paired_axes),
        (*paired_axes.values(), *b_free),
        len(a_free),
        len(a_summed),
        tuple(range(a_rank)),
        tuple(b_keys[axis] for axis in range(b_rank)),
    )


@lru_cache(1024)
def _format_subscripts(order: _AxisOrder) -> str:
    free_keys = sorted(set(order.a_keys) ^ set(order.b_keys))
    if (label_count := len(free_keys) + order.summed_count) > len(ascii_letters):
        raise ValueError(f"a and b have {label_count} distinct axes, but the limit for Dask is {len(ascii_letters)}")
    a, b, result = ("".join(ascii_letters[key] for key in keys) for keys in (order.a_keys, order.b_keys, free_keys))
    return f"{a},{b}->{result}"


def _format_size_error(a: Shape, b: Shape, order: _AxisOrder) -> str:
    pairs = zip(order.a_axes[order.a_free_count :], order.b_axes, strict=False)
    a_axis, b_axis = next((i, j) for i, j in pairs if a[i] != b[j])
    return f"cannot sum axis {a_axis} of a of shape {a} with axis {b_axis} of b of shape {b}: their sizes differ"
