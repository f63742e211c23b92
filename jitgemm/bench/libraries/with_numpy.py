"""NumPy, including the known workarounds for its slow loops. A variant that loses precision fails the result check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np

from jitgemm.bench.libraries import Variant
from jitgemm.bench.programs import dequantize_weights, get_group_slices
from jitgemm.bench.small_matrices import ItemFunction
from jitgemm.bench.varying_shapes import OperandPairs, make_pair_loop

_MAX_EINSUM_DIMENSION = 16  # for larger dimensions, one BLAS call per matrix is much faster than einsum's loops


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    if a.dtype.name != "bfloat16":  # for bfloat16, `a @ b` returns float32
        yield "matmul", lambda: a @ b
    if a.dtype != b.dtype:
        return
    if a.dtype.kind in "iu" and a.itemsize <= 2:
        yield "through float64", lambda: np.matmul(a, b, dtype=np.float64).astype(np.int64).astype(a.dtype)
    elif a.itemsize <= 2:
        yield "through float32", lambda: (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)
    elif a.ndim > 2 == b.ndim:
        yield "tensordot", lambda: np.tensordot(a, b, 1)
    elif min(a.ndim, b.ndim) > 2 and max(a.shape[-2:] + b.shape[-2:]) <= _MAX_EINSUM_DIMENSION:
        yield "einsum", lambda: np.einsum("...mk,...kn->...mn", a, b)
    elif a.ndim == b.ndim == 2:
        yield "dot", lambda: a.dot(b)


def get_layer_variants(a: np.ndarray, b: np.ndarray, c: np.ndarray, activation: str) -> Iterator[Variant]:
    activate = _make_gelu() if activation == "gelu" else lambda y: np.maximum(y, 0, out=y)

    def apply_layer() -> np.ndarray:
        y = a @ b
        return activate(np.add(y, c, out=y))

    yield "in place", apply_layer


def _make_gelu() -> Callable[[np.ndarray], np.ndarray]:
    from scipy.special import ndtr

    return lambda y: np.multiply(y, ndtr(y), out=y)


def get_einsum_variants(a: np.ndarray, b: np.ndarray, subscripts: str) -> Iterator[Variant]:
    for optimize in (True, False):
        yield f"optimize={optimize}", partial(np.einsum, subscripts, a, b, optimize=optimize)


def _make_float32_matmul(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray, b_zero_point: np.ndarray
) -> Callable[[], np.ndarray]:
    subtract = partial(np.subtract, dtype=np.float32)
    if b.ndim > 2:
        return lambda: subtract(a, a_zero_point) @ subtract(b, b_zero_point)
    weights = subtract(b, b_zero_point)
    return lambda: subtract(a, a_zero_point) @ weights


def get_matmul_integer_variants(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray, b_zero_point: np.ndarray
) -> Iterator[Variant]:
    multiply = _make_float32_matmul(a, b, a_zero_point, b_zero_point)
    yield "through float32", lambda: multiply().astype(np.int32)


def get_qlinear_matmul_variants(a: np.ndarray, b: np.ndarray, *parameters: np.ndarray) -> Iterator[Variant]:
    a_zero_point, b_zero_point, y_zero_point, a_scale, b_scale, y_scale = parameters
    multiply = _make_float32_matmul(a, b, a_zero_point, b_zero_point)
    scale = a_scale * b_scale / y_scale
    limits = np.iinfo(y_zero_point.dtype)
    yield (
        "through float32",
        lambda: np.rint(multiply() * scale + y_zero_point).clip(limits.min, limits.max).astype(y_zero_point.dtype),
    )


def get_varying_shapes_variants(pairs: OperandPairs) -> Iterator[Variant]:
    yield "matmul", make_pair_loop(np.matmul, pairs)
    if pairs[0][0].ndim == 2:
        yield "dot", make_pair_loop(np.ndarray.dot, pairs)


def get_congruence_variants(f: np.ndarray, p: np.ndarray, q: np.ndarray) -> Iterator[Variant]:
    def add_q(y: np.ndarray) -> np.ndarray:
        return np.add(y, q, out=y)

    yield "matmul", lambda: add_q(f @ p @ f.mT.copy())  # a transposed operand takes a slower BLAS path
    if f.ndim == 2:
        yield "Kronecker product", lambda: add_q((p.reshape(len(p), -1) @ np.kron(f, f).T).reshape(-1, *q.shape))


def get_contraction_variants(subscripts: str, *operands: np.ndarray) -> Iterator[Variant]:
    path, _ = np.einsum_path(subscripts, *operands, optimize="optimal")
    yield "precomputed path", partial(np.einsum, subscripts, *operands, optimize=path)
    if len(operands) == 3:  # with more operands, one loop nest over all labels takes seconds
        yield "optimize=False", partial(np.einsum, subscripts, *operands)


def get_gather_variants(a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> Iterator[Variant]:
    def multiply_sorted() -> np.ndarray:
        order = indices.argsort()
        out = np.empty((*a.shape[:2], b.shape[2]), a.dtype)
        rows = _multiply_groups(a[order].reshape(-1, a.shape[2]), b, a.shape[1] * np.bincount(indices, None, len(b)))
        out[order] = rows.reshape(out.shape)
        return out

    yield "take", lambda: a @ b.take(indices, 0)
    yield "sorted by index", multiply_sorted
    if max(b.shape[1:]) <= _MAX_EINSUM_DIMENSION:
        yield "einsum", lambda: np.einsum("bmk,bkn->bmn", a, b.take(indices, 0))


def _multiply_groups(a: np.ndarray, b: np.ndarray, group_sizes: np.ndarray) -> np.ndarray:
    out = np.empty((len(a), b.shape[2]), a.dtype)
    for rows, matrix in zip(get_group_slices(group_sizes), b, strict=True):
        a[rows].dot(matrix, out[rows])
    return out


def get_grouped_variants(a: np.ndarray, b: np.ndarray, group_sizes: np.ndarray) -> Iterator[Variant]:
    yield "loop", lambda: _multiply_groups(a, b, group_sizes)


@lru_cache(1)
def _make_causal_mask(query_count: int, key_count: int) -> np.ndarray:
    return np.where(np.tri(query_count, key_count, dtype=bool), np.float32(0), np.float32(-np.inf))


def compute_attention(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> np.ndarray:
    """The query heads that share a key head are folded into M, and the softmax is normalized after the product."""
    query_count, head_size = query.shape[-2:]
    scores = (query * head_size**-0.5).reshape(*key.shape[:-2], -1, head_size) @ key.mT
    if is_causal:
        scores_by_head = scores.reshape(-1, query_count, key.shape[-2])
        scores_by_head += _make_causal_mask(query_count, key.shape[-2])
    scores -= scores.max(-1, keepdims=True)
    out = np.exp(scores, out=scores) @ value
    out /= scores.sum(-1, keepdims=True)
    return out.reshape(query.shape)


def get_attention_variants(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> Iterator[Variant]:
    yield "in place", lambda: compute_attention(query, key, value, is_causal)


def get_weight_only_variants(a: np.ndarray, codes: np.ndarray, scale: np.ndarray, bits: int) -> Iterator[Variant]:
    weights = dequantize_weights(codes, scale, bits)
    yield "dequantized beforehand", lambda: a @ weights


def get_linalg_variants(name: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield name, partial(getattr(np.linalg, name), *operands)


def get_vectorized_variants(function: ItemFunction, *operands: np.ndarray) -> Iterator[Variant]:
    yield "batched", partial(function.compute, np, *operands)
