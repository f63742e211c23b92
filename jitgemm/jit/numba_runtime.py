"""Numba's settings and its thread pool. Importing Numba is slow, so a process with a filled cache avoids it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import ModuleType

from llvmlite import binding

from jitgemm.jit.lock import import_lazily


def get_numba_setting(name: str) -> str | None:
    """Return the value in `numba.config` if the program has imported it, and otherwise the environment's."""
    config = sys.modules.get("numba.core.config")
    value = getattr(config, name, None) if config else None
    return os.environ.get(name if name.startswith("NUMBA_") else f"NUMBA_{name}") if value is None else str(value)


def get_started_layer() -> str | None:
    """Return the threading layer of Numba's pool, or None if the pool has not been started."""
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    return parallel.threading_layer() if parallel and getattr(parallel, "_is_initialized", False) else None


@cache
def load_tbb() -> bool:
    """Numba does not search the directory where pip installs TBB."""
    metadata = import_lazily("importlib.metadata")
    with suppress(metadata.PackageNotFoundError, OSError):
        for file in metadata.files("tbb") or ():
            if file.name in ("libtbb.so.12", "tbb12.dll"):
                ctypes.CDLL(str(file.locate()))
                return True
    return False


def import_numba() -> ModuleType:
    return import_lazily("numba")


def compile_prange_function(function: Callable[[int], int]) -> tuple[str, bytes]:
    """Return the symbol name and the object code of a function of one word that Numba's own pipeline compiles."""
    numba = import_numba()
    was_jit_disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False  # a kernel has no interpreted form
    try:
        result = numba.cfunc(numba.int64(numba.int64), parallel=True)(function)
    finally:
        numba.config.DISABLE_JIT = was_jit_disabled
    return result.native_name, result._library._get_compiled_object()


def register_runtime_symbols() -> None:
    """Define the C helpers that the code of `compile_prange_function` calls."""
    import_numba().core.registry.cpu_target.target_context  # noqa: B018
    helpers = import_lazily("numba.core.runtime._nrt_python").c_helpers
    binding.add_symbol("NRT_Free", helpers["Free"])  # Numba registers this one only as it compiles
