"""`gather_matmul` and `grouped_matmul`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.arguments import as_rhs, store_result
from jitgemm.api.matmul import Matmul
from jitgemm.api.operation import Operands, hide_cache_parameter
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_labels
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import list_example_weights
from jitgemm.operations.grouped import GroupedSite
from jitgemm.spec.shapes import MAX_RANK, Shape

_MIN_SORTED_MATRIX_BYTES = 32 << 10  # a smaller matrix of b costs less to read again than the sort does
_MAX_SORTED_ROWS = 16  # with more rows per matrix of a, reading b is already amortized


@hide_cache_parameter
def gather_matmul(
    a: ArrayLike,
    b: ArrayLike | Packed,
    a_indices: ArrayLike | None = None,
    b_indices: ArrayLike | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DTypeLike | None = None,
    out: NDArray[Any] | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> NDArray[Any]:
    """`a[a_indices] @ b[b_indices]` without the gathered copies.

    An index array selects along the first axis of an operand of rank 3 or more. `None` leaves the operand as it is.
    """
    options = transpose_a, transpose_b, False, False, None if dtype is None else np.dtype(dtype)
    if a_indices is None and b_indices is None:
        return _cache.call(a, b, out, *options, Matmul)
    lhs = as_array("a", a)
    rhs = as_rhs(b)
    _check_matrix_labels(a, b, transpose_a, transpose_b)
    lhs_indices = _check_indices("a", lhs.shape, a_indices)
    rhs_indices = _check_indices("b", rhs.shape, b_indices)
    arguments = lhs, rhs, out, None, None, lhs_indices, rhs_indices, *options
    if lhs_indices is None and rhs_indices is not None and _is_sorting_profitable(lhs, rhs, rhs_indices, transpose_a):
        operation, operands = Gather.parse(arguments)
        operation.check_shapes([None if x is None else x.shape for x in operands])
        return store_result(_multiply_sorted(operation, lhs, rhs, rhs_indices, _cache), out)
    return _cache.call(*arguments, Gather)


@dataclass(frozen=True)
class Gather(Matmul):
    """The indices are as `_check_indices` returns them."""

    operand_names = ("a", "b", "out", "", "", "a_indices", "b_indices")
    is_lazy = False

    def infer_shape(self, shapes: Shapes) -> Shape:
        pairs = zip(shapes[: Operand.OUT], shapes[Operand.A_INDICES :], strict=True)
        return super().infer_shape([_get_gathered_shape(shape or (), indices) for shape, indices in pairs])

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        pairs = zip(map(_unpack, operands[: Operand.OUT]), operands[Operand.A_INDICES :], strict=True)
        gathered = [x if i is None else x[i].reshape(_get_gathered_shape(x.shape, i.shape)) for x, i in pairs]
        return super().compute_fallback(gathered, dtype)

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        """`Matmul` has the same kernels."""


def _get_gathered_shape(shape: Shape, indices_shape: Shape | None) -> Shape:
    return shape if indices_shape is None else indices_shape[: len(indices_shape) + 3 - len(shape)] + shape[1:]


def _check_matrix_labels(a: object, b: object, transpose_a: bool, transpose_b: bool) -> None:
    if type(a) is not np.ndarray and type(b) is not np.ndarray:
        check_labels([("a", a, "km" if transpose_a else "mk"), ("b", b, "nk" if transpose_b else "kn")])


def _unpack(b: np.ndarray | Packed) -> np.ndarray:
    return b.unpack() if isinstance(b, Packed) else b


def _as_integers(name: str, values: object) -> np.ndarray:
    array = as_array(name, values)
    if array.dtype.kind not in "iu" and (array.size or hasattr(values, "dtype")):  # an empty list is float64
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold integers")
    return array


def _check_indices(name: str, shape: Shape, indices: object) -> np.ndarray | None:
    """Return non-negative int64 indices with an axis for each batch axis of the gathered operand."""
    if indices is None:
        return None
    array = _as_integers(f"{name}_indices", indices)
    if len(shape) < 3:
        raise ValueError(f"{name} has shape {shape}, but needs at least 3 axes to be indexed by {name}_indices")
    if (rank := array.ndim + len(shape) - 1) > MAX_RANK:
        raise ValueError(f"{name}[{name}_indices] would have {rank} axes, but an array has at most {MAX_RANK}")
    lowest, highest = (int(array.min()), int(array.max())) if array.size else (0, -1)
    if lowest < -shape[0] or highest >= shape[0]:
        index = highest if highest >= shape[0] else lowest
        raise IndexError(f"{name}_indices contains {index}, which is out of range for {name} of shape {shape}")
    array = array.astype(np.int64, copy=False)
    array = np.where(array < 0, array + shape[0], array) if lowest < 0 else array
    return array.reshape(array.shape + (1,) * (len(shape) - 3))


def _is_sorting_profitable(a: np.ndarray, b: np.ndarray | Packed, indices: np.ndarray, transpose_a: bool) -> bool:
    """Whether few rows meet large matrices that repeat."""
    if (a.ndim, len(b.shape), indices.shape) != (3, 3, a.shape[:1]) or 0 in a.shape:
        return False
    is_large = b.shape[1] * b.shape[2] * b.dtype.itemsize >= _MIN_SORTED_MATRIX_BYTES
    return is_large and a.shape[2 if transpose_a else 1] <= _MAX_SORTED_ROWS and 2 * len(indices) > b.shape[0]


def _multiply_sorted(
    operation: Gather, a: np.ndarray, b: np.ndarray | Packed, indices: np.ndarray, cache: DispatchCache
) -> np.ndarray:
    """Sort the matrices of `a` by index, so that those which share a matrix of `b` fold into M."""
    a = a.mT if operation.transpose_a else a
    matrix_count, m, k = a.shape
    order = np.argsort(indices, kind="stable")
    rows = a[order].reshape(matrix_count * m, k)
    group_sizes = np.bincount(indices, minlength=b.shape[0]) * m
    products = grouped_matmul(
        rows, b, group_sizes, transpose_b=operation.transpose_b, dtype=operation.dtype, _cache=cache
    )
    result = np.empty((matrix_count, m, products.shape[1]), products.dtype)
    result[order] = products.reshape(result.shape)
    return result


@hide_cache_parameter
def grouped_matmul(
    a: ArrayLike,
    b: ArrayLike | Packed,
    group_sizes: ArrayLike,
    *,
    transpose_b: bool = False,
    dtype: DTypeLike | None = None,
    out: NDArray[Any] | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> NDArray[Any]:
    """Multiply the next `group_sizes[g]` rows of `a`, which is (M, K), by `b[g]`, where `b` is (G, K, N)."""
    lhs = as_array("a", a)
    rhs = as_rhs(b)
    _check_matrix_labels(a, b, False, transpose_b)
    if (lhs.ndim, len(rhs.shape)) != (2, 3):
        raise ValueError(f"a has shape {lhs.shape} and b has shape {rhs.shape}, but they must be (M, K) and (G, K, N)")
    offsets = _compute_row_offsets(_as_integers("group_sizes", group_sizes), rhs.shape[0], lhs.shape[0])
    dtype = None if dtype is None else np.dtype(dtype)
    return _cache.call(lhs, rhs, out, offsets, False, transpose_b, False, False, dtype, Grouped)


@dataclass(frozen=True)
class Grouped(Matmul):
    operand_names = ("a", "b", "out", "row_offsets")
    is_lazy = False

    def infer_shape(self, shapes: Shapes) -> Shape:
        return super().infer_shape(shapes)[1:]

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        return GroupedSite(self.make_key(operands, dtype), policy, self.transpose_b)

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        a, b, _, offsets = operands
        result = np.empty(self.infer_shape([a.shape, b.shape]), dtype)
        for matrix, start, stop in zip(_unpack(b), offsets, offsets[1:], strict=False):
            result[start:stop] = super().compute_fallback([a[start:stop], matrix], dtype)
        return result

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        for b in list_example_weights(a):
            grouped_matmul(a[0], b, [1], _cache=cache)


def _compute_row_offsets(group_sizes: np.ndarray, group_count: int, row_count: int) -> np.ndarray:
    if group_sizes.shape != (group_count,):
        raise ValueError(f"group_sizes has shape {group_sizes.shape}, but b has {group_count} matrices")
    offsets = np.zeros(group_count + 1, np.int64)
    offsets[1:] = group_sizes
    if offsets.view(np.uint64).max() > row_count:  # a negative size too
        size = group_sizes[np.argmax(offsets[1:].view(np.uint64))]
        raise ValueError(f"group_sizes contains {size}, but each size must be from 0 to M = {row_count}")
    np.add.accumulate(offsets, out=offsets)
    if offsets[-1] != row_count:
        raise ValueError(f"group_sizes sums to {offsets[-1]}, but a has M = {row_count} rows")
    return offsets
