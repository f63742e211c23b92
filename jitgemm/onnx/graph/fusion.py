"""The rules that replace the subgraphs which exporters write with one call each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from itertools import permutations

import numpy as np
from onnx import NodeProto, TensorProto, helper

from jitgemm.onnx.graph.attention_fusion import fuse_attention
from jitgemm.onnx.graph.direct_ops import replace_reference_op
from jitgemm.onnx.graph.patterns import SCALED, Graph, Match, Pattern, Replacement, is_fusible_scale
from jitgemm.onnx.graph.program import StepFunction
from jitgemm.onnx.graph.repeated_heads import fuse_attention_op
from jitgemm.onnx.node import Node, Value, get_attributes
from jitgemm.onnx.op import Op
from jitgemm.onnx.ops import NO_EPILOGUE, translate_node
from jitgemm.onnx.ops.base import Epilogue
from jitgemm.onnx.ops.extra_ops import DEFAULT_EPSILON, apply_activation
from jitgemm.onnx.ops.row_ops import LayerNormalizer
from jitgemm.onnx.schemas import MICROSOFT_DOMAIN, is_product
from jitgemm.spec.dtypes import Activation, get_accumulator_dtype


def _make_product_pattern(*factors: Pattern) -> Pattern:
    """Return the pattern of a product of three factors, in any order and association."""
    return [("Mul", ("Mul", factors[i], factors[j]), factors[k]) for i, j, k in permutations(range(3)) if i < j]


_ERF: Pattern = ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))])
_CUBE: Pattern = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH: Pattern = ("Tanh", ("Mul", ("Add", "x", ("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)))
_ACTIVATION_PATTERNS: dict[Activation, Pattern] = {
    "relu": ("Relu", "x"),
    "gelu": [
        _make_product_pattern("x", ("Add", _ERF, 1.0), 0.5),
        ("com.microsoft.Gelu", "x"),
        ("com.microsoft.BiasGelu", "x", "bias"),
    ],
    "gelu_tanh": [
        _make_product_pattern("x", ("Add", _TANH, 1.0), 0.5),
        ("com.microsoft.FastGelu", "x"),
        ("com.microsoft.FastGelu", "x", "bias"),
    ],
    "silu": ("Mul", "x", ("Sigmoid", "x")),
}
_GELU_APPROXIMATIONS: dict[bytes, Activation] = {b"none": "gelu", b"tanh": "gelu_tanh"}  # by Gelu's `approximate`

_CENTERED: Pattern = ("Sub", "x", [("ReduceMean", "x"), ("ReduceMean", "x", "axes")])
_SQUARED: Pattern = [("Pow", _CENTERED, 2.0), ("Mul", _CENTERED, _CENTERED)]
_DEVIATION: Pattern = (
    "Sqrt",
    ("Add", [("ReduceMean", _SQUARED), ("ReduceMean", _SQUARED, "variance_axes")], "epsilon"),
)
_EXPANDED_LAYER_NORMALIZATION = ("Add", ("Mul", ("Div", _CENTERED, _DEVIATION), "scale"), "bias")
_SQUARE: Pattern = [("Pow", "x", 2.0), ("Mul", "x", "x")]
_RMS: Pattern = ("Sqrt", ("Add", [("ReduceMean", _SQUARE), ("ReduceMean", _SQUARE, "axes")], "epsilon"))
_RMS_NORMALIZED: Pattern = [("Div", "x", _RMS), ("Mul", "x", [("Reciprocal", _RMS), ("Div", 1.0, _RMS)])]
_EXPANDED_RMS_NORMALIZATION = ("Mul", [_RMS_NORMALIZED, ("Cast", _RMS_NORMALIZED)], "scale")
_LAYER_NORMALIZATION = [
    ("LayerNormalization", "x", "scale"),
    ("LayerNormalization", "x", "scale", "bias"),
    ("SimplifiedLayerNormalization", "x", "scale"),
]
_SKIP_LAYER_NORMALIZATION = [
    ("com.microsoft.SkipLayerNormalization", "x", "skip", "scale", *optional)
    for optional in ((), ("bias",), ("bias", "input_bias"))
] + [
    ("com.microsoft.SkipSimplifiedLayerNormalization", "x", "skip", "scale", *optional)
    for optional in ((), ("input_bias",))
]


def _is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fV" and array.itemsize > 1 and get_accumulator_dtype(array.dtype).kind == "f"


def bind_product(
    node: NodeProto, graph: Graph, epilogue: Epilogue = NO_EPILOGUE
) -> tuple[StepFunction, tuple[str, ...]]:
    """Return the function and the inputs of a product's step. Packed weights are omitted, so that they are released."""
    op = Op(node, graph.opset, graph.constants, store=graph.store, epilogue=epilogue)
    b_index = translate_node(Node(node, graph.opset)).b_index
    input_names = tuple("" if i == b_index and name in graph.constants else name for i, name in enumerate(node.input))
    variable_indices = [index for index, name in enumerate(node.input) if name not in graph.constants]
    input_count = len(node.input)

    def run_product(*inputs: Value) -> Sequence[Value]:
        operands = [None] * input_count  # None selects the op's constant
        for index in variable_indices:
            operands[index] = inputs[index]
        result = op(*operands)
        return result if isinstance(result, tuple) else (result,)

    return run_product, input_names


