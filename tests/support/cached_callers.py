"""A user's module of `cache=True` functions."""

import numba
import numpy as np

import jitgemm


@numba.njit(cache=True, nogil=True)
def multiply(a, b):
    return jitgemm.batch_matmul(a, b)


@numba.njit(cache=True, parallel=True)
def multiply_in_prange(a, b):
    out = np.empty((*a.shape[:2], b.shape[1]), a.dtype)
    for index in numba.prange(len(a)):
        jitgemm.gemm(a[index], b, out=out[index])
    return out


@numba.njit(cache=True, parallel=True, nogil=True)
def sum_in_prange(stop):
    """Parallel code that does not use jitgemm."""
    total = 0
    for index in numba.prange(stop):
        total += index
    return total
