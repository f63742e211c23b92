"""ONNX's reference evaluator, with the products on jitgemm's kernels."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, defs
from onnx.external_data_helper import ExternalDataInfo
from onnx.model_container import ModelContainer
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpFunction, OpRun, RuntimeContextError
from onnx.reference.ops import load_op

from jitgemm.jit.lock import cached_property
from jitgemm.onnx.constants import ConstantStore, make_read_only
from jitgemm.onnx.errors import (
    UnsupportedError,
    add_node_context,
    collect_unsupported_nodes,
    file_error_context,
    wrap_node_errors,
)
from jitgemm.onnx.graph.optimizer import build_program
from jitgemm.onnx.graph.patterns import Graph
from jitgemm.onnx.graph.program import Program, Step, find_free_names
from jitgemm.onnx.models import Path
from jitgemm.onnx.node import Attributes, Value
from jitgemm.onnx.ops.adapters import CORRECTED_OPS, find_adapter
from jitgemm.onnx.ops.extra_ops import EXTRA_OPS, FIRST_REFERENCE_OPSETS
from jitgemm.onnx.runners import AdapterRunner, ExtraOpRunner, ProductRunner, RunParams, UnsupportedRunner
from jitgemm.onnx.schemas import get_op_key, get_op_name, is_product, normalize_domain, normalize_node

Model = ModelProto | GraphProto | FunctionProto | NodeProto | ModelContainer | bytes | Path
_MAX_PROGRAM_COUNT = 128
_FIRST_NUMPY_BROADCAST_OPSET = 7


def _get_function_key(domain: str, name: str, overload: str) -> tuple[str, str]:
    return normalize_domain(domain), f"{name}:{overload}" if overload else name


class _FunctionTable(dict[tuple[str, str], ReferenceEvaluator]):
    """Adds a function's overload to the key under which the reference evaluator stores it."""

    def __setitem__(self, key: tuple[str, str], evaluator: ReferenceEvaluator) -> None:
        super().__setitem__(_get_function_key(*key, evaluator.proto_.overload), evaluator)


