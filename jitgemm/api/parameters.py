"""The scales, zero points and bias of a quantized product, as the kernels read them: C-contiguous arrays."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from jitgemm.operands.convert import as_array, check_convertible
from jitgemm.spec.dtypes import is_bfloat16
from jitgemm.spec.shapes import GemmShape, Shape, can_broadcast_to

_FLOAT32 = np.dtype(np.float32)


def as_scale(name: str, scale: object) -> np.ndarray:
    if type(scale) is np.ndarray and scale.dtype == _FLOAT32 and scale.flags.c_contiguous:
        return scale
    return _convert_number(name, scale) if isinstance(scale, float | np.floating) else _convert_to_float32(name, scale)


def as_y_scale(scale: object) -> np.ndarray | None:
    if scale is None:
        return None
    array = as_scale("y_scale", scale)
    if array.size != 1:
        raise ValueError(f"y_scale has shape {array.shape}, but must be one number")
    if not 0 < abs(array.item()) < math.inf:
        raise ValueError(f"y_scale must be finite and not zero in float32, but is {array.item()}")
    return array


def as_bias(bias: object) -> np.ndarray | None:
    if bias is None:
        return None
    if hasattr(bias, "dtype") and as_array("bias", bias).dtype.kind in "iu":  # in ONNX, that is in the sums' units
        raise TypeError(f"bias must hold floats, in the units of the real result, but has dtype {bias.dtype}")
    return as_scale("bias", bias)


def _convert_to_float32(name: str, value: object) -> np.ndarray:
    array = as_array(name, value)
    if array.dtype.kind not in "iuf" and not is_bfloat16(array.dtype):
        raise TypeError(f"{name} must hold real numbers, but is {value!r:.100}")
    with np.errstate(over="ignore"):
        return np.array(array, _FLOAT32, order="C")


_convert_number = lru_cache(256)(_convert_to_float32)


def as_zero_point(name: str, value: object, dtype: np.dtype, allowed: tuple[np.dtype, ...] = ()) -> np.ndarray | None:
    """Python integers take `dtype`. An array must have it, or one of `allowed`."""
    if value is None or type(value) is int:
        return None if value is None else _convert_integer(name, value, dtype)
    if isinstance(value, list | tuple):
        check_convertible(name, value)
        return _convert_integers(name, value, dtype)
    array = as_array(name, value)
    if array.dtype != dtype and array.dtype not in allowed:
        raise TypeError(f"{name} has dtype {array.dtype}, but must be {' or '.join(map(str, allowed or [dtype]))}")
    return array if array.flags.c_contiguous else array.copy()


def _convert_integers(name: str, integers: Any, dtype: np.dtype) -> np.ndarray:
    values = np.array(integers, object)
    limits = np.iinfo(dtype)
    for value in values.flat:
        if not isinstance(value, int | np.integer):
            raise TypeError(f"{name} must hold integers, but holds {value!r:.100}")
        if not limits.min <= value <= limits.max:
            raise ValueError(f"{name} holds {value}, which is out of range for {dtype}")
    return values.astype(dtype)


_convert_integer = lru_cache(256)(_convert_integers)


def check_parameter_shape(name: str, shape: Shape, gemm_shape: GemmShape) -> None:
    """A parameter of a varies by row, one of b by column, and one of y not at all."""
    if shape in ((), (1,)) or (name[0] == "y" and math.prod(shape) == 1):
        return
    if name[0] == "y":
        raise ValueError(f"{name} has shape {shape}, but must be one number")
    m = gemm_shape.m
    n = gemm_shape.n
    is_per_row = name[0] == "a"
    matrix_shape = shape if len(shape) > 1 else (*shape, 1) if is_per_row else (1, *shape)
    if not can_broadcast_to(matrix_shape, (*gemm_shape.batch_shape, *((m, 1) if is_per_row else (1, n)))):
        expected = f"row: ({m},) or (..., {m}, 1)" if is_per_row else f"column: ({n},) or (..., 1, {n})"
        raise ValueError(f"{name} has shape {shape}, but must be one number, or one for each {expected}")
