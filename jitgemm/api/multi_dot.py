"""`multi_dot`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import EagerArrayLike, LazyT, OutT
from jitgemm.api.arguments import as_out_array, check_result
from jitgemm.api.chains import ChainCall, ChainKind, call_chain, check_chain, store_result
from jitgemm.api.lazy import has_lazy_operand
from jitgemm.api.matmul import default_cache
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape, check_addend
from jitgemm.spec.subscripts import Subscripts, bind_label_sizes, make_ellipsis_labels, name_operands

MAX_FUSED_LENGTH = 32  # a longer chain is multiplied in groups of this length, which bounds the search for its order


@overload
def multi_dot(
    arrays: Iterable[ArrayLike], c: ArrayLike | None = None, *, dtype: DTypeLike | None = None, out: OutT
) -> OutT: ...
@overload
def multi_dot(
    arrays: Iterable[EagerArrayLike],
    c: EagerArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> NDArray[Any]: ...
@overload
def multi_dot(
    arrays: Iterable[LazyT], c: ArrayLike | None = None, *, dtype: DTypeLike | None = None, out: None = None
) -> LazyT: ...
@overload
def multi_dot(
    arrays: Iterable[ArrayLike], c: ArrayLike | None = None, *, dtype: DTypeLike | None = None, out: None = None
) -> Any: ...
def multi_dot(arrays: Iterable[object], c: object = None, *, dtype: DTypeLike | None = None, out: object = None) -> Any:
    """`arrays[0] @ arrays[1] @ ... + c` in the cheapest order, batched and broadcast.

    Only the first and the last operand may be vectors.
    """
    return multi_dot_with_cache(default_cache, arrays, c, dtype=dtype, out=out)


def multi_dot_with_cache(
    cache: DispatchCache,
    arrays: Iterable[object],
    c: object = None,
    *,
    dtype: DTypeLike | None = None,
    out: object = None,
) -> Any:
    operands = list(arrays)
    if 2 <= len(operands) <= MAX_FUSED_LENGTH or (operands and has_lazy_operand(*operands, c)):
        return call_chain(cache, MULTI_DOT, operands, c, out, "", dtype, None)
    call = check_chain(MULTI_DOT, operands, c, "", dtype, None)
    check_result(as_out_array(out), call.shape, call.result)
    multiply_group = partial(multi_dot_with_cache, cache, dtype=get_accumulator_dtype(call.result))
    return store_result(_multiply_in_groups(call, multiply_group), out)


def _multiply_in_groups(call: ChainCall, multiply_group: Callable[[list[np.ndarray]], np.ndarray]) -> np.ndarray:
    """Start at the narrower end of the chain, so that a chain with a vector needs matrix-vector products only."""
    first, *middle, last = call.operands
    matrices = [first if first.ndim > 1 else first[None], *middle, last if last.ndim > 1 else last[:, None]]
    group = (
        slice(MAX_FUSED_LENGTH) if matrices[0].shape[-2] <= matrices[-1].shape[-1] else slice(-MAX_FUSED_LENGTH, None)
    )
    while len(matrices) > 1:
        matrices[group] = [multiply_group(matrices[group])]
    total = matrices[0].reshape(call.shape)
    if call.c is not None:
        total += call.c.astype(total.dtype)
    return total.astype(call.result, copy=False)


@lru_cache(256)
def _make_subscripts(text: str, ranks: tuple[int, ...]) -> Subscripts:
    """Operand i has the labels "axis i" and "axis i + 1"."""
    if len(ranks) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, but was given {len(ranks)}")
    names, last, inputs = name_operands(len(ranks)), len(ranks) - 1, []
    for index, rank in enumerate(ranks):
        if rank == 0:
            raise ValueError(f"{names[index]} has shape (), but a matrix product needs at least one axis")
        if rank == 1 and 0 < index < last:
            raise ValueError(f"{names[index]} is a vector, but only the first and the last operand may be vectors")
        matrix = f"axis {index}", f"axis {index + 1}"
        vector = matrix[1:] if index == 0 else matrix[:1]
        inputs.append((*make_ellipsis_labels(rank - 2), *matrix) if rank > 1 else vector)
    matrix_labels = ("axis 0",) * (ranks[0] > 1) + (f"axis {last + 1}",) * (ranks[last] > 1)
    return Subscripts(tuple(inputs), (*make_ellipsis_labels(max(*ranks, 2) - 2), *matrix_labels))


def _bind_sizes(subscripts: Subscripts, shapes: Sequence[Shape], c_shape: Shape | None) -> dict[str, int]:
    """Unlike in einsum, K does not broadcast."""
    names = name_operands(len(shapes))
    for index, (left, right) in enumerate(pairwise(shapes)):
        if left[-1] != right[-2:][0]:
            raise ValueError(
                f"cannot multiply {names[index]} of shape {left} by {names[index + 1]} of shape {right}: "
                f"K is {left[-1]} in the first and {right[-2:][0]} in the second"
            )
    sizes = bind_label_sizes(subscripts, shapes)
    check_addend("c", c_shape or (), tuple(sizes[label] for label in subscripts.output))
    return sizes


MULTI_DOT = ChainKind(
    True, _make_subscripts, _bind_sizes, partial(_multiply_in_groups, multiply_group=partial(reduce, np.matmul))
)
