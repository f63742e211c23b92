"""The Dask graphs of vectorized functions and of `linalg`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from jitgemm.api.vectorize import VectorizedFunction
from jitgemm.spec.signature import bind_core_sizes

if TYPE_CHECKING:
    from jitgemm.linalg import Factorization

LazyResults = da.Array | tuple[da.Array, ...]


def build_vectorized_graph(function: VectorizedFunction, arrays: Sequence[Any]) -> LazyResults:
    results = function.trace([x.dtype for x in arrays], [x.shape for x in arrays]).results
    return _map_chunks(partial(_run_vectorized, function), function, arrays, results)


def build_factorization_graph(factorization: Factorization, arrays: Sequence[Any]) -> LazyResults:
    """NumPy's routine on empty stacks checks the core shapes, and gives the results' dtypes."""
    ranks = map(len, factorization.core.inputs)
    stacks = [
        np.empty((0, *x.shape[-rank:]) if x.ndim >= rank else x.shape, x.dtype)
        for x, rank in zip(arrays, ranks, strict=True)
    ]
    results = [np.empty(x.shape[1:], x.dtype) for x in factorization.compute_with_numpy(stacks)]
    factorization.core.split_shapes(factorization.names, [x.shape for x in arrays])
    return _map_chunks(partial(_run_factorization, factorization), factorization, arrays, results)


def _map_chunks(
    task: Callable[..., object], function: VectorizedFunction, arrays: Sequence[Any], results: Sequence[Any]
) -> LazyResults:
    """`results` have the dtypes and the core shapes of the results."""
    core = function.core
    dtypes = [x.dtype for x in results]
    return da.apply_gufunc(
        task,
        "->".join(",".join(f"({','.join(term)})" for term in terms) for terms in core),
        *arrays,
        output_dtypes=dtypes if len(dtypes) > 1 else dtypes[0],
        output_sizes=bind_core_sizes([""] * len(results), core.results, [x.shape for x in results]),
        allow_rechunk=True,  # core dimensions become whole, and the batch axes aligned
    )


def _run_vectorized(function: VectorizedFunction, *chunks: np.ndarray) -> object:
    return function(*chunks, _cache=function.serial_cache)


def _run_factorization(factorization: Factorization, *chunks: Any) -> object:
    if factorization.has_kernel(*chunks):
        return factorization.run_kernel(*chunks, _cache=factorization.serial_cache)
    return factorization.function(*chunks)
