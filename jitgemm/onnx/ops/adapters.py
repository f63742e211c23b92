"""Corrects or rejects the standard ops that `onnx.reference` would compute differently from their specification.

Most are old versions, to which it applies the newest version's semantics. `onnx.version_converter` cannot upgrade them
here: it needs a whole model with known shapes, and it renames values.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, TypeProto, helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop, op_max_pool

from jitgemm.onnx.errors import UnsupportedError
from jitgemm.onnx.node import Outputs, Value
from jitgemm.onnx.schemas import get_op_name

# An adapter takes a `Run`, the inputs, and the attributes as keywords, with the defaults of the node's own version.
Run = Callable[..., Outputs]  # the reference's newest version of the op, which takes inputs and attributes likewise
Adapter = Callable[..., Outputs]
_EVERY_OPSET = sys.maxsize


def _run_on_matrix(run: Run, x: np.ndarray, *, axis: int) -> Outputs:
    """Softmax and its relatives treat all axes from `axis` onwards as one."""
    if not -x.ndim <= axis <= x.ndim:
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    matrix = x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))
    return (np.reshape(run(matrix)[0], x.shape),)  # type: ignore[arg-type]


def _align_axes(x: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Append axes of size 1, so that `x` starts at `axis` when it is broadcast to `rank` axes."""
    return x.reshape(x.shape + (1,) * (rank - axis - x.ndim))


def _run_binary(run: Run, a: np.ndarray, b: np.ndarray, *, broadcast: int, axis: int | None = None) -> Outputs:
    if broadcast and axis is not None:
        b = _align_axes(b, axis + a.ndim if axis < 0 else axis, a.ndim)
    return run(a, b)


def _run_prelu(run: Run, x: np.ndarray, slope: np.ndarray) -> Outputs:
    """A vector has one slope for each channel."""
    return run(x, _align_axes(slope, 1, x.ndim) if slope.ndim == 1 else slope)


def _run_batch_normalization(
    run: Run, x: np.ndarray, *parameters: np.ndarray, epsilon: float, momentum: float, is_test: int = 1, **_: int
) -> Outputs:
    """The parameters have a value for each channel or, with `spatial=0`, for each element of a sample."""
    if not is_test:
        return run(x, *parameters, epsilon=epsilon, momentum=momentum, training_mode=1)
    scale, bias, mean, variance = (_align_axes(parameter, 1, x.ndim) for parameter in parameters)
    y = (x - mean) * (scale / np.sqrt(variance + epsilon)) + bias
    return (y.astype(x.dtype, copy=False),)


def _run_dropout(run: Run, x: np.ndarray, *, ratio: float) -> Outputs:
    """The mask has the type of the input."""
    return x, np.broadcast_to(x.dtype.type(1), x.shape)


def _run_one_hot(run: Run, indices: np.ndarray, depth: np.ndarray, values: np.ndarray, *, axis: int) -> Outputs:
    """A negative index is out of range."""
    indices = indices.astype(np.int64)
    return run(np.where(indices < 0, depth.item(), indices), depth, values, axis=axis)


def _run_resize(run: Run, x: np.ndarray, scales: ArrayLike, *, mode: str) -> Outputs:
    """The specification gives no coordinates or rounding, so these are ONNX Runtime's."""
    scales = np.asarray(scales, np.float32)
    if mode != "nearest":
        return run(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    for axis, (size, scale) in enumerate(zip(x.shape, scales, strict=True)):
        coordinates = np.arange(int(size * scale), dtype=np.float32) / scale
        indices = np.ceil(coordinates) if scale < 1 else coordinates
        x = x.take(indices.astype(np.intp), axis, mode="clip")
    return (x,)


def _run_squeeze(run: Run, x: np.ndarray, *, axes: list[int] | None = None) -> Outputs:
    """`axes` may be negative and in any order, as for Unsqueeze."""
    return (x.squeeze(tuple(axes) if axes else None),)


def _run_unsqueeze(run: Run, x: np.ndarray, *, axes: list[int]) -> Outputs:
    return (np.expand_dims(x, axes),)


def _run_recurrence(run: Run, *inputs: Value, output_sequence: int = 0, **attributes: Any) -> Outputs:
    """The reference ignores `sequence_lens`."""
    length = inputs[0].shape[attributes.get("layout", 0)]
    if len(inputs) > 4 and inputs[4] is not None and np.any(inputs[4] != length):
        raise UnsupportedError(f"sequence_lens other than the input's length {length} are not supported")
    return run(*inputs, **attributes)


# For each op, the first opset that needs no adapter, and the adapter.
_ADAPTERS: dict[str, tuple[int, Adapter]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _run_on_matrix)),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), (7, _run_binary)),
    **dict.fromkeys(("And", "Or", "Xor", "Equal", "Greater", "Less"), (7, _run_binary)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (_EVERY_OPSET, _run_recurrence)),
    "BatchNormalization": (14, _run_batch_normalization),
    "Dropout": (10, _run_dropout),
    "OneHot": (11, _run_one_hot),
    "PRelu": (7, _run_prelu),
    "Resize": (11, _run_resize),
    "RoiAlign": (16, partial(operator.call, coordinate_transformation_mode="output_half_pixel")),
    "Selu": (6, operator.call),  # only the defaults differ
    "Squeeze": (13, _run_squeeze),
    "Unsqueeze": (13, _run_unsqueeze),
    "Upsample": (_EVERY_OPSET, _run_resize),
}
_FIRST_SUPPORTED_OPSETS = {
    "BatchNormalization": 6,
    "Cast": 6,
    "Dropout": 7,
    "GRU": 3,
    "Scan": 9,
    "Tile": 6,
    "Upsample": 7,
    "ai.onnx.ml.LabelEncoder": 2,
}
# The attributes that the reference ignores, with the values for which that is correct.
_IGNORED_ATTRIBUTES: dict[str, dict[str, list[object]]] = {
    "RNN": {"clip": []},
    "GRU": {"clip": [], "activations": [[b"Sigmoid", b"Tanh"] * count for count in (1, 2)]},
    "LSTM": {
        "clip": [],
        "activations": [[b"Sigmoid", b"Tanh", b"Tanh"] * count for count in (1, 2)],
        "input_forget": [0],
    },
}


