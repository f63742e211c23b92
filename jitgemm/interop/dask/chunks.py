"""What the lazy functions share: Dask operands when a graph is built, and their chunks when its tasks run."""

from __future__ import annotations

from typing import Any

import dask.array as da

from jitgemm.api.lazy import as_array_or_lazy
from jitgemm.dispatch.dispatch_cache import DispatchCache

serial_cache = DispatchCache(max_threads=1)  # Dask's scheduler already runs a task on every core


def as_dask_array(name: str, x: object) -> da.Array:
    array = as_array_or_lazy(name, x)
    return array if isinstance(array, da.Array) else da.from_array(array, chunks=-1)


def check_no_out(out: object) -> None:
    if out is not None:
        raise TypeError("out cannot receive a lazy Dask result: use dask.array.store")


def unwrap_chunk(chunk: Any) -> Any:
    """Dask wraps a chunk in a list for each axis that the result lacks. `concatenate=True` would copy it."""
    return unwrap_chunk(chunk[0]) if isinstance(chunk, list) else chunk
