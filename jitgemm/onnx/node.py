"""A product's node, validated against the schema of its version."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper

from jitgemm.onnx.schemas import get_schema, validate_node
from jitgemm.operands.packed import Packed
from jitgemm.spec.shapes import Shape

Operand = np.ndarray | Packed | None
Outputs = tuple[np.ndarray | None, ...]
Value = Any  # an ndarray, or one of ONNX's other kinds of value: a list, a dict, a sparse tensor or None
Attributes = dict[str, Any]  # by name; the op's schema gives the type of each value


def get_attributes(proto: NodeProto) -> Attributes:
    return {x.name: helper.get_attribute_value(x) for x in proto.attribute}


def get_default_attributes(schema: defs.OpSchema) -> Attributes:
    defaults = [x.default_value for x in schema.attributes.values() if x.default_value.type]
    return {x.name: helper.get_attribute_value(x) for x in defaults}


def resolve_attributes(proto: NodeProto, call_attributes: Mapping[str, AttributeProto]) -> NodeProto:
    """Replace the attribute references of a node in a function body. Those that the call omits are dropped."""
    if not any(attribute.ref_attr_name for attribute in proto.attribute):
        return proto
    resolved = helper.make_node(proto.op_type, proto.input, proto.output, proto.name, domain=proto.domain)
    resolved.overload = proto.overload
    for attribute in proto.attribute:
        source = call_attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved


class Node:
    def __init__(self, proto: NodeProto, opset: int) -> None:
        self.schema = get_schema(proto, opset)
        validate_node(proto, self.schema)
        self.op_type = proto.op_type
        self.version = self.schema.since_version
        self.attributes = get_default_attributes(self.schema) | get_attributes(proto)
        self.inputs = tuple(proto.input)
        self.outputs = tuple(proto.output)
        formal = list(self.schema.inputs)
        self.parameters = formal + formal[-1:] * (len(self.inputs) - len(formal))  # the last one may be variadic
        self.padded_inputs = self.inputs + ("",) * (len(formal) - len(self.inputs))  # a name for each parameter

    def has_input(self, index: int) -> bool:
        return any(self.inputs[index : index + 1])

    def has_output(self, index: int) -> bool:
        return any(self.outputs[index : index + 1])

    def format_input(self, index: int) -> str:
        return f"input {index} ({self.inputs[index]!r})"

    def get_allowed_dtypes(self, index: int) -> list[np.dtype]:
        name = self.parameters[index].type_str
        allowed = next((x.allowed_type_strs for x in self.schema.type_constraints if x.type_param_str == name), [name])
        codes = (TensorProto.DataType.Value(x.removeprefix("tensor(").removesuffix(")").upper()) for x in allowed)
        return [helper.tensor_dtype_to_np_dtype(code) for code in codes]

    def check_presence(self, operands: Sequence[Operand]) -> None:
        for index, (operand, parameter) in enumerate(zip(operands, self.parameters, strict=True)):
            if operand is None and parameter.option != defs.OpSchema.FormalParameterOption.Optional:
                raise ValueError(f"{self.format_input(index)} is None, but is neither optional nor a constant")
            if operand is not None and not self.has_input(index):
                raise ValueError(f"input {index} ({parameter.name}) was given, but the node omits it")

    def check_dtypes(self, operands: Sequence[Operand]) -> None:
        first_by_type_variable: dict[str, tuple[int, str]] = {}
        for index, operand in enumerate(operands):
            if operand is None:
                continue
            name = operand.dtype.name
            allowed = [dtype.name for dtype in self.get_allowed_dtypes(index)]
            prefix = f"{self.format_input(index)} has type {name}"
            if name not in allowed:
                raise TypeError(f"{prefix}, but {self.op_type}-{self.version} takes {', '.join(allowed)}")
            if name.startswith("float8"):
                raise TypeError(f"{prefix}, and ONNX gives no rule for a quantized product in float8")
            first_index, expected = first_by_type_variable.setdefault(self.parameters[index].type_str, (index, name))
            if name != expected:
                raise TypeError(f"{prefix}, but must match {self.format_input(first_index)} of type {expected}")

    def check_rank(self, index: int, shape: Shape, *allowed_ranks: int) -> None:
        if len(shape) not in allowed_ranks:
            expected = "a matrix" if allowed_ranks == (2,) else f"rank {' or '.join(map(str, allowed_ranks))}"
            raise ValueError(
                f"{self.format_input(index)} has shape {shape}, but {self.op_type}-{self.version} takes {expected}"
            )

    def check_shape(self, index: int, operand: Operand, expected_shape: Shape) -> None:
        if operand is not None and operand.shape != expected_shape:
            raise ValueError(f"{self.format_input(index)} has shape {operand.shape}, but must have {expected_shape}")

    def check_size(self, index: int, operand: np.ndarray | None, expected_size: int) -> None:
        if operand is not None and operand.size != expected_size:
            raise ValueError(
                f"{self.format_input(index)} has shape {operand.shape}, but its size must be {expected_size}"
            )
