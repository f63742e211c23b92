"""The kernels of `jitgemm.linalg`, in the position of NumPy's gufuncs."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from jitgemm.api.vectorize import VectorizedFunction
from jitgemm.linalg import FACTORIZATIONS
from jitgemm.spec.shapes import broadcast_shapes

_MIN_MATRIX_COUNT = 8  # for fewer, the checks here cost more than the kernel saves


class _GufuncKernel(VectorizedFunction):
    """It computes in double precision. `np.linalg` rounds the results, and turns the gufunc's flags into errors."""

    def __init__(self, gufunc: np.ufunc) -> None:
        self._gufunc = gufunc
        self._factorization = FACTORIZATIONS[gufunc.__name__]
        super().__init__(self._factorization.function, self._factorization.signature)

    def run(self, operands: Sequence[np.ndarray], signature: str) -> Any:
        """Return None if NumPy keeps the call."""
        a, b = operands[0].shape[:-2], operands[-1].shape[:-2]
        is_valid = a == b or broadcast_shapes(a, b) is not None
        if not (is_valid and self._factorization.has_kernel(*operands, min_count=_MIN_MATRIX_COUNT)):  # type: ignore[arg-type, misc]
            return None
        return self(*[x if x.dtype.char == signature[0] else x.astype(signature[0]) for x in operands])

    def compute_with_numpy(self, stacks: Sequence[np.ndarray]) -> Sequence[Any]:
        results = self._gufunc(*stacks)
        return results if isinstance(results, tuple) else [results]


get_kernel = cache(_GufuncKernel)
