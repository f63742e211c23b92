"""`matvec`, `vecmat` and `vecdot` inside `@numba.njit`: a `Request` in which each vector is a row or a column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import overload, register_jitable

from jitgemm.api.vector_products import MATVEC, VECDOT, VECMAT, check_vector_shapes, matvec, vecdot, vecmat
from jitgemm.interop.numba.abi import BAD_SHAPES, DONE, NO_MEMORY, SHAPE_ONLY, Array, DispatchTable, Request
from jitgemm.interop.numba.arguments import check_gemm_types, get_array_dtype, is_absent
from jitgemm.interop.numba.intrinsics import keep_alive, make_tuple_reader, store_array
from jitgemm.interop.resolver import ResolutionError, encode_type_code, make_table_getter
from jitgemm.jit.intrinsics import call_function
from jitgemm.jit.structs import cast_to_struct, get_address, stack_allocate
from jitgemm.spec.shapes import MAX_RANK, Layout, Shape

_PRODUCTS = {product.name: product for product in (MATVEC, VECMAT, VECDOT)}
_INLINED = {"prefer_literal": True, "strict": False, "jit_options": {"forceinline": True}}


class VectorShapeError(ValueError):
    """Instantiating this raises the error of the Python function instead.

    Users' cached functions refer to it by its module and name.
    """

    def __init__(self, name: str, a: Shape, b: Shape, axis: int, out: tuple[Shape, Shape, int] | None = None) -> None:
        check_vector_shapes(_PRODUCTS[name], a, b, axis, None if out is None else Layout(*out))
        raise ValueError(f"{name} cannot multiply a of shape {a} by b of shape {b}")


@register_jitable(forceinline=True)
def _move_axis_last(array: Array, axis: int) -> None:
    for index in range(axis + array.ndim if axis < 0 else axis, array.ndim - 1):
        array.shape[index], array.shape[index + 1] = array.shape[index + 1], array.shape[index]
        array.strides[index], array.strides[index + 1] = array.strides[index + 1], array.strides[index]


@register_jitable(forceinline=True)
def _insert_axis(array: Array, is_row: bool) -> None:
    """Turn the last axis into a row, or else into a column."""
    array.shape[array.ndim], array.strides[array.ndim] = 1, 0
    array.ndim += 1
    _move_axis_last(array, -2 if is_row else -1)


def _run_vector_product(*arguments: Any) -> Any:
    """The product `name`, with every argument given. Only compiled code calls it."""


@overload(_run_vector_product, **_INLINED)
def _overload_run_vector_product(
    name: Any, a: Any, b: Any, out: Any, axis: Any, dtype: Any
) -> Callable[..., Any] | None:
    if not isinstance(name, types.StringLiteral):
        return None
    product_name, is_a_vector, is_b_vector, *_ = _PRODUCTS[name.literal_value]
    get_array_dtype("a", a), get_array_dtype("b", b)
    if not isinstance(axis, types.Integer):
        raise TypeError(f"axis must be an integer, not {axis}")
    batch_rank = max(0, a.ndim + is_a_vector - 2, b.ndim + is_b_vector - 2)
    if batch_rank + 2 > MAX_RANK:
        raise ValueError(f"{product_name} takes at most {MAX_RANK - 2} batch axes, but was given {batch_rank}")
    rank, allocates_result = batch_rank + 2 - is_a_vector - is_b_vector, is_absent(out)
    are_ranks_valid = min(a.ndim + is_a_vector, b.ndim + is_b_vector) >= 2 and (allocates_result or out.ndim == rank)
    call_types = check_gemm_types(a.copy(ndim=2), b.copy(ndim=2), None, None, None, None, dtype, out)
    get_table_address = make_table_getter([encode_type_code(call_types, is_a_vector, False)])
    result, read_shape, is_scalar = call_types.result, make_tuple_reader(rank), rank == 0 and allocates_result
    axis_limit = min(a.ndim, b.ndim)

    def implementation(name, a, b, out, axis, dtype):  # type: ignore[no-untyped-def]
        request, k_axis = stack_allocate(Request), int(np.int64(axis))
        table_address, exception_address = get_table_address(0)
        if table_address == 0:
            raise ResolutionError(exception_address)
        request.dispatch_table, function = table_address, cast_to_struct(DispatchTable, table_address).function
        status = DONE if are_ranks_valid and -axis_limit <= k_axis < axis_limit else BAD_SHAPES
        store_array(request.a, a)
        store_array(request.b, b)
        if status == DONE and is_a_vector:
            _move_axis_last(request.a, k_axis)
            _insert_axis(request.a, True)
        if status == DONE and is_b_vector:
            _move_axis_last(request.b, k_axis)
            _insert_axis(request.b, False)
        if allocates_result:
            request.flags = SHAPE_ONLY
            status = status or call_function(function, get_address(request))
            if status == BAD_SHAPES:
                raise VectorShapeError(product_name, a.shape, b.shape, k_axis)
            if status == NO_MEMORY:
                raise MemoryError("cannot allocate the result of the matmul")
            if is_a_vector:
                request.out.shape[batch_rank] = request.out.shape[batch_rank + 1]
            y = np.empty(read_shape(request.out.shape), result)
        else:
            y = out
        request.flags = 0
        store_array(request.out, y)
        if status == DONE:
            _insert_axis(request.out, not is_b_vector)
            if is_a_vector and is_b_vector:
                _insert_axis(request.out, False)
            status = call_function(function, get_address(request))
        if status == BAD_SHAPES:
            raise VectorShapeError(product_name, a.shape, b.shape, k_axis, (y.shape, y.strides, y.itemsize))
        if status == NO_MEMORY:
            raise MemoryError("cannot allocate scratch memory for the matmul")
        keep_alive((a, b))
        return y[()] if is_scalar else y

    return implementation


@overload(matvec, **_INLINED)
def _overload_matvec(a: Any, b: Any, out: Any = None, dtype: Any = None) -> Any:
    return lambda a, b, out=None, dtype=None: _run_vector_product("matvec", a, b, out, -1, dtype)


@overload(vecmat, **_INLINED)
def _overload_vecmat(a: Any, b: Any, out: Any = None, dtype: Any = None) -> Any:
    return lambda a, b, out=None, dtype=None: _run_vector_product("vecmat", a, b, out, -1, dtype)


@overload(vecdot, **_INLINED)
def _overload_vecdot(a: Any, b: Any, out: Any = None, axis: Any = -1, dtype: Any = None) -> Any:
    return lambda a, b, out=None, axis=-1, dtype=None: _run_vector_product("vecdot", a, b, out, axis, dtype)
