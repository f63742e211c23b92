"""ONNX's MatMulInteger and QLinearMatMul."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitgemm.api.matmul import Matmul
from jitgemm.api.operation import Operands, Operation, hide_cache_parameter
from jitgemm.api.parameters import as_bias, as_scale, as_y_scale, as_zero_point, check_parameter_shape
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy
from jitgemm.kernels.context import Operand
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack
from jitgemm.spec.dtypes import ACTIVATIONS, Activation, get_canonical_activation
from jitgemm.spec.shapes import Shape, check_addend, infer_gemm_shape
from jitgemm.spec.subscripts import Labels, make_ellipsis_labels

_BYTE_DTYPES = np.dtype(np.int8), np.dtype(np.uint8)


@hide_cache_parameter
def matmul_integer(
    a: ArrayLike,
    b: ArrayLike | Packed,
    a_zero_point: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
    *,
    out: NDArray[Any] | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> NDArray[np.int32]:
    """`(a - a_zero_point) @ (b - b_zero_point)` for int8 and uint8, summed exactly in int32.

    A zero point is one number, one for each row of `a`, or one for each column of `b`.
    """
    b_sums = b._column_sums if type(b) is Packed else None
    return _cache.call(a, b, out, None, None, None, None, a_zero_point, b_zero_point, b_sums, None, QuantizedProduct)


@hide_cache_parameter
def qlinear_matmul(
    a: ArrayLike,
    a_scale: ArrayLike,
    a_zero_point: ArrayLike | None,
    b: ArrayLike | Packed,
    b_scale: ArrayLike,
    b_zero_point: ArrayLike | None,
    y_scale: ArrayLike | None = None,
    y_zero_point: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: Activation | None = None,
    out: NDArray[Any] | None = None,
    _cache: DispatchCache = DEFAULT_CACHE,
) -> NDArray[Any]:
    """The product of two quantized operands, with an optional float `bias` and `activation`.

    With `y_scale` it is quantized again, to the dtype of `y_zero_point`. Without, it is float32.
    """
    if y_scale is not None:  # the call path does not check values
        is_valid = type(y_scale) is np.ndarray and y_scale.dtype.char == "f" and y_scale.size == 1
        if not (is_valid and 0 < abs(y_scale.item()) < math.inf):  # type: ignore[union-attr]
            y_scale = as_y_scale(y_scale)
    b_sums = b._column_sums if type(b) is Packed else None
    # fmt: off
    return _cache.call(
        a, b, out, None, bias, None, None, a_zero_point, b_zero_point, b_sums, a_scale, b_scale, y_scale, y_zero_point,
        activation, QuantizedProduct,
    )
    # fmt: on


@dataclass(frozen=True)
class QuantizedProduct(Operation):
    """The operands are in the order of `Operand`. Those of `matmul_integer` end before the scales."""

    operand_names = (
        *("a", "b", "out", "", "bias", "", ""),
        *("a_zero_point", "b_zero_point", "", "a_scale", "b_scale", "y_scale", "y_zero_point"),
    )
    takes_packed = True

    activation: Activation | None

    def canonicalize(self, operands: Operands) -> Self:
        a, b, *_ = operands
        if a.dtype not in _BYTE_DTYPES or b.dtype not in _BYTE_DTYPES:
            raise TypeError(f"a and b must be int8 or uint8, but are {a.dtype} and {b.dtype}")
        operands[Operand.C] = as_bias(operands[Operand.C])
        operands[Operand.A_ZERO] = as_zero_point("a_zero_point", operands[Operand.A_ZERO], a.dtype)
        operands[Operand.B_ZERO] = as_zero_point("b_zero_point", operands[Operand.B_ZERO], b.dtype)
        if len(operands) > Operand.A_SCALE:
            a_scale, b_scale, y_scale, y_zero_point = operands[Operand.A_SCALE :]
            if y_scale is None and y_zero_point is not None:
                raise ValueError("y_zero_point was given without y_scale")
            operands[Operand.A_SCALE] = as_scale("a_scale", a_scale)
            operands[Operand.B_SCALE] = as_scale("b_scale", b_scale)
            operands[Operand.Y_SCALE] = as_y_scale(y_scale)
            operands[Operand.Y_ZERO] = as_zero_point("y_zero_point", y_zero_point, a.dtype, _BYTE_DTYPES)
        return replace(self, activation=get_canonical_activation(self.activation))

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        labels = [*Matmul().get_labels(operands), *[None] * (len(operands) - Operand.C - 1)]
        for index, name in enumerate(self.operand_names[: len(operands)]):
            if name.startswith(("a_", "b_")) and (parameter := operands[index]) is not None:
                matrix_labels = (name, "n") if name[0] == "b" else ("m",) if parameter.ndim == 1 else ("m", name)
                labels[index] = (*make_ellipsis_labels(parameter.ndim - 2), *matrix_labels)
        return labels

    def infer_dtype(self, operands: Operands) -> np.dtype:
        if len(operands) <= Operand.A_SCALE:
            return np.dtype(np.int32)
        if operands[Operand.Y_SCALE] is None:
            return np.dtype(np.float32)
        return operands[Operand.A if operands[Operand.Y_ZERO] is None else Operand.Y_ZERO].dtype

    def infer_shape(self, shapes: Shapes) -> Shape:
        gemm_shape = infer_gemm_shape(shapes[Operand.A] or (), shapes[Operand.B] or ())
        check_addend("bias", shapes[Operand.C] or (), gemm_shape.shape)
        for name, shape in zip(self.operand_names[Operand.A_ZERO :], shapes[Operand.A_ZERO :], strict=False):
            if name:
                check_parameter_shape(name, shape or (), gemm_shape)
        return gemm_shape.shape

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        bias = operands[Operand.C]
        key = Matmul().make_key(operands, dtype)
        key = replace(key, c=None if bias is None else bias.dtype, activation=self.activation, has_zero_points=True)
        return GemmSite(key, policy, len(operands))

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        a = np.zeros((1, 1, 1), dtype)
        for b in (a, pack(a)) if dtype in _BYTE_DTYPES else ():
            matmul_integer(a, b, _cache=cache)
            for y_scale, bias, activation in itertools.product((None, 1.0), (None, np.float32(0)), ACTIVATIONS):
                qlinear_matmul(a, 1.0, None, b, 1.0, None, y_scale, bias=bias, activation=activation, _cache=cache)
