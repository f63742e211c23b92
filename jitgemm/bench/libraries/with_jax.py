from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np

from jitgemm.bench.libraries import Variant
from jitgemm.bench.operands import transpose_to_memory_order
from jitgemm.bench.small_matrices import ItemFunction


def _compile_variant(function: Callable[..., jax.Array], *operands: np.ndarray) -> Variant:
    """Compile `function` together with the transposes, so that XLA can fold them. A strided view is copied per call."""
    jax.config.update("jax_enable_x64", True)
    stored, transposes = zip(*map(transpose_to_memory_order, operands), strict=True)
    arrays = [jax.device_put(x) if x.flags.c_contiguous else x for x in stored]
    compiled = jax.jit(lambda *xs: function(*map(jax.numpy.transpose, xs, transposes)))
    return "jit", lambda: compiled(*arrays).block_until_ready()


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(jax.numpy.matmul, a, b)


def get_layer_variants(a: np.ndarray, b: np.ndarray, c: np.ndarray, activation: str) -> Iterator[Variant]:
    activate = jax.nn.relu if activation == "relu" else partial(jax.nn.gelu, approximate=False)
    yield _compile_variant(lambda x, weights, addend: activate(x @ weights + addend), a, np.ascontiguousarray(b), c)


def get_einsum_variants(a: np.ndarray, b: np.ndarray, subscripts: str) -> Iterator[Variant]:
    yield _compile_variant(partial(jax.numpy.einsum, subscripts), a, b)


def get_congruence_variants(f: np.ndarray, p: np.ndarray, q: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(lambda f, p, q: f @ p @ f.mT + q, f, p, q)


def get_contraction_variants(subscripts: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(partial(jax.numpy.einsum, subscripts), *operands)


def get_gather_variants(a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(lambda a, b, indices: a @ b[indices], a, b, indices)


def get_attention_variants(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> Iterator[Variant]:
    def attend(*operands: jax.Array) -> jax.Array:
        """JAX puts the length axis before the head axis."""
        return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in operands), is_causal=is_causal).swapaxes(1, 2)

    yield _compile_variant(attend, query, key, value)


def get_linalg_variants(name: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(getattr(jax.numpy.linalg, name), *operands)


def get_vectorized_variants(function: ItemFunction, *operands: np.ndarray) -> Iterator[Variant]:
    yield _compile_variant(partial(function.compute, jax.numpy), *operands)
