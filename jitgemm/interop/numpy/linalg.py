"""The stand-in for `_umath_linalg`, the module of gufuncs that `np.linalg` calls after it has checked its arguments."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from jitgemm.interop.numpy.size_gate import make_size_gate
from jitgemm.jit.lock import import_lazily

KERNEL_GUFUNC_NAMES = (
    "solve",
    "solve1",
    "inv",
    "det",
    "slogdet",
    "cholesky_lo",
    "cholesky_up",
    "eigvalsh_lo",
    "eigvalsh_up",
)
_MIN_STACK_SIZE = 64  # elements
_STACK_WEIGHT = 1 << 10  # a single matrix passes the gate only if LAPACK takes long for it


def replace_gufuncs(module: ModuleType) -> SimpleNamespace:
    names = [name for name in KERNEL_GUFUNC_NAMES if hasattr(module, name)]
    return SimpleNamespace(**vars(module) | {name: _wrap_gufunc(getattr(module, name)) for name in names})


def _wrap_gufunc(gufunc: np.ufunc) -> Callable[..., Any]:
    def run_gufunc(*operands: np.ndarray, signature: str) -> Any:
        if operands[0].ndim <= 2 and operands[-1].ndim <= 2:
            return None
        return import_lazily("jitgemm.interop.numpy.linalg_kernels").get_kernel(gufunc).run(operands, signature)

    return make_size_gate(gufunc, run_gufunc, _MIN_STACK_SIZE * _STACK_WEIGHT, _STACK_WEIGHT)
