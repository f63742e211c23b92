"""A user's `prange` loop with a shape error. It is cached, so that several test processes compile it once."""

import numba
import numpy as np

import jitgemm


@numba.njit(cache=True, parallel=True)
def multiply_with_wrong_k(a, start, stop):
    """The iterations from `start` to `stop` pass an operand that lacks a column."""
    out = np.empty_like(a)
    for index in numba.prange(len(a)):
        k = a.shape[2] - (start <= index < stop)
        jitgemm.batch_matmul(a[index, :, :k], a[index], out[index])
    return out
