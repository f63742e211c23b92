"""The one lock of the package. It serializes compilation, linking, patching and imports on first use.

A fork waits for it, so a child inherits neither the lock nor a half-imported module from a thread that it does not
have. It is also Numba's compiler lock: each library calls the other, so two locks could deadlock.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache, wraps
from types import ModuleType
from typing import Any, Generic, ParamSpec, TypeVar, cast

from llvmlite.binding import ffi

from jitgemm.import_hooks import call_after_import

T = TypeVar("T")
P = ParamSpec("P")

_NUMBA_MODULE = "numba.core.compiler_lock"

if _NUMBA_MODULE in sys.modules:
    COMPILER_LOCK: threading.RLock = importlib.import_module(_NUMBA_MODULE).global_compiler_lock._lock
else:
    COMPILER_LOCK = threading.RLock()


def _share_lock_with_numba() -> None:
    sys.modules[_NUMBA_MODULE].global_compiler_lock._lock = COMPILER_LOCK


def cache_forever(function: Callable[P, T]) -> Callable[P, T]:
    """`functools.cache` for results that compiled code refers to by address. No race creates and drops a second."""
    get_result = cache(function)

    def get_result_under_lock(*args: Hashable, **kwargs: Hashable) -> T:
        with COMPILER_LOCK:
            return get_result(*args, **kwargs)

    return cast(Callable[P, T], wraps(function)(cache(get_result_under_lock)))


@cache_forever
def import_lazily(name: str) -> ModuleType:
    """Import a module that is too slow to import before it is needed."""
    return importlib.import_module(name)


class cached_property(Generic[T]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which a forked child can inherit."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


call_after_import(_NUMBA_MODULE, _share_lock_with_numba)
if hasattr(os, "register_at_fork"):
    # Every call of llvmlite takes that library's lock, even one from a finalizer. The last one here is acquired first.
    for _lock in (ffi.lib._lock._lock, COMPILER_LOCK):
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
