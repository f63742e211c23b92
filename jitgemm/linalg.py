"""NumPy's `linalg` functions, with stacks of small matrices on jitgemm's kernels.

The algorithms are in `tracing/linalg.py`. This module chooses between them and NumPy's routine, by dtype and shape.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError
from numpy.linalg._linalg import EighResult, SlogdetResult
from numpy.typing import ArrayLike

from jitgemm.api.arguments import as_array_or_lazy, is_lazy
from jitgemm.api.vectorize import VectorizedFunction
from jitgemm.interop.torch_compile import exclude_from_tracing
from jitgemm.jit.lock import import_lazily
from jitgemm.operands.labels import check_labels
from jitgemm.tracing.array import find_traced, promote

__all__ = ["LinAlgError", "cholesky", "det", "eigh", "eigvalsh", "inv", "slogdet", "solve"]

MIN_MATRIX_COUNT = 4  # fewer leave lanes empty, and NumPy's routine is then as fast
_MAX_COLUMN_COUNT = 16  # of a right-hand side


class Factorization(VectorizedFunction):
    """`function` is NumPy's, so the same call is traced for one item, and runs LAPACK on a stack."""

    def __init__(self, function: Callable[..., Any], signature: str, max_orders: tuple[int, int]) -> None:
        """`max_orders` are for real and for complex matrices. Beyond them, the unrolled code is too long."""
        super().__init__(function, signature)
        real_order, complex_order = max_orders
        self.max_orders = dict.fromkeys("fd?bBhHiIlLqQ", real_order) | dict.fromkeys("FD", complex_order)

    def __reduce__(self) -> tuple[object, ...]:
        return _get_factorization, (next(name for name, x in FACTORIZATIONS.items() if x is self),)

    def compute_with_numpy(self, stacks: Sequence[np.ndarray]) -> Sequence[Any]:
        if self.core.inputs[-1] == ("n",):  # NumPy would take a stack of vectors for a matrix
            return [self.function(stacks[0], stacks[1][..., None])[..., 0]]
        results = self.function(*stacks)
        return results if isinstance(results, tuple) else [results]

    def has_kernel(self, a: np.ndarray, b: np.ndarray | None = None, min_count: int = MIN_MATRIX_COUNT) -> bool:
        """Whether the operands are valid, and our kernel is the faster one for them."""
        shape = a.shape
        order = shape[-1] if len(shape) > 1 else 0
        if not 0 < order <= self.max_orders.get(a.dtype.char, 0) or shape[-2] != order:
            return False
        if b is None:
            return a.size >= min_count * order * order
        b_order, column_count = b.shape[-2:] if b.ndim > 1 else (b.size * b.ndim, 1)
        if (
            b_order != order
            or order > self.max_orders.get(b.dtype.char, 0)
            or not 0 < column_count <= _MAX_COLUMN_COUNT
        ):
            return False
        return max(a.size // order, b.size // column_count) >= min_count * order

    def compute(self, *operands: Any) -> Any:
        if type(operands[0]) is not np.ndarray or type(operands[-1]) is not np.ndarray:
            if find_traced(operands) is not None:
                return self.function(*promote(*operands))
            arrays = list(map(as_array_or_lazy, "ab", operands))
            check_labels(
                list(zip("ab", operands, (("row", "column"), ("row", "side")[: arrays[-1].ndim]), strict=False))
            )
            if any(map(is_lazy, arrays)):
                return import_lazily("jitgemm.interop.dask.vectorized").build_factorization_graph(self, arrays)
            if any(isinstance(x, np.ndarray) and type(x) is not np.ndarray for x in operands):
                return self.function(*operands)  # NumPy returns the subclass
            operands = tuple(arrays)
        # Only NumPy's routine reports an underflow in rounding to float32.
        if self.has_kernel(*operands) and (operands[0].dtype.char not in "fF" or np.geterr()["under"] == "ignore"):
            return self.run_kernel(*operands)
        return self.function(*operands)

    def run_kernel(self, *operands: np.ndarray, **options: Any) -> Any:
        if len(operands) > 1 and operands[0].dtype != operands[1].dtype:  # NumPy counts any integer as float64
            operands = tuple(x if x.dtype.kind in "fc" else x.astype(np.float64) for x in operands)
        return self(*operands, **options)


_LU_ORDERS = (16, 10)
_JACOBI_ORDERS = (10, 7)
FACTORIZATIONS = {  # by the name of NumPy's gufunc
    "solve": Factorization(np.linalg.solve, "(n,n),(n,k)->(n,k)", _LU_ORDERS),
    "solve1": Factorization(np.linalg.solve, "(n,n),(n)->(n)", _LU_ORDERS),
    "inv": Factorization(np.linalg.inv, "(n,n)->(n,n)", _LU_ORDERS),
    "det": Factorization(np.linalg.det, "(n,n)->()", _LU_ORDERS),
    "slogdet": Factorization(np.linalg.slogdet, "(n,n)->(),()", _LU_ORDERS),
    "cholesky_lo": Factorization(np.linalg.cholesky, "(n,n)->(n,n)", _LU_ORDERS),
    "cholesky_up": Factorization(partial(np.linalg.cholesky, upper=True), "(n,n)->(n,n)", _LU_ORDERS),
    "eigh_lo": Factorization(np.linalg.eigh, "(n,n)->(n),(n,n)", _JACOBI_ORDERS),
    "eigh_up": Factorization(partial(np.linalg.eigh, UPLO="U"), "(n,n)->(n),(n,n)", _JACOBI_ORDERS),
    "eigvalsh_lo": Factorization(np.linalg.eigvalsh, "(n,n)->(n)", _JACOBI_ORDERS),
    "eigvalsh_up": Factorization(partial(np.linalg.eigvalsh, UPLO="U"), "(n,n)->(n)", _JACOBI_ORDERS),
}


def _get_factorization(name: str) -> Factorization:
    return FACTORIZATIONS[name]


def _is_upper(UPLO: str) -> bool:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    return UPLO.upper() == "U"


def solve(a: ArrayLike, b: ArrayLike) -> Any:
    """`np.linalg.solve`. `b` is a vector if it has one axis, and otherwise a stack of matrices."""
    rank = b.ndim if type(b) is np.ndarray else np.ndim(b)
    return FACTORIZATIONS["solve1" if rank == 1 else "solve"].compute(a, b)


def inv(a: ArrayLike) -> Any:
    """`np.linalg.inv`."""
    return FACTORIZATIONS["inv"].compute(a)


def det(a: ArrayLike) -> Any:
    """`np.linalg.det`."""
    return FACTORIZATIONS["det"].compute(a)


def slogdet(a: ArrayLike) -> SlogdetResult:
    """`np.linalg.slogdet`."""
    return SlogdetResult._make(FACTORIZATIONS["slogdet"].compute(a))


def cholesky(a: ArrayLike, *, upper: bool = False) -> Any:
    """`np.linalg.cholesky`. It reads only the triangle that it returns."""
    return FACTORIZATIONS["cholesky_up" if upper else "cholesky_lo"].compute(a)


def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """`np.linalg.eigh`. An eigenvector's sign, and the basis of a repeated eigenvalue, may differ from NumPy's."""
    return EighResult._make(FACTORIZATIONS["eigh_up" if _is_upper(UPLO) else "eigh_lo"].compute(a))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Any:
    """`np.linalg.eigvalsh`."""
    return FACTORIZATIONS["eigvalsh_up" if _is_upper(UPLO) else "eigvalsh_lo"].compute(a)


exclude_from_tracing(solve, inv, det, slogdet, cholesky, eigh, eigvalsh)
