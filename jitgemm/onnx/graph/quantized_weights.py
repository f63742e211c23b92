"""Keeps the weights of a DequantizeLinear quantized, if only products read them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from jitgemm.onnx.graph.patterns import Consumers, Graph
from jitgemm.onnx.graph.program import Step
from jitgemm.onnx.node import Attributes, Value, get_attributes
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import pack_quantized

_PRODUCTS = ("MatMul", "Gemm", "com.microsoft.FusedGemm")
_CODE_FORMATS = {"int4": (4, 8), "uint4": (4, 0), "int8": (8, 128), "uint8": (8, 0)}  # bits, and the offset to uint8


def pack_dequantized_weights(
    step: Step, inputs: Sequence[Value], consumers: Consumers, graph: Graph
) -> dict[str, Packed]:
    """Return the packed weights by the name under which the products read them, or {} if the step must be folded."""
    if step.node is None or step.op_name != "DequantizeLinear" or inputs[0].ndim != 2:
        return {}
    name = step.outputs[0]
    first, *others = consumers[name]
    is_transposed = False
    if not others and first is not None and first.node is not None and first.op_name == "Transpose":
        is_transposed = get_attributes(first.node).get("perm", [1, 0]) == [1, 0]
        name = first.outputs[0] if is_transposed else name
    transpose_flags = set()
    for consumer in consumers[name]:
        if consumer is None or consumer.node is None or consumer.op_name not in _PRODUCTS:
            return {}
        if name in (consumer.inputs[0], *consumer.inputs[2:]):
            return {}
        transpose_flags.add(is_transposed != bool(get_attributes(consumer.node).get("transB")))
    if len(transpose_flags) != 1:
        return {}
    attributes = get_attributes(step.node)
    (is_transposed,) = transpose_flags
    key = step.op_name, is_transposed, *sorted(attributes.items())
    try:
        return {name: graph.store.get_packed(key, partial(_pack_codes, attributes, is_transposed), inputs)}
    except (TypeError, ValueError):  # folding computes the other forms, or reports the error
        return {}


def _pack_codes(attributes: Attributes, is_transposed: bool, inputs: Sequence[Value]) -> Packed:
    codes, scale = inputs[:2]
    zero_point = inputs[2] if len(inputs) > 2 and inputs[2] is not None else np.zeros(scale.shape, codes.dtype)
    if codes.dtype.name not in _CODE_FORMATS or zero_point.dtype != codes.dtype or attributes.get("output_dtype"):
        raise TypeError("the codes and the zero points need one integer type, and the result the type of the scale")
    if is_transposed:
        codes, scale, zero_point = codes.T, scale.T, zero_point.T
    k, n = codes.shape
    axis = attributes.get("axis", 1)
    block_size = attributes.get("block_size", 0)
    is_per_tensor = not block_size and scale.shape in ((), (1,))
    is_along_k = axis % 2 == is_transposed
    if not is_per_tensor and (
        axis not in range(-2, 2) or is_along_k != bool(block_size) or scale.ndim != 1 + is_along_k
    ):
        raise ValueError("the scales must be per tensor, per column, or per block along K")
    if not block_size:
        scale, zero_point = np.broadcast_to(scale, (1, n)), np.broadcast_to(zero_point, (1, n))
    bit_count, offset = _CODE_FORMATS[codes.dtype.name]
    codes, zero_point = (x.astype(np.int8).view(np.uint8) + np.uint8(offset) for x in (codes, zero_point))
    return pack_quantized(codes, scale, zero_point, bits=bit_count, block_size=block_size or k)
