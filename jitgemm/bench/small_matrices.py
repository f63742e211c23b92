"""Workloads on stacks of small matrices: one factorization, or a whole function of one item."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import Arguments, ExpectedResult, Workload, make_arrays
from jitgemm.spec.signature import CoreSignature

Array = Any  # of the library `xp`
_FLOPS_PER_CUBED_ORDER = {"solve": 2 / 3, "inv": 2, "cholesky": 1 / 3, "eigvalsh": 4 / 3}


def _make_positive_definite(x: np.ndarray) -> np.ndarray:
    """The result is well-conditioned, so that the tolerance for products applies."""
    return x @ x.mT + x.shape[-1] * np.eye(x.shape[-1], dtype=x.dtype)


@dataclass(frozen=True)
class Linalg(Workload):
    """The function `name` of each library's `linalg`. The right-hand side of `solve` has one column."""

    operation = "linalg"
    name: str
    a: Operand

    def __str__(self) -> str:
        return f"{self.name} of {self.a} {self.a.dtype}"

    @property
    def flops(self) -> int:
        return round(_FLOPS_PER_CUBED_ORDER[self.name] * math.prod(self.a.shape) * self.a.shape[-1])

    def make_arguments(self) -> Arguments:
        a, b = make_arrays(self.a, Operand((*self.a.shape[:-1], 1), self.a.dtype))
        return self.name, _make_positive_definite(a), *[b] * (self.name == "solve")

    def compute_expected(self, name: str, *operands: np.ndarray) -> ExpectedResult:
        values = getattr(np.linalg, name)(*(x.astype(np.float64) for x in operands))
        return ExpectedResult.allow_rounding(values, self.a.dtype)


def _update_covariance(xp: ModuleType, p: Array, f: Array, h: Array, r: Array) -> Array:
    p = f @ p @ f.mT
    hp = h @ p
    return p - hp.mT @ xp.linalg.solve(hp @ h.mT + r, hp)


def _compute_stiffness(xp: ModuleType, jacobian: Array, reference_gradients: Array) -> Array:
    gradients = xp.linalg.inv(jacobian) @ reference_gradients
    return xp.linalg.det(jacobian)[..., None, None] * (gradients.mT @ gradients)


class ItemFunction(NamedTuple):
    """`compute` takes an array library, and either one item or a batch."""

    name: str
    compute: Callable[..., Array]
    signature: str
    count_flops: Callable[[int, int], int]  # of one item, from n and m


KALMAN_STEP = ItemFunction(
    "Kalman covariance step",
    _update_covariance,
    "(n,n),(n,n),(m,n),(m,m)->(n,n)",
    lambda n, m: 4 * n * (n * n + n * m + m * m) + m**3,
)
ELEMENT_STIFFNESS = ItemFunction(
    "element stiffness", _compute_stiffness, "(n,n),(n,m)->(m,m)", lambda n, m: 3 * n**3 + 2 * n * m * (n + m)
)


@dataclass(frozen=True)
class Vectorized(Workload):
    """Every operand has the batch axis, and the square ones are positive definite."""

    operation = "vectorized"
    function: ItemFunction
    batch_size: int
    n: int
    m: int
    dtype: str = "float64"

    def __str__(self) -> str:
        return f"{self.function.name} of {self.batch_size} items, n={self.n}, m={self.m} {self.dtype}"

    @property
    def flops(self) -> int:
        return self.batch_size * self.function.count_flops(self.n, self.m)

    def make_arguments(self) -> Arguments:
        terms = CoreSignature.parse(self.function.signature).inputs
        shapes = [(self.batch_size, *(getattr(self, label) for label in term)) for term in terms]
        arrays = make_arrays(*(Operand(shape, self.dtype) for shape in shapes))
        return self.function, *(_make_positive_definite(x) if x.shape[-2] == x.shape[-1] else x for x in arrays)

    def compute_expected(self, function: ItemFunction, *operands: np.ndarray) -> ExpectedResult:
        values = function.compute(np, *(x.astype(np.float64) for x in operands))
        return ExpectedResult.allow_rounding(values, self.dtype)
