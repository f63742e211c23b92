"""Turns the steps of a graph into a program: constant folding, fusion, and caching of shape arithmetic."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
from onnx import defs

from jitgemm.onnx.constants import make_read_only
from jitgemm.onnx.graph.fusion import RULES, bind_product
from jitgemm.onnx.graph.patterns import Graph, apply_rule, find_consumers
from jitgemm.onnx.graph.program import SHAPE_EXPRESSION, Program, Step, StepFunction, remove_dead_steps
from jitgemm.onnx.graph.quantized_weights import pack_dequantized_weights
from jitgemm.onnx.graph.repeated_heads import detach_shape_readers
from jitgemm.onnx.node import Value
from jitgemm.onnx.schemas import is_product
from jitgemm.operands.packed import Packed

_MAX_EXPRESSION_STEP_COUNT = 32  # bounds the steps that a cache miss repeats
_MAX_COMPARED_SIZE = 16  # elements of a constant; a larger one is compared by name
_MAX_CACHED_SHAPE_COUNT = 256  # for each shape expression, like the next limit
_MAX_CACHED_BYTES = 1 << 20  # enough for position embeddings


def build_program(graph: Graph) -> Program:
    graph = _fold_constants(graph._replace(steps=remove_dead_steps(graph.steps, graph.output_names)))
    graph = _cache_shape_expressions(graph._replace(steps=[_bind_product(step, graph) for step in graph.steps]))
    graph = detach_shape_readers(graph)
    for rule in RULES:
        graph = apply_rule(graph, rule)
    graph.store.mapped_weights.release_pages()
    return Program(graph.steps, graph.constants, graph.output_names)


def _is_pure(step: Step) -> bool:
    """Return whether the step is a standard op whose outputs depend only on its inputs."""
    return step.node is not None and defs.has(step.op_name) and not defs.get_schema(step.op_name).non_deterministic  # type: ignore[attr-defined]


def _fold_constants(graph: Graph) -> Graph:
    constants = dict(graph.constants)
    steps = []
    read_counts = Counter(chain(graph.output_names, *(step.inputs for step in graph.steps)))
    consumers = find_consumers(graph)
    for step in graph.steps:
        if step.op_name == "Transpose" and isinstance(constants.get(step.outputs[0]), Packed):
            continue  # `pack_dequantized_weights` has applied it
        inputs = [constants.get(name) for name in step.inputs]
        is_constant = all(isinstance(x, np.ndarray) for x, name in zip(inputs, step.inputs, strict=True) if name)
        if step.node is not None and is_constant and _is_pure(step):
            if packed := pack_dequantized_weights(step, inputs, consumers, graph):
                constants.update(packed)  # type: ignore[arg-type]  # only products read it
                continue
            # Equal nodes share their outputs, so that a weight which two nodes transpose is still packed once.
            op_key: Hashable = step.run
            if inputs:
                attributes = tuple(x.SerializeToString() for x in step.node.attribute)
                op_key = step.op_name, graph.opset, attributes, len(step.outputs)
            outputs: Sequence[Value] = inputs
            if step.op_name != "Identity":
                outputs = graph.store.get_folded(op_key, step.run, inputs, len(step.outputs))
            if all(isinstance(x, np.ndarray) for x in outputs):
                constants.update((name, x) for name, x in zip(step.outputs, outputs, strict=False) if name)
                for name in step.inputs:
                    read_counts[name] -= 1
                    if not read_counts[name]:  # releasing it now lowers the peak memory use
                        constants.pop(name, None)
                continue
        steps.append(step)
    return graph._replace(steps=steps, constants=constants)


def _bind_product(step: Step, graph: Graph) -> Step:
    if step.node is None or not is_product(step.node):
        return step
    run_product, input_names = bind_product(step.node, graph)
    return replace(step, run=run_product, inputs=input_names)


def _cache_shape_expressions(graph: Graph) -> Graph:
    """Replace each value that depends only on constants and on the shapes of tensors with a lookup by those shapes.

    Exporters write several such nodes for every Reshape. In a small model they take longer than the products.
    """
    expressions: dict[str, list[Step]] = {}  # the steps that compute each such value, in order
    steps = []
    functions: dict[Hashable, StepFunction] = {}
    for step in graph.steps:
        variables = [name for name in step.inputs if name and name not in graph.constants]
        if not _is_pure(step) or not (step.op_name == "Shape" or all(name in expressions for name in variables)):
            steps.append(step)
            continue
        expression = [*dict.fromkeys(x for name in variables for x in expressions.get(name, ())), step]
        if len(expression) <= _MAX_EXPRESSION_STEP_COUNT:
            expressions.update(dict.fromkeys(step.outputs, expression))
        steps.append(step if len(expression) == 1 else _make_cached_step(expression, graph, functions))
    return graph._replace(steps=remove_dead_steps(steps, graph.output_names))


def _get_expression_key(expression: Sequence[Step], constants: Mapping[str, np.ndarray]) -> Hashable:
    """Return a key that is equal for expressions that differ only in their names."""
    indices = {"": 0}

    def get_value_key(name: str) -> Hashable:
        if (x := constants.get(name)) is None:
            return indices.setdefault(name, len(indices))
        return (x.dtype, x.shape, x.tobytes()) if x.size <= _MAX_COMPARED_SIZE else name

    return tuple(
        (
            step.op_name,
            len(step.inputs),
            *map(get_value_key, (*step.inputs, *step.outputs)),
            *[x.SerializeToString() for x in step.node.attribute],
        )
        for step in expression
        if step.node is not None
    )


def _make_cached_step(expression: Sequence[Step], graph: Graph, functions: dict[Hashable, StepFunction]) -> Step:
    """Equal expressions share a function in `functions`, so a decoder's new length is a miss in only one layer."""
    program = Program(expression, graph.constants, expression[-1].outputs)
    results: dict[Hashable, Sequence[Value]] = {}
    cached_bytes = 0

    def run_cached(*tensors: np.ndarray) -> Sequence[Value]:
        nonlocal cached_bytes
        key = tuple([x.shape for x in tensors])
        outputs = results.get(key)
        if outputs is None:
            outputs = program.run(dict(zip(program.input_names, tensors, strict=True)))
            byte_count = sum(x.nbytes for x in outputs if isinstance(x, np.ndarray))
            if byte_count <= _MAX_CACHED_BYTES and all(isinstance(x, np.ndarray) for x in outputs):
                cached_bytes += byte_count
                if len(results) >= _MAX_CACHED_SHAPE_COUNT or cached_bytes > _MAX_CACHED_BYTES:
                    results.clear()
                    cached_bytes = byte_count
                outputs = results[key] = [make_read_only(x) for x in outputs]
        return outputs

    function = functions.setdefault(_get_expression_key(expression, graph.constants), run_cached)
    return Step(function, tuple(program.input_names), expression[-1].outputs, op_name=SHAPE_EXPRESSION)
