"""`einsum`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import EagerArrayLike, LazyT, OutT
from jitgemm.api.chains import ChainCall, ChainKind, call_chain
from jitgemm.api.matmul import default_cache
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.request import MAX_OPERANDS
from jitgemm.planner.contraction_order import Optimize, find_path, parse_optimize
from jitgemm.spec.shapes import Shape
from jitgemm.spec.subscripts import Subscripts, bind_label_sizes, parse_subscripts

_MAX_INPUTS = MAX_OPERANDS - 2  # `out` and `c` are operands too
_OptimizeArgument: TypeAlias = bool | Literal["greedy", "optimal"] | list[Any] | tuple[Any, ...] | None


class _EinsumOptions(TypedDict, total=False):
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
def einsum(
    subscripts: str,
    *operands: object,
    dtype: DTypeLike | None = None,
    out: object = None,
    optimize: _OptimizeArgument = True,
) -> Any:
    """`np.einsum` for any number of operands. The intermediates of a large batch exist one block at a time."""
    return einsum_with_cache(default_cache, subscripts, *operands, dtype=dtype, out=out, optimize=optimize)


def einsum_with_cache(
    cache: DispatchCache,
    subscripts: str,
    *operands: object,
    dtype: DTypeLike | None = None,
    out: object = None,
    optimize: object = True,
) -> Any:
    if type(subscripts) is not str:
        if not isinstance(subscripts, str):
            raise TypeError(f"subscripts must be a string such as 'ij,jk->ik', not {type(subscripts).__name__}")
        subscripts = str(subscripts)
    if not operands:
        raise ValueError(f"einsum takes 1 to {_MAX_INPUTS} operands, but was given 0")
    order = None if optimize is True else _intern_order(parse_optimize(optimize, len(operands)))
    return call_chain(cache, EINSUM, operands, None, out, sys.intern(subscripts), dtype, order)


@lru_cache(256)
def _intern_order(optimize: Optimize) -> Optimize:
    return optimize


def _parse_subscripts(text: str, ranks: tuple[int, ...]) -> Subscripts:
    if not 0 < len(ranks) <= _MAX_INPUTS:
        raise ValueError(f"einsum takes 1 to {_MAX_INPUTS} operands, but was given {len(ranks)}")
    return parse_subscripts(text, ranks)


def _bind_sizes(subscripts: Subscripts, shapes: Sequence[Shape], c_shape: Shape | None) -> dict[str, int]:
    return bind_label_sizes(subscripts, shapes)


def _compute_with_numpy(call: ChainCall) -> object:
    if len(call.operands) <= 2:
        total = np.einsum(call.text, *call.operands)
    else:  # without a path, NumPy's time is exponential in the number of labels
        path = find_path(call.subscripts, call.sizes, call.optimize, False)
        total = np.einsum(call.text, *call.operands, optimize=["einsum_path", *path])
    return total.copy() if isinstance(total, np.ndarray) else total  # NumPy returns a view for "ij->ji"


EINSUM = ChainKind(False, _parse_subscripts, _bind_sizes, _compute_with_numpy)
