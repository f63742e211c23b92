"""The task that finishes a chunk of the result after its partial sums have been added."""

from __future__ import annotations

import numpy as np

from jitgemm.api.matmul import gemm
from jitgemm.api.operation import ProductSum
from jitgemm.dispatch.dispatch_cache import DispatchCache

SERIAL_CACHE = DispatchCache(max_threads=1)  # Dask's scheduler already runs a task on every core


def apply_epilogue(
    product_sum: ProductSum, dtype: np.dtype, sums: np.ndarray, c: np.ndarray | None = None
) -> np.ndarray:
    *_, alpha, beta, activation = product_sum
    sums = np.asarray(sums, None if dtype.kind != "O" else dtype)
    if alpha == 1 and c is None and activation is None:
        return sums.astype(dtype, copy=False)
    if dtype.kind == "c":  # no activation; and a product with 1+0j would turn an infinity into NaN
        with np.errstate(all="ignore"):
            result = _scale_complex(alpha, sums)
            return result if c is None else np.asarray(result + _scale_complex(beta, np.asarray(c, dtype)))
    # The epilogue of the exact product [[1]] @ sums, so that the result is rounded once.
    out = np.empty(sums.shape, dtype)
    as_rows = np.s_[..., None, :] if sums.ndim else np.s_[None, None]
    gemm(
        np.ones((1, 1), sums.dtype),
        sums[as_rows],
        None if c is None else np.broadcast_to(c, sums.shape)[as_rows],
        alpha=alpha,
        beta=beta,
        activation=activation,
        dtype=sums.dtype,
        out=out[as_rows],
        _cache=SERIAL_CACHE,
    )
    return out


def _scale_complex(factor: complex, x: np.ndarray) -> np.ndarray:
    """Multiply as the kernels do: a zero imaginary part of `factor` does not turn an infinity into NaN."""
    result = np.empty(x.shape, x.dtype)
    result.real, result.imag = factor.real * x.real, factor.real * x.imag
    if factor.imag != 0:
        result.real -= factor.imag * x.imag
        result.imag += factor.imag * x.real
    return result
