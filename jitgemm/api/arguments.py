"""Converts arguments to the canonical forms that the call path takes, and checks `out`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitgemm.operands.convert import as_array, as_out, check_convertible, check_writable, is_instance
from jitgemm.operands.packed import Packed
from jitgemm.spec.dtypes import check_cast
from jitgemm.spec.shapes import Shape, check_allocatable, check_out


def as_rhs(b: object) -> np.ndarray | Packed:
    return b if isinstance(b, Packed) else as_array("b", b)


def as_canonical_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """Return NumPy's singleton for a numeric dtype, so that its identity can stand for its value."""
    if dtype is None:
        return None
    dtype = np.dtype(dtype)
    return np.dtype(dtype.type) if dtype.isnative and dtype.kind not in "mMSU" and not dtype.names else dtype


def unwrap_out(out: object) -> object:
    """NumPy also takes `out` as a tuple of one."""
    return out[0] if isinstance(out, tuple) and len(out) == 1 else out


def as_out_array(out: object) -> np.ndarray | None:
    return as_out(unwrap_out(out))


def check_out_array(out: np.ndarray | None, shape: Shape, dtype: np.dtype) -> None:
    """Check `out`, or else that a new result fits in memory."""
    if out is None:
        check_allocatable(shape, dtype)
    else:
        check_out(out.shape, shape)
        check_cast("the result", dtype, "out's dtype", out.dtype)
        check_writable(out)


def store_result(result: object, out: object) -> Any:
    """Copy `result` to `out` if there is one. Otherwise return it, as a scalar if it has no axes."""
    if not isinstance(result, np.ndarray | np.generic):  # the only element of an object array
        element = result
        result = np.empty((), object)
        result[()] = element
    array = np.asarray(result, order="C")
    target = as_out_array(out)
    if target is None:
        return array if array.ndim else array[()]
    check_out_array(target, array.shape, array.dtype)
    target[...] = array
    return unwrap_out(out)


def is_lazy(x: object) -> bool:
    return is_instance(x, "dask.array", "Array")


def as_array_or_lazy(name: str, x: Any) -> Any:
    """Return a Dask array of known shape unchanged, and any other operand as an ndarray."""
    if not is_lazy(x):
        return as_array(name, x)
    if math.isnan(x.size):
        raise ValueError(f"{name} has chunks of unknown size: call its compute_chunk_sizes() first")
    check_convertible(name, x)
    return x
