"""`batch_matmul` and `gemm`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import CacheOption, LazyT, OutT
from jitgemm.api.fallback import apply_epilogue_with_numpy
from jitgemm.api.operation import Operands, Operation, ProductSum, allow_in_njit
from jitgemm.api.scalars import (
    ScalarFlag,
    as_number,
    convert_addend,
    decode_scalars,
    encode_scalars,
    format_fraction_error,
)
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.request import Flag
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy
from jitgemm.jit.lock import import_lazily
from jitgemm.kernels.context import Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.operands.packed import Packed, check_not_transposed
from jitgemm.operands.packing import list_example_weights
from jitgemm.spec.dtypes import (
    ACTIVATIONS,
    Activation,
    check_epilogue,
    get_canonical_activation,
    get_result_dtype,
    has_kernel,
    is_real_float,
)
from jitgemm.spec.shapes import Shape, check_addend, infer_gemm_shape
from jitgemm.spec.subscripts import Labels, make_ellipsis_labels
from jitgemm.targets import get_active_target

_Scalar: TypeAlias = complex | np.number[Any] | np.ndarray[Any, Any]  # an array must have no axes


class _MatmulOptions(CacheOption, total=False):
    transpose_a: bool
    transpose_b: bool
    conjugate_a: bool
    conjugate_b: bool
    dtype: DTypeLike | None


class _GemmOptions(_MatmulOptions, total=False):
    alpha: _Scalar
    beta: _Scalar
    activation: Activation | None


@overload
def batch_matmul(a: LazyT, b: ArrayLike | Packed, out: None = None, **options: Unpack[_MatmulOptions]) -> LazyT: ...
@overload
def batch_matmul(a: ArrayLike, b: LazyT, out: None = None, **options: Unpack[_MatmulOptions]) -> LazyT: ...
@overload
def batch_matmul(a: ArrayLike, b: ArrayLike | Packed, out: OutT, **options: Unpack[_MatmulOptions]) -> OutT: ...
@overload
def batch_matmul(
    a: ArrayLike, b: ArrayLike | Packed, out: NDArray[Any] | None = None, **options: Unpack[_MatmulOptions]
) -> NDArray[Any]: ...
@allow_in_njit
def batch_matmul(
    a: object,
    b: object,
    out: object = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    dtype: DTypeLike | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> Any:
    """The matrix product, as `np.matmul` defines it: any rank, broadcast batch axes, vectors.

    `transpose_*` swaps an operand's last two axes and `conjugate_*` conjugates it, both without a copy. `dtype` is the
    type of the arithmetic and of the result. `out` receives the result, and may overlap the inputs.
    """
    dtype = None if dtype is None else np.dtype(dtype)
    return _cache.call(a, b, out, transpose_a, transpose_b, conjugate_a, conjugate_b, dtype, Matmul)


@overload
def gemm(
    a: LazyT, b: ArrayLike | Packed, c: ArrayLike | None = None, *, out: None = None, **options: Unpack[_GemmOptions]
) -> LazyT: ...
@overload
def gemm(
    a: ArrayLike, b: LazyT, c: ArrayLike | None = None, *, out: None = None, **options: Unpack[_GemmOptions]
) -> LazyT: ...
@overload
def gemm(
    a: ArrayLike, b: ArrayLike | Packed, c: LazyT, *, out: None = None, **options: Unpack[_GemmOptions]
) -> LazyT: ...
@overload
def gemm(
    a: ArrayLike, b: ArrayLike | Packed, c: ArrayLike | None = None, *, out: OutT, **options: Unpack[_GemmOptions]
) -> OutT: ...
@overload
def gemm(
    a: ArrayLike,
    b: ArrayLike | Packed,
    c: ArrayLike | None = None,
    *,
    out: NDArray[Any] | None = None,
    **options: Unpack[_GemmOptions],
) -> NDArray[Any]: ...
@allow_in_njit
def gemm(
    a: object,
    b: object,
    c: object = None,
    *,
    alpha: _Scalar = 1,
    beta: _Scalar = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
    out: object = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> Any:
    """`activation(alpha * a @ b + beta * c)`, batched like `batch_matmul`, in one pass and rounded once.

    `c` broadcasts to the result, and is not read if `beta` is 0. `out=c` accumulates in place.
    """
    dtype = None if dtype is None else np.dtype(dtype)
    try:
        scalars, flags = encode_scalars(alpha, beta)  # type: ignore[arg-type]  # an array is unhashable
    except TypeError:  # an array or a tensor
        scalars, flags = encode_scalars(as_number("alpha", alpha), as_number("beta", beta))
    return _cache.call(
        a, b, out, scalars, c, transpose_a, transpose_b, conjugate_a, conjugate_b, dtype, activation, flags, Gemm
    )


@dataclass(frozen=True)
class Matmul(Operation):
    operand_names: ClassVar[Sequence[str]] = ("a", "b", "out")
    takes_packed = True
    is_lazy = True

    transpose_a: bool = False
    transpose_b: bool = False
    conjugate_a: bool = False
    conjugate_b: bool = False
    dtype: np.dtype | None = None

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        a_rank, b_rank = (len(x.shape) for x in operands[: Operand.OUT])
        batch = make_ellipsis_labels(max(a_rank, b_rank, 2) - 2)
        a = "k" if a_rank < 2 else "km" if self.transpose_a else "mk"
        b = "k" if b_rank < 2 else "nk" if self.transpose_b else "kn"
        result = (*batch, *(a + b).replace("k", ""))
        return (*batch, *a), (*batch, *b), result, None, result

    def infer_dtype(self, operands: Operands) -> np.dtype:
        return get_result_dtype(operands[Operand.A].dtype, operands[Operand.B].dtype, None, self.dtype)

    def canonicalize(self, operands: Operands) -> Self:
        if isinstance(operands[Operand.B], Packed):
            check_not_transposed(self.transpose_b)
        return super().canonicalize(operands)

    def infer_shape(self, shapes: Shapes) -> Shape:
        return infer_gemm_shape(
            shapes[Operand.A] or (), shapes[Operand.B] or (), self.transpose_a, self.transpose_b
        ).shape

    def make_key(self, operands: Operands, dtype: np.dtype) -> KernelKey:
        a, b, out, *_ = operands
        return KernelKey(
            get_active_target(),
            a.dtype,
            b.dtype,
            dtype,
            dtype if out is None else out.dtype,
            conjugate_a=self.conjugate_a and a.dtype.kind == "c",
            conjugate_b=self.conjugate_b and b.dtype.kind == "c",
            b_format=b._format if isinstance(b, Packed) else None,
        )

    def get_flags(self) -> int:
        return Flag.TRANSPOSE_A * self.transpose_a | Flag.TRANSPOSE_B * self.transpose_b

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        return GemmSite(self.make_key(operands, dtype), policy, len(operands), self.get_flags())

    def needs_fallback(self, dtype: np.dtype) -> bool:
        return not has_kernel(dtype) or (get_active_target().is_reference and type(self) is Matmul)

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> Any:
        a = _transform_factor(operands[Operand.A], self.transpose_a, self.conjugate_a)
        b = _transform_factor(operands[Operand.B], self.transpose_b, self.conjugate_b)
        if not has_kernel(dtype):
            return np.matmul(a, b, dtype=dtype)
        return import_lazily("jitgemm.kernels.reference").reference_matmul(a.astype(dtype), b.astype(dtype))

    def get_product_sum(self, operands: Operands) -> ProductSum:
        conjugated = [Operand.A] * self.conjugate_a + [Operand.B] * self.conjugate_b
        return ProductSum((Operand.A, Operand.B), conjugated, None)

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        for b, conjugate_a, conjugate_b in itertools.product(list_example_weights(a), (False, True), (False, True)):
            batch_matmul(a, b, conjugate_a=conjugate_a, conjugate_b=conjugate_b, _cache=cache)


def _transform_factor(x: np.ndarray | Packed, is_transposed: bool, is_conjugated: bool) -> np.ndarray:
    array = x.unpack() if isinstance(x, Packed) else x
    array = array.mT if is_transposed and array.ndim > 1 else array
    return array.conj() if is_conjugated and array.dtype.kind in "cO" else array


@dataclass(frozen=True)
class Gemm(Matmul):
    operand_names = ("a", "b", "out", "scalars", "c")

    activation: Activation | None = None
    scalar_flags: int = 0

    def canonicalize(self, operands: Operands) -> Self:
        activation = get_canonical_activation(self.activation)
        a, b, *_, c = operands
        operands[Operand.C], dtype = convert_addend(a.dtype, b.dtype, c, self.dtype, self.scalar_flags)
        return Matmul.canonicalize(replace(self, dtype=dtype, activation=activation), operands)

    def infer_dtype(self, operands: Operands) -> np.dtype:
        a, b, *_, c = operands
        has_complex_scalar = bool(self.scalar_flags & ScalarFlag.COMPLEX)
        dtype = get_result_dtype(a.dtype, b.dtype, None if c is None else c.dtype, self.dtype, has_complex_scalar)
        check_epilogue(dtype, self.activation)
        if dtype.kind in "iu" and self.scalar_flags & ScalarFlag.FRACTIONAL_ALPHA:
            raise ValueError(format_fraction_error("alpha", dtype))
        if dtype.kind in "iu" and self.scalar_flags & ScalarFlag.FRACTIONAL_BETA and c is not None:
            raise ValueError(format_fraction_error("beta", dtype))
        return dtype

    def infer_shape(self, shapes: Shapes) -> Shape:
        shape = super().infer_shape(shapes)
        check_addend("c", shapes[Operand.C] or (), shape)
        return shape

    def make_key(self, operands: Operands, dtype: np.dtype) -> KernelKey:
        c = operands[Operand.C]
        return replace(super().make_key(operands, dtype), c=None if c is None else c.dtype, activation=self.activation)

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        alpha, beta = decode_scalars(operands[Operand.SCALARS])
        product = super().compute_fallback(operands, dtype)
        return apply_epilogue_with_numpy(product, operands[Operand.C], alpha, beta, self.activation, dtype)

    def get_product_sum(self, operands: Operands) -> ProductSum:
        alpha, beta = decode_scalars(operands[Operand.SCALARS])
        addend = None if operands[Operand.C] is None or beta == 0 else Operand.C
        return (
            super()
            .get_product_sum(operands)
            ._replace(addend=addend, alpha=alpha, beta=beta, activation=self.activation)
        )

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        activations = ACTIVATIONS if is_real_float(dtype) else {"b": (), "c": (None,)}.get(dtype.kind, (None, "relu"))
        # A Python number as `c` has the accumulator's dtype.
        for b, activation, c in itertools.product(list_example_weights(a), activations, (None, a, 1)):
            gemm(a, b, c, activation=activation, _cache=cache)
