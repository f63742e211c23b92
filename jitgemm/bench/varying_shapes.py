"""Workloads that multiply a long sequence of operand pairs, in which consecutive shapes differ."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from jitgemm.api.describe import describe
from jitgemm.bench.operands import Operand
from jitgemm.bench.operations import Arguments, ExpectedResult, Workload, make_arrays

Array = TypeVar("Array")
OperandPairs = list[tuple[np.ndarray, np.ndarray]]
_CHECK_INTERVAL = 25  # a call that kept every result would spend its time in page faults


def make_pair_loop(
    multiply: Callable[[Array, Any], Array], pairs: Iterable[tuple[Array, object]]
) -> Callable[[], list[Array]]:
    """Return a call that multiplies all pairs, and returns the last result of every `_CHECK_INTERVAL`."""
    pairs = list(pairs)
    chunks = [pairs[start : start + _CHECK_INTERVAL] for start in range(0, len(pairs), _CHECK_INTERVAL)]

    def multiply_pairs() -> list[Array]:
        results = []
        for chunk in chunks:
            for a, b in chunk:
                result = multiply(a, b)
            results.append(result)
        return results

    return multiply_pairs


class VaryingShapes(Workload):
    operation = "varying_shapes"

    @abstractmethod
    def make_pairs(self) -> OperandPairs: ...

    @property
    def flops(self) -> int:
        return sum(describe(a.shape, b.shape).flops for a, b in self.make_pairs())

    def make_arguments(self) -> Arguments:
        return (self.make_pairs(),)

    def convert_result(self, result: Any) -> np.ndarray:
        return np.concatenate([np.asarray(x).ravel() for x in result])

    def compute_expected(self, pairs: OperandPairs) -> ExpectedResult:
        results = make_pair_loop(lambda a, b: np.matmul(a, b, dtype=np.float64), pairs)()
        return ExpectedResult.allow_rounding(self.convert_result(results), pairs[0][0].dtype)


@dataclass(frozen=True)
class RandomShapes(VaryingShapes):
    """M, N and K are uniform in [2, max_size], and the batch size in [1, max_batch_size] unless that is None."""

    call_count: int
    max_size: int
    max_batch_size: int | None = None
    dtype: str = "float32"

    def __str__(self) -> str:
        batches = f" in batches of up to {self.max_batch_size}" if self.max_batch_size else ""
        return f"{self.call_count} shapes up to {self.max_size}x{self.max_size}{batches} {self.dtype}"

    def make_pairs(self) -> OperandPairs:
        rng = np.random.default_rng(0)
        storage = Operand(((self.max_batch_size or 1) * self.max_size**2,), self.dtype)
        (a, b) = make_arrays(storage, storage)
        pairs = []
        for m, k, n in rng.integers(2, self.max_size + 1, (self.call_count, 3)):
            batch = [rng.integers(self.max_batch_size) + 1] if self.max_batch_size else []
            size = math.prod(batch) * k
            pairs.append((a[: size * m].reshape(*batch, m, k), b[: size * n].reshape(*batch, k, n)))
        return pairs


@dataclass(frozen=True)
class GrowingCache(VaryingShapes):
    """The two products of attention for one query, on views of a KV cache that grows by one token per step."""

    head_count: int
    max_length: int
    head_size: int

    def __str__(self) -> str:
        return f"KV cache growing to {self.head_count}x{self.max_length}x{self.head_size} float32"

    def make_pairs(self) -> OperandPairs:
        cache = Operand((self.head_count, self.max_length, self.head_size))
        rows = (Operand((self.head_count, 1, size)) for size in (self.head_size, self.max_length))
        query, weights, keys, values = make_arrays(*rows, cache, cache)
        return [
            pair
            for length in range(1, self.max_length + 1)
            for pair in ((query, keys[:, :length].mT), (weights[..., :length], values[:, :length]))
        ]
