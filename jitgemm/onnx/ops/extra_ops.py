"""The ops other than products that ONNX Runtime's optimizers write into transformer models."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from jitgemm.api.matmul import gemm
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Outputs
from jitgemm.onnx.ops.row_ops import LayerNormalizer
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN
from jitgemm.spec.dtypes import Activation, get_accumulator_dtype
from jitgemm.spec.shapes import can_broadcast_to

DEFAULT_EPSILON = 1e-12


def apply_activation(x: np.ndarray, activation: Activation, bias: np.ndarray | None = None) -> np.ndarray:
    """Return `activation(x + bias)` in one pass, as the epilogue of a product with K = 1 that yields `bias`."""
    rows = x.reshape(-1, x.shape[-1]) if x.ndim and x.size else x.reshape(x.size, 1)
    if bias is not None and (bias.shape != x.shape[-1:] or bias.dtype != x.dtype):
        raise ValueError(f"bias is {bias.dtype}{bias.shape}, but the input is {x.dtype}{x.shape}")
    bias_row = np.zeros(rows.shape[1], x.dtype) if bias is None or not x.size else bias
    return gemm(np.ones((len(rows), 1), x.dtype), bias_row[None], rows, activation=activation).reshape(x.shape)


def _normalize_sum(
    terms: Sequence[np.ndarray | None], gamma: np.ndarray, beta: np.ndarray | None, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the layer normalization of the sum of `terms`, and that sum. Half types are computed in float32."""
    dtype = gamma.dtype
    addends = [x for x in terms if x is not None]
    if any(x.dtype != dtype for x in addends):
        raise TypeError(f"the inputs must have the type of gamma, {dtype}")
    compute_dtype = get_accumulator_dtype(dtype)
    total = reduce(partial(np.add, dtype=compute_dtype), addends)
    y = LayerNormalizer(gamma.astype(compute_dtype), beta, epsilon)(total)
    with np.errstate(over="ignore"):  # the sum may exceed a half type's range, and most nodes omit that output
        total = total.astype(dtype, copy=False)
    return y.astype(dtype, copy=False), total


def _run_skip_layer_normalization(
    x: np.ndarray,
    skip: np.ndarray,
    gamma: np.ndarray,
    beta: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = DEFAULT_EPSILON,
) -> Outputs:
    y, total = _normalize_sum((x, skip, bias), gamma, beta, epsilon)
    return y, None, None, total


def _look_up_embeddings(name: str, ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    if ids.size and not 0 <= ids.min() <= ids.max() < len(table):
        raise ValueError(f"{name} range from {ids.min()} to {ids.max()}, but the table has {len(table)} rows")
    return table.take(ids, axis=0)


def _run_embed_layer_normalization(
    input_ids: np.ndarray,
    segment_ids: np.ndarray | None,
    word_embedding: np.ndarray,
    position_embedding: np.ndarray,
    segment_embedding: np.ndarray | None,
    gamma: np.ndarray,
    beta: np.ndarray,
    mask: np.ndarray | None = None,
    position_ids: np.ndarray | None = None,
    *,
    epsilon: float = DEFAULT_EPSILON,
    mask_index_type: int = 1,  # only for shape inference
) -> Outputs:
    if input_ids.ndim != 2:
        raise ValueError(f"input_ids has shape {input_ids.shape}, but must have rank 2")
    position_ids = np.arange(input_ids.shape[1]) if position_ids is None else position_ids
    for name, ids in (("segment_ids", segment_ids), ("mask", mask), ("position_ids", position_ids)):
        if ids is not None and not can_broadcast_to(ids.shape, input_ids.shape):
            raise ValueError(f"{name} has shape {ids.shape}, but input_ids has shape {input_ids.shape}")
    terms = [
        _look_up_embeddings("input_ids", input_ids, word_embedding),
        _look_up_embeddings("position_ids", position_ids, position_embedding),
    ]
    if segment_ids is not None and segment_embedding is not None:
        terms.append(_look_up_embeddings("segment_ids", segment_ids, segment_embedding))
    elif segment_ids is not None or segment_embedding is not None:
        raise ValueError("segment_ids and segment_embedding must both be given or both be omitted")
    mask_index = np.zeros(len(input_ids), np.int32) if mask is None else (mask == 1).sum(axis=1, dtype=np.int32)
    y, total = _normalize_sum(terms, gamma, beta, epsilon)
    return y, mask_index, total


class ExtraOp(NamedTuple):
    run: Callable[..., Outputs]  # takes the inputs, and the attributes as keywords
    unsupported_outputs: Mapping[int, str] = {}

    def check_node(self, node: NodeProto) -> None:
        parameters = inspect.signature(self.run).parameters.values()
        attribute_names = [x.name for x in parameters if x.kind == x.KEYWORD_ONLY]
        for attribute in node.attribute:
            if attribute.name not in attribute_names:
                raise ValueError(f"attribute {attribute.name!r} is not one of {attribute_names}")
        min_count = sum(x.default is x.empty for x in parameters)
        max_count = len(parameters) - len(attribute_names)
        if not min_count <= len(node.input) <= max_count:
            raise ValueError(f"input size {len(node.input)} is outside the range {min_count} to {max_count}")
        for index, parameter_name in self.unsupported_outputs.items():
            if any(node.output[index : index + 1]):
                raise UnsupportedError(f"output {index} ({parameter_name}) is for training, and is not supported")


EXTRA_OPS = {
    (MICROSOFT_DOMAIN, "Gelu"): ExtraOp(lambda x: (apply_activation(x, "gelu"),)),
    (MICROSOFT_DOMAIN, "BiasGelu"): ExtraOp(lambda x, bias: (apply_activation(x, "gelu", bias),)),
    (MICROSOFT_DOMAIN, "SkipLayerNormalization"): ExtraOp(_run_skip_layer_normalization, {1: "mean", 2: "inv_std_var"}),
    (MICROSOFT_DOMAIN, "EmbedLayerNormalization"): ExtraOp(_run_embed_layer_normalization),
}

# Ops that models use below the first opset at which onnx.reference has them, with the same semantics.
FIRST_REFERENCE_OPSETS = {("", "DequantizeLinear"): 19, ("", "LayerNormalization"): 17}
