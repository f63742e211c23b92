"""jitgemm's ops behind the reference evaluator's interface for one node.

The classes override `run`, because the inherited method replaces the message of every TypeError.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from onnx import AttributeProto, NodeProto, defs, helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from jitgemm.onnx.constants import ConstantStore
from jitgemm.onnx.node import Attributes, Outputs, Value, get_attributes, get_default_attributes, resolve_attributes
from jitgemm.onnx.op import Op
from jitgemm.onnx.ops.adapters import Adapter
from jitgemm.onnx.ops.extra_ops import EXTRA_OPS
from jitgemm.onnx.schemas import get_op_key

RunParams = dict[str, object]  # the reference evaluator's options for its runners


class _Runner(OpRun):
    op_schema = None  # else the base class applies the schema of the default domain's op with the same name

    def __init__(self, node: NodeProto, run_params: RunParams, defaults: Mapping[str, AttributeProto]) -> None:
        """`defaults` has the default attributes of the enclosing function."""
        self._defaults = defaults
        self._link_types = {x.ref_attr_name: x.type for x in node.attribute if x.ref_attr_name}
        super().__init__(node, run_params)

    def run(self, *inputs: Value, linked_attributes: Attributes | None = None, **_: object) -> Outputs:
        return self._run(*inputs, **(linked_attributes or {}))

    def _resolve_node(self, call_attributes: Attributes) -> NodeProto:
        linked = {
            name: helper.make_attribute(name, call_attributes[name], attr_type=link_type)
            for name, link_type in self._link_types.items()
            if call_attributes.get(name) is not None
        }
        return resolve_attributes(self.onnx_node, {**self._defaults, **linked})


class ProductRunner(_Runner):
    """Has an op for each combination of constants and attributes, since a function may have many callers."""

    def __init__(
        self,
        node: NodeProto,
        run_params: RunParams,
        defaults: Mapping[str, AttributeProto],
        opset: int,
        get_store: Callable[[], ConstantStore],
    ) -> None:
        self._opset = opset
        self._get_store = get_store
        self._ops: dict[Hashable, Op] = {}
        super().__init__(node, run_params, defaults)
        if not self._link_types:
            Op(node, opset, {})  # an invalid node is rejected while the model loads

    def _run(self, /, *inputs: Value, **call_attributes: object) -> Outputs:
        store = self._get_store()
        tokens = tuple(map(store.get_token, inputs))
        key = tokens, tuple([repr(call_attributes.get(name)) for name in self._link_types])
        op = self._ops.get(key)
        if op is None:
            node = self._resolve_node(call_attributes)
            constants = {name: x for name, x, token in zip(node.input, inputs, tokens, strict=True) if token}
            op = self._ops[key] = Op(node, self._opset, constants, store=store)
        result = op(*[None if token else x for x, token in zip(inputs, tokens, strict=True)])
        return result if isinstance(result, tuple) else (result,)


class ExtraOpRunner(_Runner):
    def __init__(self, node: NodeProto, run_params: RunParams, defaults: Mapping[str, AttributeProto]) -> None:
        self._op = EXTRA_OPS[get_op_key(node)]
        self._op.check_node(node)
        super().__init__(node, run_params, defaults)

    def _run(self, /, *inputs: Value, **call_attributes: object) -> Outputs:
        return self._op.run(*inputs, **get_attributes(self._resolve_node(call_attributes)))


class AdapterRunner(_Runner):
    def __init__(
        self,
        node: NodeProto,
        run_params: RunParams,
        defaults: Mapping[str, AttributeProto],
        opset: int,
        adapter: Adapter,
    ) -> None:
        super().__init__(node, run_params, defaults)
        self._adapter = adapter
        self._schema_defaults = get_default_attributes(defs.get_schema(node.op_type, opset))
        self._fixed_attributes = None if self._link_types else self._get_attributes({})

    def _get_attributes(self, call_attributes: Attributes) -> Attributes:
        attributes = self._schema_defaults | get_attributes(self._resolve_node(call_attributes))
        attributes.pop("consumed_inputs", None)  # a hint for memory reuse, below opset 6
        return {name: x.decode() if isinstance(x, bytes) else x for name, x in attributes.items()}

    def _run_newest_version(self, *inputs: Value, **attributes: object) -> Outputs:
        runner_type = load_op("", "Resize" if self.op_type == "Upsample" else self.op_type)
        return runner_type.create(len(inputs), len(self.output), **attributes).run(*inputs)

    def _run(self, /, *inputs: Value, **call_attributes: object) -> Outputs:
        attributes = self._fixed_attributes or self._get_attributes(call_attributes)
        return self._adapter(self._run_newest_version, *inputs, **attributes)


class UnsupportedRunner(_Runner):
    """A placeholder with which a model continues to load, so that all of its unsupported nodes are reported."""

    def _run(self, /, *inputs: Value, **call_attributes: object) -> Outputs:
        raise NotImplementedError
