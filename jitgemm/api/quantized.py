"""ONNX's MatMulInteger and QLinearMatMul."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jitgemm.api.arguments import are_identical, as_out_array, as_rhs, call_with_canonical, check_result
from jitgemm.api.matmul import default_cache, make_kernel_key
from jitgemm.api.parameters import as_bias, as_scale, as_y_scale, as_zero_point, check_parameter_shape
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.sites import Layouts
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_array
from jitgemm.operands.labels import check_quantized_labels
from jitgemm.operands.packed import Packed
from jitgemm.spec.dtypes import Activation, get_canonical_activation, has_kernel
from jitgemm.spec.shapes import Layout, Shape, check_addend, check_out, infer_gemm_shape

_BYTE_DTYPES = np.dtype(np.int8), np.dtype(np.uint8)
_PARAMETER_NAMES = {
    Operand.A_ZERO: "a_zero_point",
    Operand.B_ZERO: "b_zero_point",
    Operand.A_SCALE: "a_scale",
    Operand.B_SCALE: "b_scale",
    Operand.Y_SCALE: "y_scale",
    Operand.Y_ZERO: "y_zero_point",
}


def matmul_integer(
    a: ArrayLike,
    b: ArrayLike | Packed,
    a_zero_point: ArrayLike | None = None,
    b_zero_point: ArrayLike | None = None,
    *,
    out: NDArray[Any] | None = None,
) -> NDArray[np.int32]:
    """`(a - a_zero_point) @ (b - b_zero_point)` for int8 and uint8, summed exactly in int32.

    A zero point is one number, one for each row of `a`, or one for each column of `b`.
    """
    return matmul_integer_with_cache(default_cache, a, b, a_zero_point, b_zero_point, out=out)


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
) -> NDArray[Any]:
    """The product of two quantized operands, with an optional float `bias` and `activation`.

    With `y_scale` it is quantized again, to the dtype of `y_zero_point`. Without, it is float32.
    """
    return qlinear_matmul_with_cache(
        default_cache, a, a_scale, a_zero_point, b, b_scale, b_zero_point, y_scale, y_zero_point, bias, activation, out
    )


def matmul_integer_with_cache(
    cache: DispatchCache,
    a: object,
    b: object,
    a_zero_point: object = None,
    b_zero_point: object = None,
    out: object = None,
) -> Any:
    b_sums = b._column_sums if type(b) is Packed else None
    return cache.call(a, b, out, None, None, None, None, a_zero_point, b_zero_point, b_sums, None, _resolve_quantized)


def qlinear_matmul_with_cache(
    cache: DispatchCache,
    a: object,
    a_scale: object,
    a_zero_point: object,
    b: object,
    b_scale: object,
    b_zero_point: object,
    y_scale: object = None,
    y_zero_point: object = None,
    bias: object = None,
    activation: str | None = None,
    out: object = None,
) -> Any:
    if y_scale is not None:  # the call path does not check values
        is_valid = type(y_scale) is np.ndarray and y_scale.dtype.char == "f" and y_scale.size == 1
        if not (is_valid and 0 < abs(y_scale.item()) < math.inf):  # type: ignore[attr-defined]
            y_scale = as_y_scale(y_scale)
    b_sums = b._column_sums if type(b) is Packed else None
    # fmt: off
    return cache.call(
        a, b, out, None, bias, None, None, a_zero_point, b_zero_point, b_sums, a_scale, b_scale, y_scale, y_zero_point,
        activation, _resolve_quantized,
    )
    # fmt: on


def _resolve_quantized(cache: DispatchCache, *arguments: Any) -> object:
    """`arguments` are the operands in the order of `Operand`, and the activation."""
    *actual, activation = arguments
    a, b, has_scales = as_array("a", actual[Operand.A]), as_rhs(actual[Operand.B]), len(actual) > Operand.A_SCALE
    if a.dtype not in _BYTE_DTYPES or b.dtype not in _BYTE_DTYPES:
        raise TypeError(f"a and b must be int8 or uint8, but are {a.dtype} and {b.dtype}")
    operands: list[Any] = [
        a,
        b,
        as_out_array(actual[Operand.OUT]),
        None,
        as_bias(actual[Operand.C]),
        *actual[Operand.C + 1 :],
    ]
    operands[Operand.A_ZERO] = as_zero_point("a_zero_point", actual[Operand.A_ZERO], a.dtype)
    operands[Operand.B_ZERO] = as_zero_point("b_zero_point", actual[Operand.B_ZERO], b.dtype)
    result = np.dtype(np.float32 if has_scales else np.int32)
    if has_scales:
        if actual[Operand.Y_SCALE] is None and actual[Operand.Y_ZERO] is not None:
            raise ValueError("y_zero_point was given without y_scale")
        operands[Operand.A_SCALE] = as_scale("a_scale", actual[Operand.A_SCALE])
        operands[Operand.B_SCALE] = as_scale("b_scale", actual[Operand.B_SCALE])
        operands[Operand.Y_SCALE] = as_y_scale(actual[Operand.Y_SCALE])
        y_zero_point = operands[Operand.Y_ZERO] = as_zero_point(
            "y_zero_point", actual[Operand.Y_ZERO], a.dtype, _BYTE_DTYPES
        )
        if actual[Operand.Y_SCALE] is not None:
            result = (a if y_zero_point is None else y_zero_point).dtype
    canonical = (*operands, get_canonical_activation(activation))
    if not are_identical(arguments, canonical):
        parameters = {name: actual[x] for x, name in _PARAMETER_NAMES.items() if x < min(len(actual), Operand.Y_SCALE)}
        check_quantized_labels(actual[Operand.A], actual[Operand.B], actual[Operand.C], parameters)
        return call_with_canonical(cache, arguments, canonical, _resolve_quantized)

    out, bias = operands[Operand.OUT], operands[Operand.C]
    check_result(out, _check_shapes([None if x is None else Layout(x.shape, (), 0) for x in operands]), result)
    if out is not None and not has_kernel(out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, which a quantized product cannot write")
    options = {"c": None if bias is None else bias.dtype, "activation": activation, "has_zero_points": True}
    return GemmSite(
        make_kernel_key(a, b, out, result, **options), cache.policy, len(operands), check_shapes=_check_shapes
    )


def _check_shapes(layouts: Layouts) -> Shape:
    """Return the result's shape."""
    shapes = {operand: layout.shape for operand, layout in enumerate(layouts) if layout is not None}
    gemm_shape = infer_gemm_shape(shapes[Operand.A], shapes[Operand.B])
    check_addend("bias", shapes.get(Operand.C, ()), gemm_shape.shape)
    check_out(shapes.get(Operand.OUT, gemm_shape.shape), gemm_shape.shape)
    for operand, name in _PARAMETER_NAMES.items():
        check_parameter_shape(name, shapes.get(operand, ()), gemm_shape)
    return gemm_shape.shape
