"""`make_op`: one node as a function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto

from jitgemm.dispatch.dispatch_cache import DispatchCache, PlannedDispatchCache
from jitgemm.dispatch.python_entry import load_key_function
from jitgemm.onnx.constants import ConstantStore
from jitgemm.onnx.errors import INPUT_ERRORS, add_node_context, node_error_context
from jitgemm.onnx.node import Node, Operand, Outputs
from jitgemm.onnx.ops import NO_EPILOGUE, translate_node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result
from jitgemm.operands.convert import as_array, as_out
from jitgemm.operands.packed import Packed
from jitgemm.spec.shapes import Shape

PICKLE_FORMAT = 1
Input = ArrayLike | Packed | None
# Selects the operands from the inputs followed by the constants; computes the outputs from the operands.
_Binding = tuple[Callable[[tuple[Input, ...]], Operands], BoundFunction]


class Op:
    """The function of one node. Threads may share it."""

    def __init__(
        self,
        node: NodeProto,
        opset: int,
        constants: Mapping[str, Input],
        *,
        store: ConstantStore | None = None,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        """With a `store`, the constants belong to it: they are not copied, and ops share their packed weights."""
        self._proto = NodeProto.FromString(node.SerializeToString())  # a copy, which does not keep the model alive
        self._opset = opset
        with node_error_context(node):
            self._node = Node(node, opset)
            self._translation = translate_node(self._node, epilogue)
            operands = self._convert_inputs(
                [constants.get(name) if name else None for name in self._node.padded_inputs]
            )
            self._node.check_dtypes(operands)
            self._weight_indices = self._find_constant_weights(operands)
            packed = self._pack_weights(operands, store) if self._weight_indices else None
        retained = list(operands)
        for index, operand in enumerate(operands):
            if index == self._translation.b_index:
                retained[index] = packed
            elif store is None and isinstance(operand, np.ndarray):
                is_recoverable = packed is not None and index in self._translation.recoverable_indices
                retained[index] = np.empty(0, operand.dtype) if is_recoverable else operand.copy()
        self._constants = (*retained, packed)
        self._has_placeholders = store is None and packed is not None and bool(self._translation.recoverable_indices)
        self._cache = DispatchCache()
        self._bindings: dict[Hashable, _Binding] = {}  # by the key of the inputs
        self._build_key = load_key_function()

    def __call__(self, *inputs: Input, out: Result | None = None) -> np.ndarray | Any:
        """Return the node's output, or a tuple if it has several. An omitted or constant input may be None.

        `out` receives the first output, or is a tuple with an array or None for each output.
        """
        try:
            binding = self._bindings.get(self._build_key(*inputs))
            if binding is None:
                inputs = self._convert_inputs(inputs)
                binding = self._get_binding(inputs)
            select_operands, function = binding
            if isinstance(out, tuple):
                out = self._convert_out_tuple(out)
            result = function(select_operands(inputs + self._constants), out)
        except INPUT_ERRORS as error:
            raise add_node_context(self._proto, error) from None
        return result if type(result) is np.ndarray or not isinstance(result, np.generic) else np.asarray(result)

    def plan(self, *inputs: Input, out: Result | None = None) -> None:
        """Compile now, so that calls with these dtypes and the same constants never do, whatever their shapes.

        An input may be a shape tuple. Only the dtype and shape of `out` are used: it is not written.
        """
        with node_error_context(self._proto):
            examples = [self._make_example(i, x, inputs) if isinstance(x, tuple) else x for i, x in enumerate(inputs)]
            operands = self._convert_inputs(examples)
            cache = PlannedDispatchCache()
            targets = out if isinstance(out, tuple) else (out,) + (None,) * (len(self._node.outputs) - 1)
            scratch = tuple(None if (x := as_out(target)) is None else np.empty_like(x) for target in targets)
            select_operands, function = self._bind(operands, cache)
            function(select_operands(operands + self._constants), self._convert_out_tuple(scratch))
        self._cache = cache
        self._bindings = {}
        self._get_binding(operands)

    def __repr__(self) -> str:
        return f"Op({self._node.op_type}-{self._node.version}, inputs={list(self._node.inputs)})"

    def __reduce__(self) -> tuple[Callable[..., Op], tuple[int, bytes, int, dict[str, Input]]]:
        """Store the arguments of `make_op`."""
        constants: dict[str, Input] = {}
        for name, value in zip(self._node.inputs, self._recover_constants(), strict=False):
            if isinstance(value, np.ndarray):
                constants[name] = value
            elif value is not None and self._translation.transpose_b:
                b = value.unpack()
                constants.setdefault(name, b.mT if b.ndim > 1 else b)
            elif value is not None:
                constants.setdefault(name, value)  # if another input has the same name, its array is valid for both
        return _restore_op, (PICKLE_FORMAT, self._proto.SerializeToString(), int(self._opset), constants)

    def _recover_constants(self) -> tuple[Operand, ...]:
        """Return the constants, with the encoded inputs that only the packed weights hold instead of empty arrays."""
        if not self._has_placeholders:
            return self._constants
        recovered = self._translation.recover_weights(self._constants[-1])
        recovered_by_index = dict(zip(self._translation.recoverable_indices, recovered, strict=True))
        return tuple(recovered_by_index.get(index, x) for index, x in enumerate(self._constants))

    def _find_constant_weights(self, constants: Sequence[Operand]) -> tuple[int, ...]:
        """Return the indices of the inputs that make up the right operand, or () unless they are all constant."""
        b_index = self._translation.b_index
        indices = self._translation.encoded_weight_indices if b_index is None else (b_index,)
        return () if any(constants[i] is None and self._node.has_input(i) for i in indices) else indices

    def _pack_weights(self, constants: Sequence[Operand], store: ConstantStore | None) -> Packed:
        weights = [constants[index] for index in self._weight_indices]
        if store is None:
            return self._translation.pack_weights(weights)
        if isinstance(weights[0], Packed):  # the optimizer has packed it, with `transpose_b` applied
            return weights[0]
        return store.get_packed(self._translation.get_packing_key(), self._translation.pack_weights, weights)

    def _convert_inputs(self, inputs: Sequence[Input]) -> tuple[Operand, ...]:
        node = self._node
        b_index = self._translation.b_index
        if any(node.inputs[len(inputs) :]) or len(inputs) > len(node.parameters):
            raise ValueError(f"the node has the {len(node.inputs)} inputs {node.inputs}, but was given {len(inputs)}")
        return tuple(
            x if x is None or (index == b_index and isinstance(x, Packed)) else as_array(f"input {index}", x)
            for index, x in enumerate(inputs)
        )

    def _convert_out_tuple(self, out: Outputs) -> Result | None:
        """Return the only element for a node with one output."""
        names = self._node.outputs
        if len(out) != len(names) or any(x is not None and not name for x, name in zip(out, names, strict=True)):
            raise ValueError(f"a tuple out needs an element for each of the outputs {names}, None for an omitted one")
        return out if len(out) > 1 else out[0]

    def _make_example(self, index: int, shape: Shape, inputs: Sequence[Input]) -> Input:
        """Return an array with the dtype of an input or constant that it must match, or else a default dtype."""
        if index >= len(self._node.parameters):
            return None  # `_convert_inputs` reports the number of inputs
        type_variables = [parameter.type_str for parameter in self._node.parameters]
        known = [*zip(type_variables, inputs, strict=False), *zip(type_variables, self._constants, strict=False)]
        matching = [x for variable, x in known if variable == type_variables[index]]
        allowed = self._node.get_allowed_dtypes(index)
        dtypes = [x.dtype for x in matching if isinstance(x, np.ndarray | np.generic | Packed)]
        dtype = [*dtypes, *[np.dtype(x) for x in (np.float32, np.uint8) if x in allowed], *allowed][0]
        return np.full(shape, dtype.kind not in "iu", dtype)  # valid as a scale if float, and as an index if integer

    def _get_binding(self, inputs: tuple[Operand, ...]) -> _Binding:
        key = self._build_key(*inputs)
        return self._bindings.get(key) or self._bindings.setdefault(key, self._bind(inputs, self._cache))

    def _bind(self, inputs: tuple[Operand, ...], cache: DispatchCache) -> _Binding:
        node = self._node
        input_count = len(inputs)
        values = inputs + self._constants
        is_passed = [i < input_count and inputs[i] is not None for i in range(len(node.parameters))]
        sources = [i if is_passed[i] else input_count + i for i in range(len(node.parameters))]
        node.check_presence([values[i] for i in sources])
        node.check_dtypes([values[i] for i in sources])
        is_prepacked = bool(self._weight_indices) and not any(is_passed[i] for i in self._weight_indices)
        if is_prepacked:
            sources[self._weight_indices[0]] = len(values) - 1
        elif not all(is_passed[i] for i in self._translation.recoverable_indices):
            self._constants = self._recover_constants()
            self._has_placeholders = False
        select_operands = itemgetter(*sources) if len(sources) > 1 else itemgetter(slice(sources[0], sources[0] + 1))
        return select_operands, self._translation.bind(cache, select_operands(values), is_prepacked)


def make_op(node: NodeProto, opset: int, constants: Mapping[str, Input] | None = None) -> Op:
    """Return a product's node as a function `op(*inputs, out=None)`.

    `opset` is the model's version of ONNX's default domain. `constants` maps input names to arrays,
    which are copied or packed now. Names that the node does not use are ignored.
    """
    if not isinstance(node, NodeProto):
        raise TypeError(f"node must be an onnx.NodeProto, not {type(node).__name__}")
    return Op(node, opset, {} if constants is None else constants)


def _restore_op(version: int, *fields: Any) -> Op:
    if version != PICKLE_FORMAT:
        raise ValueError(f"this Op was stored in format {version}, which needs a newer jitgemm")
    serialized_node, opset, constants = fields
    return Op(NodeProto.FromString(serialized_node), opset, constants)


_restore_op.__module__ = "jitgemm.onnx"  # stored pickles name the package, so that this module may move