def fuse_dynamic_quantization(match: Match) -> Replacement | None:
    """`Cast(MatMulInteger(a, b)) * (a_scale * b_scale)` becomes a MatMulIntegerToFloat."""
    constants = match.graph.constants

    def is_supported(x: dict[str, str]) -> bool:
        quantization = match.producers.get(x["a_scale"])
        return (
            quantization is not None
            and quantization.op_name == "DynamicQuantizeLinear"
            and quantization.outputs[1] == x["a_scale"]
            and all(x[key] in constants for key in ("b", "b_scale"))
            and constants[x["b"]].ndim == 2
            and constants[x["b_scale"]].ndim <= 1
            and constants[x["b_scale"]].dtype == np.float32
        )

    product = [("MatMulInteger", "a", "b", "a_zero_point", *optional) for optional in ((), ("b_zero_point",))]
    x = match.extend(match.root_name, ("Mul", ("Cast", product), ("Mul", "a_scale", "b_scale")), is_supported)
    if not x or match.get_attributes("Cast")[0]["to"] != TensorProto.FLOAT:
        return None
    inputs = [x.get(key, "") for key in ("a", "b", "a_scale", "b_scale", "a_zero_point", "b_zero_point")]
    node = helper.make_node("MatMulIntegerToFloat", inputs, [match.root_name], domain=MICROSOFT_DOMAIN)
    return Replacement(*bind_product(node, match.graph), node)


def _match_activation(match: Match) -> tuple[Activation | None, dict[str, str]]:
    """Return the root's activation, and its variables: the input `x`, and a `bias` if the op adds one first."""
    for activation, pattern in _ACTIVATION_PATTERNS.items():
        if variables := match.extend(match.root_name, pattern):
            return activation, variables
    if match.root.op_name == "Gelu" and match.root.node is not None:
        approximation = get_attributes(match.root.node).get("approximate", b"none")
        if approximation in _GELU_APPROXIMATIONS:
            return _GELU_APPROXIMATIONS[approximation], match.extend(match.root_name, ("Gelu", "x"))
    return None, {"x": match.root_name}


def _match_constant_scale(match: Match, name: str) -> tuple[str, float]:
    """Match an optional multiplication or division by a float constant. Return its input and its factor."""

    def is_scale(x: dict[str, str]) -> bool:
        scalar = match.graph.get_scalar(x.get("factor") or x["divisor"])
        return scalar is not None and _is_float(scalar) and is_fusible_scale(scalar.item())

    x = match.extend(name, SCALED, is_scale)
    if not x:
        return name, 1.0
    value = float(match.graph.constants[x.get("factor") or x["divisor"]].item())
    return x["x"], value if "factor" in x else 1 / value


def fuse_epilogue(match: Match) -> Replacement | None:
    """`activation(scale * product + bias)` becomes one product. Each part is optional.

    The scale of an operand is not fused: applied after the product, it would change the range of the sums.
    """
    graph = match.graph
    activation, x = _match_activation(match)
    if "bias" not in x:
        x = match.extend(x["x"], ("Add", "x", "bias"), lambda y: y["bias"] in graph.constants) or x
    bias = graph.constants.get(x.get("bias", ""))
    name, alpha = _match_constant_scale(match, x["x"])
    product = match.producers.get(name)
    if product is None or product.node is None or not is_product(product.node) or ("bias" in x and bias is None):
        return None
    translation = translate_node(Node(product.node, graph.opset))
    if not translation.fuses_bias_and_activation or (bias is not None and translation.has_bias_input()):
        return None
    if name != x["x"] and not translation.fuses_alpha:
        return None
    match.steps.append(product)
    if len(match.steps) == 1:
        return None
    run_product, input_names = bind_product(product.node, graph, Epilogue(alpha, bias, activation))
    type_index = translation.get_output_type_index(0) or 0

    def run_fused(*inputs: Value) -> Sequence[Value]:
        if inputs[0].ndim < 2 or (bias is not None and bias.dtype != inputs[type_index].dtype):
            raise ValueError("a fused product needs a matrix A, and a bias of the result's dtype")
        return run_product(*inputs)

    return Replacement(run_fused, input_names)


