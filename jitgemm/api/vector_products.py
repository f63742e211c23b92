"""`matvec`, `vecmat` and `vecdot`: products in which A, B or both are stacks of vectors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsIndex, TypedDict, Unpack, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import LazyT, OutT
from jitgemm.api.matmul import Matmul
from jitgemm.api.operation import Operands, allow_in_njit
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.request import VECTOR_AXIS_BIAS, VECTOR_AXIS_SHIFT, Flag
from jitgemm.dispatch.sites import Shapes
from jitgemm.kernels.context import Operand
from jitgemm.operands.packed import Packed
from jitgemm.spec.shapes import MAX_RANK, Shape, broadcast_shapes
from jitgemm.spec.subscripts import Labels, make_ellipsis_labels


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
@allow_in_njit
def matvec(
    a: object, b: object, out: object = None, *, dtype: DTypeLike | None = None, _cache: DispatchCache = DEFAULT_CACHE
) -> Any:
    """`np.matvec`: matrices (..., M, K) times vectors (..., K). A `Packed` must be a single vector."""
    dtype = None if dtype is None else np.dtype(dtype)
    return _cache.call(a, b, out, False, False, False, False, dtype, False, True, -1, VectorProduct)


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
@allow_in_njit
def vecmat(
    a: object, b: object, out: object = None, *, dtype: DTypeLike | None = None, _cache: DispatchCache = DEFAULT_CACHE
) -> Any:
    """`np.vecmat`: conjugated vectors (..., K) times matrices (..., K, N)."""
    dtype = None if dtype is None else np.dtype(dtype)
    return _cache.call(a, b, out, False, False, True, False, dtype, True, False, -1, VectorProduct)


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
@allow_in_njit
def vecdot(
    a: object,
    b: object,
    out: object = None,
    *,
    axis: SupportsIndex = -1,
    dtype: DTypeLike | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> Any:
    """`np.vecdot`: the sum of `conj(a) * b` along `axis` of each operand. A `Packed` must be a single vector."""
    dtype = None if dtype is None else np.dtype(dtype)
    return _cache.call(a, b, out, False, False, True, False, dtype, True, True, axis, VectorProduct)


_AXES = {axis: axis for axis in range(-MAX_RANK, MAX_RANK)}  # one object for each value


@dataclass(frozen=True)
class VectorProduct(Matmul):
    is_a_vector: bool = False
    is_b_vector: bool = False
    axis: int = -1  # of K in each stack of vectors

    @property
    def name(self) -> str:
        return "matvec" if not self.is_a_vector else "vecdot" if self.is_b_vector else "vecmat"

    def canonicalize(self, operands: Operands) -> Self:
        if not isinstance(self.axis, SupportsIndex):
            raise TypeError(f"axis must be an integer, not {type(self.axis).__name__}")
        b = operands[Operand.B]
        if isinstance(b, Packed) and self.is_b_vector and len(b.shape) > 1:
            raise TypeError(f"b is a Packed of shape {b.shape}, but {self.name} takes a Packed only as a single vector")
        axis = operator.index(self.axis)
        return Matmul.canonicalize(replace(self, axis=_AXES.get(axis, axis)), operands)

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        a_rank, b_rank = (len(x.shape) for x in operands[: Operand.OUT])
        batch = make_ellipsis_labels(max(0, a_rank + self.is_a_vector - 2, b_rank + self.is_b_vector - 2))
        a = self._label_vectors(a_rank) if self.is_a_vector else (*batch, "m", "k")
        b = self._label_vectors(b_rank) if self.is_b_vector else (*batch, "k", "n")
        return a, b, (*batch, *"m" * (not self.is_a_vector), *"n" * (not self.is_b_vector))

    def _label_vectors(self, rank: int) -> Labels:
        labels = list(make_ellipsis_labels(rank - 1))
        labels.insert(self.axis % max(rank, 1), "k")
        return tuple(labels)

    def infer_shape(self, shapes: Shapes) -> Shape:
        a, b = (shape or () for shape in shapes[: Operand.OUT])
        k_sizes, batch_shapes = [], []
        for name, shape, is_vector in (("a", a, self.is_a_vector), ("b", b, self.is_b_vector)):
            if len(shape) < 2 - is_vector:
                minimum = "one axis" if is_vector else "two axes"
                raise ValueError(f"{name} has shape {shape}, but {self.name} needs at least {minimum}")
            k_axis = normalize_axis_index(self.axis if is_vector else -1 if name == "a" else -2, len(shape), name)
            k_sizes.append(shape[k_axis])
            batch_shapes.append(shape[:k_axis] + shape[k_axis + 1 :] if is_vector else shape[:-2])
        prefix = f"{self.name} cannot multiply a of shape {a} by b of shape {b}"
        if k_sizes[0] != k_sizes[1]:
            raise ValueError(f"{prefix}: K is {k_sizes[0]} in a and {k_sizes[1]} in b")
        if (batch_shape := broadcast_shapes(*batch_shapes)) is None:
            raise ValueError(f"{prefix}: their batch axes do not broadcast")
        return batch_shape + a[-2:-1] * (not self.is_a_vector) + b[-1:] * (not self.is_b_vector)

    def get_flags(self) -> int:
        flags = Flag.A_IS_VECTOR * self.is_a_vector | Flag.B_IS_VECTOR * self.is_b_vector
        return flags | self.axis + VECTOR_AXIS_BIAS << VECTOR_AXIS_SHIFT

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        a, b = (x.unpack() if isinstance(x, Packed) else x for x in operands[: Operand.OUT])
        rows = np.moveaxis(a, self.axis, -1)[..., None, :] if self.is_a_vector else a
        columns = np.moveaxis(b, self.axis, -1)[..., None] if self.is_b_vector else b
        return super().compute_fallback([rows, columns], dtype).reshape(self.infer_shape([a.shape, b.shape]))

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        """`Matmul` has the same kernels."""
