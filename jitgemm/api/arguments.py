"""Converts arguments to the canonical forms that the call path takes, and checks `out`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_array, as_out, check_writable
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


def unwrap_out(out: Any) -> Any:
    """NumPy also takes `out` as a tuple of one."""
    return out[0] if isinstance(out, tuple) and len(out) == 1 else out


def as_out_array(out: object) -> np.ndarray | None:
    return as_out(unwrap_out(out))


def check_out_array(out: np.ndarray | None, shape: Shape, dtype: np.dtype) -> None:
    if out is not None:
        check_out(out.shape, shape)
        check_cast("the result", dtype, "out's dtype", out.dtype)
        check_writable(out)


def check_result(out: np.ndarray | None, shape: Shape, dtype: np.dtype) -> None:
    """Check `out`, or else that a new result fits in memory, before any time goes into compiling."""
    if out is None:
        check_allocatable(shape, dtype)
    check_out_array(out, shape, dtype)


def are_identical(actual: Sequence[object], canonical: Sequence[object]) -> bool:
    return all(x is y for x, y in zip(actual, canonical, strict=True))


def call_with_canonical(
    cache: DispatchCache, actual: Sequence[Any], canonical: Sequence[object], resolver: Callable[..., object]
) -> Any:
    """Repeat a call with converted arguments. An `out` is returned as the caller passed it."""
    result = cache.call(*canonical, resolver)
    return result if actual[Operand.OUT] is None else unwrap_out(actual[Operand.OUT])


def compute_into(out: Any, shape: Shape, dtype: np.dtype, compute: Callable[[np.ndarray], object]) -> Any:
    """Call `compute(target)` on an array of `dtype`, and return it or `out`."""
    array = as_out_array(out)
    check_out_array(array, shape, dtype)
    if array is not None and array.dtype == dtype:
        compute(array)
    else:
        compute(result := np.empty(shape, dtype))
        if array is None:
            return result
        array[...] = result
    return unwrap_out(out)
