"""The factorizations of one small matrix, as array code that is traced. A row exchange is a `where`.

Each requires what makes its result as good as LAPACK's. NumPy computes an item that fails a requirement, so errors and
special values are NumPy's.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.linalg._linalg import EighResult, SlogdetResult

from jitgemm.tracing.array import Traced, implements, promote
from jitgemm.tracing.control import iterate_until, map_items, require
from jitgemm.tracing.elementwise import multiply_add, where

_MIN_RELATIVE_PIVOT = 2.0**-26  # below this, rounding may decide whether LAPACK meets an exact zero
_MAX_SCALE = 2.0**200  # within this and its reciprocal, no square overflows or underflows
_MAX_DETERMINANT = 2.0**500
_TINY = 2.0**-400  # negligible beside any matrix of an accepted scale
_UNIT_ROUNDOFF = 2.0**-53
_MAX_SWEEP_COUNT = 16


def _compute_magnitude(x: Traced) -> Traced:
    """LAPACK's measure of a pivot, which needs no square root."""
    return abs(x.real) + abs(x.imag) if x.dtype.kind == "c" else abs(x)


def _compute_square(x: Traced) -> Traced:
    return (x.conj() * x).real


def _is_in_range(magnitude: Traced, limit: float = _MAX_SCALE) -> Traced:
    return (magnitude > 1 / limit) & (magnitude < limit)


def _eliminate(a: Traced) -> Traced:
    """Make the leading square of `a` upper triangular, with partial pivoting. Return the sign of the permutation."""
    n = len(a)
    column_norms = _compute_magnitude(a[:, :n]).sum(0)
    sign = a.make_constant(1, a.real.dtype)
    for k in range(n):
        for i in range(k + 1, n):
            is_larger = _compute_magnitude(a[i, k]) > _compute_magnitude(a[k, k])
            a[[k, i], k:] = where(is_larger, a[[i, k], k:], a[[k, i], k:])
            sign = where(is_larger, -sign, sign)
        require(_is_in_range(column_norms[k]) & (_compute_magnitude(a[k, k]) > _MIN_RELATIVE_PIVOT * column_norms[k]))
        multipliers = a[k + 1 :, k, None] * -_invert_scalar(a[k, k])
        a[k + 1 :, k + 1 :] = multiply_add(multipliers, a[k, k + 1 :], a[k + 1 :, k + 1 :])
    return sign


def _invert_scalar(x: Traced) -> Traced:
    return x.conj() * (1 / _compute_square(x)) if x.dtype.kind == "c" else 1 / x


def _solve(a: Traced, b: Any) -> Traced:
    n = len(a)
    augmented: Any = np.concatenate([a, b], axis=1)
    _eliminate(augmented)
    x = augmented[:, n:]
    for k in reversed(range(n)):
        x[k] = x[k] * _invert_scalar(augmented[k, k])
        x[:k] = multiply_add(-augmented[:k, k, None], x[k], x[:k])
    return x


def _compute_determinant(a: Traced) -> Traced:
    determinant = _eliminate(a)
    for pivot in a.diagonal():
        determinant = determinant * pivot
        require(_is_in_range(_compute_magnitude(determinant), _MAX_DETERMINANT))
    return determinant.astype(a.dtype)


def _compute_log_determinant(a: Traced) -> tuple[Traced, Any]:
    determinant = _compute_determinant(a)
    return determinant / abs(determinant), np.log(abs(determinant))


def _factor_cholesky(a: Traced) -> Any:
    """It reads the lower triangle."""
    diagonal = a.diagonal().real.copy()
    for k in range(len(a)):
        pivot = a[k, k].real
        require(_is_in_range(diagonal[k]) & (pivot > _MIN_RELATIVE_PIVOT * diagonal[k]))
        a[k, k] = np.sqrt(pivot)
        a[k + 1 :, k] = a[k + 1 :, k] * (1 / a[k, k].real)
        for j in range(k + 1, len(a)):
            a[j:, j] = multiply_add(a[j:, k], -a[j, k].conj(), a[j:, j])
    return np.tril(a)


def _make_hermitian(a: Traced) -> Traced:
    """It reads the lower triangle, and the real part of the diagonal."""
    return where(np.eye(len(a), dtype=bool), a.real, where(np.tri(len(a), dtype=bool), a, a.conj().T))


def _is_negligible(a: Traced, rows: np.ndarray, columns: np.ndarray) -> Traced:
    """Relative to their diagonal elements, so that the small eigenvalues of a graded matrix are accurate."""
    scales = abs(a.diagonal().real) * _UNIT_ROUNDOFF
    return _compute_square(a[rows, columns]) <= scales[rows] * scales[columns]


