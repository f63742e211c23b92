"""`precompile`: load or compile the generic kernels ahead of the first call."""

from __future__ import annotations

import itertools

import numpy as np
from numpy.typing import DTypeLike

from jitgemm.api.attention import attention_with_cache
from jitgemm.api.einsum import einsum_with_cache
from jitgemm.api.indexed import gather_matmul_with_cache, grouped_matmul_with_cache
from jitgemm.api.matmul import gemm_with_cache, matmul_with_cache
from jitgemm.api.multi_dot import multi_dot_with_cache
from jitgemm.api.quantized import matmul_integer_with_cache, qlinear_matmul_with_cache
from jitgemm.dispatch.dispatch_cache import DispatchCache
from jitgemm.dispatch.sites import Site
from jitgemm.operands.packed import Packed
from jitgemm.operands.packing import DEFAULT_BLOCK_SIZE, pack, pack_quantized
from jitgemm.spec.dtypes import ACTIVATIONS, has_kernel, is_real_float


class _LoadingDispatchCache(DispatchCache):
    def register_site(self, site: Site) -> None:
        site.load_all_kernels()


def precompile(*dtypes: DTypeLike) -> None:
    """Compile, or load from the disk cache, every generic kernel for products whose operands all have one of `dtypes`.

    The default is float32 and float64. A float dtype includes quantized weights that have scales of that dtype and the
    default block size.
    """
    resolved = [np.dtype(dtype) for dtype in dtypes or (np.float32, np.float64)]
    for dtype in resolved:
        if not has_kernel(dtype):
            raise TypeError(f"there is no kernel for dtype {dtype}")
    for dtype in resolved:
        _load_kernels(_LoadingDispatchCache(), dtype)


def _load_kernels(cache: DispatchCache, dtype: np.dtype) -> None:
    """Make one tiny call of each kind. Its site loads the kernels for all other shapes and strides."""
    a, indices = np.zeros((1, 1, 1), dtype), np.zeros(1, np.int64)
    activations = ACTIVATIONS if is_real_float(dtype) else {"b": (), "c": (None,)}.get(dtype.kind, (None, "relu"))
    for b in (a, pack(a), *_create_quantized_weights(dtype)):
        for conjugate_a, conjugate_b in itertools.product((False, True), repeat=2):
            matmul_with_cache(cache, a, b, None, False, False, None, conjugate_a, conjugate_b)
        for activation in activations:
            for c in (None, a, 1):  # a Python number has the accumulator's dtype
                gemm_with_cache(cache, a, b, c, 1, 1, False, False, activation, None, None)
        gather_matmul_with_cache(cache, a, b, None, indices)
        grouped_matmul_with_cache(cache, a[0], b, [1])
        if dtype in (np.int8, np.uint8):
            matmul_integer_with_cache(cache, a, b)
            for y_scale, bias, activation in itertools.product((None, 1.0), (None, np.float32(0)), ACTIVATIONS):
                qlinear_matmul_with_cache(cache, a, 1.0, None, b, 1.0, None, y_scale, None, bias, activation)
    einsum_with_cache(cache, "ijk,ijk,ijk->i", a, a, a)
    multi_dot_with_cache(cache, [a, a, a], a if activations else None)
    if is_real_float(dtype):
        for mask in (None, a, np.ones(1, bool)):
            attention_with_cache(cache, a, a, a, mask)


def _create_quantized_weights(dtype: np.dtype) -> list[Packed]:
    if not is_real_float(dtype):
        return []
    codes, scale = np.zeros((1, 1, 1), np.uint8), np.ones((1, 1, 1), dtype)
    return [
        pack_quantized(codes, scale, zero_point, bits=bits, block_size=DEFAULT_BLOCK_SIZE)
        for bits, zero_point in itertools.product((4, 8), (None, codes))
    ]
