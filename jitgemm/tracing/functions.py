"""NumPy's functions that rearrange, reduce and multiply traced arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from jitgemm.planner.contraction_order import find_path, parse_optimize
from jitgemm.spec.shapes import infer_gemm_shape
from jitgemm.spec.subscripts import Labels, bind_label_sizes, parse_subscripts, split_einsum_arguments
from jitgemm.tracing.array import (
    BOOL,
    IMPLEMENTATIONS,
    UNSUPPORTED,
    Traced,
    TraceError,
    find_traced,
    implements,
    promote,
    unify,
)
from jitgemm.tracing.elementwise import multiply_add, where

Axes = int | tuple[int, ...] | None

_REARRANGING_NAMES = (
    "broadcast_to copy diagonal expand_dims flip matrix_transpose moveaxis ravel repeat reshape roll squeeze swapaxes "
    "take tile transpose"
)
_JOINING_NAMES = "column_stack concatenate hstack stack vstack"


def _rearrange(function: Callable[..., np.ndarray], x: Traced, *args: object, **options: object) -> Traced:
    if not isinstance(x, Traced) or find_traced([args, *options.values()]) is not None:
        raise TraceError(f"np.{function.__name__} takes a traced value only as its first argument: use np.where")
    return x.with_indices(function(x.indices, *args, **options))


def _join(function: Callable[..., np.ndarray], arrays: Sequence[object], *args: object, **options: object) -> Traced:
    if options.keys() - {"axis"}:
        raise TraceError(f"np.{function.__name__} takes no option but axis in a vectorized function")
    parts = unify(*arrays)
    return parts[0].with_indices(function([part.indices for part in parts], *args, **options))


@implements(np.full_like)
def fill_like(x: Traced, fill_value: object, dtype: DTypeLike | None = None, *, shape: Any = None) -> Traced:
    result = x.make_constant(np.zeros(x.shape if shape is None else shape), x.dtype).astype(dtype or x.dtype)
    result[...] = fill_value
    return result


@implements(np.diag)
def make_diagonal(x: Traced, k: int = 0) -> Traced:
    if x.ndim != 1:
        return x.diagonal(k)
    return where(np.diag(np.ones(x.size, bool), k), x.with_indices(np.diag(x.indices, k)), np.zeros((), x.dtype))


def _reduce(
    function: Callable[[Any, Any], Any], identity: object, x: Traced, axis: Axes = None, *, keepdims: bool = False
) -> Traced:
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    kept_shape = [size for index, size in enumerate(x.shape) if index not in axes]
    term_count = prod(x.shape[index] for index in axes)
    terms = x.with_indices(np.moveaxis(x.indices, axes, range(len(axes))).reshape(term_count, *kept_shape).copy())
    if term_count == 0 and identity is None:
        raise ValueError("an empty array has no minimum and no maximum")
    result = reduce(function, terms) if term_count else fill_like(x, identity, shape=kept_shape)
    return result.with_indices(np.expand_dims(result.indices, axes)) if keepdims else result


@implements(np.sum)
def compute_sum(x: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    return _reduce(np.add, 0, promote(x, min_kind="f")[0], axis, keepdims=keepdims)


@implements(np.mean)
def compute_mean(x: Traced, axis: Axes = None, *, keepdims: bool = False) -> Traced:
    total = compute_sum(x, axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1))


@implements(np.trace)
def compute_trace(x: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    return compute_sum(x.diagonal(offset, axis1, axis2), -1)


@implements(np.linalg.norm)
def compute_norm(x: Traced, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return np.sqrt(compute_sum((x.conj() * x).real, axes, keepdims=keepdims))
    if len(axes) == 1 and not isinstance(ord, str):
        if ord in (inf, -inf):
            return (np.max if ord > 0 else np.min)(abs(x), axes, keepdims=keepdims)
        return compute_sum(abs(x) ** ord if ord else x != 0, axes, keepdims=keepdims) ** (1 / (ord or 1))
    if len(axes) == 2 and ord in (1, -1, inf, -inf):
        sums = compute_sum(abs(x), axes[abs(ord) != 1], keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axes, keepdims=keepdims)
    raise TraceError(f"np.linalg.norm with ord={ord!r} on {len(axes)} axes {UNSUPPORTED}")


def _sum_products(a: Traced, b: Traced) -> Traced:
    """Multiply along the last axes, which have one size, and broadcast the others."""
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"cannot multiply along axes of sizes {a.shape[-1]} and {b.shape[-1]}")
    if a.shape[-1] == 0:
        return compute_sum(a * b, -1)
    total = a[..., 0] * b[..., 0]
    for k in range(1, a.shape[-1]):
        total = multiply_add(a[..., k], b[..., k], total)
    return total


@implements(np.matmul, np.linalg.matmul)
def multiply_matrices(x: object, y: object) -> Traced:
    a, b = promote(x, y)
    shape = infer_gemm_shape(a.shape, b.shape).shape
    rows = a if a.ndim > 1 else a[None]
    columns = b.mT if b.ndim > 1 else b[None]
    return _sum_products(rows[..., :, None, :], columns[..., None, :, :]).reshape(shape)


@implements(np.dot)
def compute_dot(x: object, y: object) -> Traced:
    a, b = promote(x, y)
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return _sum_products(a.reshape(*a.shape[:-1], *[1] * (b.ndim - 1), a.shape[-1]), b.mT if b.ndim > 1 else b)


@implements(np.vecdot, np.linalg.vecdot)
def multiply_vectors(x: object, y: object, *, axis: int = -1) -> Traced:
    a, b = (_rearrange(np.moveaxis, array, axis, -1) for array in promote(x, y))
    return _sum_products(a.conj(), b)


@implements(np.outer, np.linalg.outer)
def compute_outer(x: object, y: object) -> Traced:
    a, b = promote(x, y)
    return a.ravel()[:, None] * b.ravel()


@implements(np.cross, np.linalg.cross)
def compute_cross(x: object, y: object, *, axis: int = -1) -> Traced:
    a, b = (_rearrange(np.moveaxis, array, axis, -1) for array in promote(x, y))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(f"np.cross needs vectors of size 3, but they have sizes {a.shape[-1]} and {b.shape[-1]}")
    following, preceding = np.s_[..., [1, 2, 0]], np.s_[..., [2, 0, 1]]
    return _rearrange(np.moveaxis, a[following] * b[preceding] - a[preceding] * b[following], -1, axis)


@implements(np.einsum)
def compute_einsum(*arguments: object, optimize: object = False) -> Traced:
    subscripts_string, operands = split_einsum_arguments(arguments)
    arrays = promote(*operands)
    subscripts = parse_subscripts(subscripts_string, tuple(x.ndim for x in arrays))
    sizes = bind_label_sizes(subscripts, [x.shape for x in arrays])

    def arrange(x: Traced, labels: Labels, kept: Labels, summed: Labels) -> Traced:
        """Give `x` an axis for each label of `kept`, and a last one for all of `summed`."""
        order = (*kept, *summed)
        grid = dict(zip(order, np.indices([sizes[label] for label in order], sparse=True), strict=True))
        selected = x.indices[tuple(grid[label] * (size != 1) for label, size in zip(labels, x.shape, strict=True))]
        kept_shape = [sizes[label] for label in kept]
        full = np.broadcast_to(selected, [sizes[label] for label in order])
        return x.with_indices(full.reshape(*kept_shape, prod(sizes[label] for label in summed)))

    terms = list(zip(arrays, subscripts.inputs, strict=True))
    for indices in find_path(subscripts, sizes, parse_optimize(optimize, len(terms)), False):
        group = [terms[index] for index in indices]
        terms = [term for index, term in enumerate(terms) if index not in indices]
        needed = {*subscripts.output, *(label for _, labels in terms for label in labels)}
        all_labels = dict.fromkeys(label for _, labels in group for label in labels)
        kept = tuple(label for label in all_labels if label in needed) if terms else subscripts.output
        summed = tuple(label for label in all_labels if label not in needed)
        arrays[0].builder.check_capacity(prod(sizes[label] for label in all_labels))
        factors = [arrange(x, labels, kept, summed) for x, labels in group]
        terms.append((_sum_products(*factors) if len(factors) == 2 else _reduce(np.add, 0, factors[0], -1), kept))
    return terms[0][0]


for _names, _implementation in ((_REARRANGING_NAMES, _rearrange), (_JOINING_NAMES, _join)):
    IMPLEMENTATIONS.update({getattr(np, name): partial(_implementation, getattr(np, name)) for name in _names.split()})
implements(np.zeros_like, np.empty_like)(lambda x, *args, **options: fill_like(x, 0, *args, **options))
implements(np.min, np.amin)(partial(_reduce, np.minimum, None))
implements(np.max, np.amax)(partial(_reduce, np.maximum, None))
IMPLEMENTATIONS.update(
    {
        np.ones_like: lambda x, *args, **options: fill_like(x, 1, *args, **options),
        np.prod: lambda x, *args, **options: _reduce(np.multiply, 1, promote(x, min_kind="f")[0], *args, **options),
        np.any: lambda x, *args, **options: _reduce(np.logical_or, False, x.astype(BOOL), *args, **options),
        np.all: lambda x, *args, **options: _reduce(np.logical_and, True, x.astype(BOOL), *args, **options),
        np.clip: lambda x, low, high: np.minimum(
            np.maximum(x, -inf if low is None else low), inf if high is None else high
        ),
        np.tril: lambda x, k=0: where(np.tril(np.ones(x.shape[-2:], bool), k), x, np.zeros((), x.dtype)),
        np.triu: lambda x, k=0: where(np.triu(np.ones(x.shape[-2:], bool), k), x, np.zeros((), x.dtype)),
        np.real: lambda x: x.real,
        np.imag: lambda x: x.imag,
        np.shape: lambda x: x.shape,
        np.ndim: lambda x: x.ndim,
        np.size: lambda x, axis=None: np.size(x.indices, axis),
    }
)
if hasattr(np, "matvec"):  # NumPy 2.2
    IMPLEMENTATIONS[np.matvec] = lambda x, y: multiply_matrices(x, promote(x, y)[1][..., None])[..., 0]
    IMPLEMENTATIONS[np.vecmat] = lambda x, y: multiply_matrices(promote(x, y)[0].conj()[..., None, :], y)[..., 0, :]
