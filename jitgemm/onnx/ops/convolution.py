"""Conv and ConvTranspose, as products of the filters with a strided view of the input's windows."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from math import gcd, prod
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jitgemm.api.arguments import store_result
from jitgemm.api.matmul import gemm
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.onnx.node import Node
from jitgemm.onnx.ops.base import BoundFunction, Epilogue, Operands, Result, Translation, check_out
from jitgemm.operands.convert import as_out
from jitgemm.spec.dtypes import get_accumulator_dtype
from jitgemm.spec.shapes import Shape

_BLOCK_BYTES = 1 << 20  # of the windows that one product reads
_MIN_BLOCK_WINDOW_COUNT = 256  # amortizes the reads of large filters
_MIN_TAP_PRODUCT_N = 1024  # amortizes the calls, and the copy of the filters
_MIN_TAP_PRODUCT_K = 16  # amortizes the pass over the result
_AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"
# The attributes that have values for each spatial axis. The minimum is also the default, where there is one.
_MIN_VALUES = {"strides": 1, "dilations": 1, "kernel_shape": 1, "pads": 0, "output_padding": 0, "output_shape": 0}


class _Axis(NamedTuple):
    """A spatial axis. Conv reads, and ConvTranspose writes, at `index * stride + tap * dilation - padding`."""

    output_size: int
    stride: int
    dilation: int
    padding: int


class _Convolution(Translation):
    b_index = None  # the filters are the left operand, so that the product has the output's layout
    bias_index = 2

    def __init__(self, node: Node, epilogue: Epilogue) -> None:
        super().__init__(node, epilogue)
        self._group_count: int = node.attributes["group"]
        self._auto_pad: str = node.attributes["auto_pad"].decode() or "NOTSET"
        if self._group_count < 1:
            raise ValueError(f"group is {self._group_count}, but must be at least 1")
        if self._auto_pad not in _AUTO_PADS:
            raise ValueError(f"auto_pad {self._auto_pad!r} is not one of {', '.join(_AUTO_PADS)}")
        if self._auto_pad != "NOTSET" and any(node.attributes.get("pads", ())):
            raise ValueError(f"pads {node.attributes['pads']} cannot be combined with auto_pad {self._auto_pad!r}")
        for name, minimum in _MIN_VALUES.items():
            if any(x < minimum for x in node.attributes.get(name, ())):
                raise ValueError(f"{name} is {node.attributes[name]}, but each value must be at least {minimum}")

    @abstractmethod
    def _get_channel_counts(self, w_shape: Shape) -> tuple[int, int]:
        """Return the channel counts of the input and of the output."""

    @abstractmethod
    def _infer_axis(
        self, index: int, input_size: int, extent: int, stride: int, pads: Sequence[int]
    ) -> tuple[int, int]:
        """Return the output size and leading padding of spatial axis `index`. `extent` is the dilated kernel size."""

    @abstractmethod
    def _convolve(
        self,
        x: np.ndarray,
        w: np.ndarray,
        bias: np.ndarray,
        y: np.ndarray,
        axes: Sequence[_Axis],
        cache: DispatchCache,
    ) -> None:
        """Write `y`. The arrays have a group axis, as for `_correlate`, and `w` is otherwise in the op's layout."""

    def _infer_geometry(self, x_shape: Shape, w_shape: Shape) -> tuple[Shape, list[_Axis]]:
        """Validate the shapes against the attributes, and return the output's shape and the spatial axes."""
        node = self.node
        rank = len(x_shape) - 2
        if rank < 1 or len(w_shape) != len(x_shape):
            raise ValueError(f"X and W have shapes {x_shape} and {w_shape}, but must have equal ranks of at least 3")
        input_channel_count, output_channel_count = self._get_channel_counts(w_shape)
        if x_shape[1] != input_channel_count or w_shape[0] % self._group_count:
            raise ValueError(f"the channels of X {x_shape} and W {w_shape} do not match for group {self._group_count}")
        values = {}
        for name, minimum in _MIN_VALUES.items():
            length = 2 * rank if name == "pads" else rank
            values[name] = node.attributes.get(name) or [minimum] * length
            if len(values[name]) != length:
                raise ValueError(f"{name} is {values[name]}, but X of shape {x_shape} needs {length} values")
        if 0 in w_shape[2:]:
            raise ValueError(f"W has shape {w_shape}, but each kernel size must be at least 1")
        if node.attributes.get("kernel_shape") and tuple(values["kernel_shape"]) != w_shape[2:]:
            raise ValueError(f"kernel_shape is {values['kernel_shape']}, but W has shape {w_shape}")
        axes = []
        for index, (stride, dilation) in enumerate(zip(values["strides"], values["dilations"], strict=True)):
            extent = (w_shape[2 + index] - 1) * dilation + 1
            size, padding = self._infer_axis(index, x_shape[2 + index], extent, stride, values["pads"][index::rank])
            if size < 0:
                raise ValueError(f"X {x_shape} and W {w_shape} give output axis {2 + index} the negative size {size}")
            axes.append(_Axis(size, stride, dilation, padding))
        return (x_shape[0], output_channel_count, *[axis.output_size for axis in axes]), axes

    def bind(self, cache: DispatchCache, operands: Operands, is_prepacked: bool) -> BoundFunction:
        dtype = np.dtype(operands[0].dtype.type)

        def split_groups(array: np.ndarray, axis: int) -> np.ndarray:
            shape = array.shape
            return array.reshape(*shape[:axis], self._group_count, shape[axis] // self._group_count, *shape[axis + 1 :])

        def run_convolution(inputs: Operands, out: np.ndarray | None) -> Result:
            x, w, bias = inputs
            shape, axes = self._infer_geometry(x.shape, w.shape)
            self.node.check_shape(2, bias, shape[1:2])
            check_out(out, shape, dtype)
            y = target = as_out(out)
            if y is None or any(np.may_share_memory(y, operand) for operand in inputs if operand is not None):
                y = np.empty(shape, dtype if y is None else y.dtype)
            bias = np.zeros(shape[1], dtype) if bias is None else bias  # so that all products have the same types
            bias = split_groups(bias[None, :, None], 1)
            self._convolve(split_groups(x, 1), split_groups(w, 0), bias, split_groups(y, 1), axes, cache)
            return out if out is not None and y is target else store_result(y, out)

        return run_convolution

    def infer_cost(self, *shapes: Shape) -> tuple[list[Shape | None], int]:
        x_shape, w_shape = shapes
        shape, _ = self._infer_geometry(x_shape, w_shape)
        element_count = prod(x_shape if isinstance(self, ConvTranspose) else shape)
        return [shape], 2 * element_count * prod(w_shape[1:]) + prod(shape) * self.has_bias_input()


class Conv(_Convolution):
    def _get_channel_counts(self, w_shape: Shape) -> tuple[int, int]:
        return w_shape[1] * self._group_count, w_shape[0]

    def _infer_axis(
        self, index: int, input_size: int, extent: int, stride: int, pads: Sequence[int]
    ) -> tuple[int, int]:
        if not self._auto_pad.startswith("SAME"):
            return (input_size + sum(pads) - extent) // stride + 1, pads[0]
        size = -(-input_size // stride)
        total_padding = max((size - 1) * stride + extent - input_size, 0)
        return size, (total_padding + (self._auto_pad == "SAME_LOWER")) // 2

    def _convolve(
        self,
        x: np.ndarray,
        w: np.ndarray,
        bias: np.ndarray,
        y: np.ndarray,
        axes: Sequence[_Axis],
        cache: DispatchCache,
    ) -> None:
        _correlate(x, w, bias, y, axes, cache)


class ConvTranspose(_Convolution):
    """A polyphase decomposition: the outputs whose indices are congruent modulo the strides are a Conv of stride 1."""

    def _get_channel_counts(self, w_shape: Shape) -> tuple[int, int]:
        return w_shape[0], w_shape[1] * self._group_count

    def _infer_axis(
        self, index: int, input_size: int, extent: int, stride: int, pads: Sequence[int]
    ) -> tuple[int, int]:
        output_padding = self.node.attributes.get("output_padding")
        output_shape = self.node.attributes.get("output_shape")
        full_size = (input_size - 1) * stride + extent + (output_padding[index] if output_padding else 0)
        if not (output_shape or self._auto_pad.startswith("SAME")):
            return full_size - sum(pads), pads[0]
        size = output_shape[index] if output_shape else input_size * stride
        rounds_up = self._auto_pad != "SAME_UPPER"
        if output_shape and self.node.version == 1:  # its equations for `output_shape` have the two sides swapped
            rounds_up = not rounds_up
        return size, (max(full_size - size, 0) + rounds_up) // 2

    def _convolve(
        self,
        x: np.ndarray,
        w: np.ndarray,
        bias: np.ndarray,
        y: np.ndarray,
        axes: Sequence[_Axis],
        cache: DispatchCache,
    ) -> None:
        for phases in itertools.product(*map(_split_phases, axes, w.shape[3:])):
            outputs, taps, phase_axes = zip(*phases, strict=True)
            _correlate(x, w.swapaxes(1, 2)[(..., *taps)], bias, y[(..., *outputs)], phase_axes, cache)


def _split_phases(axis: _Axis, kernel_size: int) -> Iterator[tuple[slice, slice, _Axis]]:
    """For each phase of a ConvTranspose axis, yield its outputs, its taps in descending order, and its Conv axis."""
    size, stride, dilation, padding = axis
    divisor = gcd(stride, dilation)
    last_taps = {(tap * dilation - padding) % stride: tap for tap in range(kernel_size)}  # by phase
    for phase in range(min(stride, max(size, 1))):
        last_tap = last_taps.get(phase)
        taps = slice(0) if last_tap is None else slice(last_tap, None, -stride // divisor)
        phase_padding = ((last_tap or 0) * dilation - padding - phase) // stride
        phase_axis = _Axis(len(range(phase, size, stride)), 1, dilation // divisor, phase_padding)
        yield slice(phase, None, stride), taps, phase_axis


def _split_blocks(shape: Shape, max_size: int) -> Iterator[tuple[slice, ...]]:
    """Partition `shape` into blocks of at most `max_size` elements. An empty shape has a block too, for `Op.plan`."""
    slices = []
    for size in reversed(shape):
        block_count = max(-(-size // max_size), 1)
        slices.append([slice(size * i // block_count, size * (i + 1) // block_count) for i in range(block_count)])
        max_size = max(max_size // max(size, 1), 1)
    return itertools.product(*reversed(slices))


def _get_windows(x: np.ndarray, kernel_shape: Shape, axes: Sequence[_Axis], block: Sequence[slice]) -> np.ndarray:
    """Return a view `(batch, group, channel, *tap, *output)`: of `x`, or of a padded copy of what `block` reads."""
    shape = (*x.shape[:3], *kernel_shape, *[outputs.stop - outputs.start for outputs in block])
    if 0 in shape:
        return np.empty(shape, x.dtype)
    sources: list[slice | EllipsisType] = [...]
    targets: list[slice | EllipsisType] = [...]
    region_shape = []
    for size, kernel_size, axis, outputs in zip(x.shape[3:], kernel_shape, axes, block, strict=True):
        start = outputs.start * axis.stride - axis.padding
        stop = (outputs.stop - 1) * axis.stride - axis.padding + (kernel_size - 1) * axis.dilation + 1
        sources.append(slice(max(start, 0), max(stop, 0)))
        targets.append(slice(max(-start, 0), max(size - start, 0)))
        region_shape.append(stop - start)
    region = source = x[tuple(sources)]
    if list(source.shape[3:]) != region_shape:
        region = np.zeros((*x.shape[:3], *region_shape), x.dtype)
        region[tuple(targets)] = source
    tap_strides = [step * axis.dilation for step, axis in zip(region.strides[3:], axes, strict=True)]
    output_strides = [step * axis.stride for step, axis in zip(region.strides[3:], axes, strict=True)]
    return as_strided(region, shape, (*region.strides[:3], *tap_strides, *output_strides))


def _correlate(
    x: np.ndarray, w: np.ndarray, bias: np.ndarray, y: np.ndarray, axes: Sequence[_Axis], cache: DispatchCache
) -> None:
    """Write the cross-correlation to `y`, one block of windows at a time.

    `x` and `y` are `(batch, group, channel, *spatial)`, `w` is `(group, filter, channel, *tap)`, and `bias` is
    `(1, group, filter, 1)`. Each `reshape` copies only if the strides cannot be merged.
    """
    # A long 1-D input is read in place by a product for each tap, unless `y` would round the partial sums.
    is_long = len(axes) == 1 and axes[0].stride == 1 and y.shape[3] >= _MIN_TAP_PRODUCT_N
    splits_taps = is_long and x.shape[2] >= _MIN_TAP_PRODUCT_K and y.dtype == get_accumulator_dtype(x.dtype)
    term_count = max(w.shape[3], 1) if splits_taps else 1
    k = prod(w.shape[2:]) // term_count
    filters = np.ascontiguousarray(w.reshape(*w.shape[:2], k, term_count).transpose(3, 0, 1, 2))
    # The elements for each window in the largest temporary: the windows, the padded input or the result.
    scratch_size = max(k, x.shape[2] * prod(axis.stride for axis in axes), y.shape[2], 1)
    window_count = max(_BLOCK_BYTES // (scratch_size * x.itemsize), _MIN_BLOCK_WINDOW_COUNT)
    for items, groups, *block in _split_blocks((*y.shape[:2], *y.shape[3:]), window_count):
        target = y[(items, groups, slice(None), *block)]
        n = prod(target.shape[3:])
        windows = _get_windows(x[items, groups], w.shape[3:], axes, block).reshape(*target.shape[:2], k, term_count, n)
        result = target.reshape(*target.shape[:3], n)
        if result.strides[3] != result.itemsize:  # a phase of ConvTranspose: one strided pass is the fastest
            result = np.empty(result.shape, y.dtype)
        addend = bias[:, groups]
        for term in range(term_count):
            addend = gemm(filters[term, groups], windows[..., term, :], addend, out=result, _cache=cache)
        if not np.may_share_memory(result, target):
            target[...] = result.reshape(target.shape)
