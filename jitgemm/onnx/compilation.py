"""Lets this subpackage's compiled functions use the disk cache, whose fingerprint covers only the core's source."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable
from typing import TypeVar

from jitgemm.jit.fingerprint import get_fingerprint

F = TypeVar("F", bound=Callable[..., object])


def add_source_to_cache_key(function: F) -> F:
    """Append a digest of the function's module to its qualified name, which is part of the cache key.

    The function may use only that module and the core.
    """
    if get_fingerprint() is not None:  # else the source cannot be read, and nothing is cached
        spec = sys.modules[function.__module__].__spec__
        source = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        function.__qualname__ += f"_{hashlib.sha256(source).hexdigest()}"
    return function
