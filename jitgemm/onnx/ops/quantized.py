"""The products of int8 and uint8 operands."""

from __future__ import annotations

import numpy as np

from jitgemm.api.arguments import store_result
from jitgemm.api.quantized import matmul_integer, qlinear_matmul
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation
from jitgemm.onnx.ops.row_ops import quantize_dynamically

_ONE = np.ones((), np.float32)


class MatMulInteger(Translation):
    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        return lambda x, out: matmul_integer(x[0], x[1], x[2], x[3], out=out, _cache=cache)


class QLinearMatMul(Translation):
    b_index = 3
    shape_indices = (0, 3)

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        return lambda x, out: qlinear_matmul(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], out=out, _cache=cache)


class DynamicQuantizeMatMul(Translation):
    bias_index = 4
    fuses_bias_and_activation = True

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        _, fused_bias, activation = self.epilogue

        def run_matmul(x: Operands, out: np.ndarray | None) -> Result:
            a, b, b_scale, b_zero_point, bias = x
            bias = fused_bias if bias is None else bias
            return qlinear_matmul(
                *quantize_dynamically(a),
                b,
                b_scale,
                b_zero_point,
                bias=bias,
                activation=activation,
                out=out,
                _cache=cache,
            )

        return run_matmul


def _split_scales(a_scale: np.ndarray, b_scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a scale per row and a scale per column whose product is `a_scale * b_scale`."""
    if a_scale.shape[-1:] in ((), (1,)) and b_scale.shape[-2:-1] in ((), (1,)):
        return a_scale, b_scale
    row_scale = column_scale = _ONE
    for scale in (a_scale, b_scale):
        if scale.shape[-1:] in ((), (1,)):
            row_scale = row_scale * scale
        else:
            column_scale = column_scale * scale
    return np.asarray(row_scale), column_scale


class MatMulIntegerToFloat(Translation):
    """As in ONNX Runtime, both scales broadcast to the result, so either may be per row or per column."""

    bias_index = 6
    fuses_bias_and_activation = True

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        _, fused_bias, activation = self.epilogue
        is_half = operands[2].dtype.type is np.float16

        def run_matmul(x: Operands, out: np.ndarray | None) -> Result:
            a, b, a_scale, b_scale, a_zero_point, b_zero_point, bias = x
            node.check_size(4, a_zero_point, 1)
            a_scale, b_scale = _split_scales(a_scale, b_scale)
            result = qlinear_matmul(
                a,
                a_scale,
                a_zero_point,
                b,
                b_scale,
                b_zero_point,
                bias=fused_bias if bias is None else bias,
                activation=activation,
                out=None if is_half else out,
                _cache=cache,
            )
            return store_result(np.asarray(result, np.float16), out) if is_half else result

        return run_matmul


class QGemm(Translation):
    """`C` is in the units of the integer sums, and is converted to a float32 bias."""

    b_index = 3
    bias_index = 6
    shape_indices = (0, 3)

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        if node.has_input(7) != node.has_input(8):
            raise UnsupportedError("y_scale and y_zero_point must both be given or both be omitted")

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        node = self.node
        alpha = np.float32(self.node.attributes["alpha"])
        node.check_rank(0, operands[0].shape, 2)
        node.check_rank(3, operands[3].shape, 2)
        transpose_a = self.transpose_a
        transpose_b = self.transpose_b and not is_prepacked
        if transpose_b and not isinstance(operands[3], np.ndarray):
            raise ValueError("transB cannot apply to a Packed B")

        def run_gemm(x: Operands, out: np.ndarray | None) -> Result:
            a, a_scale, a_zero_point, b, b_scale, b_zero_point, c, y_scale, y_zero_point = x
            node.check_size(1, a_scale, 1)
            node.check_size(2, a_zero_point, 1)
            a = a.T if transpose_a else a
            b = b.T if transpose_b else b
            a_scale = np.asarray(alpha * a_scale)
            bias = None if c is None else np.multiply(c, a_scale * b_scale, dtype=np.float32)
            return qlinear_matmul(
                a,
                a_scale,
                a_zero_point,
                b,
                b_scale,
                b_zero_point,
                y_scale,
                y_zero_point,
                bias=bias,
                out=out,
                _cache=cache,
            )

        return run_gemm

    def get_output_type_index(self, output_index: int) -> int:
        return 8 if self.node.has_input(8) else 1
