"""`plan`: a product whose kernels are compiled ahead of its data."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from jitgemm.api.arguments import as_canonical_dtype, as_out_array, as_rhs
from jitgemm.api.describe import describe, get_array_spec
from jitgemm.api.matmul import Matmul, gemm
from jitgemm.api.plan_pickling import restore_operand, store_operand
from jitgemm.api.scalars import ScalarFlag, as_number, convert_addend, encode_scalars
from jitgemm.dispatch.dispatch_cache import PlannedDispatchCache
from jitgemm.dispatch.gemm.explain import explain_plan, get_kernel_name
from jitgemm.dispatch.gemm.site import GemmSite
from jitgemm.dispatch.sites import Shapes, Site
from jitgemm.dispatch.specialization.state import PlannedGemm
from jitgemm.kernels.key import KernelKey
from jitgemm.kernels.variants import list_format_variants
from jitgemm.operands.convert import as_array
from jitgemm.operands.packed import Packed
from jitgemm.spec.dtypes import Activation, get_canonical_activation, has_kernel
from jitgemm.spec.product import Product
from jitgemm.spec.shapes import Shape

_PICKLE_FORMAT = 2


class _Planned(Exception):
    """Ends the first call of a plan before it computes anything."""


class _FixedDispatchCache(PlannedDispatchCache):
    """Rejects calls that would need other machine code than the first, or that are another product."""

    requires_site = True
    key: KernelKey
    planned: PlannedGemm

    def __init__(self, a_shape: Shape, b_shape: Shape) -> None:
        super().__init__()
        self._shapes = a_shape, b_shape

    def check_call(self, operation: Matmul, operands: Sequence[Any], dtype: np.dtype) -> None:
        key = operation.make_key(list(operands), dtype)
        if not hasattr(self, "key"):
            dtypes = {"a": key.a, "b": key.b, "c": key.c, "out": key.out, "the result": key.result}
            for name, x in dtypes.items():
                if x is not None and not has_kernel(x) and (name != "out" or x != key.result):
                    raise TypeError(f"there is no kernel to plan for {name} of dtype {x}")
            self.key = key
        expected = self.key
        if (key.c is None) != (expected.c is None):
            raise ValueError(f"the plan was made {'without' if expected.c is None else 'with'} a c")
        if (key.b_format is None) != (expected.b_format is None):
            raise TypeError(f"b must {'' if expected.b_format else 'not '}be a Packed, as when the plan was made")
        for name in ("a", "b", "c", "result", "out"):
            if (actual_dtype := getattr(key, name)) != (expected_dtype := getattr(expected, name)):
                operand_name = "out, or else the new result," if name == "out" and actual_dtype == key.result else name
                raise TypeError(f"{operand_name} has dtype {actual_dtype}, but the plan expects dtype {expected_dtype}")
        if key not in list_format_variants(expected):
            raise TypeError("b is packed with other bits, blocks or zero points than when the plan was made")
        self._check_shapes([x.shape for x in operands[:2]])

    def _check_shapes(self, shapes: Shapes) -> None:
        a_shape, b_shape = (shape or () for shape in shapes[:2])
        planned_a, planned_b = self._shapes
        if (len(a_shape), len(b_shape), b_shape[-2:]) != (len(planned_a), len(planned_b), planned_b[-2:]):
            raise ValueError(
                f"a of shape {a_shape} and b of shape {b_shape} do not match a plan for {planned_a} and {planned_b}: "
                "only M and the batch sizes may differ"
            )

    def register_site(self, site: Site) -> None:
        assert isinstance(site, GemmSite)
        super().register_site(site)
        site.struct.is_shape_fixed = True
        site.struct.second_last_b_size = self._shapes[1][-2:][0]
        site.struct.last_b_size = self._shapes[1][-1]
        site.shape_checks.append(self._check_shapes)
        site.on_plan = self._record_plan

    def _record_plan(self, planned: PlannedGemm) -> None:
        self.planned = planned
        raise _Planned


class _Options(NamedTuple):
    alpha: complex
    beta: complex
    transpose_a: bool
    transpose_b: bool
    conjugate_a: bool
    conjugate_b: bool
    activation: Activation | None
    dtype: np.dtype | None


class Plan:
    """A product whose kernels are ready. Calls never compile, and with a separate `out` allocate no array."""

    def __init__(
        self, a: np.ndarray, b: np.ndarray | Packed, c: np.ndarray | None, out: np.ndarray | None, options: _Options
    ) -> None:
        self._cache = _FixedDispatchCache(a.shape, b.shape)
        self._options = options
        self._is_plain = (
            c is None and options.activation is None and type(options.alpha) is not complex and options.alpha == 1
        )
        self._is_plain &= type(options.beta) is not complex
        with suppress(_Planned):
            self(a, b, c, out=out)
        key = self._cache.key
        if encode_scalars(options.alpha, options.beta)[1] & ScalarFlag.COMPLEX:  # it stays complex with real scalars
            self._options = options._replace(dtype=key.result)
        self._stored_operands = [store_operand(x) for x in (a, b, c, out)]
        transposes = {"transpose_a": options.transpose_a, "transpose_b": options.transpose_b}
        self.product: Product = describe(a, b, c, dtype=key.result, **transposes)
        self.kernel: str = get_kernel_name(key, self._cache.planned)

    def __call__(
        self,
        a: ArrayLike,
        b: ArrayLike | Packed,
        c: ArrayLike | None = None,
        *,
        alpha: complex | None = None,
        beta: complex | None = None,
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]:
        """Multiply operands like the planned ones. M, the batch sizes and the strides may differ."""
        own_alpha, own_beta, transpose_a, transpose_b, conjugate_a, conjugate_b, activation, dtype = self._options
        if self._is_plain and alpha is None and beta is None and c is None:
            return self._cache.call(a, b, out, transpose_a, transpose_b, conjugate_a, conjugate_b, dtype, Matmul)
        alpha, beta = own_alpha if alpha is None else alpha, own_beta if beta is None else beta
        return gemm(
            a,
            b,
            c,
            alpha=alpha,
            beta=beta,
            transpose_a=transpose_a,
            transpose_b=transpose_b,
            conjugate_a=conjugate_a,
            conjugate_b=conjugate_b,
            activation=activation,
            dtype=dtype,
            out=out,
            _cache=self._cache,
        )

    def __repr__(self) -> str:
        product = self.product
        sizes = f"{product.matrix_counts[2]} x ({product.m} x {product.k} @ {product.k} x {product.n})"
        return "\n  ".join(
            [f"Plan for {sizes} in {product.dtype}", *explain_plan(self._cache.key, self._cache.planned)]
        )

    def __reduce__(self) -> tuple[object, ...]:
        options = self._options._asdict() | {"dtype": self._options.dtype and self._options.dtype.name}
        return _restore_plan, (_PICKLE_FORMAT, self._stored_operands, options)


def _restore_plan(version: int, *fields: Any) -> Plan:
    if version not in (1, _PICKLE_FORMAT):
        raise ValueError(f"this Plan was stored in format {version}, which needs a newer jitgemm")
    (a, b, c, out) = map(restore_operand, fields[0])
    options = fields[1]
    return plan(a, b, c, out=out, **options)


_restore_plan.__module__ = "jitgemm"  # stored pickles name it there, wherever it moves


def plan(
    a: ArrayLike | Shape,
    b: ArrayLike | Packed | Shape,
    c: ArrayLike | Shape | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 1,
    transpose_a: bool = False,
    transpose_b: bool = False,
    conjugate_a: bool = False,
    conjugate_b: bool = False,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
    out: NDArray[Any] | None = None,
) -> Plan:
    """Compile, now, the best kernel for operands like these, which may be shape tuples.

    The options are those of `gemm`. Nothing is computed, and `out` only provides its dtype and strides.
    """
    dtype = as_canonical_dtype(dtype)
    left, right, addend = (
        np.empty(*get_array_spec(name, x, dtype)) if isinstance(x, tuple) else x
        for name, x in zip("abc", (a, b, c), strict=True)
    )
    lhs = as_array("a", left)
    rhs = as_rhs(right)
    alpha = as_number("alpha", alpha)
    beta = as_number("beta", beta)
    c_array, dtype = convert_addend(lhs.dtype, rhs.dtype, addend, dtype, encode_scalars(alpha, beta)[1])
    flags = bool(transpose_a), bool(transpose_b), bool(conjugate_a), bool(conjugate_b)
    options = _Options(alpha, beta, *flags, get_canonical_activation(activation), as_canonical_dtype(dtype))
    return Plan(lhs, rhs, None if c_array is None else np.asarray(c_array), as_out_array(out), options)
