"""NumPy calls for the ops whose reference implementations make many passes, or cost more than a small product.

Each computes only the usual form of its op. The reference runs the others, and reports the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
from onnx import TensorProto

from jitgemm.onnx.graph.patterns import Match, Replacement
from jitgemm.onnx.node import Value, get_attributes
from jitgemm.onnx.ops.leaky_relu import run_leaky_relu
from jitgemm.onnx.ops.row_ops import quantize_dynamically
from jitgemm.spec.shapes import Shape

_ALL = slice(None)


def _run_reshape(x: np.ndarray, shape: np.ndarray, *, allowzero: int = 0) -> Sequence[Value]:
    sizes = shape.tolist()
    if not allowzero and 0 in sizes:
        sizes[: x.ndim] = [size or old_size for size, old_size in zip(sizes, x.shape, strict=False)]
    return (x.reshape(sizes),)


def _run_binary(ufunc: np.ufunc, a: np.ndarray, b: np.ndarray) -> Sequence[Value]:
    if a.dtype != b.dtype or a.dtype.kind not in "fi":
        raise TypeError("the inputs must have one float or signed type")
    return (np.asarray(ufunc(a, b)),)


def _run_cast(x: np.ndarray, *, to: int, **_: object) -> Sequence[Value]:
    if to != TensorProto.FLOAT or x.dtype != np.float32:
        raise TypeError("the cast is not from float32 to float32")
    return (x,)


def _run_gather(x: np.ndarray, indices: np.ndarray, *, axis: int = 0) -> Sequence[Value]:
    """`np.take` would first copy a table that is transposed or unaligned."""
    if indices.dtype.kind != "i" or x.dtype.kind in "OU":
        raise TypeError("the data must be numbers, and the indices integers")
    return (np.asarray(x[(_ALL,) * range(x.ndim)[axis] + (indices,)], order="C"),)


def _run_gather_nd(x: np.ndarray, indices: np.ndarray, *, batch_dims: int = 0) -> Sequence[Value]:
    if batch_dims or indices.dtype != np.int64 or indices.ndim < 2 or not indices.size:
        raise ValueError("the indices must be int64 tuples without batch axes")
    return (x[tuple(np.moveaxis(indices, -1, 0))],)


def _run_leaky_relu(x: np.ndarray, *, alpha: float = 0.01) -> Sequence[Value]:
    if not 0 < alpha <= 1:
        raise ValueError("alpha is outside (0, 1]")
    return run_leaky_relu(x, alpha)


def _run_slice(
    x: np.ndarray, starts: np.ndarray, ends: np.ndarray, axes: np.ndarray, steps: Value = None
) -> Sequence[Value]:
    if steps is not None and steps.item() != 1:
        raise ValueError("the step is not 1")
    return (x[(_ALL,) * range(x.ndim)[axes.item()] + (slice(starts.item(), ends.item()),)],)


@lru_cache(64)
def _get_split_indices(shape: Shape, axis: int, count: int, *given_sizes: int) -> list[tuple[slice, ...]]:
    sizes = given_sizes or (shape[axis] // count,) * count
    if sum(sizes) != shape[axis] or len(sizes) != count or min(sizes) < 0:
        raise ValueError("the sizes are neither given nor equal")
    prefix = (_ALL,) * (axis % len(shape))
    return [(*prefix, slice(stop - size, stop)) for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _run_split(
    count: int, x: np.ndarray, split: Value = None, *, axis: int = 0, num_outputs: int = 0
) -> Sequence[Value]:
    sizes = () if split is None else split.tolist()
    return [x[index] for index in _get_split_indices(x.shape, axis, num_outputs or count, *sizes)]


def _run_unsqueeze(x: np.ndarray, axes: np.ndarray) -> Sequence[Value]:
    return (x[(_ALL,) * range(x.ndim + 1)[axes.item()] + (None,)],)


def _run_where(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> Sequence[Value]:
    if x.dtype != y.dtype:
        raise TypeError("the inputs must have one type")
    return (np.where(condition, x, y),)


# By the op's name. The attributes are keyword arguments.
_FUNCTIONS: dict[str, Callable[..., Sequence[Value]]] = {
    "Add": partial(_run_binary, np.add),
    "Cast": _run_cast,
    "Concat": lambda *inputs, axis: (np.concatenate(inputs, axis, casting="no"),),
    "DynamicQuantizeLinear": quantize_dynamically,
    "Gather": _run_gather,
    "GatherND": _run_gather_nd,
    "LeakyRelu": _run_leaky_relu,
    "Mul": partial(_run_binary, np.multiply),
    "Neg": lambda x: (np.asarray(-x),),
    "Reshape": _run_reshape,
    "Slice": _run_slice,
    "Split": _run_split,
    "Transpose": lambda x, *, perm=None: (x.transpose(perm or None),),
    "Unsqueeze": _run_unsqueeze,
    "Where": _run_where,
}


def replace_reference_op(match: Match) -> Replacement | None:
    root = match.root
    if root.node is None or root.op_name not in _FUNCTIONS:
        return None
    arguments = [len(root.outputs)] if root.op_name == "Split" else []
    return Replacement(partial(_FUNCTIONS[root.op_name], *arguments, **get_attributes(root.node)), root.inputs)
