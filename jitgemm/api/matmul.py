"""`batch_matmul` and `gemm`."""

from __future__ import annotations

from functools import partial
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import LazyT, OutT
from jitgemm.api.arguments import (
    are_identical,
    as_canonical_dtype,
    as_out_array,
    as_rhs,
    call_with_canonical,
    check_result,
    unwrap_out,
)
from jitgemm.api.fallback import compute_gemm_with_numpy
from jitgemm.api.lazy import get_lazy_function, has_lazy_operand
from jitgemm.api.scalars import ScalarFlag, as_number, convert_addend, encode_scalars, format_fraction_error
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.sites import Layouts
from jitgemm.kernels.context import Operand
from jitgemm.kernels.key import KernelKey
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_matmul_labels
from jitgemm.operands.packed import Packed, check_not_transposed
from jitgemm.spec.dtypes import Activation, check_epilogue, get_canonical_activation, get_result_dtype, has_kernel
from jitgemm.spec.shapes import Shape, check_addend, check_out, infer_gemm_shape
from jitgemm.targets import get_active_target

default_cache = DispatchCache()
_Scalar: TypeAlias = complex | np.number[Any] | np.ndarray[Any, Any]  # an array must have no axes
_FLAG_NAMES = "transpose_a", "transpose_b", "conjugate_a", "conjugate_b"


class _MatmulOptions(TypedDict, total=False):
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
    a: ArrayLike, b: ArrayLike | Packed, out: None = None, **options: Unpack[_MatmulOptions]
) -> NDArray[Any]: ...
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
) -> Any:
    """The matrix product, as `np.matmul` defines it: any rank, broadcast batch axes, vectors.

    `transpose_*` swaps an operand's last two axes and `conjugate_*` conjugates it, both without a copy. `dtype` is the
    type of the arithmetic and of the result. `out` receives the result, and may overlap the inputs.
    """
    dtype = None if dtype is None else np.dtype(dtype)
    return default_cache.call(a, b, out, transpose_a, transpose_b, conjugate_a, conjugate_b, dtype, _resolve_matmul)


def matmul_with_cache(
    cache: DispatchCache,
    a: object,
    b: object,
    out: object,
    transpose_a: bool,
    transpose_b: bool,
    dtype: np.dtype | None,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
) -> Any:
    return cache.call(a, b, out, transpose_a, transpose_b, conjugate_a, conjugate_b, dtype, _resolve_matmul)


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
    out: None = None,
    **options: Unpack[_GemmOptions],
) -> NDArray[Any]: ...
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
) -> Any:
    """`activation(alpha * a @ b + beta * c)`, batched like `batch_matmul`, in one pass and rounded once.

    `c` broadcasts to the result, and is not read if `beta` is 0. `out=c` accumulates in place.
    """
    dtype = None if dtype is None else np.dtype(dtype)
    return gemm_with_cache(
        default_cache, a, b, c, alpha, beta, transpose_a, transpose_b, activation, dtype, out, conjugate_a, conjugate_b
    )


def gemm_with_cache(
    cache: DispatchCache,
    a: object,
    b: object,
    c: object,
    alpha: object,
    beta: object,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
    dtype: np.dtype | None,
    out: object,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
) -> Any:
    try:
        scalars, flags = encode_scalars(alpha, beta)
    except TypeError:  # an array or a tensor
        alpha, beta = as_number("alpha", alpha), as_number("beta", beta)
        scalars, flags = encode_scalars(alpha, beta)
    result = cache.call(
        a,
        b,
        out,
        scalars,
        c,
        transpose_a,
        transpose_b,
        conjugate_a,
        conjugate_b,
        dtype,
        activation,
        flags,
        _resolve_gemm,
    )
    if type(result) is not partial:
        return result
    return result(alpha=as_number("alpha", alpha), beta=as_number("beta", beta))


def _resolve_matmul(cache: DispatchCache, *arguments: Any) -> object:
    a, b, out, *flags, dtype = arguments
    flag_options = dict(zip(_FLAG_NAMES, map(bool, flags), strict=True))
    if cache is default_cache and has_lazy_operand(a, b):
        return get_lazy_function("batch_matmul")(a, b, out, dtype=dtype, **flag_options)
    canonical = (as_array("a", a), as_rhs(b), as_out_array(out), *flag_options.values(), as_canonical_dtype(dtype))
    if not are_identical(arguments, canonical):
        check_matmul_labels(a, b, transpose_a=bool(flags[0]), transpose_b=bool(flags[1]))
        return call_with_canonical(cache, arguments, canonical, _resolve_matmul)
    site = _create_site(cache, a, b, out, None, dtype, None, None, **flag_options)
    return site(alpha=1, beta=1) if isinstance(site, partial) else site


def _resolve_gemm(cache: DispatchCache, *arguments: Any) -> object:
    """A call that does not run on the kernels needs the exact alpha and beta, so it is returned as a partial."""
    a, b, out, scalars, c, *flags, dtype, activation, scalar_flags = arguments
    flag_options = dict(zip(_FLAG_NAMES, map(bool, flags), strict=True))
    activation = get_canonical_activation(activation)
    if cache is default_cache and has_lazy_operand(a, b, c):
        return partial(get_lazy_function("gemm"), a, b, c, activation=activation, dtype=dtype, out=out, **flag_options)
    lhs, rhs = as_array("a", a), as_rhs(b)
    addend, dtype = convert_addend(lhs.dtype, rhs.dtype, c, as_canonical_dtype(dtype), scalar_flags)
    options = (*flag_options.values(), as_canonical_dtype(dtype), activation, scalar_flags)
    canonical = (lhs, rhs, as_out_array(out), scalars, addend, *options)
    if are_identical(arguments, canonical):
        return _create_site(cache, lhs, rhs, out, addend, dtype, activation, scalar_flags, **flag_options)
    check_matmul_labels(a, b, c, transpose_a=bool(flags[0]), transpose_b=bool(flags[1]))
    result = cache.call(*canonical, _resolve_gemm)
    if isinstance(result, partial):
        return partial(result, returned_out=unwrap_out(out))
    return result if out is None else unwrap_out(out)


