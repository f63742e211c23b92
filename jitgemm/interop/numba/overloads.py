"""`einsum` and `multi_dot` inside `@numba.njit`. The caller's code only fills and submits a `ChainRequest`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import errors, types
from numba.extending import overload, register_jitable

from jitgemm.api.chains import get_chain_dtype
from jitgemm.api.einsum import EINSUM, einsum
from jitgemm.api.multi_dot import MAX_FUSED_LENGTH, MULTI_DOT, multi_dot
from jitgemm.interop.numba.abi import DONE, NEW_OUT, SHAPE_ONLY, ChainRequest, DispatchTable
from jitgemm.interop.numba.arguments import (
    NOT_CONSTANT,
    get_addend_dtype,
    get_array_dtype,
    get_constant,
    get_out_dtype,
    is_absent,
    parse_dtype_argument,
)
from jitgemm.interop.numba.intrinsics import keep_alive, make_tuple_reader, store_array, store_arrays
from jitgemm.interop.resolver import ChainTypes, ResolutionError, encode_chain_types, make_table_getter
from jitgemm.jit.intrinsics import call_function
from jitgemm.jit.structs import cast_to_struct, get_address, stack_allocate
from jitgemm.planner.contraction_order import parse_optimize
from jitgemm.spec.subscripts import name_operands

_INLINED = {"prefer_literal": True, "strict": False, "jit_options": {"forceinline": True}}


@register_jitable(forceinline=True)
def _submit_request(request: ChainRequest, flags: int) -> None:
    request.flags = flags
    if call_function(cast_to_struct(DispatchTable, request.dispatch_table).function, get_address(request)) != DONE:
        if request.exception:
            raise ResolutionError(request.exception)
        raise MemoryError("cannot allocate scratch memory for the matmul")


def _check_types(subscripts: Any, operands: Any, c: Any, dtype: Any, out: Any, optimize: Any) -> tuple[ChainTypes, int]:
    """Return the types of the call and the result's rank."""
    text, order = get_constant(subscripts), get_constant(optimize)
    if order is NOT_CONSTANT:
        raise errors.TypingError(f"in compiled code, optimize must be a constant bool or string, not {optimize}")
    if not isinstance(operands, types.BaseTuple):
        raise errors.TypingError(f"in compiled code, multi_dot takes a tuple of arrays, not {operands}")
    if text is None and len(operands) > MAX_FUSED_LENGTH:
        raise errors.TypingError(f"in compiled code, multi_dot takes at most {MAX_FUSED_LENGTH} arrays")
    dtypes, dtype = list(map(get_array_dtype, name_operands(len(operands)), operands)), parse_dtype_argument(dtype)
    ranks = [operand.ndim for operand in operands]
    output = (MULTI_DOT if text is None else EINSUM).get_subscripts(text or "", tuple(ranks)).output
    product_dtype = get_chain_dtype(dtypes, None, dtype)
    c_type, dtype = get_addend_dtype(product_dtype, product_dtype, c, dtype, 0)
    result = get_chain_dtype(dtypes, c_type, dtype)
    characters, c_character = [x.char for x in dtypes], None if c_type is None else c_type.char
    out_character = get_out_dtype(out, result).char
    parse_optimize(order, len(ranks))
    return ChainTypes(text, ranks, characters, result.char, out_character, c_character, True), len(output)


def _run_chain(*arguments: Any) -> Any:
    """`einsum`, or `multi_dot` if the subscripts are None, with every argument given. Only compiled code calls it."""


@overload(_run_chain, **_INLINED)
def _overload_run_chain(
    subscripts: Any, operands: Any, c: Any, dtype: Any, out: Any, optimize: Any
) -> Callable[..., Any] | None:
    if get_constant(subscripts) is NOT_CONSTANT:
        return None
    call_types, rank = _check_types(subscripts, operands, c, dtype, out, optimize)
    get_table_address, read_shape = make_table_getter([encode_chain_types(call_types)]), make_tuple_reader(rank)
    result, c_type = np.dtype(call_types.result), np.dtype(call_types.c or call_types.result)
    has_c, c_is_array, allocates_result = not is_absent(c), isinstance(c, types.Array), is_absent(out)
    is_scalar = rank == 0 and allocates_result

    def implementation(subscripts, operands, c, dtype, out, optimize):  # type: ignore[no-untyped-def]
        request = stack_allocate(ChainRequest)
        table_address, exception_address = get_table_address(0)
        if table_address == 0:
            raise ResolutionError(exception_address)
        request.dispatch_table, request.inputs = table_address, store_arrays(operands)
        if has_c:
            addend = c if c_is_array else np.full((), c, c_type)
            store_array(request.c, addend)
        else:
            addend = None
        if allocates_result:
            _submit_request(request, SHAPE_ONLY)
            y = np.empty(read_shape(request.out.shape), result)
        else:
            y = out
        store_array(request.out, y)
        _submit_request(request, NEW_OUT if allocates_result else 0)
        keep_alive((operands, addend))
        return y[()] if is_scalar else y

    return implementation


@overload(multi_dot, **_INLINED)
def _overload_multi_dot(arrays: Any, c: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return lambda arrays, c=None, dtype=None, out=None: _run_chain(None, arrays, c, dtype, out, True)


@overload(einsum, **_INLINED)
def _overload_einsum(subscripts: Any, *operands: Any, dtype: Any = None, out: Any = None, optimize: Any = True) -> Any:
    if not isinstance(subscripts, types.StringLiteral):
        raise errors.TypingError(f"in compiled code, subscripts must be a constant string, not {subscripts}")
    # Numba cannot compile keyword parameters that follow *operands, so each operand gets a parameter of its own.
    names = "".join(f"x{index}, " for index in range(len(operands)))
    parameters = f"subscripts, {names}dtype=None, out=None, optimize=True"
    return eval(f"lambda {parameters}: _run_chain(subscripts, ({names}), None, dtype, out, optimize)", globals())
