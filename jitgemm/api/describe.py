"""`describe`: the shape and cost of a product, with nothing compiled."""

from __future__ import annotations

import operator
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jitgemm.api.arguments import is_lazy
from jitgemm.api.scalars import convert_addend
from jitgemm.operands.convert import as_array
from jitgemm.operands.packed import Packed, check_not_transposed
from jitgemm.spec.dtypes import get_result_dtype
from jitgemm.spec.product import Product
from jitgemm.spec.shapes import Shape, check_addend, infer_gemm_shape


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: np.dtype


def get_array_spec(name: str, x: Any, dtype: np.dtype | None) -> ArraySpec:
    """A tuple is a shape, whose dtype is `dtype` or else float32."""
    if not isinstance(x, tuple):
        x = x if isinstance(x, Packed) or is_lazy(x) else as_array(name, x)
        return ArraySpec(x.shape, x.dtype)
    try:
        shape = tuple(map(operator.index, x))
    except TypeError:
        raise TypeError(f"{name} is a tuple, and so a shape, but {x} does not consist of integers") from None
    if any(size < 0 for size in shape):
        raise ValueError(f"{name} has a negative size in its shape {shape}")
    return ArraySpec(shape, dtype or np.dtype(np.float32))


def describe(
    a: ArrayLike | Shape,
    b: ArrayLike | Packed | Shape,
    c: ArrayLike | Shape | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: DTypeLike | None = None,
) -> Product:
    """Check the shapes of `a @ b + c` and count its cost, compiling nothing.

    An operand is an array, a `Packed`, or a shape tuple, which counts as `dtype` or else float32.
    """
    dtype = None if dtype is None else np.dtype(dtype)
    if isinstance(b, Packed):
        check_not_transposed(transpose_b)
    lhs, rhs = get_array_spec("a", a, dtype), get_array_spec("b", b, dtype)
    shape, batch_shape, m, n, k = infer_gemm_shape(lhs.shape, rhs.shape, bool(transpose_a), bool(transpose_b))
    if np.isscalar(c):
        c, dtype = convert_addend(lhs.dtype, rhs.dtype, c, dtype, 0)
    addend = None if c is None else get_array_spec("c", c, dtype)
    check_addend("c", () if addend is None else addend.shape, shape)
    result = get_result_dtype(lhs.dtype, rhs.dtype, None if addend is None else addend.dtype, dtype)
    nbytes = sum(
        prod(x.shape) * x.dtype.itemsize for x in (lhs, rhs, addend, ArraySpec(shape, result)) if x is not None
    )
    flops = prod(shape) * (2 * k + (c is not None))
    return Product(shape, result, m, n, k, batch_shape, lhs.shape[:-2], rhs.shape[:-2], flops, nbytes)
