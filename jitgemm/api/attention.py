"""`attention`: scaled dot-product attention, fused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitgemm.api.arguments import store_result
from jitgemm.api.operation import Operands, Operation, hide_cache_parameter
from jitgemm.api.scalars import ScalarFlag, as_number, encode_scalars
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy, SuspectResultError
from jitgemm.operands.convert import as_array
from jitgemm.operations.attention.driver import AttentionOperand
from jitgemm.operations.attention.site import AttentionSite
from jitgemm.spec.dtypes import get_accumulator_dtype, get_result_dtype, is_real_float
from jitgemm.spec.shapes import Shape, broadcast_shapes, can_broadcast_to
from jitgemm.spec.subscripts import Labels


@hide_cache_parameter
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    out: NDArray[Any] | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> NDArray[Any]:
    """`softmax(scale * query @ key.mT + mask) @ value` on arrays of shape (..., heads, length, head_size).

    A bool mask keeps the keys where it is true, and a float mask is added. With `is_causal`, query i sees keys 0 to i.
    The number of key heads may divide that of query heads. A query without a visible key gives zeros.
    """
    if scale is None:
        scale = max((1, *np.shape(query)[-1:])) ** -0.5
    scalars, flags = encode_scalars(scale if type(scale) is float else as_number("scale", scale), 1)
    if flags & ScalarFlag.COMPLEX:
        raise TypeError(f"scale must be a real number, not {scale!r}")
    try:
        return _cache.call(
            query, key, out, value, mask, scalars, is_causal, bool(is_causal) or mask is not None, Attention
        )
    except SuspectResultError:
        operation, operands = Attention.parse([query, key, None, value, mask, scalars, is_causal, False])
    return store_result(operation.attend_to_visible_values(operands, _cache), out)


@dataclass(frozen=True)
class Attention(Operation):
    operand_names = ("query", "key", "out", "value", "mask", "scale")
    converts_out = False

    is_causal: bool
    checks_result: bool  # raise SuspectResultError if a value that is not finite has been summed

    def canonicalize(self, operands: Operands) -> Self:
        operands[AttentionOperand.VALUE] = as_array("value", operands[AttentionOperand.VALUE])
        if (mask := operands[AttentionOperand.MASK]) is not None:
            operands[AttentionOperand.MASK] = as_array("mask", mask)
        return super().canonicalize(operands)

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        return [*map(tuple, ("qd", "kd", "qv", "kv", "qk")), None]

    def infer_dtype(self, operands: Operands) -> np.dtype:
        query, key, _, value, mask, _ = operands
        for name, x in (("query", query), ("key", key), ("value", value)):
            if not is_real_float(x.dtype):
                raise TypeError(
                    f"{name} has dtype {x.dtype}, but attention takes float64, float32, float16 and bfloat16"
                )
        if mask is not None and mask.dtype.kind != "b" and not is_real_float(mask.dtype):
            raise TypeError(f"mask has dtype {mask.dtype}, but must be bool or a float type")
        return get_result_dtype(query.dtype, key.dtype, value.dtype)

    def infer_shape(self, shapes: Shapes) -> Shape:
        query, key, _, value, mask, _ = (shape or () for shape in shapes)
        prefix = f"query has shape {query}, key {key} and value {value}"
        if min(len(query), len(key), len(value)) < 2:
            raise ValueError(f"{prefix}: each needs at least the axes (length, head_size)")
        if query[-1] != key[-1]:
            raise ValueError(f"{prefix}: the head sizes of query and key differ")
        if key[-2] != value[-2]:
            raise ValueError(f"{prefix}: the lengths of key and value differ")
        key_batch = broadcast_shapes(key[:-2], value[:-2])
        if key_batch and len(query) > 2 and 0 < key_batch[-1] <= query[-3] and query[-3] % key_batch[-1] == 0:
            key_batch = (*key_batch[:-1], query[-3])
        if key_batch is None or (batch_shape := broadcast_shapes(query[:-2], key_batch)) is None:
            raise ValueError(f"{prefix}: the batch axes must broadcast, and the key heads must divide the query heads")
        if not can_broadcast_to(mask, scores := (*batch_shape, query[-2], key[-2])):
            raise ValueError(f"mask of shape {mask} does not broadcast to the scores' shape {scores}")
        return *batch_shape, query[-2], value[-1]

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        query, key, _, value, mask, _ = operands
        mask_dtype = None if mask is None else mask.dtype
        return AttentionSite(
            query.dtype, key.dtype, value.dtype, mask_dtype, dtype, policy, self.is_causal, self.checks_result
        )

    def attend_to_visible_values(self, operands: Operands, cache: DispatchCache) -> np.ndarray:
        """A hidden key has the weight 0, and 0 times a NaN or an infinity in its value would be NaN.

        So the finite values are summed alone, and each non-finite kind is added where a query sees it.
        """
        query, key, _, value, *rest = operands
        with np.errstate(invalid="ignore"):
            finite_values = value.copy(order="K")
            finite_values[~np.isfinite(value)] = 0
            result = self.run([query, key, None, finite_values, *rest], cache)
            for number, is_present in (
                (np.nan, np.isnan(value)),
                (np.inf, value == np.inf),
                (-np.inf, value == -np.inf),
            ):
                if is_present.any():  # without head dimensions, all visible keys have the same score
                    indicators = is_present.astype(get_accumulator_dtype(value.dtype))
                    shares = self.run([query[..., :0], key[..., :0], None, indicators, *rest], cache)
                    result[shares > 0] += result.dtype.type(number)
        return result

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        for mask in (None, a, np.ones(1, bool)) if is_real_float(dtype) else ():
            attention(a, a, a, mask, _cache=cache)