def fuse_activation(match: Match) -> Replacement | None:
    """An activation that does not follow a product becomes one pass."""
    activation, x = _match_activation(match)
    if activation is None or activation == "relu" or match.root.op_name.startswith(MICROSOFT_DOMAIN):
        return None  # the op is already one pass

    def run_activation(value: np.ndarray) -> Sequence[Value]:
        if not value.ndim:
            raise ValueError("a constant of shape (1,) would change the shape of a scalar input")
        return (apply_activation(value, activation),)

    return Replacement(run_activation, [x["x"]])


def _match_layer_normalization(match: Match) -> tuple[dict[str, str], float, list[int]] | None:
    """Return the variables, epsilon, and the axes that must all be the last axis."""
    graph = match.graph
    root_name = match.root_name
    if any(match.root.outputs[1:3]):
        return None
    if x := match.extend(root_name, _LAYER_NORMALIZATION):
        (attributes,) = match.get_attributes(match.root.op_name)
        is_supported = attributes.get("stash_type", TensorProto.FLOAT) == TensorProto.FLOAT
        return (x, attributes.get("epsilon", 1e-5), [attributes.get("axis", -1)]) if is_supported else None
    if x := match.extend(root_name, _SKIP_LAYER_NORMALIZATION):
        return x, match.get_attributes(match.root.op_name)[0].get("epsilon", DEFAULT_EPSILON), []
    formulas = [_EXPANDED_LAYER_NORMALIZATION, _EXPANDED_RMS_NORMALIZATION]
    x = match.extend(root_name, formulas, lambda y: graph.get_scalar(y["epsilon"]) is not None)
    if any(cast["to"] != TensorProto.FLOAT for cast in match.get_attributes("Cast")):
        return None
    axes = []
    for step in match.steps:
        if step.op_name == "ReduceMean" and step.node is not None:
            attributes = get_attributes(step.node)
            step_axes = graph.constants.get(step.inputs[1], []) if step.inputs[1:] else attributes.get("axes", [])
            if np.size(step_axes) != 1 or not attributes.get("keepdims", 1):
                return None
            axes.append(int(np.ravel(step_axes)[0]))
    return (x, float(graph.constants[x["epsilon"]].item()), axes) if x else None


def fuse_layer_normalization(match: Match) -> Replacement | None:
    """A layer normalization, as one op or as its formula, and the residual Add before it become one pass."""
    constants = match.graph.constants
    found = _match_layer_normalization(match)
    if found is None:
        return None
    x, epsilon, axes = found
    if not all(x[key] in constants for key in ("scale", "bias", "input_bias") if x.get(key)):
        return None
    if "skip" not in x and match.is_exclusive(x["x"]):
        x = x | match.extend(x["x"], ("Add", "x", "skip"))
    scale = constants[x["scale"]]
    bias, input_bias = (constants.get(x.get(key, "")) for key in ("bias", "input_bias"))
    is_centered = match.root.op_name != "Mul" and not match.root.op_name.endswith("SimplifiedLayerNormalization")
    if match.get_attributes("Cast") and scale.dtype != np.float32:
        return None
    returns_sum = any(match.root.outputs[3:])
    get_normalizer = cache(lambda: LayerNormalizer(scale, bias, epsilon, input_bias, is_centered))
    positive_axes = set(axes) - {-1}

    def run_normalization(*inputs: np.ndarray) -> Sequence[Value]:
        if positive_axes and positive_axes != {max(value.ndim for value in inputs) - 1}:
            raise ValueError("the normalized axis is not the last axis")
        return get_normalizer()(*inputs, returns_sum=returns_sum)

    return Replacement(run_normalization, [x[key] for key in ("x", "skip") if key in x])


# In this order: a rule may consume the steps that an earlier one has made.
RULES = (
    fuse_attention,
    fuse_attention_op,
    fuse_dynamic_quantization,
    fuse_epilogue,
    fuse_activation,
    fuse_layer_normalization,
    replace_reference_op,
)
