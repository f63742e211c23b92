"""`attention`: scaled dot-product attention, fused."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitgemm.api.arguments import compute_into
from jitgemm.api.matmul import default_cache
from jitgemm.api.scalars import ScalarFlag, as_number, encode_scalars
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_labels
from jitgemm.operations.attention.site import AttentionSite, NonfiniteResultError
from jitgemm.spec.dtypes import get_accumulator_dtype, get_result_dtype, is_real_float
from jitgemm.spec.shapes import Shape, can_broadcast_to, infer_gemm_shape


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """`softmax(scale * query @ key.mT + mask) @ value` on arrays of shape (..., heads, length, head_size).

    A bool mask keeps the keys where it is true, and a float mask is added. With `is_causal`, query i sees keys 0 to i.
    The number of key heads may divide that of query heads. A query without a visible key gives zeros.
    """
    return attention_with_cache(default_cache, query, key, value, mask, scale=scale, is_causal=is_causal, out=out)


def attention_with_cache(
    cache: DispatchCache,
    query: object,
    key: object,
    value: object,
    mask: object = None,
    *,
    scale: object = None,
    is_causal: bool = False,
    out: object = None,
) -> Any:
    q, k, v = as_array("query", query), as_array("key", key), as_array("value", value)
    m = None if mask is None else as_array("mask", mask)
    if q is not query or k is not key or v is not value:
        check_labels([("query", query, "qd"), ("key", key, "kd"), ("value", value, "kv"), ("mask", mask, "qk")])
    dtype = _get_dtype(q.dtype, k.dtype, v.dtype, None if m is None else m.dtype)
    shape = _infer_shape(q.shape, k.shape, v.shape, () if m is None else m.shape)
    scalars, flags = encode_scalars(max(q.shape[-1], 1) ** -0.5 if scale is None else as_number("scale", scale), 1)
    if flags & ScalarFlag.COMPLEX:
        raise TypeError(f"scale must be a real number, not {scale!r}")
    rank = max(len(shape), 3)
    is_causal = bool(is_causal)

    def attend(
        q: np.ndarray, k: np.ndarray, v: np.ndarray, target: np.ndarray, checks_result: bool = False
    ) -> np.ndarray:
        arrays = [x if x is None or x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (q, k, target, v, m)]
        cache.call(*arrays, scalars, is_causal, checks_result, _resolve_attention)
        return target

    def compute(target: np.ndarray) -> None:
        try:
            if target.size:
                attend(q, k, v, target, is_causal or m is not None)
        except NonfiniteResultError:
            target[...] = _attend_to_visible_values(attend, q, k, v, np.empty_like(target))

    return compute_into(out, shape, dtype, compute)


def _attend_to_visible_values(
    attend: Callable[..., np.ndarray], query: np.ndarray, key: np.ndarray, value: np.ndarray, result: np.ndarray
) -> np.ndarray:
    """A hidden key has the weight 0, and 0 times a NaN or an infinity in its value would be NaN.

    So the finite values are summed alone, and each non-finite kind is added where a query sees it.
    """
    with np.errstate(invalid="ignore"):
        finite_values = value.copy(order="K")
        finite_values[~np.isfinite(value)] = 0
        attend(query, key, finite_values, result)
        for number, is_present in ((np.nan, np.isnan(value)), (np.inf, value == np.inf), (-np.inf, value == -np.inf)):
            if is_present.any():  # without head dimensions, all visible keys have the same score
                shares = attend(
                    query[..., :0],
                    key[..., :0],
                    is_present.astype(value.dtype),
                    np.empty(result.shape, get_accumulator_dtype(result.dtype)),
                )
                result[shares > 0] += result.dtype.type(number)
    return result


@lru_cache(256)
def _get_dtype(query: np.dtype, key: np.dtype, value: np.dtype, mask: np.dtype | None) -> np.dtype:
    for name, dtype in (("query", query), ("key", key), ("value", value)):
        if not is_real_float(dtype):
            raise TypeError(f"{name} has dtype {dtype}, but attention takes float64, float32, float16 and bfloat16")
    if mask is not None and mask.kind != "b" and not is_real_float(mask):
        raise TypeError(f"mask has dtype {mask}, but must be bool or a float type")
    return get_result_dtype(query, key, value)


def _infer_shape(query: Shape, key: Shape, value: Shape, mask: Shape) -> Shape:
    def make_error(cause: str) -> ValueError:
        return ValueError(f"query has shape {query}, key {key} and value {value}: {cause}")

    if min(len(query), len(key), len(value)) < 2:
        raise make_error("each needs at least the axes (length, head_size)")
    if query[-1] != key[-1]:
        raise make_error("the head sizes of query and key differ")
    if key[-2] != value[-2]:
        raise make_error("the lengths of key and value differ")
    batch_shape = query[:-2]
    if not batch_shape == key[:-2] == value[:-2]:
        try:
            key_batch = _broadcast_shapes(key[:-2], value[:-2])
            if (
                batch_shape
                and key_batch
                and 0 < key_batch[-1] <= batch_shape[-1]
                and batch_shape[-1] % key_batch[-1] == 0
            ):
                key_batch = (*key_batch[:-1], batch_shape[-1])
            batch_shape = _broadcast_shapes(batch_shape, key_batch)
        except ValueError:
            raise make_error("the batch axes must broadcast, and the key heads must divide the query heads") from None
    if mask and not can_broadcast_to(mask, scores := (*batch_shape, query[-2], key[-2])):
        raise ValueError(f"mask of shape {mask} does not broadcast to the scores' shape {scores}")
    return *batch_shape, query[-2], value[-1]


def _broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """`np.broadcast_shapes` is limited to rank 32."""
    return first if first == second else infer_gemm_shape((*first, 1, 1), (*second, 1, 1)).batch_shape


def _resolve_attention(cache: DispatchCache, *arguments: Any) -> AttentionSite:
    *arrays, _, is_causal, checks_result = arguments
    return AttentionSite([None if x is None else x.dtype for x in arrays], cache.policy, is_causal, checks_result)
