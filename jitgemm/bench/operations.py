"""The interface of a workload, and the workloads that are one product."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jitgemm.api.describe import describe
from jitgemm.bench.operands import Operand
from jitgemm.operands.convert import as_array
from jitgemm.spec.dtypes import Activation

Parameter = np.ndarray | str
Arguments = tuple[Any, ...]  # their number and types depend on the operation

_ROUNDING_TOLERANCE = 64  # in units of the dtype's epsilon times the largest magnitude in the result
_erf = np.vectorize(math.erf, [np.float64])


class ExpectedResult(NamedTuple):
    values: np.ndarray
    dtype: np.dtype
    tolerance: np.ndarray | float = 0

    @classmethod
    def allow_rounding(cls, values: np.ndarray, dtype: DTypeLike) -> ExpectedResult:
        """Accept the error of float32 or float64 arithmetic in any order. `values` were computed in float64."""
        epsilon = float(ml_dtypes.finfo(dtype).eps)
        return cls(values, np.dtype(dtype), _ROUNDING_TOLERANCE * epsilon * np.abs(values).max())

    def matches(self, result: np.ndarray) -> bool:
        if (result.shape, result.dtype) != (self.values.shape, self.dtype):
            return False
        if not np.any(self.tolerance):
            return np.array_equal(result, self.values)
        return bool(np.all(np.abs(result.astype(self.values.dtype) - self.values) <= self.tolerance))


def _widen(x: np.ndarray) -> np.ndarray:
    """Return `x` in a dtype whose matmul is exact for these operands, or wraps consistently with `x.dtype`."""
    if x.dtype.kind in "iu" and x.itemsize > 2:
        return x.astype(np.int64)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def make_arrays(*operands: Operand) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(x.make_array(rng) for x in operands)


class Workload(ABC):
    operation: ClassVar[str]  # selects `get_<operation>_variants` in each module of `libraries`

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def make_arguments(self) -> Arguments:
        """Return seeded arguments, which are equal on every call."""

    @abstractmethod
    def compute_expected(self, *arguments: Any, **keywords: Any) -> ExpectedResult:
        """A subclass declares the parameters that its `make_arguments` returns."""

    def convert_result(self, result: object) -> np.ndarray:
        """Return a variant's result in the form that `ExpectedResult.matches` takes."""
        return as_array("the result", result)


