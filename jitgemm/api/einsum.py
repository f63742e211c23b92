"""`einsum`."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import CacheOption, EagerArrayLike, LazyT, OutT
from jitgemm.api.chains import Chain
from jitgemm.api.operation import Operands, allow_in_njit
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.request import MAX_OPERANDS
from jitgemm.planner.contraction_order import Optimize, find_path, parse_optimize
from jitgemm.spec.subscripts import Subscripts, bind_label_sizes, parse_subscripts, split_einsum_arguments

_MAX_INPUTS = MAX_OPERANDS - 2  # `out` and `c` are operands too
_OptimizeArgument: TypeAlias = bool | Literal["greedy", "optimal"] | list[Any] | tuple[Any, ...] | None


class _EinsumOptions(CacheOption, total=False):
    dtype: DTypeLike | None
    optimize: _OptimizeArgument


@overload
def einsum(subscripts: str, *operands: ArrayLike, out: OutT, **options: Unpack[_EinsumOptions]) -> OutT: ...
@overload
def einsum(
    subscripts: str, *operands: EagerArrayLike, out: None = None, **options: Unpack[_EinsumOptions]
) -> NDArray[Any]: ...
@overload
def einsum(subscripts: str, *operands: LazyT, out: None = None, **options: Unpack[_EinsumOptions]) -> LazyT: ...
@overload
def einsum(subscripts: str, *operands: ArrayLike, out: None = None, **options: Unpack[_EinsumOptions]) -> Any: ...
@overload
def einsum(
    subscripts: NDArray[Any], *operands: object, out: object = None, **options: Unpack[_EinsumOptions]
) -> Any: ...
@allow_in_njit
def einsum(
    subscripts: object,
    *operands: object,
    dtype: DTypeLike | None = None,
    out: object = None,
    optimize: _OptimizeArgument = True,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> Any:
    """`np.einsum` for any number of operands. The intermediates of a large batch exist one block at a time."""
    if type(subscripts) is not str:
        subscripts, arrays = split_einsum_arguments((subscripts, *operands))
        subscripts = str(subscripts)
        operands = tuple(arrays)
    count = len(operands)
    if not 0 < count <= _MAX_INPUTS:
        raise ValueError(f"einsum takes 1 to {_MAX_INPUTS} operands, but was given {count}")
    order = None if optimize is True else _intern_order(parse_optimize(optimize, count))
    dtype = None if dtype is None else np.dtype(dtype)
    subscripts = sys.intern(subscripts)
    if count == 2:  # a call without starred arguments is faster
        return _cache.call(operands[0], operands[1], out, None, 2, dtype, order, subscripts, Einsum)
    second = operands[1] if count > 1 else None
    return _cache.call(operands[0], second, out, None, *operands[2:], count, dtype, order, subscripts, Einsum)


@lru_cache(256)
def _intern_order(optimize: Optimize) -> Optimize:
    return optimize


@dataclass(frozen=True)
class Einsum(Chain):
    is_matrix_chain = False

    subscripts_string: str

    def get_subscripts(self, ranks: tuple[int, ...]) -> Subscripts:
        return parse_subscripts(self.subscripts_string, ranks)

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        inputs = [x.astype(dtype, copy=False) for x in self.select_inputs(operands)]
        if len(inputs) <= 2:
            total = np.einsum(self.subscripts_string, *inputs)
        else:  # without a path, NumPy's time is exponential in the number of labels
            subscripts = self.parse_subscripts(operands)
            path = find_path(subscripts, bind_label_sizes(subscripts, [x.shape for x in inputs]), self.optimize, False)
            total = np.einsum(self.subscripts_string, *inputs, optimize=["einsum_path", *path])
        return total.copy() if isinstance(total, np.ndarray) else total  # NumPy returns a view for "ij->ji"

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        einsum("ijk,ijk,ijk->i", *np.zeros((3, 1, 1, 1), dtype), _cache=cache)
