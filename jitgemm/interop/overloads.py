"""`batch_matmul` and `gemm` inside `@numba.njit`. The caller's code only fills and submits a `Request`."""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload, register_jitable

from jitgemm.api.matmul import batch_matmul, gemm
from jitgemm.api.scalars import format_fraction_error
from jitgemm.interop.numba import prange_errors  # noqa: F401  registers its rewrite pass
from jitgemm.interop.numba.abi import (
    BAD_SHAPES,
    HAS_C,
    NO_MEMORY,
    READS_C,
    SCALES,
    SHAPE_ONLY,
    TRANSPOSE_A,
    TRANSPOSE_B,
    DispatchTable,
    Request,
    Scalar,
)
from jitgemm.interop.numba.arguments import NOT_CONSTANT, check_gemm_types, get_array_dtype, get_constant, is_absent
from jitgemm.interop.numba.intrinsics import (
    borrow_array,
    get_meminfo_address,
    make_tuple_reader,
    restore_meminfo,
    store_array,
    store_scalar,
)
from jitgemm.interop.resolver import ResolutionError, encode_type_code, make_table_getter
from jitgemm.jit.intrinsics import call_function
from jitgemm.jit.structs import cast_to_struct, get_address, stack_allocate
from jitgemm.spec.shapes import Shape, check_addend, check_out, format_self_overlap_error, infer_gemm_shape