class Evaluator(ReferenceEvaluator):
    """`onnx.reference.ReferenceEvaluator`, in which jitgemm runs the products of every graph and function.

    The first run for a set of outputs folds constants, packs weights and fuses nodes.
    """

    def __init__(self, model: Model, *args: Any, **kwargs: Any) -> None:
        self._store = ConstantStore()
        self._programs: dict[Hashable, Program] = {}
        self._is_outermost = True
        error_context: AbstractContextManager[None] = nullcontext()
        if isinstance(model, str | os.PathLike):
            error_context = file_error_context(os.fspath(model))
            model = self._store.mapped_weights.load_model(model)
        with error_context, collect_unsupported_nodes():
            super().__init__(model, *args, **kwargs)
        self._store.add_arrays(self.rt_inits_.values())
        self._store.add_arrays(getattr(x, "value", None) for x in self.rt_nodes_ if x.op_type == "Constant")
        for evaluator in self._find_nested_evaluators():
            self._store.add_arrays(list(evaluator._store.arrays.values()))
            evaluator._store = self._store
            evaluator._is_outermost = False

    @property
    def functions_(self) -> dict[tuple[str, str], ReferenceEvaluator]:
        return self._functions

    @functions_.setter
    def functions_(self, functions: Mapping[tuple[str, str], ReferenceEvaluator]) -> None:
        self._functions = _FunctionTable(functions)

    def run(
        self,
        output_names: Sequence[str] | None,
        feed_inputs: dict[str, Value],
        attributes: Attributes | None = None,
        intermediate: bool = False,
        check_shape_annotations: bool | None = None,
        _bindings: Any = None,
    ) -> Any:
        """As `ReferenceEvaluator.run`."""
        if self._is_outermost:
            self._store.mapped_weights.check_files()
        checks_shapes = self.check_shape_annotations_ if check_shape_annotations is None else check_shape_annotations
        observes_every_node = intermediate or self.verbose or checks_shapes or _bindings is not None
        if not (observes_every_node or self._has_linked_attribute):
            program = self._get_program(self.output_names if output_names is None else output_names, feed_inputs)
            if all(name in feed_inputs for name in program.input_names):  # else the reference reports the name
                return _copy_if_read_only(program.run(feed_inputs))
        results = super().run(output_names, feed_inputs, attributes, intermediate, check_shape_annotations, _bindings)
        return results if intermediate else _copy_if_read_only(results)

    def retrieve_external_data(self, initializer: TensorProto) -> np.ndarray:
        if (array := self._store.mapped_weights.arrays.get(initializer.name)) is not None:
            return array
        if self.container_ is None:
            location = ExternalDataInfo(initializer).location
            raise ValueError(
                f"{initializer.name!r} is stored in {location}, which was not loaded: pass the model's path"
            )
        return super().retrieve_external_data(initializer)

    def _init(self) -> None:
        if isinstance(self.proto_, NodeProto) and self.proto_.domain == "ai.onnx":
            self.opsets_ = {"": defs.onnx_opset_version()}
        self.opsets_ = {normalize_domain(domain): version for domain, version in self.opsets_.items()}
        super()._init()
        self._has_linked_attribute = self.has_linked_attribute
        self.rt_inits_ = {name: make_read_only(x) for name, x in self.rt_inits_.items()}
        for runner in self.rt_nodes_:
            runner.run = wrap_node_errors(runner.onnx_node, runner.run)
            if runner.op_type == "Constant" or isinstance(runner, OpFunction):  # these may return an attribute
                for value in vars(runner).values():
                    if isinstance(value, np.ndarray):
                        value.flags.writeable = False

    def _load_impl(self, node: NodeProto, input_types: TypeProto | None = None) -> Callable[..., OpRun]:
        """Unlike `new_ops`, this reaches model-local functions, because they get an evaluator of the same class."""
        try:
            return partial(_create_runner, self._find_runner_type(node, input_types))
        except RuntimeContextError:  # the reference evaluator's signal to call again with input types
            raise
        except RuntimeError as error:
            return partial(_report_unsupported_node, add_node_context(node, UnsupportedError(error)))

    def _find_runner_type(self, node: NodeProto, input_types: TypeProto | None) -> Callable[..., OpRun]:
        domain, op_type = key = get_op_key(node)
        if domain not in self.opsets:
            raise UnsupportedError(f"the domain {domain!r} has no opset import")
        opset = self.opsets[domain]
        if key not in self.new_ops_:
            defaults = {x.name: x for x in getattr(self.proto_, "attribute_proto", ())}
            if function := self.functions_.get(_get_function_key(*key, node.overload)):
                return partial(OpFunction, impl=function)
            if is_product(node):
                opset = self.opsets.get("", 0)
                return partial(ProductRunner, opset=opset, get_store=lambda: self._store, defaults=defaults)
            if key in EXTRA_OPS:
                return partial(ExtraOpRunner, defaults=defaults)
            if key in FIRST_REFERENCE_OPSETS:
                return load_op(domain, op_type, max(opset, FIRST_REFERENCE_OPSETS[key]))
            if key in CORRECTED_OPS:
                return CORRECTED_OPS[key]
            if key in self.functions_:
                raise UnsupportedError(f"the function has no overload {node.overload!r}")
            if (adapter := find_adapter(node, opset)) and defs.has(op_type, opset):
                return partial(AdapterRunner, defaults=defaults, opset=opset, adapter=adapter)
        try:
            return super()._load_impl(normalize_node(node), input_types)
        except RuntimeContextError:
            raise
        except (RuntimeError, ValueError):
            raise UnsupportedError(f"{get_op_name(node)} has no implementation at opset {opset}") from None

    def _find_nested_evaluators(self) -> Iterator[Evaluator]:
        """Yield the evaluators of all subgraphs and functions that this one runs."""
        for runner in self.rt_nodes_:
            for nested in vars(runner).values():
                if isinstance(nested, Evaluator) and nested is not self:
                    yield nested
                    yield from nested._find_nested_evaluators()

    @cached_property
    def _steps(self) -> list[Step]:
        return [self._make_step(runner) for runner in self.rt_nodes_]

    @cached_property
    def _external_names(self) -> list[str]:
        """The inputs, and in a subgraph the names that it captures."""
        return [name for name in find_free_names(self._steps) if name not in self.rt_inits_]

    def _make_step(self, runner: OpRun) -> Step:
        node = runner.onnx_node
        inputs = tuple(runner.input)
        outputs = tuple(runner.output)
        if runner.need_context():
            captured = tuple(_find_captured_names(node))

            def run_with_context(*values: Value) -> Sequence[Value]:
                context = dict(zip(captured, values[len(inputs) :], strict=True))
                return runner.run(*values[: len(inputs)], context=context)

            return Step(run_with_context, inputs + captured, outputs)
        key = get_op_key(node)
        is_custom = key in self.new_ops_ or _get_function_key(*key, node.overload) in self.functions_
        has_old_broadcast = self.opsets.get("", 0) < _FIRST_NUMPY_BROADCAST_OPSET and hasattr(runner, "axis")
        if is_custom or has_old_broadcast or runner.has_subgraph:
            return Step(runner.run, inputs, outputs)
        return Step(runner.run, inputs, outputs, node, get_op_name(node))

    def _get_program(self, output_names: Sequence[str], feeds: Mapping[str, Value]) -> Program:
        """Return the program for these outputs and for the values that are constant, given these feeds."""
        get_token = self._store.get_token
        constant_feeds = {name: feeds[name] for name in self._external_names if get_token(feeds.get(name))}
        overridden = frozenset(name for name in feeds if name in self.rt_inits_)
        key = tuple(output_names), overridden, tuple(constant_feeds), *map(get_token, constant_feeds.values())
        program = self._programs.get(key)
        if program is None:
            constants = {name: x for name, x in self.rt_inits_.items() if name not in overridden} | constant_feeds
            program = build_program(
                Graph(self._steps, tuple(output_names), constants, self.opsets.get("", 0), self._store)
            )
            if len(self._programs) >= _MAX_PROGRAM_COUNT:
                self._programs.clear()
            self._programs[key] = program
        return program


