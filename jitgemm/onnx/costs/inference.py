"""Finds the types and shapes that reach each product, without reading the weights.

`onnx.shape_inference.infer_shapes` loses sizes that a model computes, such as the end of a Slice, and with
them most of a transformer. So this infers one node at a time, and also computes every small constant.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)
from onnx.reference import ReferenceEvaluator

from jitgemm.onnx.errors import add_node_context
from jitgemm.onnx.models import Path, load_external_data
from jitgemm.onnx.node import get_attributes, resolve_attributes
from jitgemm.onnx.ops.extra_ops import EXTRA_OPS, FIRST_REFERENCE_OPSETS
from jitgemm.onnx.schemas import get_op_key, get_op_name, is_product, normalize_domain, normalize_node
from jitgemm.spec.shapes import Shape

_MAX_COMPUTED_SIZE = 64  # elements; enough for shapes, axes and pads


def get_static_shape(value_type: TypeProto) -> Shape | None:
    tensor = value_type.tensor_type
    if tensor.HasField("shape") and all(x.HasField("dim_value") and x.dim_value >= 0 for x in tensor.shape.dim):
        return tuple(x.dim_value for x in tensor.shape.dim)
    return None


@dataclass
class Scope:
    """The inferred types and values of one graph, or of one call of a function."""

    opsets: Mapping[str, int]
    path: str = ""  # the names of the enclosing nodes, each followed by a slash
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    callers: tuple[FunctionProto, ...] = ()
    types: dict[str, TypeProto] = field(default_factory=dict)
    values: dict[str, TensorProto] = field(default_factory=dict)

    def get_type(self, name: str) -> TypeProto:
        return self.types.get(name, TypeProto())

    def get_qualified_name(self, node: NodeProto) -> str:
        return self.path + (node.name or next(iter(node.output), node.op_type))

    def record_value(self, name: str, value_type: TypeProto, value: TensorProto | None = None) -> None:
        """Record the type, unless it would replace a static shape with a partial one, and the value if given."""
        if get_static_shape(value_type) is not None or get_static_shape(self.get_type(name)) is None:
            self.types[name] = value_type if value_type.WhichOneof("value") else self.get_type(name)
        if value is not None:
            self.values[name] = value

    def copy_values(self, names: Iterable[str], source: Scope, source_names: Iterable[str]) -> None:
        for name, source_name in zip(names, source_names, strict=False):
            if name:
                self.record_value(name, source.get_type(source_name), source.values.get(source_name))


class Inference:
    def __init__(self, model: ModelProto, sizes: Mapping[str, int], model_path: Path | None) -> None:
        """`sizes` binds symbolic sizes. `model_path` locates the model's external data."""
        self._model = model
        self._sizes = sizes
        self._model_path = model_path
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self.unknown_ops: set[str] = set()  # the visited ops that have no schema

    def find_products(self, input_shapes: Mapping[str, Shape]) -> Iterator[tuple[NodeProto, Scope]]:
        """Yield each product with its scope, which holds its inputs and output. A subgraph is visited once."""
        scope = Scope(_get_opsets(self._model.opset_import))
        self._enter_graph(self._model.graph, scope)
        for name, shape in input_shapes.items():
            scope.types[name] = helper.make_tensor_type_proto(scope.types[name].tensor_type.elem_type, shape)
            scope.values.pop(name, None)
        return self._visit_nodes(self._model.graph.node, scope)

    def _declare_types(self, declarations: Iterable[ValueInfoProto], scope: Scope) -> None:
        for declaration in declarations:
            bound = scope.types[declaration.name] = copy.deepcopy(declaration.type)
            for size in bound.tensor_type.shape.dim:
                if size.dim_param in self._sizes:
                    size.dim_value = self._sizes[size.dim_param]
                elif size.dim_value < 0:  # some exporters write -1 for an unknown size
                    size.Clear()

    def _enter_graph(self, graph: GraphProto, scope: Scope) -> None:
        inner_outputs = [x for x in graph.output if x.name not in scope.types]
        self._declare_types([*graph.value_info, *inner_outputs, *graph.input], scope)
        for tensor in graph.initializer:
            value_type = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            scope.record_value(tensor.name, value_type, self._load_small_value(tensor))
        for sparse in graph.sparse_initializer:
            scope.record_value(sparse.values.name, helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims))

    def _load_small_value(self, tensor: TensorProto) -> TensorProto | None:
        if prod(tensor.dims) > _MAX_COMPUTED_SIZE:
            return None
        if tensor.data_location == TensorProto.EXTERNAL and self._model_path:
            with suppress(OSError, ValueError):  # its file may be absent
                load_external_data(tensor, self._model_path)
        if tensor.data_location != TensorProto.EXTERNAL:
            with suppress(Exception):  # its data may be corrupt
                return numpy_helper.from_array(numpy_helper.to_array(tensor))
        return None

    def _visit_nodes(self, nodes: Sequence[NodeProto], scope: Scope) -> Iterator[tuple[NodeProto, Scope]]:
        for node in (resolve_attributes(x, scope.attributes) for x in nodes):
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._visit_function(node, function, scope)
                continue
            subgraphs = [x for x in node.attribute if x.type == AttributeProto.GRAPH]
            with suppress(Exception):  # an unknown op, or one that onnx cannot infer or run, leaves shapes unknown
                _infer_outputs(node, scope, has_subgraph=bool(subgraphs))
            for attribute in subgraphs:
                yield from self._visit_subgraph(node, attribute.name, attribute.g, scope)
            if is_product(node):
                yield node, scope
            elif not _is_known_op(node):
                self.unknown_ops.add(get_op_name(node))

    def _visit_subgraph(
        self, node: NodeProto, name: str, graph: GraphProto, scope: Scope
    ) -> Iterator[tuple[NodeProto, Scope]]:
        inner = replace(
            scope, path=f"{scope.get_qualified_name(node)}/{name}/", types=dict(scope.types), values=dict(scope.values)
        )
        self._enter_graph(graph, inner)
        if node.op_type == "Scan" and scope.opsets.get("", 0) >= 9:  # before that, it also had a batch axis
            for formal, value_type in zip(graph.input, _get_scan_body_types(node, scope), strict=False):
                inner.record_value(formal.name, value_type)
        yield from self._visit_nodes(graph.node, inner)
        condition = scope.values.get(node.input[0]) if node.op_type == "If" else None
        if condition is not None and numpy_helper.to_array(condition).all() == (name == "then_branch"):
            scope.copy_values(node.output, inner, [x.name for x in graph.output])

    def _visit_function(
        self, node: NodeProto, function: FunctionProto, scope: Scope
    ) -> Iterator[tuple[NodeProto, Scope]]:
        if any(function is caller for caller in scope.callers):
            raise add_node_context(node, ValueError("the function calls itself"))
        attributes = {x.name: x for x in (*function.attribute_proto, *node.attribute)}
        inner = Scope(
            _get_opsets(function.opset_import),
            f"{scope.get_qualified_name(node)}/",
            attributes,
            (*scope.callers, function),
        )
        self._declare_types(function.value_info, inner)
        inner.copy_values(function.input, scope, node.input)
        omitted = set(function.input) - {x for x, actual in zip(function.input, node.input, strict=False) if actual}
        yield from self._visit_nodes([_omit_inputs(x, omitted) for x in function.node], inner)
        scope.copy_values(node.output, inner, function.output)


