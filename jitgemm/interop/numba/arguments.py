"""Applies the Python functions' checks to the Numba types of a call's arguments."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.core import errors, types
from numba.core.typing.npydecl import parse_dtype
from numba.np.numpy_support import as_dtype

from jitgemm.api.matmul import resolve_result_dtype
from jitgemm.api.scalars import ScalarFlag, convert_addend
from jitgemm.interop.resolver import GemmTypes
from jitgemm.operands.convert import READ_ONLY
from jitgemm.spec.dtypes import check_cast, has_kernel
from jitgemm.spec.shapes import infer_gemm_shape

NOT_CONSTANT = object()


def get_constant(argument: Any) -> Any:
    """Return the value of a constant or omitted argument, or else NOT_CONSTANT."""
    if isinstance(argument, types.Omitted):
        return argument.value
    if isinstance(argument, types.Literal):
        return argument.literal_value
    if isinstance(argument, types.NoneType):
        return None
    return NOT_CONSTANT if isinstance(argument, types.Type) else argument


def is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def get_array_dtype(name: str, array: Any) -> np.dtype:
    if not isinstance(array, types.Array) or not has_kernel(as_dtype(array.dtype)):
        raise errors.TypingError(f"in compiled code, {name} must be an array of numbers, not {array}")
    return as_dtype(array.dtype)


def parse_dtype_argument(dtype: Any) -> np.dtype | None:
    if is_absent(dtype):
        return None
    if (parsed := parse_dtype(dtype)) is None:
        raise errors.TypingError(f"in compiled code, dtype must be a NumPy type such as np.float32, not {dtype}")
    return as_dtype(parsed)


def get_addend_dtype(
    a: np.dtype, b: np.dtype, c: Any, dtype: np.dtype | None, scalar_flags: int
) -> tuple[np.dtype | None, np.dtype | None]:
    """`convert_addend` for the type of `c`: return its dtype as an array, and `dtype`."""
    if not isinstance(c, types.Number | types.Boolean):
        return None if is_absent(c) else get_array_dtype("c", c), dtype
    zero = as_dtype(types.unliteral(c)).type(0)
    is_like_python = np.asarray(zero.item()).dtype == zero.dtype  # Numba cannot tell 1.0 from np.float64(1)
    addend, dtype = convert_addend(a, b, zero.item() if is_like_python else zero, dtype, scalar_flags)
    return np.asarray(addend).dtype, dtype


def get_out_dtype(out: Any, result: np.dtype) -> np.dtype:
    """Check that `out` can receive the result."""
    if is_absent(out):
        return result
    check_cast("the result", result, "out's dtype", dtype := get_array_dtype("out", out))
    if not out.mutable:
        raise ValueError(READ_ONLY)
    return dtype


def check_gemm_types(a: Any, b: Any, c: Any, alpha: Any, beta: Any, activation: Any, dtype: Any, out: Any) -> GemmTypes:
    """`alpha` is absent for `batch_matmul`."""
    a_type, b_type = get_array_dtype("a", a), get_array_dtype("b", b)
    infer_gemm_shape((1,) * a.ndim, (1,) * b.ndim)
    scalar_flags = None
    if not is_absent(alpha):
        for name, scalar in (("alpha", alpha), ("beta", beta)):
            if not isinstance(scalar, types.Number | types.Boolean):
                raise TypeError(f"{name} must be a number, not {scalar}")
        scalar_flags = ScalarFlag.COMPLEX * (isinstance(alpha, types.Complex) or isinstance(beta, types.Complex))
    if not (is_absent(activation) or isinstance(activation, types.StringLiteral)):
        raise errors.TypingError(f"in compiled code, activation must be None or a constant string, not {activation}")
    activation = get_constant(activation)
    c_type, dtype = get_addend_dtype(a_type, b_type, c, parse_dtype_argument(dtype), scalar_flags or 0)
    result = resolve_result_dtype(a_type, b_type, c_type, dtype, activation, scalar_flags)
    return GemmTypes(a_type, b_type, result, get_out_dtype(out, result), c_type, activation)
