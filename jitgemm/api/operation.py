"""`Operation`: the one record of a batched function's rules.

The Python resolver is derived from it here, `precompile` in `precompile.py`, and the Dask graph, the Numba overload and
the ufunc loops in `interop/`. The public function only passes its arguments to `DispatchCache.call`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from jitgemm.api.arguments import (
    as_array_or_lazy,
    as_canonical_dtype,
    check_out_array,
    is_lazy,
    store_result,
    unwrap_out,
)
from jitgemm.dispatch.dispatch_cache import DEFAULT_CACHE, DispatchCache
from jitgemm.dispatch.sites import Shapes, Site, SitePolicy
from jitgemm.jit.lock import cache_forever, import_lazily
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import as_array, as_out
from jitgemm.operands.labels import check_labels, has_two_labelled
from jitgemm.operands.packed import Packed
from jitgemm.spec.dtypes import Activation, has_kernel
from jitgemm.spec.shapes import Shape, check_allocatable, check_out
from jitgemm.spec.subscripts import Labels

Operands: TypeAlias = list[Any]  # in the site's order, with `out` third; each is an array, a Packed or None
F = TypeVar("F", bound=Callable[..., object])

OPERATIONS: list[type[Operation]] = []
NJIT_FUNCTIONS: list[Callable[..., object]] = []


class ProductSum(NamedTuple):
    """A result of the form `activation(alpha * sum of products + beta * addend)`, whose sums Dask may split."""

    factors: Sequence[int]  # indices of operands, like the next two
    conjugated: Sequence[int]
    addend: int | None  # None if there is none, or if it is not read
    alpha: complex = 1
    beta: complex = 1
    activation: Activation | None = None


@dataclass(frozen=True)
class Operation:
    """A subclass describes a function, and its fields are the options, which follow the operands in a call.

    Methods read only `dtype` and `ndim` of the operands that they take, unless they say otherwise.
    """

    operand_names: ClassVar[Sequence[str]]
    takes_packed: ClassVar[bool] = False  # as B
    is_lazy: ClassVar[bool] = False  # a Dask operand gives a Dask result; otherwise it is computed first
    converts_out: ClassVar[bool] = True  # the site writes any dtype that has kernels; otherwise only the result's

    def __init_subclass__(cls) -> None:
        OPERATIONS.append(cls)

    def name_operands(self) -> Sequence[str]:
        return self.operand_names

    def canonicalize(self, operands: Operands) -> Self:
        """Return the options as objects whose identity stands for their value. It may replace items of `operands`."""
        changes = {x.name: bool(getattr(self, x.name)) for x in fields(self) if x.type == "bool"}
        if hasattr(self, "dtype"):
            changes["dtype"] = as_canonical_dtype(self.dtype)  # type: ignore[assignment]
        return replace(self, **changes)

    def get_labels(self, operands: Operands) -> Sequence[Labels | None]:
        """The core signature: a label for each axis of each operand, aligned with its last axis, or None."""
        raise NotImplementedError

    def infer_dtype(self, operands: Operands) -> np.dtype:
        """Return the result's dtype, or raise TypeError."""
        raise NotImplementedError

    def infer_shape(self, shapes: Shapes) -> Shape:
        """Return the result's shape, or raise ValueError. The shape of `out` is not checked here."""
        raise NotImplementedError

    def create_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        raise NotImplementedError

    def needs_fallback(self, dtype: np.dtype) -> bool:
        return not has_kernel(dtype)

    def compute_fallback(self, operands: Operands, dtype: np.dtype) -> object:
        """Compute the result without a site. It ignores `out`."""
        raise NotImplementedError

    def get_product_sum(self, operands: Operands) -> ProductSum | None:
        return None

    @classmethod
    def run_examples(cls, dtype: np.dtype, cache: DispatchCache) -> None:
        """For `precompile`: make one tiny call of each kind that has operands of `dtype`."""

    def list_options(self) -> list[object]:
        return list(vars(self).values())

    def run(self, operands: Operands, cache: DispatchCache) -> Any:
        return cache.call(*operands, *self.list_options(), type(self))

    def check_shapes(self, shapes: Shapes) -> Shape:
        shape = self.infer_shape(shapes)
        if (out_shape := shapes[Operand.OUT]) is not None:
            check_out(out_shape, shape)
        return shape

    def create_checked_site(self, operands: Operands, dtype: np.dtype, policy: SitePolicy) -> Site:
        site = self.create_site(operands, dtype, policy)
        site.shape_checks.append(lambda shapes: check_allocatable(self.check_shapes(shapes), dtype))
        return site

    @classmethod
    def parse(cls, arguments: Sequence[Any], keeps_lazy: bool = False) -> tuple[Self, Operands]:
        """Return the canonical form of the arguments of `DispatchCache.call`."""
        operand_count = len(arguments) - _count_options(cls)
        operation = cls(*arguments[operand_count:])
        operands = list(arguments[:operand_count])
        operation.convert_operands(operands, as_array_or_lazy if keeps_lazy else as_array)
        return operation.canonicalize(operands), operands

    def convert_operands(self, operands: Operands, convert: Callable[[str, object], object]) -> None:
        """Convert A, B and `out`. The other operands, which may be None or numbers, are left to `canonicalize`."""
        a_name, b_name, *_ = self.name_operands()
        a, b, out, *_ = operands
        operands[Operand.A] = convert(a_name, a)
        operands[Operand.B] = b if self.takes_packed and isinstance(b, Packed) else convert(b_name, b)
        operands[Operand.OUT] = as_out(unwrap_out(out))

    @classmethod
    def resolve(cls, cache: DispatchCache, arguments: Sequence[Any]) -> object:
        """Return the site for these arguments, or else the call's result. Every check precedes any compilation."""
        keeps_lazy = cls.is_lazy and cache is DEFAULT_CACHE
        operation, operands = cls.parse(arguments, keeps_lazy)
        originals = arguments[: len(operands)]
        if has_two_labelled(originals):
            labelled = zip(operation.name_operands(), originals, operation.get_labels(operands), strict=False)
            check_labels([(name, x, labels) for name, x, labels in labelled if labels is not None and name != "out"])
        if lazy_indices := [index for index, x in enumerate(operands) if is_lazy(x)]:
            if keeps_lazy:
                return import_lazily("jitgemm.interop.dask.graph").build_graph(operation, operands)
            for index in lazy_indices:
                operands[index] = np.asarray(operands[index])

        out = originals[Operand.OUT]
        if any(x is not y for x, y in zip(arguments, [*operands, *operation.list_options()], strict=True)):
            result = operation.run(operands, cache)
            return result if out is None else unwrap_out(out)

        shape = operation.infer_shape([None if x is None else x.shape for x in operands])
        dtype = operation.infer_dtype(operands)
        check_out_array(out, shape, dtype)
        cache.check_call(operation, operands, dtype)
        if operation.needs_fallback(dtype) and not cache.requires_site:
            return store_result(operation.compute_fallback(operands, dtype), out)
        can_write_out = out is None or (has_kernel(out.dtype) if cls.converts_out else out.dtype == dtype)
        if can_write_out and all(x is None or has_kernel(x.dtype) for x in operands):
            return operation.create_checked_site(operands, dtype, cache.policy)
        operands[Operand.OUT] = None
        converted = [x if x is None or has_kernel(x.dtype) else x.astype(dtype) for x in operands]
        return store_result(operation.run(converted, cache), out)


@cache_forever
def _count_options(operation_class: type[Operation]) -> int:
    return len(fields(operation_class))


def hide_cache_parameter(function: F) -> F:
    """Leave `_cache` out of the function's signature. Plans, ONNX ops and Dask tasks pass their own DispatchCache."""
    signature = inspect.signature(function)
    public_parameters = [x for x in signature.parameters.values() if x.name != "_cache"]
    function.__signature__ = signature.replace(parameters=public_parameters)  # type: ignore[attr-defined]
    return function


def allow_in_njit(function: F) -> F:
    """Give the function a Numba overload. It must make one call of `_cache.call`, and return the result."""
    NJIT_FUNCTIONS.append(function)
    return hide_cache_parameter(function)
