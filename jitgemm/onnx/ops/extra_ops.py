"""The ops other than products that ONNX Runtime's tools write into transformer models."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper

from jitgemm.api.matmul import gemm
from jitgemm.jit.sizes import ceil_div
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Outputs
from jitgemm.onnx.ops.block_quantized import unpack_bits
from jitgemm.onnx.ops.row_ops import LayerNormalizer, rotate_heads
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN
from jitgemm.spec.dtypes import Activation, get_accumulator_dtype, is_real_float
from jitgemm.spec.shapes import Shape, can_broadcast_to

DEFAULT_EPSILON = 1e-12


@lru_cache(8)
def _get_unit_factors(shape: Shape, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return a column of ones and a row of zeros, whose product has `shape`."""
    return np.ones((shape[0], 1), dtype), np.zeros((1, shape[1]), dtype)


def apply_activation(x: np.ndarray, activation: Activation, bias: np.ndarray | None = None) -> np.ndarray:
    """Return `activation(x + bias)` in one pass, as the epilogue of a product with K = 1 that yields `bias`."""
    rows = x.reshape(-1, x.shape[-1]) if x.ndim and x.size else x.reshape(x.size, 1)
    if bias is not None and (bias.shape != x.shape[-1:] or bias.dtype != x.dtype):
        raise ValueError(f"bias is {bias.dtype}{bias.shape}, but the input is {x.dtype}{x.shape}")
    ones, zeros = _get_unit_factors(rows.shape, x.dtype)
    return gemm(ones, zeros if bias is None or not x.size else bias[None], rows, activation=activation).reshape(x.shape)