def _get_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {normalize_domain(x.domain): x.version for x in imports}


def _get_scan_body_types(node: NodeProto, scope: Scope) -> Iterator[TypeProto]:
    """Yield the types of the states, and then of a slice of each scanned input."""
    attributes = {x.name: x for x in node.attribute}
    scan_input_count = attributes["num_scan_inputs"].i
    axes = attributes["scan_input_axes"].ints if "scan_input_axes" in attributes else [0] * scan_input_count
    for name, axis in zip(node.input, [*[None] * (len(node.input) - scan_input_count), *axes], strict=False):
        value_type = copy.deepcopy(scope.get_type(name))
        if axis is not None and value_type.tensor_type.shape.dim:
            del value_type.tensor_type.shape.dim[axis]
        yield value_type


def _omit_inputs(node: NodeProto, omitted: set[str]) -> NodeProto:
    node = copy.deepcopy(node)
    node.input[:] = ["" if name in omitted else name for name in node.input]
    return node


def _is_known_op(node: NodeProto) -> bool:
    return get_op_key(node) in EXTRA_OPS or defs.has(node.op_type, normalize_domain(node.domain))


def _infer_extra_op_outputs(node: NodeProto, scope: Scope) -> None:
    output_types = [scope.get_type(node.input[0])] * len(node.output)
    if node.op_type == "EmbedLayerNormalization":
        ids_shape = get_static_shape(output_types[0])
        table = scope.get_type(node.input[2])
        table_shape = get_static_shape(table)
        if ids_shape is None or table_shape is None:
            return
        embeddings = helper.make_tensor_type_proto(table.tensor_type.elem_type, (*ids_shape, table_shape[1]))
        output_types = [embeddings, helper.make_tensor_type_proto(TensorProto.INT32, ids_shape[:1]), embeddings]
    elif node.op_type == "GatherBlockQuantized":
        data, indices, scales = map(scope.get_type, node.input[:3])
        data_shape, ids_shape = get_static_shape(data), get_static_shape(indices)
        if data_shape is None or ids_shape is None:
            return
        bit_count = get_attributes(node).get("bits", 4) if data.tensor_type.elem_type == TensorProto.UINT8 else 8
        shape = *ids_shape, *data_shape[1:-1], data_shape[-1] * 8 // bit_count
        output_types = [helper.make_tensor_type_proto(scales.tensor_type.elem_type, shape)]
    for name, value_type in zip(node.output, output_types, strict=False):
        if name:
            scope.record_value(name, value_type)


