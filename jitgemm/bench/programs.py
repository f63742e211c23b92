"""Workloads that do more than one dense matmul: chains, indexed products, attention and quantized weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import opt_einsum

from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import Arguments, ExpectedResult, Workload, make_arrays


@dataclass(frozen=True)
class Congruence(Workload):
    """`f @ p @ f.mT + q`, as in a Kalman prediction or a finite-element stiffness matrix."""

    operation = "congruence"
    f: Operand
    p: Operand

    def __str__(self) -> str:
        return f"f p f' + q of {self.f}, {self.p} {self.f.dtype}"

    @property
    def flops(self) -> int:
        m, k = self.f.shape[-2:]
        return math.prod(np.broadcast_shapes(self.f.shape[:-2], self.p.shape[:-2])) * (2 * m * k * (k + m) + m * m)

    def make_arguments(self) -> Arguments:
        return make_arrays(self.f, self.p, Operand(self.f.shape[-2:-1] * 2, self.f.dtype))

    def compute_expected(self, *arguments: np.ndarray) -> ExpectedResult:
        f, p, q = (x.astype(np.float64) for x in arguments)
        return ExpectedResult.allow_rounding(f @ p @ f.mT + q, self.f.dtype)


@dataclass(frozen=True)
class Contraction(Workload):
    """An einsum of three or more operands."""

    operation = "contraction"
    subscripts: str
    operands: tuple[Operand, ...]

    def __str__(self) -> str:
        return f"{self.subscripts} of {', '.join(map(str, self.operands))} {self.operands[0].dtype}"

    @property
    def flops(self) -> int:
        shapes = [x.shape for x in self.operands]
        return int(opt_einsum.contract_path(self.subscripts, *shapes, shapes=True, optimize="optimal")[1].opt_cost)

    def make_arguments(self) -> Arguments:
        return self.subscripts, *make_arrays(*self.operands)

    def compute_expected(self, subscripts: str, *operands: np.ndarray) -> ExpectedResult:
        values = np.einsum(subscripts, *(x.astype(np.float64) for x in operands), optimize=True)
        return ExpectedResult.allow_rounding(values, operands[0].dtype)


@dataclass(frozen=True)
class GatherMatMul(Workload):
    """`a @ b[indices]`, with one random index for each matrix of `a`."""

    operation = "gather"
    a: Operand
    b: Operand

    def __str__(self) -> str:
        return f"{self.a} @ {self.b}[indices] {self.a.dtype}"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.a.shape) * self.b.shape[-1]

    def make_arguments(self) -> Arguments:
        return *make_arrays(self.a, self.b), np.random.default_rng(0).integers(0, self.b.shape[0], self.a.shape[0])

    def compute_expected(self, a: np.ndarray, b: np.ndarray, indices: np.ndarray) -> ExpectedResult:
        return ExpectedResult.allow_rounding(a @ b.astype(np.float64)[indices], a.dtype)


@dataclass(frozen=True)
class GroupedMatMul(GatherMatMul):
    """Consecutive row groups of `a`, of random sizes, each with its own matrix of the constant weights `b`."""

    operation = "grouped"

    def __str__(self) -> str:
        return f"{self.a} in groups @ {self.b} {self.a.dtype}"

    def make_arguments(self) -> Arguments:
        row_count = self.a.shape[0]
        boundaries = np.sort(np.random.default_rng(0).integers(0, row_count + 1, self.b.shape[0] - 1))
        return *make_arrays(self.a, self.b), np.diff(boundaries, prepend=0, append=row_count)

    def compute_expected(self, a: np.ndarray, b: np.ndarray, group_sizes: np.ndarray) -> ExpectedResult:
        groups = np.split(a.astype(np.float64), group_sizes.cumsum()[:-1])
        return ExpectedResult.allow_rounding(np.concatenate(list(map(np.matmul, groups, b))), a.dtype)


@dataclass(frozen=True)
class Attention(Workload):
    """Scaled dot-product attention on (batch, heads, length, head_size). The values have the shape of the keys."""

    operation = "attention"
    query: Operand
    key: Operand
    is_causal: bool = False

    def __str__(self) -> str:
        return f"{'causal ' * self.is_causal}attention of {self.query} to {self.key} {self.query.dtype}"

    @property
    def flops(self) -> int:
        return (2 if self.is_causal else 4) * math.prod(self.query.shape) * self.key.shape[-2]

    def make_arguments(self) -> Arguments:
        return *make_arrays(self.query, self.key, self.key), self.is_causal

    def compute_expected(
        self, query: np.ndarray, key: np.ndarray, value: np.ndarray, is_causal: bool
    ) -> ExpectedResult:
        key, value = (x.astype(np.float64).repeat(query.shape[1] // x.shape[1], 1) for x in (key, value))
        weights = np.exp(query @ key.mT / math.sqrt(query.shape[-1]))
        weights = np.tril(weights) if is_causal else weights
        return ExpectedResult.allow_rounding(weights @ value / weights.sum(-1, keepdims=True), query.dtype)


@dataclass(frozen=True)
class WeightOnlyMatMul(Workload):
    """Float32 activations times constant block-quantized weights, in float arithmetic."""

    operation = "weight_only"
    m: int
    k: int
    n: int
    bits: int
    block_size: int = 32

    def __str__(self) -> str:
        return f"{self.m}x{self.k} float32 @ {self.k}x{self.n} {self.bits}-bit in blocks of {self.block_size}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n

    def make_arguments(self) -> Arguments:
        operands = (
            Operand((self.m, self.k)),
            Operand((self.k, self.n), "uint8"),
            Operand((self.k // self.block_size, self.n)),
        )
        a, codes, scale = make_arrays(*operands)
        return a, codes >> 8 - self.bits, scale, self.bits

    def compute_expected(self, a: np.ndarray, codes: np.ndarray, scale: np.ndarray, bits: int) -> ExpectedResult:
        return ExpectedResult.allow_rounding(a @ dequantize_weights(codes, scale.astype(np.float64), bits), a.dtype)


def dequantize_weights(codes: np.ndarray, scale: np.ndarray, bits: int) -> np.ndarray:
    blocks = np.subtract(codes, 2 ** (bits - 1), dtype=scale.dtype).reshape(len(scale), -1, codes.shape[1])
    return (blocks * scale[:, None]).reshape(codes.shape)


def get_group_slices(group_sizes: np.ndarray) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(group_sizes.tolist(), initial=0))]
