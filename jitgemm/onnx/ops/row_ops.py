"""Layer normalization, dynamic quantization and rotary embedding of arrays."""

from __future__ import annotations

import numpy as np

from jitgemm.onnx.ops.row_kernels import load_normalization_kernel, load_quantization_kernel
from jitgemm.spec.dtypes import get_accumulator_dtype

_SINE_SIGNS = np.array([[-1], [1]], np.float32)  # for the first and the second element of a pair


class LayerNormalizer:
    """Computes the layer normalization of `x + skip + input_bias` along the last axis, in float32 for half types.

    Unless `is_centered`, the mean is not subtracted, which gives RMS normalization.
    """

    def __init__(
        self,
        scale: np.ndarray,
        bias: np.ndarray | None,
        epsilon: float,
        input_bias: np.ndarray | None = None,
        is_centered: bool = True,
    ) -> None:
        shapes = [x.shape for x in (scale, bias, input_bias) if x is not None]
        if scale.ndim != 1 or not scale.size or len(set(shapes)) > 1:
            raise ValueError(f"the scale and the biases must be vectors of one length, but have shapes {shapes}")
        self._dtype = scale.dtype
        self._compute_dtype = get_accumulator_dtype(np.dtype(scale.dtype.type))
        if self._compute_dtype not in (np.float32, np.float64):
            raise TypeError(f"the scale has type {scale.dtype}, but must hold floats of 16 to 64 bits")
        self._col_count = scale.size
        self._is_centered = is_centered
        self._parameters = np.empty((4, scale.size), self._compute_dtype)
        for row, value in zip(self._parameters, (scale, bias, input_bias, epsilon), strict=True):
            row[...] = 0 if value is None else value

    def __call__(
        self, x: np.ndarray, skip: np.ndarray | None = None, *, returns_sum: bool = False
    ) -> tuple[np.ndarray, None, None, np.ndarray | None]:
        """Return the outputs of SkipLayerNormalization: the result, two omitted ones, and the sum or None."""
        if x.dtype != self._dtype or (skip is not None and skip.dtype != self._dtype):
            raise TypeError(f"the inputs must have the type of the scale, {self._dtype}")
        if skip is not None and skip.shape != x.shape:
            x, skip = np.broadcast_arrays(x, skip)
        dtype = self._compute_dtype
        col_count = self._col_count
        if x.shape[-1:] != (col_count,):
            raise ValueError(f"the input has shape {x.shape}, but the scale has shape {(col_count,)}")
        kernel = load_normalization_kernel(dtype.itemsize, skip is not None, self._is_centered)
        x = np.ascontiguousarray(x, dtype)
        y = np.empty(x.shape, dtype)
        skip = x if skip is None else np.ascontiguousarray(skip, dtype)
        total = np.empty(x.shape, dtype) if returns_sum else y
        kernel(x, skip, self._parameters, y, total, x.size // col_count, col_count)
        if dtype != self._dtype:
            y = y.astype(self._dtype)
            with np.errstate(over="ignore"):  # the sum may exceed a half type's range
                total = total.astype(self._dtype) if returns_sum else y
        return y, None, None, total if returns_sum else None


def rotate_heads(
    x: np.ndarray, cos_cache: np.ndarray, sin_cache: np.ndarray, positions: list[int] | np.ndarray, is_interleaved: bool
) -> np.ndarray:
    """Return the rotary embedding of `x`, of shape (batch, length, heads, head_size), computed in at least float32.

    `positions` is an array of shape (batch, length), or a list of the first position of each batch element or of all.
    The caches have a row for each position, and a column for each rotated pair of elements.
    """
    batch_size, length, head_count, head_size = x.shape
    if cos_cache.ndim != 2 or cos_cache.shape != sin_cache.shape or 2 * cos_cache.shape[1] > head_size:
        raise ValueError(
            f"cos_cache and sin_cache have shapes {cos_cache.shape} and {sin_cache.shape}, "
            f"but must be equal matrices of at most {head_size // 2} columns"
        )
    row_count, pair_count = cos_cache.shape
    rows: slice | np.ndarray
    if isinstance(positions, list) and len(positions) == 1:
        rows = slice(positions[0], positions[0] + length)
        start, stop = rows.start, rows.stop
    else:
        rows = np.array(positions, int)[:, None] + np.arange(length) if isinstance(positions, list) else positions
        start, stop = rows.min(initial=0), rows.max(initial=-1) + 1
    if start < 0 or stop > row_count:
        raise ValueError(f"position {start if start < 0 else stop - 1} is outside the {row_count} rows of cos_cache")
    pairs = x[..., : 2 * pair_count]
    if is_interleaved:
        pairs = pairs.reshape(batch_size, length, head_count, pair_count, 2).mT
    else:
        pairs = pairs.reshape(batch_size, length, head_count, 2, pair_count)
    result = pairs[..., ::-1, :] * (sin_cache[rows, None, None] * _SINE_SIGNS)
    result += np.multiply(pairs, cos_cache[rows, None, None], dtype=result.dtype)
    result = (result.mT if is_interleaved else result).reshape(batch_size, length, head_count, 2 * pair_count)
    result = result.astype(x.dtype, copy=False)
    return result if 2 * pair_count == head_size else np.concatenate([result, x[..., 2 * pair_count :]], axis=3)


def quantize_dynamically(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ONNX's DynamicQuantizeLinear in two passes: return the uint8 values, the scale and the zero point."""
    if x.dtype.type is not np.float32:
        raise TypeError(f"the input has type {x.dtype}, but dynamic quantization takes float32")
    y = np.empty(x.shape, np.uint8)
    scale = np.empty((), np.float32)
    zero_point = np.empty((), np.uint8)
    load_quantization_kernel()(np.ascontiguousarray(x, np.float32), y, scale, zero_point, y.size)
    return y, scale, zero_point
