"""`multi_dot`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.annotations import EagerArrayLike, LazyT, OutT
from jitgemm.api.chains import Chain
from jitgemm.api.operation import Operands, allow_in_njit
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.sites import Shapes
from jitgemm.kernels.context import Operand
from jitgemm.operations.chain.site import CHAIN_ADDEND
from jitgemm.spec.dtypes import get_accumulator_dtype, has_kernel
from jitgemm.spec.shapes import Shape
from jitgemm.spec.subscripts import Subscripts, make_ellipsis_labels, name_operands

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
@allow_in_njit
def multi_dot(
    arrays: Iterable[object],
    c: object = None,
    *,
    dtype: DTypeLike | None = None,
    out: object = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> Any:
    """`arrays[0] @ arrays[1] @ ... + c` in the cheapest order, batched and broadcast.

    Only the first and the last operand may be vectors.
    """
    operands = list(arrays)
    if len(operands) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, but was given {len(operands)}")
    dtype = None if dtype is None else np.dtype(dtype)
    arguments = operands[0], operands[1], out, c, *operands[2:], len(operands), dtype, None
    if len(operands) > MAX_FUSED_LENGTH:  # too many arguments for the table of sites
        return MultiDot.resolve(_cache, arguments)
    return _cache.call(*arguments, MultiDot)


@dataclass(frozen=True)
class MultiDot(Chain):
    is_matrix_chain = True

    def get_subscripts(self, ranks: tuple[int, ...]) -> Subscripts:
        return _make_subscripts(ranks)

    def infer_shape(self, shapes: Shapes) -> Shape:
        """Unlike in einsum, K does not broadcast."""
        input_shapes = self.select_inputs(shapes)
        self.get_subscripts(tuple(map(len, input_shapes)))
        names = name_operands(self.input_count)
        for index, (left, right) in enumerate(pairwise(input_shapes)):
            if left[-1] != right[-2:][0]:
                raise ValueError(
                    f"cannot multiply {names[index]} of shape {left} by {names[index + 1]} of shape {right}: "
                    f"K is {left[-1]} in the first and {right[-2:][0]} in the second"
                )
        return super().infer_shape(shapes)

    def run(self, operands: Operands, cache: DispatchCache) -> Any:
        arrays = self.select_inputs(operands)
        return multi_dot(arrays, operands[CHAIN_ADDEND], dtype=self.dtype, out=operands[Operand.OUT], _cache=cache)  # type: ignore[call-overload]

    def needs_fallback(self, dtype: np.dtype) -> bool:
        return not has_kernel(dtype) or self.input_count > MAX_FUSED_LENGTH

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        """Start at the narrower end of the chain, so that a chain with a vector needs matrix-vector products only."""
        first, *middle, last = self.select_inputs(operands)
        matrices = [first if first.ndim > 1 else first[None], *middle, last if last.ndim > 1 else last[:, None]]
        starts_at_first = matrices[0].shape[-2] <= matrices[-1].shape[-1]
        group = slice(MAX_FUSED_LENGTH) if starts_at_first else slice(-MAX_FUSED_LENGTH, None)
        while len(matrices) > 1:
            if has_kernel(dtype):
                matrices[group] = [multi_dot(matrices[group], dtype=get_accumulator_dtype(dtype))]
            else:
                matrices[group] = [reduce(partial(np.matmul, dtype=dtype), matrices[group])]
        total = matrices[0].reshape(self.infer_shape([None if x is None else x.shape for x in operands]))
        if (c := operands[CHAIN_ADDEND]) is not None:
            total += c.astype(total.dtype)
        return total.astype(dtype, copy=False)

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        cls(3, None, None).run([a, a, None, None if dtype.kind == "b" else a, a], cache)


@lru_cache(256)
def _make_subscripts(ranks: tuple[int, ...]) -> Subscripts:
    """Operand i has the labels "axis i" and "axis i + 1"."""
    names = name_operands(len(ranks))
    last = len(ranks) - 1
    inputs = []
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