def _infer_outputs(node: NodeProto, scope: Scope, has_subgraph: bool) -> None:
    domain, op_type = key = get_op_key(node)
    if key in EXTRA_OPS:
        _infer_extra_op_outputs(node, scope)
        return
    node = normalize_node(node)
    names = [name for name in node.input if name]
    schema = defs.get_schema(op_type, max(scope.opsets[domain], FIRST_REFERENCE_OPSETS.get(key, 0)), domain)
    types = (scope.types if has_subgraph else {}) | {name: scope.get_type(name) for name in names}
    values = {name: scope.values[name] for name in names if name in scope.values}
    imports = [helper.make_opsetid(*opset) for opset in scope.opsets.items()]
    inferred = shape_inference.infer_node_outputs(schema, node, types, values, opset_imports=imports)
    for name, value_type in inferred.items():
        scope.record_value(name, value_type)

    shapes = [get_static_shape(x) for x in inferred.values()]
    is_small = bool(shapes) and all(x is not None and prod(x) <= _MAX_COMPUTED_SIZE for x in shapes)
    if is_small and not (has_subgraph or is_product(node) or schema.non_deterministic):  # type: ignore[attr-defined]
        _compute_outputs(node, scope, values)


def _compute_outputs(node: NodeProto, scope: Scope, values: Mapping[str, TensorProto]) -> None:
    feeds = {name: numpy_helper.to_array(value) for name, value in values.items()}
    if node.op_type in ("Shape", "Size") and (shape := get_static_shape(scope.get_type(node.input[0]))) is not None:
        feeds[node.input[0]] = np.broadcast_to(False, shape)
    if all(name in feeds for name in node.input if name):
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        evaluator = ReferenceEvaluator(helper.make_graph([node], "", [], outputs), dict(scope.opsets))
        with np.errstate(all="ignore"):
            results = evaluator.run(None, feeds, intermediate=True)
        scope.values.update({x.name: numpy_helper.from_array(results[x.name]) for x in outputs})  # type: ignore[call-overload]
