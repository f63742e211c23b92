"""`gather_matmul` and `grouped_matmul`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.arguments import as_canonical_dtype, as_out_array, as_rhs, check_out_array, compute_into, unwrap_out
from jitgemm.api.matmul import default_cache, make_kernel_key, matmul_with_cache
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_labels
from jitgemm.operands.packed import Packed, check_not_transposed
from jitgemm.operations.grouped import GroupedSite
from jitgemm.spec.dtypes import get_result_dtype, has_kernel
from jitgemm.spec.shapes import MAX_RANK, Shape, infer_gemm_shape

_MIN_SORTED_MATRIX_BYTES = 32 << 10  # a smaller matrix of b costs less to read again than the sort does
_MAX_SORTED_ROWS = 16  # with more rows per matrix of a, reading b is already amortized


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
) -> NDArray[Any]:
    """`a[a_indices] @ b[b_indices]` without the gathered copies.

    An index array selects along the first axis of an operand of rank 3 or more. `None` leaves the operand as it is.
    """
    options = {"transpose_a": transpose_a, "transpose_b": transpose_b, "dtype": dtype, "out": out}
    return gather_matmul_with_cache(default_cache, a, b, a_indices, b_indices, **options)


def gather_matmul_with_cache(
    cache: DispatchCache,
    a: object,
    b: object,
    a_indices: object,
    b_indices: object,
    *,
    transpose_a: object = False,
    transpose_b: object = False,
    dtype: Any = None,
    out: object = None,
) -> Any:
    lhs, rhs, target = as_array("a", a), as_rhs(b), as_out_array(out)
    transposes, dtype = (bool(transpose_a), bool(transpose_b)), as_canonical_dtype(dtype)
    if a_indices is None and b_indices is None:
        return matmul_with_cache(cache, a, b, out, *transposes, dtype)
    _check_matrix_labels(a, b, *transposes)
    if isinstance(rhs, Packed):
        check_not_transposed(transposes[1])
    lhs_indices, lhs_shape = _check_indices("a", lhs.shape, a_indices)
    rhs_indices, rhs_shape = _check_indices("b", rhs.shape, b_indices)
    shape, result = (
        infer_gemm_shape(lhs_shape, rhs_shape, *transposes).shape,
        get_result_dtype(lhs.dtype, rhs.dtype, None, dtype),
    )
    check_out_array(target, shape, result)
    if not all(map(has_kernel, (lhs.dtype, rhs.dtype, result, result if target is None else target.dtype))):
        operands = zip((lhs, _unpack(rhs)), (lhs_indices, rhs_indices), (lhs_shape, rhs_shape), strict=True)
        lhs, rhs = (x if indices is None else x[indices].reshape(x_shape) for x, indices, x_shape in operands)
        return matmul_with_cache(cache, lhs, rhs, out, *transposes, dtype)
    if lhs_indices is None and rhs_indices is not None and _is_sorting_profitable(lhs, rhs, rhs_indices, shape):
        values = _multiply_sorted(cache, lhs.mT if transposes[0] else lhs, rhs, rhs_indices, transposes[1], result)
        return values if target is None else compute_into(out, shape, result, lambda x: np.copyto(x, values))
    values = cache.call(lhs, rhs, target, None, None, lhs_indices, rhs_indices, *transposes, result, _resolve_gather)
    return values if out is None else unwrap_out(out)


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


def _check_indices(name: str, shape: Shape, indices: object) -> tuple[np.ndarray | None, Shape]:
    """Return non-negative int64 indices with an axis for each batch axis of the gathered operand, and its shape."""
    if indices is None:
        return None, shape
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
    return array.reshape(array.shape + (1,) * (len(shape) - 3)), array.shape + shape[1:]


def _resolve_gather(cache: DispatchCache, *arguments: Any) -> GemmSite:
    a, b, out, *_, transpose_a, transpose_b, result = arguments
    return GemmSite(make_kernel_key(a, b, out, result), cache.policy, Operand.B_INDICES + 1, transpose_a, transpose_b)


def _is_sorting_profitable(a: np.ndarray, b: np.ndarray | Packed, indices: np.ndarray, shape: Shape) -> bool:
    """Whether few rows meet large matrices that repeat."""
    if (a.ndim, len(b.shape), indices.shape) != (3, 3, a.shape[:1]) or 0 in shape:
        return False
    is_large = b.shape[1] * b.shape[2] * b.dtype.itemsize >= _MIN_SORTED_MATRIX_BYTES
    return is_large and shape[1] <= _MAX_SORTED_ROWS and 2 * len(indices) > b.shape[0]


def _multiply_sorted(
    cache: DispatchCache, a: np.ndarray, b: np.ndarray | Packed, indices: np.ndarray, transpose_b: bool, dtype: np.dtype
) -> np.ndarray:
    """Sort the matrices of `a` by index, so that those which share a matrix of `b` fold into M."""
    order, (matrix_count, m, k) = np.argsort(indices, kind="stable"), a.shape
    rows, group_sizes = a[order].reshape(matrix_count * m, k), np.bincount(indices, minlength=b.shape[0]) * m
    products = grouped_matmul_with_cache(cache, rows, b, group_sizes, transpose_b=transpose_b, dtype=dtype)
    result = np.empty((matrix_count, m, products.shape[1]), dtype)
    result[order] = products.reshape(result.shape)
    return result


def grouped_matmul(
    a: ArrayLike,
    b: ArrayLike | Packed,
    group_sizes: ArrayLike,
    *,
    transpose_b: bool = False,
    dtype: DTypeLike | None = None,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Multiply the next `group_sizes[g]` rows of `a`, which is (M, K), by `b[g]`, where `b` is (G, K, N)."""
    return grouped_matmul_with_cache(default_cache, a, b, group_sizes, transpose_b=transpose_b, dtype=dtype, out=out)