def resolve_result_dtype(
    a: np.dtype,
    b: np.dtype,
    c: np.dtype | None,
    dtype: np.dtype | None,
    activation: str | None,
    scalar_flags: int | None,
) -> np.dtype:
    """`scalar_flags` is None for `batch_matmul`, which has no epilogue and so allows bool."""
    result = get_result_dtype(a, b, c, dtype, bool((scalar_flags or 0) & ScalarFlag.COMPLEX))
    if scalar_flags is not None:
        check_epilogue(result, activation)
        if result.kind in "iu" and scalar_flags & ScalarFlag.FRACTIONAL_ALPHA:
            raise ValueError(format_fraction_error("alpha", result))
        if result.kind in "iu" and scalar_flags & ScalarFlag.FRACTIONAL_BETA and c is not None:
            raise ValueError(format_fraction_error("beta", result))
    return result


def check_gemm_shapes(layouts: Layouts, transpose_a: bool, transpose_b: bool) -> Shape:
    """Return the result's shape."""
    a, b, out, _, c = [*(None if x is None else x.shape for x in layouts), None, None][: Operand.C + 1]
    shape = infer_gemm_shape(a or (), b or (), transpose_a, transpose_b).shape
    check_addend("c", c or (), shape)
    check_out(shape if out is None else out, shape)
    return shape


def make_kernel_key(
    a: np.ndarray, b: np.ndarray | Packed, out: np.ndarray | None, result: np.dtype, **options: Any
) -> KernelKey:
    b_format = b._format if isinstance(b, Packed) else None
    out_dtype = result if out is None else out.dtype
    return KernelKey(get_active_target(), a.dtype, b.dtype, result, out_dtype, b_format=b_format, **options)


def _create_site(
    cache: DispatchCache,
    a: np.ndarray,
    b: np.ndarray | Packed,
    out: np.ndarray | None,
    c: np.ndarray | None,
    dtype: np.dtype | None,
    activation: str | None,
    scalar_flags: int | None,
    *,
    transpose_a: bool,
    transpose_b: bool,
    conjugate_a: bool,
    conjugate_b: bool,
) -> GemmSite | partial[Any]:
    """Check everything before any time goes into compiling."""
    if isinstance(b, Packed):
        check_not_transposed(transpose_b)
    shape = infer_gemm_shape(a.shape, b.shape, transpose_a, transpose_b).shape
    c_dtype = None if c is None else c.dtype
    result = resolve_result_dtype(a.dtype, b.dtype, c_dtype, dtype, activation, scalar_flags)
    check_addend("c", () if c is None else c.shape, shape)
    check_result(out, shape, result)
    conjugate_a, conjugate_b = conjugate_a and a.dtype.kind in "cO", conjugate_b and b.dtype.kind in "cO"
    key = make_kernel_key(
        a, b, out, result, c=c_dtype, activation=activation, conjugate_a=conjugate_a, conjugate_b=conjugate_b
    )
    cache.check_call(key, a.shape, b.shape)
    if not all(map(has_kernel, (key.a, key.b, result, key.out, c_dtype or result))):
        return partial(_compute_without_kernel, a, b, c, out, key, transpose_a, transpose_b)
    operand_count = Operand.OUT + 1 if scalar_flags is None else Operand.C + 1
    check_shapes = partial(check_gemm_shapes, transpose_a=transpose_a, transpose_b=transpose_b)
    return GemmSite(key, cache.policy, operand_count, transpose_a, transpose_b, check_shapes)


def _compute_without_kernel(
    a: Any,
    b: Any,
    c: Any,
    out: np.ndarray | None,
    key: KernelKey,
    transpose_a: bool,
    transpose_b: bool,
    *,
    alpha: complex,
    beta: complex,
    returned_out: object = None,
) -> object:
    """Objects and long doubles, as operands or only as `out`."""
    dtype, options = key.result, (key.conjugate_a, key.conjugate_b)
    if has_kernel(dtype):
        a, b, c = (x if x is None or has_kernel(x.dtype) else x.astype(dtype) for x in (a, b, c))
        if dtype.kind == "b":
            result = matmul_with_cache(default_cache, a, b, None, transpose_a, transpose_b, dtype)
        else:
            result = gemm_with_cache(
                default_cache, a, b, c, alpha, beta, transpose_a, transpose_b, key.activation, dtype, None, *options
            )
    else:
        b = b.unpack() if isinstance(b, Packed) else b
        a, b = (x.mT if swap and x.ndim > 1 else x for x, swap in ((a, transpose_a), (b, transpose_b)))
        a, b = (x.conj() if conjugate else x for x, conjugate in zip((a, b), options, strict=True))
        result = compute_gemm_with_numpy(a, b, c, alpha, beta, key.activation, dtype)
    if out is None:
        return result
    out[...] = result
    return out if returned_out is None else returned_out