@dataclass(frozen=True)
class MatMul(Workload):
    """`a @ b`. The base class of the workloads that are one product."""

    operation = "matmul"
    a: Operand
    b: Operand

    def __str__(self) -> str:
        return " ".join([f"{self.a} @ {self.b}", *dict.fromkeys([self.a.dtype, self.b.dtype]), *self._get_labels()])

    def _get_labels(self) -> list[str]:
        return []

    @property
    def flops(self) -> int:
        return describe(self.a.shape, self.b.shape).flops

    def make_arguments(self) -> Arguments:
        rng = np.random.default_rng(0)
        return self.a.make_array(rng), self.b.make_array(rng), *self._make_parameters(rng)

    def _make_parameters(self, rng: np.random.Generator) -> tuple[Parameter, ...]:
        return ()

    def compute_expected(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> ExpectedResult:
        dtype = np.result_type(a, b)
        a = _widen(a)
        b = _widen(b)
        exact = np.asarray(self._compute_exact(a, b, *parameters))
        if dtype.kind in "biu":
            return ExpectedResult(exact.astype(np.int64).astype(dtype), dtype)
        # One rounding of the result, after a sum in any order and in at least single precision.
        epsilon = float(ml_dtypes.finfo(dtype).eps)
        flops_per_element = self.flops / max(exact.size, 1)
        largest_term = np.abs(a).max(initial=1) * np.abs(b).max(initial=1)
        return ExpectedResult(
            exact, dtype, epsilon * np.abs(exact) + flops_per_element * largest_term * min(epsilon, 2**-23)
        )

    def _compute_exact(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> np.ndarray:
        return a @ b


@dataclass(frozen=True)
class Gram(MatMul):
    """`a @ a.mT`, whose symmetry lets a library skip half of the FLOPs. Only the shape of `b` is used."""

    def _get_labels(self) -> list[str]:
        return ["Gram"]

    def make_arguments(self) -> Arguments:
        (a,) = make_arrays(self.a)
        return a, a.mT

    def compute_expected(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> ExpectedResult:
        """The diagonal sums squares, so its rounding error exceeds the bound for terms of random sign."""
        return ExpectedResult.allow_rounding(_widen(a) @ _widen(b), a.dtype)


@dataclass(frozen=True)
class Layer(MatMul):
    """`activation(a @ b + c)`, where `b` holds constant weights that a library may prepack."""

    operation = "layer"
    activation: Activation = "relu"
    residual: bool = False  # c has the result's shape, instead of being a bias row

    def _get_labels(self) -> list[str]:
        return ["residual" if self.residual else "bias", self.activation]

    def _make_parameters(self, rng: np.random.Generator) -> tuple[Parameter, ...]:
        row_shape = self.a.shape[:-1] if self.residual else ()
        return Operand((*row_shape, self.b.shape[-1]), self.a.dtype).make_array(rng), self.activation

    def _compute_exact(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> np.ndarray:
        y = a @ b + _widen(np.asarray(parameters[0]))
        return np.maximum(y, 0) if self.activation == "relu" else y * (1 + _erf(y / math.sqrt(2))) / 2


@dataclass(frozen=True)
class Einsum(MatMul):
    operation = "einsum"
    subscripts: str  # explicit, and without an ellipsis

    def _get_labels(self) -> list[str]:
        return [self.subscripts]

    @property
    def flops(self) -> int:
        labels = self.subscripts.partition("->")[0].replace(",", "")
        return 2 * math.prod(dict(zip(labels, self.a.shape + self.b.shape, strict=True)).values())

    def _make_parameters(self, rng: np.random.Generator) -> tuple[Parameter, ...]:
        return (self.subscripts,)

    def _compute_exact(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> np.ndarray:
        return np.einsum(self.subscripts, a, b, optimize=True)


@dataclass(frozen=True)
class MatMulInteger(MatMul):
    """8-bit operands and their zero points. A `b` with two axes holds constant weights."""

    operation = "matmul_integer"

    def _get_labels(self) -> list[str]:
        return ["to int32"]

    def _make_parameters(self, rng: np.random.Generator) -> tuple[Parameter, ...]:
        """Return the zero points: 123 for uint8, and 0 for int8, which quantizers make symmetric."""
        return tuple(np.array(123 * (x.dtype == "uint8"), x.dtype) for x in (self.a, self.b))

    def _compute_exact(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> np.ndarray:
        a_zero_point, b_zero_point, *_ = map(np.asarray, parameters)
        return (a - a_zero_point) @ (b - b_zero_point)

    def compute_expected(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> ExpectedResult:
        return ExpectedResult(self._compute_exact(_widen(a), _widen(b), *parameters), np.dtype(np.int32))


@dataclass(frozen=True)
class QLinearMatMul(MatMulInteger):
    """The int32 accumulators of `MatMulInteger`, requantized to the dtype of `a`."""

    operation = "qlinear_matmul"
    per_channel: bool = False

    def _get_labels(self) -> list[str]:
        return ["requantized" + " per channel" * self.per_channel]

    def _make_parameters(self, rng: np.random.Generator) -> tuple[Parameter, ...]:
        """Return the zero points of `a`, `b` and the result, followed by their scales."""
        a_zero_point, b_zero_point = super()._make_parameters(rng)
        channel_shape = self.b.shape[-1:] if self.per_channel else ()
        accumulator_range = 128 * math.sqrt(self.a.shape[-1])  # results span the output range, and few saturate
        scales = 1 / 32, rng.uniform(1, 2, channel_shape) / 128, accumulator_range / 2048
        return (
            a_zero_point,
            np.full(channel_shape, b_zero_point),
            a_zero_point,
            *(np.asarray(x, np.float32) for x in scales),
        )

    def compute_expected(self, a: np.ndarray, b: np.ndarray, *parameters: Parameter) -> ExpectedResult:
        *_, y_zero_point, a_scale, b_scale, y_scale = map(np.asarray, parameters)
        y = super().compute_expected(a, b, *parameters).values * a_scale * b_scale / y_scale + y_zero_point
        limits = np.iinfo(y_zero_point.dtype)
        tolerance = 0.501  # float32 scaling may round a near tie either way
        return ExpectedResult(y.clip(limits.min, limits.max), y_zero_point.dtype, tolerance)