def _create_runner(runner_type: Callable[..., OpRun], node: NodeProto, run_params: RunParams) -> OpRun:
    try:
        return wrap_node_errors(node, runner_type)(node, run_params)
    except RuntimeError as error:
        return _report_unsupported_node(error, node, run_params)


def _report_unsupported_node(error: Exception, node: NodeProto, run_params: RunParams) -> OpRun:
    with collect_unsupported_nodes() as errors:
        errors.append(error)
    return UnsupportedRunner(node, run_params, {})


def _find_captured_names(node: NodeProto) -> set[str]:
    """Return the names that the node's subgraphs read from the enclosing graphs."""
    captured: set[str] = set()
    for attribute in node.attribute:
        graphs: Sequence[GraphProto] = [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs
        for graph in graphs:
            defined = {"", *(x.name for x in graph.input), *(x.name for x in graph.initializer)}
            for inner in graph.node:
                captured |= {*inner.input, *_find_captured_names(inner)} - defined
                defined.update(inner.output)
            captured |= {x.name for x in graph.output} - defined
    return captured


def _copy_if_read_only(value: Value) -> Value:
    """Every array that an evaluator retains is read-only, and so are its views."""
    if isinstance(value, list):
        return [_copy_if_read_only(x) for x in value]
    return value.copy() if isinstance(value, np.ndarray) and not value.flags.writeable else value
