"""Types for the overloads of the public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np

from jitgemm.dispatch.dispatch_cache import DispatchCache


class LazyArray(Protocol):
    """Matches `dask.array.Array`. That class would be `Any`, and match every operand, where Dask is not installed."""

    def __dask_graph__(self) -> object: ...
    def rechunk(self) -> object: ...


LazyT = TypeVar("LazyT", bound=LazyArray)
OutT = TypeVar("OutT", bound=np.ndarray[Any, Any])


class CacheOption(TypedDict, total=False):
    _cache: DispatchCache


# The array-likes that cannot be lazy. `ArrayLike` also matches a Dask array.
EagerArrayLike: TypeAlias = np.ndarray[Any, Any] | np.generic | complex | Sequence[Any]
