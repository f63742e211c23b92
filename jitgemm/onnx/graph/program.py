"""A graph as a list of function calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import NodeProto

from jitgemm.onnx.node import Value

StepFunction = Callable[..., Sequence[Value]]  # from the inputs to the outputs
SHAPE_EXPRESSION = "jitgemm.ShapeExpression"  # the op_name of a step that reads only the shapes of its inputs


@dataclass(frozen=True, eq=False)
class Step:
    """The name of an omitted input or output is ""."""

    run: StepFunction
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    node: NodeProto | None = None  # set if the step has exactly this node's standard semantics, and may be rewritten
    op_name: str = ""  # of that node: its op_type, after "domain." if that is not the default domain


def remove_dead_steps(steps: Sequence[Step], output_names: Iterable[str]) -> list[Step]:
    live_names = set(output_names)
    live_steps = []
    for step in reversed(steps):
        if any(name and name in live_names for name in step.outputs):
            live_names.update(step.inputs)
            live_steps.append(step)
    return live_steps[::-1]


def find_free_names(steps: Sequence[Step], output_names: Iterable[str] = ()) -> list[str]:
    """Return the names that are read before any step writes them."""
    written = {""}
    free_names = []
    for step in steps:
        free_names += [name for name in step.inputs if name not in written]
        written.update(step.outputs)
    return list(dict.fromkeys([*free_names, *[name for name in output_names if name not in written]]))


class Program:
    """Runs steps in order, and releases each value after its last use so that its memory is reused while cached."""

    def __init__(self, steps: Sequence[Step], constants: Mapping[str, Value], output_names: Sequence[str]) -> None:
        self.steps = steps
        self._output_names = output_names
        free_names = find_free_names(steps, output_names)
        self.input_names = [name for name in free_names if name not in constants]
        self._constants = {"": None} | {name: constants[name] for name in free_names if name in constants}
        used_later = {"", *output_names, *self._constants}
        instructions = []
        for step in reversed(steps):
            released = {*step.inputs, *step.outputs} - used_later
            used_later |= released
            outputs = tuple(name or None for name in step.outputs)  # "" must keep the value None
            instructions.append((step.run, step.inputs, outputs, tuple(released)))
        self._instructions = instructions[::-1]

    def run(self, feeds: Mapping[str, Value]) -> list[Value]:
        """`feeds` must have a value for each of `input_names`."""
        values: dict[str | None, Value] = {**feeds, **self._constants}  # type: ignore[dict-item]
        get_value, store_values, release_value = values.__getitem__, values.update, values.pop
        for run_step, inputs, outputs, released in self._instructions:
            store_values(zip(outputs, run_step(*map(get_value, inputs))))  # noqa: B905  an op may return fewer or more
            for name in released:
                release_value(name, None)
        return [values[name] for name in self._output_names]