def _sweep_jacobi(a: Traced, vectors: Traced) -> tuple[Traced, Traced, Traced]:
    """Annihilate each off-diagonal element once. Return whether all are then negligible, and the new matrices."""
    n = len(a)
    a = _make_hermitian(a)
    for round_index in range(n):  # the pairs of a round are disjoint, so their long latencies overlap
        pairs = [(p, q) for p, q in combinations(range(n), 2) if (p + q) % n == round_index]
        p, q = np.array(pairs, int).reshape(-1, 2).T
        diagonal = a.diagonal().real.copy()
        element = a[p, q]
        half_gap = (diagonal[q] - diagonal[p]) * 0.5
        radius = np.sqrt(multiply_add(half_gap, half_gap, _compute_square(element)))
        slope = np.copysign(1, half_gap) / (abs(half_gap) + radius + _TINY)
        # Within a repeated eigenvalue, rounding noise would cause large rotations that prevent convergence.
        slope = where(_is_negligible(a, p, q), 0, slope)
        tangent = slope * element
        cosine = 1 / np.sqrt(1 + _compute_square(tangent))
        shift = slope * _compute_square(element)
        for pair, c, s in zip(pairs, cosine, tangent * cosine, strict=True):
            for matrix in (vectors, a):
                first, second = matrix[:, pair].T
                matrix[:, pair[0]] = multiply_add(-s.conj(), second, c * first)
                matrix[:, pair[1]] = multiply_add(s, first, c * second)
            a[pair, :] = a[:, pair].conj().T
        a[p, q] = a[q, p] = 0
        a[p, p] = diagonal[p] - shift
        a[q, q] = diagonal[q] + shift
    return _is_negligible(a, *np.tril_indices(n, -1)).all(), a, vectors


def _decompose_hermitian(a: Traced) -> tuple[Traced, Traced]:
    """Cyclic Jacobi, in which all lanes make the same rotations. It reads the lower triangle."""
    a = _make_hermitian(a)
    require(_is_in_range(_compute_square(a).sum(), _MAX_SCALE**2))
    a, vectors = iterate_until(_sweep_jacobi, [a, a.make_constant(np.eye(len(a)), a.dtype)], _MAX_SWEEP_COUNT)
    values = a.diagonal().real.copy()
    vectors *= 1.5 - 0.5 * _compute_square(vectors).sum(0)  # a Newton step towards unit length
    for i, j in combinations(range(len(a)), 2):
        is_descending = values[i] > values[j]
        for x in (values, vectors):
            x[..., [i, j]] = where(is_descending, x[..., [j, i]], x[..., [i, j]])
    return values, vectors


def _apply_to_matrices(algorithm: Callable[..., Any], *operands: object) -> Any:
    """Apply `algorithm` to each matrix in float64, as NumPy does, and round each of its results once."""
    arrays = promote(*operands, min_kind="f")
    shape = arrays[0].shape
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise LinAlgError(f"the last two axes must be those of a square matrix, but the shape is {shape}")
    precision = arrays[0].real.dtype

    def round_result(x: Traced) -> Traced:
        return x.astype(np.result_type(precision, 1j) if x.dtype.kind == "c" else precision)

    wide_arrays = [x.astype(np.result_type(x.dtype, np.float64)) for x in arrays]
    results = map_items(algorithm, wide_arrays, [2] * len(arrays))
    return tuple(map(round_result, results)) if isinstance(results, tuple) else round_result(results)


def _require_finite(x: Traced) -> None:
    require(_compute_magnitude(x).sum() < np.inf)


def _require_no_overflow(x: Traced) -> Traced:
    """NumPy warns if rounding to float32 overflows. In float64, the requirements on the scale exclude overflow."""
    if x.real.dtype == np.float32:
        _require_finite(x)
    return x


@implements(np.linalg.solve)
def solve(a: object, b: object) -> Traced:
    matrices, right_sides = promote(a, b)
    columns = right_sides[:, None] if right_sides.ndim == 1 else right_sides
    if matrices.ndim > 1 and columns.shape[-2:-1] != matrices.shape[-2:-1]:
        raise ValueError(f"solve cannot pair a of shape {matrices.shape} with b of shape {right_sides.shape}")
    solution = _apply_to_matrices(_solve, matrices, columns)
    _require_finite(solution)
    return solution[..., 0] if right_sides.ndim == 1 else solution


@implements(np.linalg.inv)
def inv(a: Traced) -> Traced:
    return _require_no_overflow(_apply_to_matrices(lambda matrix: _solve(matrix, np.eye(len(matrix))), a))


@implements(np.linalg.det)
def det(a: Traced) -> Traced:
    return _require_no_overflow(_apply_to_matrices(_compute_determinant, a))


@implements(np.linalg.slogdet)
def slogdet(a: Traced) -> SlogdetResult:
    return SlogdetResult(*_apply_to_matrices(_compute_log_determinant, a))


@implements(np.linalg.cholesky)
def cholesky(a: Traced, /, *, upper: bool = False) -> Traced:
    return _apply_to_matrices(_factor_cholesky, a.mT).mT if upper else _apply_to_matrices(_factor_cholesky, a)


@implements(np.linalg.eigh)
def eigh(a: Traced, UPLO: str = "L") -> EighResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    values, vectors = _apply_to_matrices(_decompose_hermitian, a if UPLO.upper() == "L" else a.conj().mT)
    return EighResult._make((_require_no_overflow(values), vectors))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Traced, UPLO: str = "L") -> object:
    return eigh(a, UPLO).eigenvalues
