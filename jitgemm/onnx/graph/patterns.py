"""Finds subgraphs by their structure, and replaces them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto

from jitgemm.onnx.constants import ConstantStore
from jitgemm.onnx.graph.program import Program, Step, StepFunction
from jitgemm.onnx.node import Attributes, Value, get_attributes
from jitgemm.onnx.schemas import get_op_name

# A pattern describes a value:
# - a str is a variable, which matches any value, and the same one wherever it occurs;
# - a float matches a scalar constant that is equal to it in the constant's dtype;
# - a tuple (op_name, *input_patterns) matches the first output of such a step, with Add and Mul in either order;
# - a list matches any of its alternatives.
Pattern: TypeAlias = "str | float | Sequence[Pattern]"
Consumers = defaultdict[str, set[Step | None]]  # the steps that read each value; None for the caller
SCALED: Pattern = [("Mul", "x", "factor"), ("Div", "x", "divisor")]
_COMMUTATIVE_OPS = ("Add", "Mul")


def is_fusible_scale(scale: float) -> bool:
    """Return whether the scale and its reciprocal are far from the limits of float32, in which a kernel applies it."""
    return 1e-6 < abs(scale) < 1e6


class Graph(NamedTuple):
    steps: Sequence[Step]
    output_names: Sequence[str]
    constants: Mapping[str, np.ndarray]
    opset: int  # of the default domain
    store: ConstantStore

    def get_scalar(self, name: str) -> np.ndarray | None:
        """Return the constant if it has one element and broadcasting it keeps the shape of any other array."""
        constant = self.constants.get(name)
        return constant if constant is not None and constant.shape in ((), (1,)) else None


class Match:
    """A subgraph that grows from the value `root_name` towards the inputs of the graph."""

    def __init__(self, graph: Graph, producers: Mapping[str, Step], consumers: Consumers, root: Step) -> None:
        self.graph = graph
        self.producers = producers
        self._consumers = consumers
        self.root = root
        self.root_name = root.outputs[0]
        self.steps: list[Step] = []

    def extend(self, name: str, pattern: Pattern, accept: Callable[[dict[str, str]], bool] = bool) -> dict[str, str]:
        """If the value matches with variables that pass `accept`, add the steps and return the variables, else {}."""
        for variables, steps in self._find_matches(name, pattern, {}):
            if accept(variables):
                self.steps += steps
                return variables
        return {}

    def is_exclusive(self, name: str) -> bool:
        """Return whether the value is the root's, or is read only by matched steps. Only such a value is removable."""
        return name in self.root.outputs or self._consumers[name] <= set(self.steps)

    def get_attributes(self, op_name: str) -> list[Attributes]:
        """Return the attributes of each matched step of this op."""
        return [get_attributes(x.node) for x in self.steps if x.op_name == op_name and x.node is not None]

    def _find_matches(
        self, name: str, pattern: Pattern, variables: dict[str, str]
    ) -> Iterator[tuple[dict[str, str], list[Step]]]:
        if isinstance(pattern, str):
            if variables.get(pattern, name) == name:
                yield variables | {pattern: name}, []
        elif isinstance(pattern, list):
            for alternative in pattern:
                yield from self._find_matches(name, alternative, variables)
        elif isinstance(pattern, tuple):
            step = self.producers.get(name)
            if step is None or step.node is None or step.op_name != pattern[0] or step.outputs[0] != name:
                return
            names = step.node.input[:]  # `step.inputs` omits packed weights
            if len(names) == len(pattern) - 1:
                for inputs in (names, names[::-1]) if step.op_name in _COMMUTATIVE_OPS else (names,):
                    for found, steps in self._find_all_matches(inputs, pattern[1:], variables):
                        yield found, [step, *steps]
        elif (scalar := self.graph.get_scalar(name)) is not None:
            expected = pattern if scalar.dtype.kind in "biuOU" else scalar.dtype.type(pattern)
            if scalar.item() == expected:
                yield variables, []

    def _find_all_matches(
        self, names: Sequence[str], patterns: Sequence[Pattern], variables: dict[str, str]
    ) -> Iterator[tuple[dict[str, str], list[Step]]]:
        if not names:
            yield variables, []
            return
        for first_variables, first_steps in self._find_matches(names[0], patterns[0], variables):
            for found, steps in self._find_all_matches(names[1:], patterns[1:], first_variables):
                yield found, first_steps + steps


class Replacement(NamedTuple):
    """Computes the outputs of a match's root from `inputs`.

    Dtypes and shapes are known only at run time. For those that it does not handle, `run` raises TypeError or
    ValueError, and the original steps run instead: they give the right result, or an error that names their node.
    """

    run: StepFunction
    inputs: Sequence[str]  # with the constants, all that the original steps read from outside the match
    node: NodeProto | None = None  # an equivalent node, if later rules may rewrite the step


Rule = Callable[[Match], Replacement | None]


def find_consumers(graph: Graph) -> Consumers:
    consumers: Consumers = defaultdict(set, {name: {None} for name in graph.output_names})
    for step in graph.steps:
        for name in filter(None, step.inputs):
            consumers[name].add(step)
    return consumers


def apply_rule(graph: Graph, rule: Rule) -> Graph:
    """Try each step as a root, from the last one backwards, so that the largest match is found first."""
    producers = {name: step for step in graph.steps for name in step.outputs if name}
    consumers = find_consumers(graph)
    step_indices = {step: index for index, step in enumerate(graph.steps)}
    steps = []
    replaced = set[Step]()
    for root in reversed(graph.steps):
        if root in replaced:
            continue
        match = Match(graph, producers, consumers, root)
        replacement = rule(match) if root.op_name else None
        members = {root, *match.steps}
        if replacement is None or not all(match.is_exclusive(name) for step in members for name in step.outputs):
            steps.append(root)
            continue
        replaced |= members
        steps.append(_make_guarded_step(replacement, sorted(members, key=step_indices.__getitem__), graph.constants))
    return graph._replace(steps=steps[::-1])


def _make_guarded_step(replacement: Replacement, originals: list[Step], constants: Mapping[str, np.ndarray]) -> Step:
    run_replacement, input_names, node = replacement
    outputs = originals[-1].outputs
    used_constants = {name: constants[name] for step in originals for name in step.inputs if name in constants}
    get_fallback = cache(lambda: Program(originals, used_constants, outputs))

    def run_guarded(*inputs: Value) -> Sequence[Value]:
        try:
            return run_replacement(*inputs)
        except (TypeError, ValueError, IndexError, AttributeError):  # the last: a feed that is not an array
            pass
        return get_fallback().run(dict(zip(input_names, inputs, strict=True)))

    return Step(run_guarded, tuple(input_names), outputs, node, "" if node is None else get_op_name(node))
