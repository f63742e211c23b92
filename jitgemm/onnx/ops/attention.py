"""ONNX's Attention, and the `com.microsoft` ops GroupQueryAttention and Attention."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, product
from math import prod
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
from onnx import TensorProto

from jitgemm.api.arguments import store_result
from jitgemm.api.attention import attention
from jitgemm.api.matmul import gemm
from jitgemm.dispatch.dispatch_cache import DispatchCache, PlannedDispatchCache
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Node, Outputs
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation, check_out
from jitgemm.onnx.ops.row_ops import rotate_heads
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape, can_broadcast_to

_MIN_RECYCLED_BYTES = 1 << 18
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


def _load_planned_kernels(cache: DispatchCache, dtype: np.dtype, cache_dtype: np.dtype) -> None:
    """Lengths decide whether a call needs a mask, so a plan loads every variant for these dtypes."""
    if isinstance(cache, PlannedDispatchCache):
        query = np.ones((1, 1, 1, 1), dtype)
        key = query.astype(cache_dtype)
        for mask, is_causal in product((None, query, query > 0), (False, True)):
            attention(query, key, key, mask, is_causal=is_causal, out=np.empty_like(query), _cache=cache)


def _build_window_mask(
    mask: np.ndarray | None, length: int, key_count: int, offset: int, left: int, right: int
) -> np.ndarray | None:
    """Restrict `mask` so that query i sees keys `offset + i - left` to `offset + i + right`. -1 is no limit."""
    if 0 <= left < offset + length - 1:
        mask = _restrict_mask(mask, ~np.tri(length, key_count, offset - left - 1, bool))
    if right >= 0 and offset + right < key_count - 1:
        mask = _restrict_mask(mask, np.tri(length, key_count, offset + right, bool))
    return mask


def _attend_to_window(
    kernel: Callable[..., object],
    operands: Operands,
    key_ranges: Sequence[tuple[int, int]],
    window: tuple[int, int],
    out: np.ndarray,
) -> None:
    """Call `kernel`, which has the signature of `attention`, with only the keys that some query sees.

    `operands` are the query, the key, the value and the mask. `key_ranges` has the position of the first query and
    the number of valid keys, for each batch element or once for all.
    """
    query, key, value, mask = operands
    if len(set(key_ranges)) > 1:
        result = np.empty_like(out)  # `out` may overlap the operands of a later batch element
        if mask is not None:
            mask = np.broadcast_to(mask, (*query.shape[:3], key.shape[2]))
        for index, key_range in enumerate(key_ranges):
            element = [None if x is None else x[index : index + 1] for x in (query, key, value, mask)]
            _attend_to_window(kernel, element, [key_range], window, result[index : index + 1])
        out[...] = result
        return
    offset, stop = key_ranges[0] if key_ranges else (0, 0)
    left, right = window
    length = query.shape[2]
    stop = max(0, min(stop, key.shape[2], offset + length + right if right >= 0 else stop))
    start = min(stop, max(0, offset - left)) if left >= 0 else 0
    if mask is not None and mask.shape[-1] != 1:
        mask = np.broadcast_to(mask, (*mask.shape[:-1], key.shape[2]))[..., start:stop]
    offset -= start
    is_causal = offset == right == 0
    mask = _build_window_mask(mask, length, stop - start, offset, left, -1 if is_causal else right)
    kernel(query, key[:, :, start:stop], value[:, :, start:stop], mask, is_causal=is_causal, out=out)


def _split_out(out: Result | None) -> Outputs:
    """Return an array or None for each of 4 outputs."""
    return (*out, None, None, None)[:4] if isinstance(out, tuple) else (out, None, None, None)


def _prepare_presents(targets: Outputs, shapes: Sequence[Shape], dtypes: Sequence[np.dtype]) -> list[np.ndarray]:
    """Check the arrays that `out` gives for the presents, and allocate the others."""
    presents = []
    for target, shape, dtype in zip(targets, shapes, dtypes, strict=True):
        if target is not None:
            check_out(target, shape, dtype)
            if target.dtype.type is not dtype.type:
                raise TypeError(f"out has type {target.dtype} for a present, which must have type {dtype}")
        presents.append(np.empty(shape, dtype) if target is None else target)
    return presents


def _allocate_recycled(free_buffers: deque[np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a new array, whose memory is appended to `free_buffers` when the array and its views are released.

    A present is larger for each token, so `malloc` gives it new pages, whose faults take longer than the copy.
    """
    size = prod(shape)
    byte_count = size * dtype.itemsize
    if byte_count < _MIN_RECYCLED_BYTES:
        return np.empty(shape, dtype)
    try:
        buffer = free_buffers.pop()
    except IndexError:
        buffer = None
    if buffer is None or not byte_count <= buffer.size <= 2 * byte_count:
        buffer = np.empty(byte_count + byte_count // 16, np.uint8)
    array = np.frombuffer(buffer.data, dtype, size)  # through a memoryview, so that views refer to `array`
    weakref.finalize(array, free_buffers.append, buffer).atexit = False
    return array.reshape(shape)


def _copy_if_overlapping(x: Any, targets: Outputs, own_present: np.ndarray | None = None) -> Any:
    """Return the input `x`, or a copy if writing to `targets` may change it. A past may start its own present."""
    if x is None or not any(target is not None and np.may_share_memory(x, target) for target in targets):
        return x
    if own_present is not None and x.strides == own_present.strides and x.ctypes.data == own_present.ctypes.data:
        return x
    return x.copy()


def _protect_inputs(operands: Operands, key_index: int, targets: Outputs) -> Operands:
    """`operands[key_index]` is the past key and the next one the past value. `targets` receive their presents."""
    if targets[0] is None and targets[1] is None:
        return operands
    own_presents = {key_index: targets[0], key_index + 1: targets[1]}
    return [_copy_if_overlapping(x, targets, own_presents.get(index)) for index, x in enumerate(operands)]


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
        window = self._window[0], 0 if attributes["is_causal"] else self._window[1]
        kernel = partial(attention, scale=attributes.get("scale"), _cache=cache)
        if not needs_scores:
            _load_planned_kernels(cache, dtype, dtype)

        def compose_kernel(*x: Any, is_causal: bool, out: np.ndarray) -> np.ndarray | None:
            mask = _build_window_mask(x[3], x[0].shape[2], x[1].shape[2], 0, -1, 0 if is_causal else -1)
            y, scores = self._compose_attention(cache, x[0], x[1], x[2], mask, acc_dtype)
            out[...] = y.astype(dtype, copy=False)
            return scores

        def run_attention(x: Operands, out: Result | None) -> Result:
            targets = _split_out(out)
            x = _protect_inputs(x, 4, targets[1:3])
            query, key, value = map(_split_heads, x[:3], self._head_counts)
            shape = self._check_shapes(query.shape, key.shape, value.shape, rank)
            batch_size, head_count, length, _ = query.shape
            past_length = 0
            if x[4] is not None:
                past_length = x[4].shape[2]
                for index, current in ((4, key), (5, value)):
                    node.check_shape(index, x[index], (*current.shape[:2], past_length, current.shape[3]))
            key_count = past_length + key.shape[2]
            key_ranges = [(past_length, key_count)]
            if len(x) > 6 and x[6] is not None:
                node.check_shape(6, x[6], (batch_size,))
                key_ranges = [(count - length, count) for count in x[6].tolist()]
            score_shape = batch_size, head_count, length, key_count
            mask = self._convert_mask(x[3], score_shape, dtype)
            check_out(targets[0], shape, dtype)
            check_out(targets[3], score_shape, dtype)
            if past_length or node.has_output(1) or node.has_output(2):
                shapes = [(*current.shape[:2], key_count, current.shape[3]) for current in (key, value)]
                presents = _prepare_presents(targets[1:3], shapes, [dtype, np.dtype(value.dtype.type)])
                for present, past, current in zip(presents, x[4:6], (key, value), strict=True):
                    if past_length:
                        present[:, :, :past_length] = past  # NumPy skips an assignment of a view to itself
                    present[:, :, past_length:] = current
                key, value = presents
            result = np.empty(shape, dtype) if targets[0] is None else targets[0]
            heads = _split_heads(result, head_count)
            scores = None
            if node.has_output(3):  # it has the scores of the hidden keys too
                is_visible = np.zeros((len(key_ranges), 1, length, key_count), bool)
                for element, (offset, count) in zip(is_visible, key_ranges, strict=True):
                    element[...] = _build_window_mask(np.arange(key_count) < count, length, key_count, offset, *window)
                scores = compose_kernel(query, key, value, _restrict_mask(mask, is_visible), is_causal=False, out=heads)
                scores = store_result(scores, targets[3])
            else:
                attend = compose_kernel if needs_scores else kernel
                _attend_to_window(attend, (query, key, value, mask), key_ranges, window, heads)
            return _select_outputs(node, [key, value, scores], result)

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

    def _convert_mask(self, mask: np.ndarray | None, score_shape: Shape, dtype: np.dtype) -> np.ndarray | None:
        """Return `attn_mask` as booleans or in the query's dtype."""
        if mask is None:
            return None
        mask = mask if mask.dtype == bool else mask.astype(dtype, copy=False)
        if self.node.version >= 24 and mask.shape[-1] < score_shape[3]:  # the missing keys are masked
            padding = [(0, 0)] * (mask.ndim - 1) + [(0, score_shape[3] - mask.shape[-1])]
            mask = np.pad(mask, padding, constant_values=False if mask.dtype == bool else -np.inf)
        if not can_broadcast_to(mask.shape, score_shape):
            raise ValueError(f"mask of shape {mask.shape} does not broadcast to the scores' shape {score_shape}")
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
            result = gemm(a, b[:, :, None], None, alpha=alpha, dtype=acc_dtype, _cache=cache)
            return result.reshape(batch_size, head_count, length, b.shape[3])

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
        kernel = partial(attention, scale=scale, _cache=cache)
        _load_planned_kernels(cache, dtype, dtype)

        def run_attention(x: Operands, targets: Result | None) -> Result:
            out, present, *_ = _split_out(targets)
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
            past_length = 0 if past is None else past.shape[3]
            key_count = past_length + length
            if mask_index is not None:
                key_mask = self._convert_mask_index(mask_index, batch_size, length, key_count, dtype)
                mask = key_mask if mask is None else mask + key_mask
            if mask is not None and not can_broadcast_to(mask.shape, score_shape := (*query.shape[:3], key_count)):
                raise ValueError(f"mask of shape {mask.shape} does not broadcast to the scores' shape {score_shape}")
            if past is not None or node.has_output(1):
                if sizes[1] != sizes[2]:
                    raise ValueError(f"past and present need equal hidden sizes, but they are {sizes}")
                node.check_shape(4, past, (2, *key.shape[:2], past_length, key.shape[3]))
                mask = _copy_if_overlapping(mask, (present,))
                (present,) = _prepare_presents((present,), [(2, *key.shape[:2], key_count, key.shape[3])], [dtype])
                if past is not None:
                    present[:, :, :, :past_length] = past
                present[0, :, :, past_length:] = key
                present[1, :, :, past_length:] = value
                key, value = present
            result = np.empty((batch_size, length, sizes[2]), dtype) if out is None else out
            heads = _split_heads(result, head_count)
            window = -1, 0 if is_causal else -1
            _attend_to_window(kernel, (query, key, value, mask), [(past_length, key_count)], window, heads)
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


class GroupQueryAttention(Translation):
    b_index = None
    # The values for which these attributes have no effect.
    _NEUTRAL_ATTRIBUTES: ClassVar = {
        "softcap": (0,),
        "smooth_softmax": (-1, 0),
        "qk_output": (0,),
        "sliding_window_cache": (0,),
        "kv_cache_bit_width": (0,),
        "k_quant_type": (b"NONE",),
        "v_quant_type": (b"NONE",),
        "causal": (1,),
    }

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        attributes = node.attributes
        for name, values in self._NEUTRAL_ATTRIBUTES.items():
            if attributes.get(name, values[0]) not in values:
                raise UnsupportedError(f"{name}={attributes[name]!r} is not supported")
        for index in filter(node.has_input, range(9, len(node.inputs))):
            raise UnsupportedError(f"input {index} ({node.parameters[index].name}) is not supported")
        if node.has_output(3):
            raise UnsupportedError("output 3 (output_qk) is not supported")
        self._head_counts: tuple[int, int] = attributes["num_heads"], attributes["kv_num_heads"]
        if min(self._head_counts) < 1 or self._head_counts[0] % self._head_counts[1]:
            raise ValueError(f"num_heads and kv_num_heads are {self._head_counts}, but must be positive and divisible")
        if (window_size := attributes["local_window_size"]) < 1 and window_size != -1:
            raise ValueError(f"local_window_size must be positive or -1, but is {window_size}")
        for index in (1, 3, 7):
            if node.has_input(index) != node.has_input(index + 1):
                names = " and ".join(x.name for x in node.parameters[index : index + 2])
                raise ValueError(f"{names} must both be given or both be omitted")
        self._has_key = node.has_input(1)
        self.shape_indices = (0, 3) if node.has_input(3) else (0,)

    def _get_query_shape(self, shape: Shape) -> Shape:
        """Return (batch, heads, length, head_size). Without a key input, `shape` is that of the packed Q, K and V."""
        head_count, kv_head_count = self._head_counts
        self.node.check_rank(0, shape, 3)
        packed_shape = _get_head_shape(shape, head_count + (0 if self._has_key else 2 * kv_head_count))
        return shape[0], head_count, *packed_shape[2:]

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        attributes = node.attributes
        head_count, kv_head_count = self._head_counts
        has_rotary = bool(attributes.get("do_rotary"))
        is_interleaved = bool(attributes.get("rotary_interleaved"))
        for index in (1, 2, 3, 4, 7, 8):
            if operands[index] is None and (node.has_input(index) or (has_rotary and index >= 7)):
                raise ValueError(f"input {index} ({node.parameters[index].name}) is required, but is None")
        dtype = cache_dtype = np.dtype(operands[0].dtype.type)
        if operands[3] is not None:
            node.check_rank(3, operands[3].shape, 4)
            cache_dtype = np.dtype(operands[3].dtype.type)
            if cache_dtype.itemsize == 1:
                raise UnsupportedError(f"a quantized past_key, of type {cache_dtype}, is not supported")
        window = max(attributes["local_window_size"] - 1, -1), 0  # the size includes the query's own position
        scale = attributes.get("scale") or None
        kernel = partial(attention, scale=scale, _cache=cache)
        _load_planned_kernels(cache, dtype, cache_dtype)
        packed_head_count = head_count + 2 * kv_head_count
        has_plain_cache = operands[3] is not None and cache_dtype == dtype and window[0] < 0
        allocate_present = partial(_allocate_recycled, deque(maxlen=2))
        can_append_token = has_plain_cache and not self._has_key and len(node.outputs) == 3 and all(node.outputs)

        def append_token(x: Operands) -> Outputs | None:
            """The usual step of decoding, in which the general path would take longer than the kernel."""
            batch_size, _, length, head_size = x[3].shape
            if not (
                x[0].shape == (batch_size, 1, packed_head_count * head_size)
                and x[3].shape == x[4].shape == (batch_size, kv_head_count, length, head_size)
                and x[5].tolist() == [length] * batch_size
                and x[6].tolist() in (length + 1, [length + 1])
            ):
                return None
            heads = rotated = x[0].reshape(batch_size, 1, packed_head_count, head_size)
            if has_rotary:
                rotated = rotate_heads(heads, x[7], x[8], [length], is_interleaved)
            shape = batch_size, kv_head_count, length + 1, head_size
            key = np.concatenate(
                (x[3], rotated[:, 0, head_count:-kv_head_count, None]), 2, allocate_present(shape, dtype)
            )
            value = np.concatenate((x[4], heads[:, 0, -kv_head_count:, None]), 2, allocate_present(shape, dtype))
            y = attention(rotated[:, 0, :head_count, None], key, value, scale=scale, _cache=cache)
            return y.reshape(batch_size, 1, head_count * head_size), key, value

        def run_attention(x: Operands, out: Result | None) -> Result:
            if can_append_token and out is None and (outputs := append_token(x)):
                return outputs
            targets = _split_out(out)
            x = _protect_inputs(x, 3, targets[1:3])
            batch_size, length, head_size, capacity = self._check_inputs(x)
            heads = x[0] if x[1] is None else np.concatenate(x[:3], axis=2)
            heads = heads.reshape(batch_size, length, packed_head_count, head_size)
            total_length, key_ranges = self._get_key_ranges(x[5], x[6], batch_size, length, capacity)
            shape = batch_size, length, head_count * head_size
            check_out(targets[0], shape, dtype)
            present_shape = batch_size, kv_head_count, max(total_length, capacity), head_size
            key, value = _prepare_presents(targets[1:3], [present_shape] * 2, [cache_dtype] * 2)
            rotated = heads[:, :, :-kv_head_count]
            if has_rotary:
                rotated = rotate_heads(rotated, x[7], x[8], [offset for offset, _ in key_ranges], is_interleaved)
            for present, target, past, current in (
                (key, targets[1], x[3], rotated[:, :, head_count:]),
                (value, targets[2], x[4], heads[:, :, -kv_head_count:]),
            ):
                for index, (offset, _) in enumerate(key_ranges):
                    if offset:  # NumPy skips an assignment of a view to itself
                        present[index, :, :offset] = past[index, :, :offset]
                    present[index, :, offset : offset + length] = current[index].swapaxes(0, 1)
                    if target is None and offset + length < present_shape[2]:
                        present[index, :, offset + length :] = 0
            result = np.empty(shape, dtype) if targets[0] is None else targets[0]
            query = rotated[:, :, :head_count].swapaxes(1, 2)
            _attend_to_window(kernel, (query, key, value, None), key_ranges, window, _split_heads(result, head_count))
            return _select_outputs(node, [key, value, None], result)

        return run_attention

    def _check_inputs(self, x: Operands) -> tuple[int, int, int, int]:
        """Return the batch size, the number of new positions, the head size and the length of `past_key`."""
        batch_size, _, length, head_size = self._get_query_shape(x[0].shape)
        kv_head_count = self._head_counts[1]
        capacity = 0 if x[3] is None else x[3].shape[2]
        for index in (1, 2) if self._has_key else ():
            self.node.check_shape(index, x[index], (batch_size, length, kv_head_count * head_size))
        for index in (3, 4):
            self.node.check_shape(index, x[index], (batch_size, kv_head_count, capacity, head_size))
        return batch_size, length, head_size, capacity

    def _get_key_ranges(
        self, last_positions: np.ndarray, total: np.ndarray, batch_size: int, length: int, capacity: int
    ) -> tuple[int, list[tuple[int, int]]]:
        """Return the total length, and each batch element's past length and number of valid keys."""
        self.node.check_size(5, last_positions, batch_size)
        self.node.check_size(6, total, 1)
        total_length = total.item()
        is_prompt = total_length == length  # it has no past, and may end in padding
        key_ranges = [(0 if is_prompt else last + 1 - length, last + 1) for last in last_positions.ravel().tolist()]
        for offset, count in key_ranges:
            if not (0 <= offset <= capacity and 0 <= count <= total_length):
                raise ValueError(
                    f"seqlens_k has {count - 1}, which does not fit total_sequence_length={total_length}, "
                    f"{length} new positions and a past of {capacity}"
                )
        return total_length, key_ranges

    def get_output_type_index(self, output_index: int) -> int | None:
        return 3 if output_index and self.node.has_input(3) else 0

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        """The lengths are values, not shapes, so this counts a cache that grows by the new positions."""
        query = batch_size, head_count, length, head_size = self._get_query_shape(shapes[0])
        key_count = length
        if len(shapes) > 1:
            self.node.check_rank(3, shapes[1], 4)
            key_count += shapes[1][2]
        present = batch_size, self._head_counts[1], key_count, head_size
        flops = _count_attention_flops(query, key_count, head_size)
        return [(batch_size, length, head_count * head_size), present, present], flops
