"""The loops that a Numba user writes for a batch of small matrices."""

from __future__ import annotations

from collections.abc import Iterator

import numba
import numpy as np

from jitgemm.bench.libraries import Variant
from jitgemm.runtime.threads import start_numba_pool

_MAX_DIMENSION = 12  # for larger dimensions the loops are not competitive, so they are not compiled


@numba.njit(inline="always")
def multiply_naive(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    for row in range(out.shape[0]):
        for col in range(out.shape[1]):
            accumulator = out.dtype.type(0)
            for k in range(len(b)):
                accumulator += a[row, k] * b[k, col]
            out[row, col] = accumulator


@numba.njit(parallel=True, fastmath=True)
def _multiply_batch(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> np.ndarray:
    for index in numba.prange(len(out)):
        multiply_naive(a[index], b[index], out[index])
    return out


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    if a.ndim == b.ndim == 3 and len(a) == len(b) and max(a.shape[1:] + b.shape[1:]) <= _MAX_DIMENSION:
        start_numba_pool()  # on TBB if possible, which shares cores with other pools
        shape = (*a.shape[:2], b.shape[2])
        yield "prange loops", lambda: _multiply_batch(a, b, np.empty(shape, a.dtype))


@numba.njit(parallel=True, fastmath=True)
def _transform_batch(f: np.ndarray, p: np.ndarray, q: np.ndarray, out: np.ndarray) -> np.ndarray:
    for index in numba.prange(len(out)):
        product = np.empty(f.shape[1:], out.dtype)  # Numba hoists this allocation out of the loop
        multiply_naive(f[index], p[index], product)
        for row in range(len(q)):
            for col in range(len(q)):
                accumulator = q[row, col]
                for k in range(f.shape[2]):
                    accumulator += product[row, k] * f[index, col, k]
                out[index, row, col] = accumulator
    return out


def get_congruence_variants(f: np.ndarray, p: np.ndarray, q: np.ndarray) -> Iterator[Variant]:
    if f.ndim == p.ndim == 3 and max(f.shape[1:]) <= _MAX_DIMENSION:
        start_numba_pool()
        yield "prange loops", lambda: _transform_batch(f, p, q, np.empty((len(f), *q.shape), f.dtype))


@numba.njit(parallel=True, fastmath=True)
def _multiply_gathered(a: np.ndarray, b: np.ndarray, indices: np.ndarray, out: np.ndarray) -> np.ndarray:
    for index in numba.prange(len(out)):
        multiply_naive(a[index], b[indices[index]], out[index])
    return out


def get_gather_variants(a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> Iterator[Variant]:
    if max(a.shape[1:] + b.shape[1:]) <= _MAX_DIMENSION:
        start_numba_pool()
        yield "prange loops", lambda: _multiply_gathered(a, b, indices, np.empty((*a.shape[:2], b.shape[2]), a.dtype))
