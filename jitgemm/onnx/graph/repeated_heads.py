"""Finds the key and value heads that `torch.onnx` repeats with an Expand and a Reshape, for each query head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jitgemm.onnx.graph.patterns import Graph, Match, Replacement, find_consumers
from jitgemm.onnx.graph.program import SHAPE_EXPRESSION, Step, remove_dead_steps
from jitgemm.onnx.node import Value, get_attributes
from jitgemm.spec.shapes import Shape

_Permutations = tuple[tuple[int, ...] | None, ...]  # for each step after the Expand; None for a Reshape
_EMPTY_DTYPE = np.dtype([])  # an array of it has a shape, and takes no memory
_MAX_STEP_COUNT = 4  # Reshape, Reshape, Transpose, Reshape


@lru_cache(64)
def _infer_shapes(shape: Shape, permutations: _Permutations, *targets: Shape) -> tuple[Shape, ...]:
    """Return the shapes after the Expand and each later step. `targets` are their shape inputs, in order."""
    expanded, *sizes = targets
    shapes = [np.broadcast_shapes(shape, expanded)]
    for permutation in permutations:
        x = np.broadcast_to(0, shapes[-1])
        if permutation is None and 0 in sizes[0]:
            raise ValueError("a size of 0 depends on allowzero")
        shapes.append((x.reshape(sizes.pop(0)) if permutation is None else x.transpose(permutation)).shape)
    return tuple(shapes)


@lru_cache(64)
def _check_repeat(shape: Shape, permutations: _Permutations, *targets: Shape) -> tuple[int, bool]:
    """Return the number of heads after the steps, and whether they transpose each head. They must do nothing else."""
    shapes = _infer_shapes(shape, permutations, *targets)
    batch_size, head_count, repeat_count, *_ = shapes[0]
    is_valid = len(shapes[0]) == 5 and shape == (batch_size, head_count, 1, *shapes[0][3:])
    is_transposed = False
    for permutation, step_shape in zip(permutations, shapes[1:], strict=True):
        if permutation is not None:
            rank = len(permutation)
            is_valid &= permutation == (*range(rank - 2), rank - 1, rank - 2)
            is_transposed = not is_transposed
        is_valid &= step_shape[-2:] == (shape[:2:-1] if is_transposed else shape[3:])
    if not is_valid or shapes[-1][:-2] != (batch_size, head_count * repeat_count):
        raise ValueError("the steps do not repeat heads")
    return head_count * repeat_count, is_transposed


class Heads(NamedTuple):
    """An operand of attention."""

    names: list[str]  # the Expand's input and the shape inputs, or else only the operand
    permutations: _Permutations = ()

    def get_view(self, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, Shape]:
        """Return the operand without the repeats, from the values of `names`, and the batch shape with them."""
        x = inputs[0]
        if not self.permutations:
            return x, x.shape[:-2]
        head_count, is_transposed = _check_repeat(x.shape, self.permutations, *[tuple(y.tolist()) for y in inputs[1:]])
        return x[:, :, 0].mT if is_transposed else x[:, :, 0], (len(x), head_count)


def match_repeated_heads(match: Match, name: str) -> Heads:
    step_count = len(match.steps)
    heads = Heads([name])
    shape_names: list[str] = []
    permutations: _Permutations = ()
    while len(permutations) <= _MAX_STEP_COUNT and match.is_exclusive(name):
        if x := match.extend(name, ("Expand", "x", "shape")):
            if permutations[:1] == (None,):
                return Heads([x["x"], x["shape"], *shape_names], permutations)
            break
        if x := match.extend(name, ("Reshape", "x", "shape")):
            shape_names.insert(0, x["shape"])
            permutations = None, *permutations
        elif x := match.extend(name, ("Transpose", "x")):
            permutations = tuple(match.get_attributes("Transpose")[-1].get("perm", ())), *permutations
        else:
            break
        name = x["x"]
    del match.steps[step_count:]
    return heads


def fuse_attention_op(match: Match) -> Replacement | None:
    """ONNX's Attention takes the heads without their repeats, unless a cache or `kv_num_heads` counts them."""
    root = match.root
    if root.op_name != "Attention" or root.node is None or any((*root.outputs[1:3], *root.inputs[4:6])):
        return None
    if "kv_num_heads" in get_attributes(root.node):
        return None
    match.steps.append(root)
    key, value = (match_repeated_heads(match, name) for name in root.inputs[1:3])
    if not key.permutations or not value.permutations:
        return None
    value_start = len(key.names)
    value_stop = value_start + len(value.names)

    def run_attention(query: np.ndarray, *inputs: np.ndarray) -> Sequence[Value]:
        keys, key_batch_shape = key.get_view(inputs[:value_start])
        values, value_batch_shape = value.get_view(inputs[value_start:value_stop])
        if key_batch_shape != value_batch_shape or query.shape[1] % key_batch_shape[1]:
            raise ValueError("the numbers of heads do not match")
        return root.run(query, keys, values, *inputs[value_stop:])

    return Replacement(run_attention, [root.inputs[0], *key.names, *value.names, *root.inputs[3:]])


def detach_shape_readers(graph: Graph) -> Graph:
    """Give the steps that read only the shape of a Reshape of an Expand a placeholder, so that it can be fused."""
    producers = {name: step for step in graph.steps for name in step.outputs}
    consumers = find_consumers(graph)
    placeholders: dict[str, str] = {}
    steps = []
    for step in graph.steps:
        if step.op_name in ("Shape", SHAPE_EXPRESSION) and not placeholders.keys().isdisjoint(step.inputs):
            step = replace(step, inputs=tuple(placeholders.get(name, name) for name in step.inputs), node=None)
        steps.append(step)
        expand = producers.get(step.inputs[0]) if step.op_name == "Reshape" and len(step.inputs) == 2 else None
        if expand is None or expand.op_name != "Expand":
            continue
        name = step.outputs[0]
        if any(x is not None and x.op_name in ("Shape", SHAPE_EXPRESSION) for x in consumers[name]):
            placeholders[name] = f"{name}\0shape"
            steps.append(_make_placeholder_step(expand, step, placeholders[name]))
    return graph._replace(steps=remove_dead_steps(steps, graph.output_names))


def _make_placeholder_step(expand: Step, reshape: Step, name: str) -> Step:
    def run_placeholder(x: np.ndarray, expanded: np.ndarray, shape: np.ndarray) -> Sequence[Value]:
        try:
            shapes = _infer_shapes(x.shape, (None,), tuple(expanded.tolist()), tuple(shape.tolist()))
        except (TypeError, ValueError):
            return reshape.run(*expand.run(x, expanded), shape)
        return (np.empty(shapes[-1], _EMPTY_DTYPE),)

    return Step(run_placeholder, (*expand.inputs, reshape.inputs[1]), (name,))
