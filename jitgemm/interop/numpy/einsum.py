"""The replacement of `c_einsum`, through which `np.einsum` runs every contraction that it does not give to `matmul`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

import jitgemm
from jitgemm.dispatch.request import MAX_OPERANDS
from jitgemm.interop.numpy.size_gate import make_size_gate
from jitgemm.spec.shapes import Shape
from jitgemm.spec.subscripts import (
    Subscripts,
    bind_label_sizes,
    parse_subscripts,
    split_einsum_arguments,
)

# Break-even points against NumPy 2.4, on two cores of an AMD EPYC. A volume counts multiply-adds.
_MIN_WEIGHT = 80_000  # elements of two operands of rank 1 or 2; with fewer, even finding the plan can cost too much
_STACK_WEIGHT = 32  # with more axes or operands, NumPy's inner loops are shorter, and the volume is larger
_MIN_VOLUME = 40_000
_LOOP_OVERHEAD = 48  # multiply-adds that take as long as one call of NumPy's inner loop
_LONG_LOOP, _MAX_STREAMED_SUM = 32, 64  # elements
_MAX_LABEL_COUNT = 14  # the probe of the result's layout takes time 2**count


class _ResultLayout(NamedTuple):
    shape: Shape
    strides: Shape
    dtype: np.dtype


def wrap_einsum(c_einsum: Callable[..., Any]) -> Callable[..., Any]:
    return make_size_gate(c_einsum, partial(_run_large_einsum, c_einsum), _MIN_WEIGHT, _STACK_WEIGHT)


def _run_large_einsum(c_einsum: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if options:
        return None
    try:
        subscripts_string, operands = split_einsum_arguments(arguments)
    except (TypeError, ValueError):
        return None
    types = tuple([(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else None for x in operands])
    layout = _plan_einsum(c_einsum, subscripts_string, types)
    if layout is None:
        return None
    result = np.ndarray(layout.shape, layout.dtype, strides=layout.strides)
    jitgemm.einsum(subscripts_string, *operands, out=result)
    return result if layout.shape else result[()]


@lru_cache(1024)
def _plan_einsum(
    c_einsum: Callable[..., Any], subscripts_string: str, types: tuple[tuple[Shape, Shape, np.dtype] | None, ...]
) -> _ResultLayout | None:
    """Return the layout that NumPy gives the result, or None if NumPy keeps the call, as it does an invalid one."""
    if None in types or not 2 <= len(types) <= MAX_OPERANDS - 2:
        return None
    shapes, all_strides, dtypes = zip(*types, strict=True)
    is_float = all(dtype.char in "fdFD" for dtype in dtypes)
    if not (is_float or (len(set(dtypes)) == 1 and dtypes[0].kind in "iu")):
        return None
    try:
        subscripts = parse_subscripts(subscripts_string, tuple(map(len, shapes)))
        sizes = bind_label_sizes(subscripts, shapes)
        if len(sizes) > _MAX_LABEL_COUNT or not _is_faster_than_numpy(subscripts, sizes, all_strides):
            return None
        probe = np.asarray(c_einsum(subscripts_string, *map(_make_probe, shapes, all_strides, dtypes)))
    except ValueError:
        return None
    shape = tuple(sizes[label] for label in subscripts.output)
    strides = [0] * len(shape)
    stride = probe.itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (probe.strides[axis], shape[axis] > 1)):
        strides[axis] = stride
        stride *= shape[axis]
    return _ResultLayout(shape, tuple(strides), probe.dtype)


def _make_probe(shape: Shape, strides: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a tiny array whose axes NumPy orders as it does those of the operand."""
    magnitudes = sorted({0, *map(abs, strides)})
    small_strides = [magnitudes.index(abs(stride)) * dtype.itemsize for stride in strides]
    memory = np.zeros(len(shape) ** 2 + 1, dtype)
    return np.ndarray([min(size, 2) for size in shape], dtype, memory, strides=small_strides)


def _is_faster_than_numpy(subscripts: Subscripts, sizes: dict[str, int], all_strides: Sequence[Shape]) -> bool:
    """NumPy keeps diagonals, products without a sum, which are bound by memory, and short calls."""
    volume = prod(sizes.values())
    has_sum = any(size > 1 for label, size in sizes.items() if label not in subscripts.output)
    if not has_sum or any(len(set(labels)) < len(labels) for labels in subscripts.inputs):
        return False
    axes = zip(chain(*subscripts.inputs), chain(*all_strides), strict=True)
    _, inner_size, inner_label = min((abs(stride) or inf, sizes[x], x) for x, stride in axes if sizes[x] > 1)
    result_size = prod(sizes[label] for label in subscripts.output)
    has_reuse = any(set(labels) != set(sizes) for labels in subscripts.inputs)
    if not has_reuse and inner_size >= _LONG_LOOP and inner_label in subscripts.output:  # NumPy streams the rows
        return volume >= _MIN_VOLUME and volume <= _MAX_STREAMED_SUM * result_size
    return volume * (1 + _LOOP_OVERHEAD // inner_size) >= _MIN_VOLUME
