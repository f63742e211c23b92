from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

import jitgemm
import jitgemm.linalg
from jitgemm.bench.libraries import Variant
from jitgemm.bench.small_matrices import ItemFunction
from jitgemm.bench.varying_shapes import OperandPairs, make_pair_loop
from jitgemm.spec.dtypes import Activation


def _prepack_weights(b: np.ndarray) -> np.ndarray | jitgemm.Packed:
    return jitgemm.pack(b) if b.ndim == 2 else b


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    yield "batch_matmul", lambda: jitgemm.batch_matmul(a, b)


def get_layer_variants(a: np.ndarray, b: np.ndarray, c: np.ndarray, activation: Activation) -> Iterator[Variant]:
    weights = _prepack_weights(b)
    yield "gemm", lambda: jitgemm.gemm(a, weights, c, activation=activation)


def get_einsum_variants(a: np.ndarray, b: np.ndarray, subscripts: str) -> Iterator[Variant]:
    yield "einsum", lambda: jitgemm.einsum(subscripts, a, b)


def get_matmul_integer_variants(
    a: np.ndarray, b: np.ndarray, a_zero_point: np.ndarray, b_zero_point: np.ndarray
) -> Iterator[Variant]:
    weights = _prepack_weights(b)
    yield "matmul_integer", lambda: jitgemm.matmul_integer(a, weights, a_zero_point, b_zero_point)


def get_qlinear_matmul_variants(a: np.ndarray, b: np.ndarray, *parameters: np.ndarray) -> Iterator[Variant]:
    a_zero_point, b_zero_point, y_zero_point, a_scale, b_scale, y_scale = parameters
    arguments = a, a_scale, a_zero_point, _prepack_weights(b), b_scale, b_zero_point, y_scale, y_zero_point
    yield "qlinear_matmul", lambda: jitgemm.qlinear_matmul(*arguments)


def get_varying_shapes_variants(pairs: OperandPairs) -> Iterator[Variant]:
    yield "batch_matmul", make_pair_loop(jitgemm.batch_matmul, pairs)


def get_congruence_variants(f: np.ndarray, p: np.ndarray, q: np.ndarray) -> Iterator[Variant]:
    yield "multi_dot", lambda: jitgemm.multi_dot([f, p, f.mT], q)


def get_contraction_variants(subscripts: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield "einsum", lambda: jitgemm.einsum(subscripts, *operands)


def get_gather_variants(a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> Iterator[Variant]:
    yield "gather_matmul", lambda: jitgemm.gather_matmul(a, b, b_indices=indices)


def get_grouped_variants(a: np.ndarray, b: np.ndarray, group_sizes: np.ndarray) -> Iterator[Variant]:
    weights = jitgemm.pack(b)
    yield "grouped_matmul", lambda: jitgemm.grouped_matmul(a, weights, group_sizes)


def get_attention_variants(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> Iterator[Variant]:
    yield "attention", lambda: jitgemm.attention(query, key, value, is_causal=is_causal)


def get_weight_only_variants(a: np.ndarray, codes: np.ndarray, scale: np.ndarray, bits: int) -> Iterator[Variant]:
    weights = jitgemm.pack_quantized(codes, scale, bits=bits, block_size=len(codes) // len(scale))
    yield "pack_quantized", lambda: jitgemm.batch_matmul(a, weights)


def get_linalg_variants(name: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield name, partial(getattr(jitgemm.linalg, name), *operands)


def get_vectorized_variants(function: ItemFunction, *operands: np.ndarray) -> Iterator[Variant]:
    yield "vectorize", partial(jitgemm.vectorize(function.signature)(partial(function.compute, np)), *operands)
