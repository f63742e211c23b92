from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import ml_dtypes
import numpy as np
import torch

from jitgemm.bench.libraries import Variant
from jitgemm.bench.programs import dequantize_weights, get_group_slices
from jitgemm.bench.small_matrices import ItemFunction
from jitgemm.bench.varying_shapes import OperandPairs, make_pair_loop


def _as_tensor(x: np.ndarray) -> torch.Tensor:
    if x.dtype == ml_dtypes.bfloat16:
        return torch.as_tensor(x.view(np.uint16)).view(torch.bfloat16)
    return torch.as_tensor(x)


def get_matmul_variants(a: np.ndarray, b: np.ndarray) -> Iterator[Variant]:
    x, y = _as_tensor(a), _as_tensor(b)
    if x.dtype != y.dtype:
        common_dtype = torch.promote_types(x.dtype, y.dtype)
        yield "promoted", lambda: x.to(common_dtype) @ y.to(common_dtype)
        return
    yield "matmul", lambda: x @ y
    if x.is_floating_point() and a.itemsize == 2:
        yield "through float32", lambda: (x.float() @ y.float()).to(x.dtype)


def get_layer_variants(a: np.ndarray, b: np.ndarray, c: np.ndarray, activation: str) -> Iterator[Variant]:
    x, weights, addend = map(_as_tensor, (a, b, c))
    activate = torch.relu_ if activation == "relu" else torch.nn.functional.gelu
    yield "addmm", lambda: activate(torch.addmm(addend, x, weights))


def get_einsum_variants(a: np.ndarray, b: np.ndarray, subscripts: str) -> Iterator[Variant]:
    x, y = _as_tensor(a), _as_tensor(b)
    yield "einsum", lambda: torch.einsum(subscripts, x, y)


def get_qlinear_matmul_variants(a: np.ndarray, b: np.ndarray, *parameters: np.ndarray) -> Iterator[Variant]:
    """Yield the op that PyTorch's compiler emits for a quantized linear layer. It supports int8 weights only."""
    if b.ndim == 2 and b.dtype == np.int8:
        a_zero_point, b_zero_point, y_zero_point, a_scale, b_scale, y_scale = parameters
        ops = torch.ops.onednn
        x = _as_tensor(a)
        weights = (
            ops.qlinear_prepack(_as_tensor(b.T.copy()), x.shape),
            _as_tensor(b_scale),
            _as_tensor(b_zero_point).long(),
        )
        operands = x, a_scale.item(), a_zero_point.item(), *weights, None, y_scale.item(), y_zero_point.item()
        yield "oneDNN", lambda: ops.qlinear_pointwise(*operands, None, "none", [], "")


def get_varying_shapes_variants(pairs: OperandPairs) -> Iterator[Variant]:
    multiply = torch.mm if pairs[0][0].ndim == 2 else torch.bmm
    yield multiply.__name__, make_pair_loop(multiply, ((_as_tensor(a), _as_tensor(b)) for a, b in pairs))


def get_congruence_variants(*operands: np.ndarray) -> Iterator[Variant]:
    f, p, q = map(_as_tensor, operands)
    yield "matmul", lambda: (f @ p @ f.mT).add_(q)
    if f.ndim == 2:
        yield "Kronecker product", lambda: torch.addmm(q.ravel(), p.flatten(1), torch.kron(f, f).T).view(-1, *q.shape)


def get_contraction_variants(subscripts: str, *operands: np.ndarray) -> Iterator[Variant]:
    tensors = list(map(_as_tensor, operands))
    yield "einsum", lambda: torch.einsum(subscripts, *tensors)


def get_gather_variants(*operands: np.ndarray) -> Iterator[Variant]:
    a, b, indices = map(_as_tensor, operands)
    yield "index_select", lambda: torch.bmm(a, b.index_select(0, indices))


def get_grouped_variants(a: np.ndarray, b: np.ndarray, group_sizes: np.ndarray) -> Iterator[Variant]:
    x = _as_tensor(a)
    weights = _as_tensor(b)
    offsets = _as_tensor(group_sizes.cumsum(dtype=np.int32))

    def multiply_groups() -> torch.Tensor:
        out = x.new_empty(len(a), b.shape[2])
        for rows, matrix in zip(get_group_slices(group_sizes), weights, strict=True):
            torch.mm(x[rows], matrix, out=out[rows])
        return out

    yield "loop", multiply_groups
    if a.dtype == np.float32:  # grouped_mm rejects float64
        yield "grouped_mm", lambda: torch.nn.functional.grouped_mm(x, weights, offs=offsets)


def get_attention_variants(query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool) -> Iterator[Variant]:
    attend = torch.nn.functional.scaled_dot_product_attention
    (q, k, v) = map(_as_tensor, (query, key, value))
    yield "scaled_dot_product_attention", lambda: attend(q, k, v, is_causal=is_causal, enable_gqa=True)
    if q.shape[1] != k.shape[1] and not is_causal:
        yield "query heads folded", lambda: attend(q.view(*k.shape[:2], -1, q.shape[3]), k, v).reshape(q.shape)


def get_weight_only_variants(a: np.ndarray, codes: np.ndarray, scale: np.ndarray, bits: int) -> Iterator[Variant]:
    x = _as_tensor(a)
    weights = _as_tensor(dequantize_weights(codes, scale, bits))
    yield "dequantized beforehand", lambda: x @ weights
    if bits == 4:
        packed = torch._convert_weight_to_int4pack_for_cpu(_as_tensor(codes.T.astype(np.int32, order="C")), 1)
        block_size = len(codes) // len(scale)
        scales_and_offsets = _as_tensor(np.stack([scale, 0 * scale], -1))
        yield "int4pack", lambda: torch._weight_int4pack_mm_for_cpu(x, packed, block_size, scales_and_offsets)


def get_linalg_variants(name: str, *operands: np.ndarray) -> Iterator[Variant]:
    yield name, partial(getattr(torch.linalg, name), *map(_as_tensor, operands))


def get_vectorized_variants(function: ItemFunction, *operands: np.ndarray) -> Iterator[Variant]:
    yield "batched", partial(function.compute, torch, *map(_as_tensor, operands))
