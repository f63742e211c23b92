"""A user's `cache=True` function with NumPy's other products and chains in a `prange` body."""

import numba
import numpy as np

import jitgemm


@numba.njit(cache=True, parallel=True)
def propagate_states(f, p, x):
    traces = np.empty(len(p))
    for index in numba.prange(len(p)):
        jitgemm.multi_dot((f, p[index], f.T), f, out=p[index])
        traces[index] = jitgemm.einsum("ii", p[index]) + jitgemm.vecdot(x[index], f[0])
    return traces
