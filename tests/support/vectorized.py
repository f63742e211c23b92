"""Operands for the tests of `vectorize` and `linalg`."""

import numpy as np


def make_values(rng, shape, dtype):
    real, imag = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real, dtype)
