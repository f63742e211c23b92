"""Makes jitgemm known to other libraries: Numba's compiler, NumPy's ufuncs, Dask and threadpoolctl."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitgemm.api.lazy import register_lazy_loader
from jitgemm.interop import overloads, threadpool, vector_overloads  # noqa: F401  registers them
from jitgemm.interop.numba import overloads as chain_overloads  # noqa: F401
from jitgemm.jit.lock import import_lazily


def _load_lazy_function(name: str) -> Callable[..., Any]:
    module = import_lazily(f"jitgemm.interop.dask.{'graph' if name == 'chain' else 'epilogue'}")
    return getattr(module, f"lazy_{name}")


register_lazy_loader(_load_lazy_function)
