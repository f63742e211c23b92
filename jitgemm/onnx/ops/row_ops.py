"""Layer normalization and dynamic quantization of arrays, on the kernels of `row_kernels.py`."""

from __future__ import annotations

import numpy as np

from jitgemm.onnx.ops.row_kernels import load_normalization_kernel, load_quantization_kernel
from jitgemm.spec.dtypes import get_accumulator_dtype


class LayerNormalizer:
    """Computes the layer normalization of `x + skip + input_bias` along the last axis, in float32 for half types."""

    def __init__(
        self, scale: np.ndarray, bias: np.ndarray | None, epsilon: float, input_bias: np.ndarray | None = None
    ) -> None:
        shapes = [x.shape for x in (scale, bias, input_bias) if x is not None]
        if scale.ndim != 1 or not scale.size or len(set(shapes)) > 1:
            raise ValueError(f"the scale and the biases must be vectors of one length, but have shapes {shapes}")
        self._dtype = scale.dtype
        self._compute_dtype = get_accumulator_dtype(np.dtype(scale.dtype.type))
        if self._compute_dtype not in (np.float32, np.float64):
            raise TypeError(f"the scale has type {scale.dtype}, but must hold floats of 16 to 64 bits")
        self._col_count = scale.size
        self._parameters = np.empty((4, scale.size), self._compute_dtype)
        for row, value in zip(self._parameters, (scale, bias, input_bias, epsilon), strict=True):
            row[...] = 0 if value is None else value

    def __call__(self, x: np.ndarray, skip: np.ndarray | None = None) -> np.ndarray:
        if x.dtype != self._dtype or (skip is not None and skip.dtype != self._dtype):
            raise TypeError(f"the inputs must have the type of the scale, {self._dtype}")
        if skip is not None and skip.shape != x.shape:
            x, skip = np.broadcast_arrays(x, skip)
        dtype = self._compute_dtype
        col_count = self._col_count
        if x.shape[-1:] != (col_count,):
            raise ValueError(f"the input has shape {x.shape}, but the scale has shape {(col_count,)}")
        kernel = load_normalization_kernel(dtype.itemsize, skip is not None)
        x = np.ascontiguousarray(x, dtype)
        y = np.empty(x.shape, dtype)
        skip = x if skip is None else np.ascontiguousarray(skip, dtype)
        kernel(x, skip, self._parameters, y, x.size // col_count, col_count)
        return y.astype(self._dtype, copy=False)


def quantize_dynamically(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """ONNX's DynamicQuantizeLinear in two passes: return the uint8 values, the scale and the zero point."""
    if x.dtype.type is not np.float32:
        raise TypeError(f"the input has type {x.dtype}, but dynamic quantization takes float32")
    y = np.empty(x.shape, np.uint8)
    scale = np.empty((), np.float32)
    zero_point = np.empty((), np.uint8)
    load_quantization_kernel()(np.ascontiguousarray(x, np.float32), y, scale, zero_point, y.size)
    return y, scale, zero_point
