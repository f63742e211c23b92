"""What `einsum` and `multi_dot` share: the checks of a call, and its route to a `ChainSite`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jitgemm.api.arguments import (
    are_identical,
    as_canonical_dtype,
    as_out_array,
    check_out_array,
    check_result,
    unwrap_out,
)
from jitgemm.api.lazy import as_array_or_lazy, get_lazy_function, has_lazy_operand
from jitgemm.api.matmul import default_cache
from jitgemm.api.scalars import convert_addend
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.operands.labels import check_labels
from jitgemm.operations.chain.site import ChainKey, ChainSite
from jitgemm.planner.contraction_order import Optimize
from jitgemm.spec.dtypes import check_cast, check_epilogue, get_result_dtype, has_kernel, promote_dtypes
from jitgemm.spec.shapes import Shape
from jitgemm.spec.subscripts import Subscripts, name_operands
from jitgemm.targets import get_active_target


@dataclass(frozen=True, eq=False)
class ChainKind:
    """The parts in which `einsum` and `multi_dot` differ."""

    is_matrix_chain: bool
    get_subscripts: Callable[[str, tuple[int, ...]], Subscripts]  # from `ChainCall.text` and the operands' ranks
    bind_sizes: Callable[[Subscripts, Sequence[Shape], Shape | None], dict[str, int]]  # as in ChainKey
    compute_with_numpy: Callable[[ChainCall], object]  # for a result dtype that has no kernel

    def __call__(self, cache: DispatchCache, *arguments: Any) -> object:
        """The resolver for `DispatchCache.call`."""
        first, second, out, c, *rest, text, dtype, optimize, operand_count = arguments
        return _resolve_chain(cache, self, [first, second, *rest][:operand_count], c, out, text, dtype, optimize)


class ChainCall(NamedTuple):
    """A call whose shapes and dtypes are valid. The operands and `c` are ndarrays or Dask arrays."""

    kind: ChainKind
    text: str  # the subscripts of an einsum; empty for `multi_dot`
    optimize: Optimize
    operands: list[Any]
    c: Any
    subscripts: Subscripts
    sizes: dict[str, int]  # by label
    result: np.dtype
    requested_dtype: np.dtype | None  # `dtype=`, or the result's dtype if `c` was a Python number

    @property
    def shape(self) -> Shape:
        return tuple(self.sizes[label] for label in self.subscripts.output)


def call_chain(
    cache: DispatchCache,
    kind: ChainKind,
    operands: Sequence[object],
    c: object,
    out: object,
    text: str,
    dtype: DTypeLike | None,
    optimize: Optimize,
) -> Any:
    """`text` and `optimize` must be interned: the cache compares them by identity."""
    dtype, count = None if dtype is None else np.dtype(dtype), len(operands)
    if count == 2:
        return cache.call(operands[0], operands[1], out, c, text, dtype, optimize, 2, kind)
    second = operands[1] if count > 1 else None
    return cache.call(operands[0], second, out, c, *operands[2:], text, dtype, optimize, count, kind)


def check_chain(
    kind: ChainKind, operands: Sequence[object], c: object, text: str, dtype: DTypeLike | None, optimize: Optimize
) -> ChainCall:
    """Convert the operands, and check their subscripts, dtypes, shapes and labels."""
    names = name_operands(len(operands))
    arrays, dtype = list(map(as_array_or_lazy, names, operands)), as_canonical_dtype(dtype)
    subscripts, dtypes = kind.get_subscripts(text, tuple(x.ndim for x in arrays)), [x.dtype for x in arrays]
    if has_lazy_operand(c):
        addend = as_array_or_lazy("c", c)
    else:
        product_dtype = get_chain_dtype(dtypes, None, dtype)
        addend, dtype = convert_addend(product_dtype, product_dtype, c, dtype, 0)
    result = get_chain_dtype(dtypes, None if c is None else addend.dtype, dtype)
    sizes = kind.bind_sizes(subscripts, [x.shape for x in arrays], None if c is None else addend.shape)
    check_labels([*zip(names, operands, subscripts.inputs, strict=True), ("c", c, subscripts.output)])
    return ChainCall(kind, text, optimize, arrays, addend, subscripts, sizes, result, as_canonical_dtype(dtype))


def get_chain_dtype(dtypes: Sequence[np.dtype], c: np.dtype | None, dtype: np.dtype | None) -> np.dtype:
    if dtype is None:
        result = reduce(lambda x, y: promote_dtypes(x, y, "operands"), dtypes, dtypes[0])
        result = result if c is None else get_result_dtype(result, result, c)
    else:
        result = promote_dtypes(dtype, dtype, "dtype=, with operands")
        for name, source in (*zip(name_operands(len(dtypes)), dtypes, strict=True), ("c", c or result)):
            check_cast(name, source, "dtype", result)
    if c is not None:
        check_epilogue(result, None)
    return result


def make_chain_key(
    kind: ChainKind,
    subscripts: Subscripts,
    dtypes: Sequence[np.dtype],
    result: np.dtype,
    out: np.dtype,
    c: np.dtype | None,
    optimize: Optimize,
) -> ChainKey:
    target = get_active_target()
    return ChainKey(target, subscripts, tuple(dtypes), result, out, c, optimize, kind.is_matrix_chain, kind.bind_sizes)


def store_result(result: object, out: object) -> Any:
    """Copy `result` to `out` if there is one. Otherwise return it, as a scalar if it has no axes."""
    if not isinstance(result, np.ndarray | np.generic):  # the only element of an object array
        element, result = result, np.empty((), object)
        result[()] = element
    array, target = np.asarray(result, order="C"), as_out_array(out)
    if target is None:
        return array if array.ndim else array[()]
    check_out_array(target, array.shape, array.dtype)
    target[...] = array
    return unwrap_out(out)


def _resolve_chain(
    cache: DispatchCache,
    kind: ChainKind,
    operands: list[object],
    c: object,
    out: object,
    text: str,
    dtype: np.dtype | None,
    optimize: Optimize,
) -> object:
    call = check_chain(kind, operands, c, text, dtype, optimize)
    if has_lazy_operand(*operands, c):
        lazy_result = get_lazy_function("chain")(call, out if cache is default_cache else None)
        return lazy_result if cache is default_cache else store_result(lazy_result.compute(), out)  # an ONNX op
    target = as_out_array(out)
    check_result(target, call.shape, call.result)
    if not has_kernel(call.result):
        converted = [x.astype(call.result, copy=False) for x in call.operands]
        return store_result(kind.compute_with_numpy(call._replace(operands=converted)), out)
    if target is not None and not has_kernel(target.dtype):
        return store_result(call_chain(cache, kind, operands, c, None, text, dtype, optimize), out)

    *arrays, addend = (
        x if x is None or has_kernel(x.dtype) else x.astype(call.result) for x in (*call.operands, call.c)
    )
    if not are_identical((*operands, c, out, dtype), (*arrays, addend, target, call.requested_dtype)):
        result = call_chain(cache, kind, arrays, addend, target, text, call.requested_dtype, optimize)
        return result if out is None else unwrap_out(out)
    out_dtype, c_dtype = call.result if target is None else target.dtype, None if addend is None else addend.dtype
    dtypes = [x.dtype for x in call.operands]
    key = make_chain_key(kind, call.subscripts, dtypes, call.result, out_dtype, c_dtype, optimize)
    return ChainSite(key, cache.policy)
