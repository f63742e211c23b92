"""ONNX's Attention, and the `com.microsoft` Attention that includes the input projection."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import ClassVar

import ml_dtypes
import numpy as np
from onnx import TensorProto

from jitgemm.api.arguments import store_result
from jitgemm.api.attention import attention
from jitgemm.api.matmul import gemm
from jitgemm.dispatch.dispatch_cache import DispatchCache, PlannedDispatchCache
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation, check_out
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape

_SOFTMAX_PRECISIONS = TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE


def _get_head_shape(shape: Shape, head_count: int | None) -> Shape:
    """Return (batch, heads, length, head_size) for such a shape, or for (batch, length, heads * head_size)."""
    if len(shape) == 4:
        return shape
    if len(shape) != 3 or not head_count or shape[2] % head_count:
        raise ValueError(f"shape {shape} has neither rank 4, nor rank 3 and a last size that {head_count} heads divide")
    return shape[0], head_count, shape[1], shape[2] // head_count


def _split_heads(x: np.ndarray, head_count: int | None) -> np.ndarray:
    """Return a view of shape (batch, heads, length, head_size). Splitting one axis never needs a copy."""
    if x.ndim == 4:
        return x
    batch_size, heads, length, head_size = _get_head_shape(x.shape, head_count)
    return x.reshape(batch_size, length, heads, head_size).transpose(0, 2, 1, 3)


def _restrict_mask(mask: np.ndarray | None, is_visible: np.ndarray) -> np.ndarray:
    if mask is None:
        return is_visible
    return mask & is_visible if mask.dtype == bool else np.where(is_visible, mask, mask.dtype.type(-np.inf))


def _count_attention_flops(query_shape: Shape, key_count: int, value_size: int) -> int:
    """Count both products in full, whatever is masked."""
    return 2 * prod(query_shape[:3]) * key_count * (query_shape[3] + value_size)


def _run_kernel(
    cache: DispatchCache, operands: Operands, scale: float | None, is_causal: bool, out: np.ndarray
) -> None:
    """`operands` are the query, the key, the value and the mask."""
    attention(*operands, scale=scale, is_causal=is_causal, out=out, _cache=cache)
    if not out.size and isinstance(cache, PlannedDispatchCache):  # an empty result loads no kernel, but a plan must
        examples: Operands = [None if x is None else np.ones((1, 1, 1, 1), x.dtype) for x in operands]
        attention(*examples, is_causal=is_causal, _cache=cache)


def _select_outputs(node: Node, outputs: Sequence[np.ndarray | None], first: np.ndarray) -> Result:
    if len(node.outputs) == 1:
        return first
    return first, *[x if name else None for name, x in zip(node.outputs[1:], outputs, strict=False)]


class Attention(Translation):
    """The forms that need the whole score matrix are composed from `gemm` and NumPy."""

    b_index = None

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        attributes = node.attributes
        self._head_counts = attributes.get("q_num_heads"), *[attributes.get("kv_num_heads")] * 2
        self._window = attributes.get("left_window_size", -1), attributes.get("right_window_size", -1)
        self._has_past = node.has_input(4)
        self.shape_indices = (0, 1, 2, 4) if self._has_past else (0, 1, 2)
        if min(self._window) < -1:
            raise ValueError(f"left_window_size and right_window_size must be at least -1, but are {self._window}")
        if any(count is not None and count < 1 for count in self._head_counts):
            raise ValueError(f"q_num_heads and kv_num_heads must be positive, but are {self._head_counts[:2]}")
        if attributes["qk_matmul_output_mode"] not in range(4):
            raise ValueError(f"qk_matmul_output_mode must be 0 to 3, but is {attributes['qk_matmul_output_mode']}")
        if attributes.get("softmax_precision", TensorProto.FLOAT) not in _SOFTMAX_PRECISIONS:
            raise ValueError(f"softmax_precision must be a float type, but is {attributes['softmax_precision']}")
        if self._has_past != node.has_input(5):
            raise ValueError("past_key and past_value must both be given or both be omitted")
        if self._has_past and node.has_input(6):
            raise ValueError("nonpad_kv_seqlen cannot be combined with past_key and past_value")

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        attributes = self.node.attributes
        node.check_rank(0, operands[0].shape, 3, 4)
        rank = operands[0].ndim
        dtype = np.dtype(operands[0].dtype.type)
        for index in (1, 2):
            node.check_rank(index, operands[index].shape, rank)
        if rank == 3 and None in self._head_counts:
            raise ValueError("inputs of rank 3 need q_num_heads and kv_num_heads")
        if rank == 4 and node.version >= 25 and any(self._head_counts):
            raise ValueError("q_num_heads and kv_num_heads must be omitted for inputs of rank 4")
        if (operands[4] is None) != (operands[5] is None):
            raise ValueError("past_key and past_value must both be given or both be None")
        if operands[3] is not None:
            node.check_rank(3, operands[3].shape, 1, 2, 3, 4)
        if operands[4] is not None:
            node.check_rank(4, operands[4].shape, 4)
        acc_dtype = get_accumulator_dtype(dtype)
        if attributes.get("softmax_precision") == TensorProto.DOUBLE or operands[2].dtype.type is np.float64:
            acc_dtype = np.dtype(np.float64)
        has_kernel_dtypes = acc_dtype == get_accumulator_dtype(dtype) and operands[2].dtype.type is dtype.type
        needs_scores = attributes["softcap"] > 0 or node.has_output(3) or not has_kernel_dtypes
        # The kernel's causal mask starts at key 0, so any other alignment needs an explicit mask.
        has_offset = any(x is not None for x in operands[4:])
        is_kernel_causal = bool(attributes["is_causal"]) and not has_offset and not needs_scores

        def run_attention(x: Operands, out: np.ndarray | None) -> Result:
            query, key, value = map(_split_heads, x[:3], self._head_counts)
            past_length = 0
            if x[4] is not None:
                past_length = x[4].shape[2]
                for index, current in ((4, key), (5, value)):
                    node.check_shape(index, x[index], (*current.shape[:2], past_length, current.shape[3]))
                key, value = np.concatenate([x[4], key], axis=2), np.concatenate([x[5], value], axis=2)
            shape = self._check_shapes(query.shape, key.shape, value.shape, rank)
            check_out(out, shape, dtype)
            presents = [
                (array if x[4] is not None else array.copy()) if node.has_output(index) else None
                for index, array in ((1, key), (2, value))
            ]
            valid_lengths = x[6] if len(x) > 6 else None
            mask = self._build_mask(x[3], query, key.shape[2], past_length, valid_lengths, is_kernel_causal)
            if needs_scores:
                y, scores = self._compose_attention(cache, query, key, value, mask, acc_dtype)
                y = np.ascontiguousarray(y if rank == 4 else y.transpose(0, 2, 1, 3), dtype).reshape(shape)
                return _select_outputs(node, [*presents, scores], store_result(y, out))
            result = np.empty(shape, dtype) if out is None else out
            heads = _split_heads(result, query.shape[1])
            _run_kernel(cache, (query, key, value, mask), attributes.get("scale"), is_kernel_causal, heads)
            return _select_outputs(node, [*presents, None], result)

        return run_attention

    def _check_shapes(self, query: Shape, key: Shape, value: Shape, rank: int) -> Shape:
        """Return the shape of the output. Unlike `attention`, ONNX does not broadcast the batch."""
        batch_size, head_count, length, head_size = query
        key_head_count = key[1]
        is_valid = key[:3] == value[:3] and (key[0], key[3]) == (batch_size, head_size)
        if not is_valid or not key_head_count or head_count % key_head_count:
            raise ValueError(f"as (batch, heads, length, head_size), Q {query}, K {key} and V {value} do not match")
        if rank == 4 and any(
            count not in (None, x[1]) for count, x in zip(self._head_counts, (query, key, value), strict=True)
        ):
            raise ValueError(f"q_num_heads and kv_num_heads are {self._head_counts[:2]}, but Q is {query} and K {key}")
        return (*query[:3], value[3]) if rank == 4 else (batch_size, length, head_count * value[3])

    def _build_mask(
        self,
        mask: np.ndarray | None,
        query: np.ndarray,
        key_count: int,
        past_length: int,
        valid_lengths: np.ndarray | None,
        is_kernel_causal: bool,
    ) -> np.ndarray | None:
        """Combine `attn_mask` with the causal, window and padding masks, as booleans or in the query's dtype."""
        batch_size, _, length, _ = query.shape
        if mask is not None:
            mask = mask if mask.dtype == bool else mask.astype(query.dtype.type, copy=False)
            if self.node.version >= 24 and mask.shape[-1] < key_count:  # the missing keys are masked
                padding = [(0, 0)] * (mask.ndim - 1) + [(0, key_count - mask.shape[-1])]
                mask = np.pad(mask, padding, constant_values=False if mask.dtype == bool else -np.inf)
        left, right = self._window
        if self.node.attributes["is_causal"] and not is_kernel_causal:
            right = 0
        if left < 0 and right < 0 and valid_lengths is None:
            return mask
        key_positions = np.arange(key_count)
        query_positions = past_length + np.arange(length)[:, None]
        if valid_lengths is not None:
            self.node.check_shape(6, valid_lengths, (batch_size,))
            valid_lengths = valid_lengths[:, None, None, None]
            query_positions = query_positions + (valid_lengths - length)
            mask = _restrict_mask(mask, key_positions < valid_lengths)
        if left >= 0:
            mask = _restrict_mask(mask, query_positions - key_positions <= left)
        if right >= 0:
            mask = _restrict_mask(mask, key_positions - query_positions <= right)
        return mask

    def _compose_attention(
        self,
        cache: DispatchCache,
        query: np.ndarray,
        key: np.ndarray,
        value: np.ndarray,
        mask: np.ndarray | None,
        acc_dtype: np.dtype,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the output in `acc_dtype`, and `qk_matmul_output` if the node has it."""
        attributes = self.node.attributes
        batch_size, head_count, length, head_size = query.shape
        group_shape = batch_size, key.shape[1], head_count // key.shape[1], length

        def multiply_heads(a: np.ndarray, b: np.ndarray, alpha: float) -> np.ndarray:
            a = a.reshape(*group_shape, a.shape[3])
            product = gemm(a, b[:, :, None], None, alpha=alpha, dtype=acc_dtype, _cache=cache)
            return product.reshape(batch_size, head_count, length, b.shape[3])

        scores = multiply_heads(query, key.mT, attributes.get("scale", max(head_size, 1) ** -0.5))
        softcap = attributes["softcap"]
        capped = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
        masked = capped
        if mask is not None:
            bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
            bias = np.broadcast_to(bias.astype(acc_dtype), scores.shape)
            masked = np.add(capped, bias, out=np.full_like(capped, -np.inf), where=bias != -np.inf)
        row_max = masked.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(masked - np.where(row_max == -np.inf, 0, row_max))
        weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # the sum is 0 if no key is visible, else >= 1
        exposed = (scores, capped, masked, weights)[attributes["qk_matmul_output_mode"]]
        y = multiply_heads(weights, value, 1.0)
        return y, exposed.astype(query.dtype.type) if self.node.has_output(3) else None

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        if self._has_past:
            self.node.check_rank(4, shapes[3], 4)
        query, key, value = map(_get_head_shape, shapes[:3], self._head_counts)
        key_count = key[2] + (shapes[3][2] if self._has_past else 0)
        presents = [(*x[:2], key_count, x[3]) for x in (key, value)]
        shape = self._check_shapes(query, key, value, len(shapes[0]))
        return [shape, *presents, (*query[:3], key_count)], _count_attention_flops(query, key_count, value[3])


class MicrosoftAttention(Translation):
    bias_index = 2
    _RANKS: ClassVar = {0: 3, 1: 2, 2: 1, 4: 5, 5: 4}  # by input index

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        for name in ("do_rotary", "past_present_share_buffer"):
            if node.attributes.get(name):
                raise UnsupportedError(f"{name} is not supported")
        if node.has_input(6):
            raise UnsupportedError("past_sequence_length is for past_present_share_buffer, which is not supported")
        self._head_count: int = node.attributes["num_heads"]
        if self._head_count < 1:
            raise ValueError(f"num_heads must be positive, but is {self._head_count}")
        self.shape_indices = (0, 1, 4) if node.has_input(4) else (0, 1)

    def _get_hidden_sizes(self, col_count: int) -> list[int]:
        sizes: list[int] = self.node.attributes.get("qkv_hidden_sizes") or [col_count // 3] * 3
        is_valid = len(sizes) == 3 and sizes[0] == sizes[1] and sum(sizes) == col_count
        if not is_valid or any(size < 1 or size % self._head_count for size in sizes):
            raise ValueError(
                f"the hidden sizes {sizes} must be 3 positive multiples of num_heads={self._head_count}, "
                f"equal for Q and K, whose sum is the weights' column count {col_count}"
            )
        return sizes

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        head_count = self._head_count
        for index, rank in self._RANKS.items():
            if operands[index] is not None:
                node.check_rank(index, operands[index].shape, rank)
        if operands[3] is not None and operands[3].ndim not in (1, 2, 3):
            raise UnsupportedError(f"a mask_index of rank {operands[3].ndim} is not supported")
        dtype = np.dtype(operands[0].dtype.type)
        scale = node.attributes.get("scale") or None
        is_causal = bool(node.attributes["unidirectional"])

        def run_attention(x: Operands, out: np.ndarray | None) -> Result:
            tokens, weights, bias, mask_index, past, mask, _ = x
            batch_size, length, _ = tokens.shape
            col_count = weights.shape[1]
            sizes = self._get_hidden_sizes(col_count)
            node.check_shape(2, bias, (col_count,))
            check_out(out, (batch_size, length, sizes[2]), dtype)
            projected = gemm(tokens, weights, bias, _cache=cache)
            query, key, value = [
                _split_heads(projected[..., end - size : end], head_count)
                for size, end in zip(sizes, accumulate(sizes), strict=True)
            ]
            present = None
            if past is not None or node.has_output(1):
                if sizes[1] != sizes[2]:
                    raise ValueError(f"past and present need equal hidden sizes, but they are {sizes}")
                present = np.stack([key, value])
                if past is not None:
                    node.check_shape(4, past, (*present.shape[:3], past.shape[3], present.shape[4]))
                    key, value = present = np.concatenate([past, present], axis=3)
            key_count = key.shape[2]
            if mask_index is not None:
                key_mask = self._convert_mask_index(mask_index, batch_size, length, key_count, dtype)
                mask = key_mask if mask is None else mask + key_mask
            if is_causal and past is not None:
                mask = _restrict_mask(mask, np.tri(length, key_count, key_count - length, bool))
            result = np.empty((batch_size, length, sizes[2]), dtype) if out is None else out
            heads = _split_heads(result, head_count)
            is_kernel_causal = is_causal and past is None
            _run_kernel(cache, (query, key, value, mask), scale, is_kernel_causal, heads)
            return _select_outputs(node, [present], result)

        return run_attention

    def _convert_mask_index(
        self, mask_index: np.ndarray, batch_size: int, length: int, key_count: int, dtype: np.dtype
    ) -> np.ndarray:
        """Return the additive mask, of shape (batch, 1, 1 or length, key_count)."""
        shape = mask_index.shape
        if shape in ((batch_size,), (2 * batch_size,)):  # the end positions, and then any start positions
            positions = np.arange(key_count)
            is_visible = positions < mask_index[:batch_size, None, None]
            if shape != (batch_size,):
                is_visible &= positions >= mask_index[batch_size:, None, None]
        elif shape == (batch_size, key_count):
            is_visible = mask_index[:, None] > 0
        elif shape == (batch_size, length, key_count):
            is_visible = mask_index > 0
        else:
            raise UnsupportedError(
                f"mask_index has shape {shape}, but the supported shapes are {(batch_size,)}, {(2 * batch_size,)}, "
                f"{(batch_size, key_count)} and {(batch_size, length, key_count)}"
            )
        filter_value = max(self.node.attributes.get("mask_filter_value", -10000.0), float(ml_dtypes.finfo(dtype).min))
        return np.where(is_visible[:, None], dtype.type(0), dtype.type(filter_value))

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        for index, shape in zip(self.shape_indices, shapes, strict=True):
            self.node.check_rank(index, shape, self._RANKS[index])
        _, projection_flops = super().infer_cost(*shapes[:2])
        batch_size, length, _ = shapes[0]
        query_size, _, value_size = self._get_hidden_sizes(shapes[1][1])
        query = _get_head_shape((batch_size, length, query_size), self._head_count)
        key_count = length + (shapes[2][3] if len(shapes) > 2 else 0)
        flops = projection_flops + _count_attention_flops(query, key_count, value_size // self._head_count)
        return [(batch_size, length, value_size), (2, *query[:2], key_count, query[3])], flops