def grouped_matmul_with_cache(
    cache: DispatchCache,
    a: object,
    b: object,
    group_sizes: object,
    *,
    transpose_b: bool = False,
    dtype: Any = None,
    out: object = None,
) -> Any:
    lhs, rhs, transpose_b = as_array("a", a), as_rhs(b), bool(transpose_b)
    _check_matrix_labels(a, b, False, transpose_b)
    if isinstance(rhs, Packed):
        check_not_transposed(transpose_b)
    if (lhs.ndim, len(rhs.shape)) != (2, 3):
        raise ValueError(f"a has shape {lhs.shape} and b has shape {rhs.shape}, but they must be (M, K) and (G, K, N)")
    shape = infer_gemm_shape(lhs.shape, rhs.shape, False, transpose_b).shape[1:]
    result = get_result_dtype(lhs.dtype, rhs.dtype, None, as_canonical_dtype(dtype))
    offsets = _compute_row_offsets(_as_integers("group_sizes", group_sizes), rhs.shape[0], lhs.shape[0])

    def multiply(target: np.ndarray) -> None:
        if all(map(has_kernel, (lhs.dtype, rhs.dtype, result))):
            cache.call(lhs, rhs, target, offsets, transpose_b, _resolve_grouped)
            return
        products = np.empty_like(target)  # `target` may overlap the rows of a later group
        for matrix, start, stop in zip(_unpack(rhs), offsets, offsets[1:], strict=False):
            matmul_with_cache(cache, lhs[start:stop], matrix, products[start:stop], False, transpose_b, result)
        target[...] = products

    return compute_into(out, shape, result, multiply)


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


def _resolve_grouped(cache: DispatchCache, *arguments: Any) -> GroupedSite:
    a, b, out, _, transpose_b = arguments
    return GroupedSite(make_kernel_key(a, b, out, out.dtype), cache.policy, transpose_b)