class ShapeError(ValueError):
    """Compiled code cannot format a message, so it raises this with the shapes, and Python's checks format it.

    Users' cached functions refer to it by its module and name.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args if len(args) == 1 else [self._format_message(*args)])  # one argument: unpickling

    @staticmethod
    def _format_message(a: Shape, b: Shape, c: Shape, out: Shape, strides: Shape, flags: int) -> str:
        try:
            shape = infer_gemm_shape(a, b, bool(flags & TRANSPOSE_A), bool(flags & TRANSPOSE_B)).shape
            check_addend("c", c if flags & HAS_C else (), shape)
            check_out(out, shape)
        except ValueError as error:
            return str(error)
        return format_self_overlap_error(out, strides)


@register_jitable(forceinline=True)
def _store_integer(scalar: Scalar, value: Any) -> bool:
    """Store a real number modulo 2**64, and return whether it is integral."""
    if isinstance(value, (float, np.float32)):
        scalar.integer = int(np.int64(np.uint64(abs(np.float64(value)) % 2.0**64))) * (-1 if value < 0 else 1)
        return value % 1 == 0
    scalar.integer = int(np.int64(value))
    return True


@register_jitable(forceinline=True)
def _submit_request(request: Request, a: Any, b: Any, c: Any, out: Any, are_ranks_valid: bool) -> None:
    """Run `request`. The arrays are for the error message; pass any array for an absent `c` or `out`."""
    status = (
        call_function(cast_to_struct(DispatchTable, request.dispatch_table).function, get_address(request))
        if are_ranks_valid
        else BAD_SHAPES
    )
    if status == BAD_SHAPES:
        raise ShapeError(a.shape, b.shape, c.shape, out.shape, out.strides, request.flags)
    if status == NO_MEMORY:
        raise MemoryError("cannot allocate scratch memory for the matmul")


def _make_raising_stub(error: Exception, rank: int, allocates_result: bool) -> Callable[..., Any]:
    """Return an implementation that raises `error` at run time. It has a result type, so that its caller compiles."""
    error_type, message, shape = type(error), str(error), (0,) * rank

    def raise_error(a, b, c, alpha, beta, transpose_a, transpose_b, conjugate_a, conjugate_b, activation, dtype, out):  # type: ignore[no-untyped-def]
        if a.size >= 0:
            raise error_type(message)
        return np.empty(shape, a.dtype) if allocates_result else out

    return raise_error


def _list_flag_values(flag: Any) -> tuple[bool, bool]:
    """Return the values to compile for where `flag` is false and where it is true. For a constant they are equal."""
    value = get_constant(flag)
    return (False, True) if value is NOT_CONSTANT else (bool(value), bool(value))


def _run_gemm(*arguments: Any) -> Any:
    """`gemm` with every argument given, or `batch_matmul` if alpha is None. Only compiled code calls it."""


@overload(_run_gemm, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _overload_run_gemm(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    transpose_a: Any,
    transpose_b: Any,
    conjugate_a: Any,
    conjugate_b: Any,
    activation: Any,
    dtype: Any,
    out: Any,
) -> Callable[..., Any]:
    get_array_dtype("a", a), get_array_dtype("b", b)
    rank = max(0, a.ndim - 2, b.ndim - 2) + (a.ndim > 1) + (b.ndim > 1)
    try:
        call_types = check_gemm_types(a, b, c, alpha, beta, activation, dtype, out)
    except (TypeError, ValueError) as error:
        return _make_raising_stub(error, rank, is_absent(out))
    conjugations = product(_list_flag_values(conjugate_a), _list_flag_values(conjugate_b))
    get_table_address = make_table_getter([encode_type_code(call_types, *flags) for flags in conjugations])
    read_shape = make_tuple_reader(rank)
    result, c_type, is_integer = call_types.result, call_types.c, call_types.result.kind in "iu"
    has_c, c_is_array, has_activation = not is_absent(c), isinstance(c, types.Array), call_types.activation is not None
    is_gemm, allocates_result, is_scalar = not is_absent(alpha), is_absent(out), rank == 0 and is_absent(out)
    is_c_rank_valid, is_out_rank_valid = not c_is_array or c.ndim <= rank, allocates_result or out.ndim == rank
    alpha_message, beta_message = (format_fraction_error(name, result) for name in ("alpha", "beta"))

    def implementation(  # type: ignore[no-untyped-def]
        a, b, c, alpha, beta, transpose_a, transpose_b, conjugate_a, conjugate_b, activation, dtype, out
    ):
        request = stack_allocate(Request)
        table_address, exception_address = get_table_address((2 if conjugate_a else 0) + (1 if conjugate_b else 0))
        if table_address == 0:
            raise ResolutionError(exception_address)
        request.dispatch_table = table_address
        request.flags = (TRANSPOSE_A if transpose_a else 0) | (TRANSPOSE_B if transpose_b else 0)
        store_array(request.a, a)
        store_array(request.b, b)
        if is_gemm:
            store_scalar(request.alpha, alpha)
            store_scalar(request.beta, beta)
            if is_integer:
                if not _store_integer(request.alpha, alpha):
                    raise ValueError(alpha_message)
                if not _store_integer(request.beta, beta) and has_c:
                    raise ValueError(beta_message)
            request.flags |= SCALES if alpha != 1 or has_activation else 0
        if has_c:
            addend = c if c_is_array else np.full((), c, c_type)
            store_array(request.c, addend)
            request.flags |= HAS_C | (READS_C if beta != 0 else 0)
        else:
            addend = a
        if allocates_result:
            request.flags, request.out.ndim = request.flags | SHAPE_ONLY, rank
            _submit_request(request, a, b, addend, a, is_c_rank_valid)
            request.flags &= ~SHAPE_ONLY
            y = np.empty(read_shape(request.out.shape), result)
        else:
            y = out
        store_array(request.out, y)
        _submit_request(request, a, b, addend, y, is_c_rank_valid and is_out_rank_valid)
        return y[()] if is_scalar else y

    return implementation


@overload(batch_matmul, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _overload_batch_matmul(
    a: Any,
    b: Any,
    out: Any = None,
    transpose_a: Any = False,
    transpose_b: Any = False,
    dtype: Any = None,
    conjugate_a: Any = False,
    conjugate_b: Any = False,
) -> Any:
    allocates_result = is_absent(out)

    def implementation(  # type: ignore[no-untyped-def]
        a, b, out=None, transpose_a=False, transpose_b=False, dtype=None, conjugate_a=False, conjugate_b=False
    ):
        meminfo_address = get_meminfo_address(out)
        y = _run_gemm(
            borrow_array(a),
            borrow_array(b),
            None,
            None,
            None,
            transpose_a,
            transpose_b,
            conjugate_a,
            conjugate_b,
            None,
            dtype,
            borrow_array(out),
        )
        return y if allocates_result else restore_meminfo(y, meminfo_address)

    return implementation


@overload(gemm, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _overload_gemm(
    a: Any,
    b: Any,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = 1,
    transpose_a: Any = False,
    transpose_b: Any = False,
    activation: Any = None,
    dtype: Any = None,
    out: Any = None,
    conjugate_a: Any = False,
    conjugate_b: Any = False,
) -> Any:
    allocates_result = is_absent(out)

    def implementation(  # type: ignore[no-untyped-def]
        a,
        b,
        c=None,
        alpha=1,
        beta=1,
        transpose_a=False,
        transpose_b=False,
        activation=None,
        dtype=None,
        out=None,
        conjugate_a=False,
        conjugate_b=False,
    ):
        meminfo_address = get_meminfo_address(out)
        y = _run_gemm(
            borrow_array(a),
            borrow_array(b),
            borrow_array(c),
            alpha,
            beta,
            transpose_a,
            transpose_b,
            conjugate_a,
            conjugate_b,
            activation,
            dtype,
            borrow_array(out),
        )
        return y if allocates_result else restore_meminfo(y, meminfo_address)

    return implementation
