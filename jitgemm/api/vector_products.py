"""`matvec`, `vecmat` and `vecdot`: `batch_matmul` on views in which a vector is a matrix of one row or column."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, SupportsIndex, TypedDict, Unpack, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import LazyT, OutT
from jitgemm.api.arguments import as_out_array, unwrap_out
from jitgemm.api.lazy import as_array_or_lazy
from jitgemm.api.matmul import default_cache, matmul_with_cache
from jitgemm.operands.labels import check_labels
from jitgemm.operands.packed import Packed
from jitgemm.spec.shapes import Layout, Shape, check_no_self_overlap, check_out, get_layout


class VectorProduct(NamedTuple):
    name: str
    is_a_vector: bool  # it becomes a row, and is conjugated
    is_b_vector: bool  # it becomes a column
    add_axes: tuple[Any, ...]  # the index that gives the result the M and N axes of a matrix product
    remove_axes: tuple[Any, ...]  # its inverse


_ROW, _COLUMN = np.s_[..., None, :], np.s_[..., None]
MATVEC = VectorProduct("matvec", False, True, _COLUMN, np.s_[..., 0])
VECMAT = VectorProduct("vecmat", True, False, _ROW, np.s_[..., 0, :])
VECDOT = VectorProduct("vecdot", True, True, np.s_[..., None, None], np.s_[..., 0, 0])


class _VecdotOptions(TypedDict, total=False):
    axis: SupportsIndex
    dtype: DTypeLike | None


@overload
def matvec(a: LazyT, b: ArrayLike | Packed, out: None = None, *, dtype: DTypeLike | None = None) -> LazyT: ...
@overload
def matvec(a: ArrayLike, b: LazyT, out: None = None, *, dtype: DTypeLike | None = None) -> LazyT: ...
@overload
def matvec(a: ArrayLike, b: ArrayLike | Packed, out: OutT, *, dtype: DTypeLike | None = None) -> OutT: ...
@overload
def matvec(
    a: ArrayLike, b: ArrayLike | Packed, out: None = None, *, dtype: DTypeLike | None = None
) -> NDArray[Any]: ...
def matvec(a: object, b: object, out: object = None, *, dtype: DTypeLike | None = None) -> Any:
    """`np.matvec`: matrices (..., M, K) times vectors (..., K). A `Packed` must be a single vector."""
    return _multiply(MATVEC, a, b, out, dtype)


@overload
def vecmat(a: LazyT, b: ArrayLike | Packed, out: None = None, *, dtype: DTypeLike | None = None) -> LazyT: ...
@overload
def vecmat(a: ArrayLike, b: LazyT, out: None = None, *, dtype: DTypeLike | None = None) -> LazyT: ...
@overload
def vecmat(a: ArrayLike, b: ArrayLike | Packed, out: OutT, *, dtype: DTypeLike | None = None) -> OutT: ...
@overload
def vecmat(
    a: ArrayLike, b: ArrayLike | Packed, out: None = None, *, dtype: DTypeLike | None = None
) -> NDArray[Any]: ...
def vecmat(a: object, b: object, out: object = None, *, dtype: DTypeLike | None = None) -> Any:
    """`np.vecmat`: conjugated vectors (..., K) times matrices (..., K, N)."""
    return _multiply(VECMAT, a, b, out, dtype)


@overload
def vecdot(a: LazyT, b: ArrayLike | Packed, out: None = None, **options: Unpack[_VecdotOptions]) -> LazyT: ...
@overload
def vecdot(a: ArrayLike, b: LazyT, out: None = None, **options: Unpack[_VecdotOptions]) -> LazyT: ...
@overload
def vecdot(a: ArrayLike, b: ArrayLike | Packed, out: OutT, **options: Unpack[_VecdotOptions]) -> OutT: ...
@overload
def vecdot(
    a: ArrayLike, b: ArrayLike | Packed, out: None = None, **options: Unpack[_VecdotOptions]
) -> NDArray[Any]: ...
def vecdot(
    a: object, b: object, out: object = None, *, axis: SupportsIndex = -1, dtype: DTypeLike | None = None
) -> Any:
    """`np.vecdot`: the sum of `conj(a) * b` along `axis` of each operand. A `Packed` must be a single vector."""
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"axis must be an integer, not {type(axis).__name__}") from None
    return _multiply(VECDOT, a, b, out, dtype, axis)


def check_vector_shapes(product: VectorProduct, a: Shape, b: Shape, axis: int, out: Layout | None = None) -> None:
    """`axis` is that of K in an operand that is a vector."""
    k_sizes, batch_shapes = [], []
    for name, shape, is_vector in (("a", a, product.is_a_vector), ("b", b, product.is_b_vector)):
        if len(shape) < 2 - is_vector:
            minimum = "one axis" if is_vector else "two axes"
            raise ValueError(f"{name} has shape {shape}, but {product.name} needs at least {minimum}")
        k_axis = normalize_axis_index(axis if is_vector else -1 if name == "a" else -2, len(shape), name)
        k_sizes.append(shape[k_axis])
        batch_shapes.append(shape[:k_axis] + shape[k_axis + 1 :] if is_vector else shape[:-2])
    prefix = f"{product.name} cannot multiply a of shape {a} by b of shape {b}"
    if k_sizes[0] != k_sizes[1]:
        raise ValueError(f"{prefix}: K is {k_sizes[0]} in a and {k_sizes[1]} in b")
    try:
        batch_shape = np.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise ValueError(f"{prefix}: their batch axes do not broadcast") from None
    if out is not None:
        check_out(out.shape, batch_shape + a[-2:-1] * (not product.is_a_vector) + b[-1:] * (not product.is_b_vector))
        check_no_self_overlap(out)


def _multiply(product: VectorProduct, a: Any, b: Any, out: object, dtype: DTypeLike | None, axis: int = -1) -> Any:
    target, is_b_packed = None if out is None else as_out_array(out), False
    if not (type(a) is type(b) is np.ndarray):
        (a, b), is_b_packed = _convert_operands(product, a, b, axis), isinstance(b, Packed)
    _, is_a_vector, is_b_vector, add_axes, remove_axes = product
    try:
        if a.ndim + is_a_vector < 2 or not (is_b_packed or b.ndim + is_b_vector >= 2):
            raise ValueError("an operand has too few axes")
        lhs = a if not is_a_vector else (a if axis == -1 else _move_axis_last(a, axis))[_ROW]
        if is_b_vector and is_b_packed:  # it has no N axis, and so neither has the result
            rhs, (add_axes, remove_axes) = b, (MATVEC.add_axes, MATVEC.remove_axes) if is_a_vector else ((...,), (...,))
        else:
            rhs = b if not is_b_vector else (b if axis == -1 else _move_axis_last(b, axis))[_COLUMN]
        if target is not None and target.ndim < 2 - is_a_vector - is_b_vector:
            raise ValueError("out has too few axes")
        view, dtype = None if target is None else target[add_axes], None if dtype is None else np.dtype(dtype)
        result = matmul_with_cache(default_cache, lhs, rhs, view, False, False, dtype, is_a_vector)
    except ValueError:  # report the caller's shapes, and not those of the views
        try:
            check_vector_shapes(product, a.shape, b.shape, axis, None if target is None else get_layout(target))
        except ValueError as error:
            raise error from None
        raise
    if target is not None:
        return unwrap_out(out)
    result = result[remove_axes]
    return result if result.ndim else result[()]


def _move_axis_last(x: np.ndarray, axis: int) -> np.ndarray:
    axes = list(range(x.ndim))
    axes.append(axes.pop(normalize_axis_index(axis, x.ndim)))
    return x.transpose(axes)


def _convert_operands(product: VectorProduct, a: object, b: object, axis: int) -> tuple[Any, Any]:
    lhs, rhs = as_array_or_lazy("a", a), b if isinstance(b, Packed) else as_array_or_lazy("b", b)
    if isinstance(b, Packed) and product.is_b_vector and len(b.shape) > 1:
        raise TypeError(f"b is a Packed of shape {b.shape}, but {product.name} takes a Packed only as a single vector")
    check_vector_shapes(product, lhs.shape, rhs.shape, axis)
    a_keys = _make_axis_keys(lhs.ndim, axis, None if product.is_a_vector else "mk")
    b_keys = _make_axis_keys(len(rhs.shape), axis, None if product.is_b_vector else "kn")
    check_labels([("a", a, a_keys), ("b", b, b_keys)])
    return lhs, rhs


def _make_axis_keys(rank: int, axis: int, matrix_keys: str | None) -> list[int | str]:
    """Return the keys for `check_labels`. A vector has no `matrix_keys`, and its K at `axis`."""
    if matrix_keys:
        return [*range(2 - rank, 0), *matrix_keys]
    keys: list[int | str] = [*range(1 - rank, 0)]
    keys.insert(axis % rank, "k")
    return keys
