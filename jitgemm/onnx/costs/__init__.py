"""`cost`: the shape, FLOPs and bytes of each product in a model."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from jitgemm.onnx.costs.inference import Inference, Scope, get_static_shape
from jitgemm.onnx.errors import file_error_context, node_error_context
from jitgemm.onnx.models import Path, load_structure
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops import translate_node
from jitgemm.spec.shapes import Shape

InputShapes = Mapping[str, Sequence[int] | int]


class Cost(NamedTuple):
    """One product. A field that cannot be inferred is None."""

    name: str  # the node's, or else its output's; in a subgraph or a function, after the path that leads there
    op_type: str
    shape: Shape | None  # of the first output
    flops: int | None
    nbytes: int | None  # each input and output once


class CostReport(NamedTuple):
    """The rows, and the possible causes of unknown counts."""

    rows: list[Cost]
    unknown_ops: list[str]  # ops without a schema: they may be products, and their outputs are not inferred
    unbound_sizes: list[str]  # symbolic sizes of the graph's inputs, and inputs with a size that has no name


def cost(model: ModelProto | Path, input_shapes: InputShapes | None = None) -> list[Cost]:
    """Return a row for each node that `make_op` supports. No weight is read and nothing compiles.

    `input_shapes` maps an input's name to its shape, or a symbolic size's name to a number.
    """
    return build_cost_report(model, input_shapes or {}).rows


def build_cost_report(model: ModelProto | Path, input_shapes: InputShapes) -> CostReport:
    if isinstance(model, ModelProto):
        return _measure_model(model, input_shapes, None)
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be an onnx.ModelProto or a path, not {type(model).__name__}")
    structure = load_structure(model)
    with file_error_context(os.fspath(model)):
        return _measure_model(structure, input_shapes, model)


def _measure_model(model: ModelProto, input_shapes: InputShapes, model_path: Path | None) -> CostReport:
    shapes, sizes = _bind_sizes(model.graph, input_shapes)
    inference = Inference(model, sizes, model_path)
    rows = []
    for node, scope in inference.find_products(shapes):
        with node_error_context(node):
            rows.append(Cost(scope.get_qualified_name(node), node.op_type, *_measure_node(node, scope)))
    return CostReport(rows, sorted(inference.unknown_ops), _find_unbound_sizes(model.graph, shapes, sizes))


def _find_unbound_sizes(graph: GraphProto, shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> list[str]:
    names = []
    bound_inputs = {*shapes, *(x.name for x in graph.initializer)}
    for value in graph.input:
        tensor = value.type.tensor_type
        if value.name not in bound_inputs and value.type.HasField("tensor_type"):
            dims = [x for x in tensor.shape.dim if not x.HasField("dim_value") or x.dim_value < 0]
            names += [x.dim_param or value.name for x in dims if x.dim_param not in sizes]
            names += [] if tensor.HasField("shape") else [value.name]
    return list(dict.fromkeys(names))


def _bind_sizes(graph: GraphProto, input_shapes: InputShapes) -> tuple[dict[str, Shape], dict[str, int]]:
    """Return the shapes of inputs, and the symbolic sizes that were given or follow from those shapes."""
    inputs = {x.name: x.type.tensor_type for x in graph.input}
    declared = (*graph.input, *graph.value_info, *graph.output)
    symbols = {size.dim_param for x in declared for size in x.type.tensor_type.shape.dim if size.dim_param}
    shapes: dict[str, Shape] = {}
    sizes: dict[str, int] = {}

    def bind_symbol(symbol: str, size: int) -> None:
        if sizes.setdefault(symbol, size) != size:
            raise ValueError(f"{symbol!r} is given as both {sizes[symbol]} and {size}")

    for name, value in input_shapes.items():
        shape = _parse_shape(name, value)
        if name in symbols and np.ndim(value) == 0:
            bind_symbol(name, shape[0])
            continue
        if name not in inputs:
            known = sorted(x.dim_param for tensor in inputs.values() for x in tensor.shape.dim if x.dim_param)
            raise ValueError(
                f"{name!r} is neither one of the inputs {sorted(inputs.keys() - {x.name for x in graph.initializer})} "
                f"nor, with one number, one of the sizes {list(dict.fromkeys(known))}"
            )
        shapes[name] = shape
        dims = inputs[name].shape.dim
        has_size_mismatch = any(x.dim_value > 0 and x.dim_value != size for x, size in zip(dims, shape, strict=False))
        if has_size_mismatch or (inputs[name].HasField("shape") and len(dims) != len(shape)):
            pattern = ", ".join(map(helper.printable_dim, dims))
            raise ValueError(f"input {name!r} has shape ({pattern}), which is incompatible with {shape}")
        for x, size in zip(dims, shape, strict=False):
            if x.dim_param:
                bind_symbol(x.dim_param, size)
    return shapes, sizes


def _parse_shape(name: str, value: Any) -> Shape:
    sizes = [value] if np.ndim(value) == 0 else value
    if not all(isinstance(size, numbers.Integral) and 0 <= int(size) < 2**63 for size in sizes):
        raise ValueError(f"{name!r} is given as {value!r}, but a size is an integer from 0 to 2**63 - 1")
    return tuple(map(int, sizes))


def _measure_node(proto: NodeProto, scope: Scope) -> tuple[Shape | None, int | None, int | None]:
    """Return the first output's shape, the FLOPs and the bytes. Record the outputs' types, which onnx may not infer."""
    translation = translate_node(Node(proto, scope.opsets.get("", 0)))
    names = translation.node.padded_inputs
    shapes = [get_static_shape(scope.get_type(names[index])) for index in translation.shape_indices]
    flops = None
    if None not in shapes:
        output_shapes, flops = translation.infer_cost(*[x for x in shapes if x is not None])
        for index, (name, shape) in enumerate(zip(proto.output, output_shapes, strict=False)):
            if name and shape is not None:
                type_index = translation.get_output_type_index(index)
                source = None if type_index is None else scope.get_type(names[type_index])
                element_type = TensorProto.INT32 if source is None else source.tensor_type.elem_type
                scope.record_value(name, helper.make_tensor_type_proto(element_type, shape))
    nbytes = sum_counts([_count_bytes(scope.get_type(name)) for name in (*proto.input, *proto.output) if name])
    return get_static_shape(scope.get_type(proto.output[0])), flops, nbytes


def sum_counts(counts: Sequence[int | None]) -> int | None:
    """Return None if any count is unknown."""
    return None if None in counts else sum(filter(None, counts))


def _count_bytes(value_type: TypeProto) -> int | None:
    shape = get_static_shape(value_type)
    element_type = value_type.tensor_type.elem_type
    if shape is None or not element_type:
        return None
    return prod(shape) * helper.tensor_dtype_to_np_dtype(element_type).itemsize
