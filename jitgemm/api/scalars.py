"""alpha, beta and a Python number as `c`, in the form that the kernels read."""

from __future__ import annotations

import math
import numbers
import sys
from enum import IntEnum
from functools import lru_cache
from typing import Any, cast

import numpy as np

from jitgemm.api.arguments import as_array_or_lazy
from jitgemm.codegen.epilogue import SCALAR_DTYPE
from jitgemm.operands.convert import as_array
from jitgemm.spec.dtypes import get_accumulator_dtype, get_result_dtype, promote_with_python_number


class ScalarFlag(IntEnum):
    """The properties of alpha and beta that affect the result's dtype or make a call invalid."""

    COMPLEX = 1
    FRACTIONAL_ALPHA = 2
    FRACTIONAL_BETA = 4


def as_number(name: str, value: object) -> complex:
    if not isinstance(value, numbers.Complex) or isinstance(value, np.generic):
        array = as_array(name, value)
        value = array.item() if array.ndim == 0 else array
        if not isinstance(value, numbers.Complex):
            raise TypeError(f"{name} must be a number, not {value!r:.100}")
    return cast(complex, value)


@lru_cache(256, typed=True)
def encode_scalars(alpha: Any, beta: Any) -> tuple[np.ndarray, int]:
    """Return the words of the two as SCALAR_DTYPE, and their ScalarFlag bits. `decode_scalars` is the inverse."""
    if not all(isinstance(value, numbers.Complex | np.generic) for value in (alpha, beta)):
        raise TypeError("only numbers may be cached: a tensor can change in place")
    alpha, beta = as_number("alpha", alpha), as_number("beta", beta)
    rows = []
    flags = 0
    for value, fraction_flag in ((alpha, ScalarFlag.FRACTIONAL_ALPHA), (beta, ScalarFlag.FRACTIONAL_BETA)):
        is_integral = value.real % 1 == 0
        flags |= ScalarFlag.COMPLEX * (not isinstance(value, numbers.Real)) | fraction_flag * (not is_integral)
        rows.append((_as_float(value.real), _as_float(value.imag), int(value.real) % 2**64 if is_integral else 0))
    return np.array(rows, SCALAR_DTYPE).view(np.dtype(np.int64, metadata={"values": (alpha, beta)})), flags


def decode_scalars(scalars: np.ndarray) -> tuple[complex, complex]:
    """Return the exact alpha and beta, such as fractions, which a product of objects needs."""
    assert scalars.dtype.metadata is not None
    return scalars.dtype.metadata["values"]


def _as_float(value: float) -> float:
    """The two zeros are one cache key, and so must be one value. An int too large for a float is infinite."""
    if abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return float(value) + 0.0


def convert_addend(
    a: np.dtype, b: np.dtype, c: Any, dtype: np.dtype | None, scalar_flags: int
) -> tuple[np.ndarray | None, np.dtype | None]:
    """Return `c` as an array, and `dtype`. A Python number takes the product's precision, as in NumPy's arithmetic."""
    if type(c) not in (bool, int, float, complex):
        return None if c is None else as_array_or_lazy("c", c), dtype
    if dtype is None:
        dtype = promote_with_python_number(
            get_result_dtype(a, b, None, None, bool(scalar_flags & ScalarFlag.COMPLEX)), c
        )
    if dtype.kind in "iu" and isinstance(c, int):
        c = np.array(c % 2**64, np.uint64).astype(dtype)
    elif get_accumulator_dtype(dtype).kind in ("c" if isinstance(c, complex) else "fc"):
        with np.errstate(over="ignore"):
            c = np.array(_as_float(c) if type(c) is int and c.bit_length() > 1023 else c, get_accumulator_dtype(dtype))
    return np.asarray(c), dtype


def format_fraction_error(name: str, result: np.dtype) -> str:
    return f"{name} must be an integer for a result of dtype {result}"
