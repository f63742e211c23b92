"""The rule that replaces `Softmax(scale * query @ key_transposed + mask) @ value` with one call of `attention`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jitgemm.api.attention import attention
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.graph.patterns import SCALED, Match, Replacement, is_fusible_scale
from jitgemm.onnx.graph.program import SHAPE_EXPRESSION
from jitgemm.onnx.graph.repeated_heads import Heads, match_repeated_heads
from jitgemm.onnx.node import Value
from jitgemm.spec.dtypes import get_accumulator_dtype

_FUSED_MATMUL = "com.microsoft.FusedMatMul"
_SOFTMAX = ("Softmax", "scores")
_ATTENTION = ("MatMul", [_SOFTMAX, ("Where", ("IsNaN", _SOFTMAX), 0.0, _SOFTMAX)], "value")
_MERGE_HEADS_PERMUTATION = [0, 2, 1, 3]  # swaps the heads and the length
_FIRST_SINGLE_AXIS_SOFTMAX_OPSET = 13  # before it, the default axis is 1
_MAX_SCALE_COUNT = 4  # keeps the time to match a long chain of scales linear


def _match_scales(match: Match, name: str, exponents: list[tuple[str, int]]) -> str:
    """Match multiplications and divisions by constants or functions of shapes, and return their input.

    Each scale is appended to `exponents`, with 1 for a factor and -1 for a divisor.
    """

    def is_scale(x: dict[str, str]) -> bool:
        scale_name = x.get("factor") or x["divisor"]
        producer = match.producers.get(scale_name)
        return producer.op_name == SHAPE_EXPRESSION if producer else match.graph.get_scalar(scale_name) is not None

    while (
        len(exponents) < _MAX_SCALE_COUNT and match.is_exclusive(name) and (x := match.extend(name, SCALED, is_scale))
    ):
        exponents.append((x["factor"], 1) if "factor" in x else (x["divisor"], -1))
        name = x["x"]
    return name


def _match_scores(match: Match, name: str, exponents: list[tuple[str, int]]) -> dict[str, str]:
    """Match `scale * (query @ key)`, or else leave the match and `exponents` as they were.

    The scale of an operand is not matched: applied after the product, it would change the range of the sums.
    """
    step_count = len(match.steps)
    x = match.extend(_match_scales(match, name, exponents), [(op, "query", "key") for op in ("MatMul", _FUSED_MATMUL)])
    if not x:
        del match.steps[step_count:], exponents[:]
    return x


def fuse_attention(match: Match) -> Replacement | None:
    """A Transpose that merges the heads is included, so that the Reshape after it makes no copy."""
    x = match.extend(match.root_name, [_ATTENTION, ("Transpose", _ATTENTION)])
    merges_heads = match.root.op_name == "Transpose"
    if not x or (merges_heads and match.get_attributes("Transpose")[0].get("perm") != _MERGE_HEADS_PERMUTATION):
        return None
    exponents: list[tuple[str, int]] = []
    mask_name = ""
    if added := match.extend(x["scores"], ("Add", "first", "second")):
        operands = _match_scores(match, added["first"], exponents)
        mask_name = added["second"]
        if not operands:
            operands = _match_scores(match, added["second"], exponents)
            mask_name = added["first"]
    else:
        operands = _match_scores(match, x["scores"], exponents)
    (attributes,) = match.get_attributes(_FUSED_MATMUL) or [{}]
    if not operands or any(attributes.get(name) for name in ("transA", "transBatchA", "transBatchB")):
        return None
    default_axis = -1 if match.graph.opset >= _FIRST_SINGLE_AXIS_SOFTMAX_OPSET else 1
    softmax_axis = match.get_attributes("Softmax")[0].get("axis", default_axis)
    alpha = attributes.get("alpha", 1.0)
    is_key_transposed = not attributes.get("transB")
    replaces_nan = bool(match.get_attributes("IsNaN"))
    cache = DispatchCache()
    step_count = len(match.steps)
    key_exponents: list[tuple[str, int]] = []
    keys = match_repeated_heads(match, _match_scales(match, operands["key"], key_exponents))
    if not keys.permutations or [exponent for _, exponent in key_exponents] not in ([], [1]):
        del match.steps[step_count:], key_exponents[:]
        keys = Heads([operands["key"]])
    values = match_repeated_heads(match, x["value"])
    value_start = len(keys.names)
    value_stop = value_start + len(values.names)

    def run_attention(
        query: np.ndarray, mask: np.ndarray | None, key_scale: np.ndarray | None, *inputs: np.ndarray
    ) -> Sequence[Value]:
        key, key_batch_shape = keys.get_view(inputs[:value_start])
        value, value_batch_shape = values.get_view(inputs[value_start:value_stop])
        scales = inputs[value_stop:]
        batch_shape = query.shape[:-2]
        dtype = query.dtype
        scale = alpha
        if (
            not batch_shape
            or not batch_shape == key_batch_shape == value_batch_shape
            or key.shape[:-2] != value.shape[:-2]
            or softmax_axis not in (-1, query.ndim - 1)
            or any(x is not None and x.dtype != dtype for x in (key, value, mask, key_scale))
            or any(x.shape not in ((), (1,)) or not x.item() for x in scales)
        ):
            raise ValueError("`attention` needs equal batch shapes and dtypes, nonzero scalar scales and the last axis")
        for factor, (_, exponent) in zip(scales, exponents, strict=True):
            scale = scale * float(factor.item()) if exponent > 0 else scale / float(factor.item())
        if not is_fusible_scale(scale):
            raise ValueError(f"the combined scale {scale} is too large or too small to be applied once")
        out = merged = None
        if key_scale is not None:
            factor_value = key_scale.reshape(())
            if key_scale.ndim > 1:
                raise ValueError("the scale of the key must be a scalar")
            if query.size < key.size and is_fusible_scale(float(factor_value)) and abs(factor_value) <= 1:
                query = np.multiply(query, factor_value, dtype=get_accumulator_dtype(dtype))  # the terms are the same
                out = np.empty((*query.shape[:-1], value.shape[-1]), dtype)
            else:
                key = key * factor_value
        if merges_heads:
            batch_size, head_count, length, _ = query.shape
            merged = np.empty((batch_size, length, head_count, value.shape[-1]), dtype)
            out = merged.transpose(_MERGE_HEADS_PERMUTATION)
        key = key.mT if is_key_transposed else key
        result = attention(query, key, value, mask, scale=scale, out=out, _cache=cache)
        if replaces_nan and np.isnan(result).any():
            raise ValueError("the graph replaces the weights that are NaN with zeros")
        return (merged if merges_heads else result,)

    key_scale_name = key_exponents[0][0] if key_exponents else ""
    inputs = [
        operands["query"],
        mask_name,
        key_scale_name,
        *keys.names,
        *values.names,
        *[name for name, _ in exponents],
    ]
    return Replacement(run_attention, inputs)