def _normalize_sum(
    terms: Sequence[np.ndarray | None],
    gamma: np.ndarray,
    beta: np.ndarray | None,
    epsilon: float,
    is_centered: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the layer normalization of the sum of `terms`, and that sum. Half types are computed in float32."""
    dtype = gamma.dtype
    addends = [x for x in terms if x is not None]
    if any(x.dtype != dtype for x in addends):
        raise TypeError(f"the inputs must have the type of gamma, {dtype}")
    compute_dtype = get_accumulator_dtype(dtype)
    total = reduce(partial(np.add, dtype=compute_dtype), addends)
    y = LayerNormalizer(gamma.astype(compute_dtype), beta, epsilon, None, is_centered)(total)[0]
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


def _run_skip_rms_normalization(
    x: np.ndarray,
    skip: np.ndarray,
    gamma: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    epsilon: float = DEFAULT_EPSILON,
) -> Outputs:
    y, total = _normalize_sum((x, skip, bias), gamma, None, epsilon, is_centered=False)
    return y, None, None, total


def _run_rms_normalization(
    x: np.ndarray, scale: np.ndarray, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = TensorProto.FLOAT
) -> Outputs:
    """The result has the type of `scale`."""
    if not is_real_float(x.dtype) or not is_real_float(scale.dtype):
        raise TypeError(f"X and scale have types {x.dtype} and {scale.dtype}, but must hold floats")
    if not -x.ndim <= axis < x.ndim or not can_broadcast_to(scale.shape, x.shape[axis:]):
        raise ValueError(f"scale has shape {scale.shape}, which does not fit X of shape {x.shape} with axis={axis}")
    dtype = np.promote_types(get_accumulator_dtype(x.dtype), get_accumulator_dtype(scale.dtype))
    gamma = np.broadcast_to(scale, x.shape[axis:]).astype(dtype).ravel()
    y, _ = _normalize_sum([x.astype(dtype).reshape(*x.shape[:axis], gamma.size)], gamma, None, epsilon, False)
    return (y.reshape(x.shape).astype(scale.dtype, copy=False),)


def _run_rotary_embedding(
    x: np.ndarray,
    position_ids: np.ndarray,
    cos_cache: np.ndarray,
    sin_cache: np.ndarray,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Outputs:
    if (
        not is_real_float(x.dtype)
        or not x.dtype == cos_cache.dtype == sin_cache.dtype
        or position_ids.dtype != np.int64
    ):
        raise TypeError("input, cos_cache and sin_cache must have one float type, and position_ids must be int64")
    if x.ndim not in (3, 4) or cos_cache.ndim != 2 or not cos_cache.size:
        raise ValueError(
            f"input has shape {x.shape} and cos_cache {cos_cache.shape}, but their ranks must be 3 or 4, and 2"
        )
    if x.ndim == 4:
        heads = x.swapaxes(1, 2)
    else:
        head_count = num_heads or max(1, x.shape[2] // (2 * cos_cache.shape[1]))
        heads = x.reshape(*x.shape[:2], head_count, x.shape[2] // head_count)
    pair_count = (rotary_embedding_dim or heads.shape[3]) // 2
    if cos_cache.shape[1] not in (pair_count, heads.shape[3] // 2) or not 0 < pair_count <= cos_cache.shape[1]:
        raise ValueError(f"cos_cache has shape {cos_cache.shape}, but {pair_count} pairs of elements are rotated")
    if position_ids.shape not in ((), (1,), heads.shape[:2]):
        raise ValueError(f"position_ids has shape {position_ids.shape}, but must have (1,) or {heads.shape[:2]}")
    positions = position_ids if position_ids.ndim == 2 else [position_ids.item()]
    y = rotate_heads(heads, cos_cache[:, :pair_count], sin_cache[..., :pair_count], positions, bool(interleaved))
    return (np.ascontiguousarray(y.swapaxes(1, 2)) if x.ndim == 4 else y.reshape(x.shape),)


def _run_gather_block_quantized(
    data: np.ndarray,
    indices: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Outputs:
    """Only the gathered rows are dequantized. An index that is out of range gives zeros."""
    is_packed = data.dtype == np.uint8
    if not is_packed and data.dtype.name not in ("int4", "uint4"):
        raise UnsupportedError(f"data of type {data.dtype} is not supported")
    if data.ndim < 2 or gather_axis not in (0, -data.ndim) or quantize_axis not in (-1, data.ndim - 1):
        raise UnsupportedError(
            f"gather_axis={gather_axis} and quantize_axis={quantize_axis} must be the first and last axes"
        )
    if bits not in ((2, 4, 8) if is_packed else (4,)) or block_size < 16 or block_size.bit_count() != 1:
        raise ValueError(f"bits={bits} and block_size={block_size} are not valid for data of type {data.dtype}")
    if (
        indices.dtype.kind != "i"
        or not is_real_float(scales.dtype)
        or getattr(zero_points, "dtype", data.dtype) != data.dtype
    ):
        raise TypeError("indices must be integers, scales floats, and zero_points of the type of data")
    codes_per_element = 8 // bits if is_packed else 1
    col_count = data.shape[-1] * codes_per_element
    block_count = ceil_div(col_count, block_size)
    for name, x, size in (
        ("scales", scales, block_count),
        ("zero_points", zero_points, ceil_div(block_count, codes_per_element)),
    ):
        if x is not None and x.shape != (*data.shape[:-1], size):
            raise ValueError(f"{name} has shape {x.shape}, but must have {(*data.shape[:-1], size)}")
    is_valid = (indices >= -len(data)) & (indices < len(data))
    rows = indices[is_valid]

    def gather_codes(x: np.ndarray) -> np.ndarray:
        return (unpack_bits(x[rows], bits) if is_packed else x[rows]).astype(np.float32)

    blocks = np.arange(col_count) // block_size
    values = gather_codes(data)
    values -= is_packed * 2 ** (bits - 1) if zero_points is None else gather_codes(zero_points)[..., blocks]
    y = np.zeros((*indices.shape, *values.shape[1:]), scales.dtype)
    y[is_valid] = values * scales[rows][..., blocks].astype(np.float32)
    return (y,)


def _look_up_embeddings(name: str, ids: np.ndarray, table: np.ndarray) -> np.ndarray:
    if ids.size and not 0 <= ids.min() <= ids.max() < len(table):
        raise ValueError(f"{name} range from {ids.min()} to {ids.max()}, but the table has {len(table)} rows")
    return table[ids]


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
    fixed_attributes: Mapping[str, float] = {}  # the only supported value of each

    def check_node(self, node: NodeProto) -> None:
        parameters = inspect.signature(self.run).parameters.values()
        attribute_names = [x.name for x in parameters if x.kind == x.KEYWORD_ONLY]
        for attribute in node.attribute:
            if attribute.name not in attribute_names:
                raise ValueError(f"attribute {attribute.name!r} is not one of {attribute_names}")
            expected = self.fixed_attributes.get(attribute.name)
            if expected is not None and (attribute.ref_attr_name or helper.get_attribute_value(attribute) != expected):
                raise UnsupportedError(f"attribute {attribute.name!r} is supported only with the value {expected}")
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
    (MICROSOFT_DOMAIN, "FastGelu"): ExtraOp(lambda x, bias=None: (apply_activation(x, "gelu_tanh", bias),)),
    ("", "SimplifiedLayerNormalization"): ExtraOp(
        _run_rms_normalization, {1: "inv_std_var"}, {"stash_type": TensorProto.FLOAT}
    ),
    (MICROSOFT_DOMAIN, "SkipSimplifiedLayerNormalization"): ExtraOp(
        _run_skip_rms_normalization, {1: "mean", 2: "inv_std_var"}
    ),
    (MICROSOFT_DOMAIN, "RotaryEmbedding"): ExtraOp(_run_rotary_embedding, {}, {"scale": 1, "is_packed_batching": 0}),
    (MICROSOFT_DOMAIN, "GatherBlockQuantized"): ExtraOp(_run_gather_block_quantized),
    (MICROSOFT_DOMAIN, "EmbedLayerNormalization"): ExtraOp(_run_embed_layer_normalization),
}

# Ops that models use below the first opset at which onnx.reference has them, with the same semantics.
FIRST_REFERENCE_OPSETS = {("", "DequantizeLinear"): 19, ("", "LayerNormalization"): 17}