def find_adapter(node: NodeProto, opset: int) -> Adapter | None:
    """Return None if the reference computes the node correctly, and raise if neither it nor an adapter does."""
    op_name = get_op_name(node)
    first_opset = _FIRST_SUPPORTED_OPSETS.get(op_name, 0)
    if opset < first_opset:
        raise UnsupportedError(f"the opset is {opset}, but the op is supported only from opset {first_opset}")
    for attribute in node.attribute:
        values = _IGNORED_ATTRIBUTES.get(op_name, {}).get(attribute.name)
        if values is not None and (attribute.ref_attr_name or helper.get_attribute_value(attribute) not in values):
            raise UnsupportedError(f"attribute {attribute.name!r} is supported only with its default value")
    stop_opset, adapter = _ADAPTERS.get(op_name, (0, None))
    if opset >= stop_opset:
        return None
    if op_name == "BatchNormalization" and any(node.output[1:]):
        raise UnsupportedError(f"the training outputs are supported only from opset {stop_opset}")
    return adapter


class MaxPool(op_max_pool.MaxPool):
    """The reference's MaxPool computes the wrong SAME padding, and its path for stride 1 misreads `pads`."""

    def _run(self, x: np.ndarray, **attributes: Any) -> Outputs:  # type: ignore[override]
        auto_pad = attributes["auto_pad"]
        if auto_pad.startswith("SAME"):
            sizes = np.array(x.shape[2:])
            windows = np.subtract(attributes["kernel_shape"], 1) * (attributes["dilations"] or 1) + 1
            totals = np.maximum(windows - 1 - (sizes - 1) % (attributes["strides"] or 1), 0)
            begins = (totals + (auto_pad == "SAME_LOWER")) // 2
            attributes.update(auto_pad="NOTSET", pads=[*begins, *(totals - begins)], ceil_mode=0)
        return self._max_pool(x, **attributes)


class Loop(op_loop.Loop):
    """The reference's Loop never iterates without `cond`, and concatenates scan outputs instead of stacking them."""

    def _run(self, trip_count: Value = None, condition: Value = None, *states: Value, **options: Any) -> Outputs:  # type: ignore[override]
        body = options.pop("body")
        context = options.pop("context")
        limit = sys.maxsize if trip_count is None else trip_count.item()
        has_condition = condition is not None
        condition = condition if has_condition else np.array(True)
        scans: list[list[np.ndarray]] = [[] for _ in body.output_names[1 + len(states) :]]
        for index in range(limit):
            if has_condition and not condition:
                break
            feeds = dict(zip(body.input_names, (np.array(index, np.int64), condition, *states), strict=True))
            condition, *outputs = self._evaluate_subgraph(context | feeds, body, **options)
            states = tuple(outputs[: len(states)])
            for scan, value in zip(scans, outputs[len(states) :], strict=True):
                scan.append(value)
        return *states, *map(_stack_scan_output, scans, body.output_types[1 + len(states) :])


def _stack_scan_output(values: list[np.ndarray], value_type: TypeProto) -> np.ndarray:
    if values:
        return np.stack(values)
    tensor_type = value_type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type or TensorProto.FLOAT)
    return np.empty([0, *(size.dim_value for size in tensor_type.shape.dim)], dtype)


CORRECTED_OPS: dict[tuple[str, str], type[OpRun]] = {("", "Loop"): Loop, ("", "MaxPool"): MaxPool}
