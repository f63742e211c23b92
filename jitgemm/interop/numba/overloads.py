"""Generates the Numba overload of a public function. The caller's code only fills and submits a `ChainRequest`.

Numba imports this module by name to load a user's `cache=True` function, so it must not move.
"""

from __future__ import annotations

import inspect
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numba.core import errors, types
from numba.core.typing.npydecl import parse_dtype
from numba.extending import overload, register_jitable
from numba.np.numpy_support import as_dtype

import jitgemm
from jitgemm.api.multi_dot import MAX_FUSED_LENGTH
from jitgemm.api.operation import NJIT_FUNCTIONS
from jitgemm.api.scalars import format_fraction_error
from jitgemm.interop.numba import prange_errors  # noqa: F401  registers its rewrite pass
from jitgemm.interop.numba.abi import DONE, NEW_OUT, SHAPE_ONLY, ChainRequest, DispatchTable, Scalar, Scalars
from jitgemm.interop.numba.calls import SEQUENCE_PARAMETER, ArrayType, EncodedCall, parse_call
from jitgemm.interop.numba.intrinsics import (
    borrow_array,
    get_meminfo_address,
    keep_alive,
    make_tuple_reader,
    restore_meminfo,
    store_array,
    store_inputs,
    store_scalar,
)
from jitgemm.interop.numba.tables import make_table_getter
from jitgemm.interop.resolver import ResolutionError
from jitgemm.jit import intrinsics, pointers
from jitgemm.jit.numba_types import export_to_njit
from jitgemm.kernels.context import Operand
from jitgemm.operands.convert import READ_ONLY
from jitgemm.spec.dtypes import check_cast, has_kernel
from jitgemm.spec.subscripts import name_operands

_call_function = export_to_njit(intrinsics.call_function)
_cast_to_struct = export_to_njit(pointers.cast_to_struct)
_get_address = export_to_njit(pointers.get_address)
_stack_allocate = export_to_njit(pointers.stack_allocate)
_CONSTANT_KINDS = {
    "activation": "None or a constant string",
    "optimize": "a constant bool or string",
    "subscripts": "a constant string",
}


def register_overloads() -> None:
    jitgemm._import_public_names()  # importing a function declares its overload
    for function in NJIT_FUNCTIONS:
        _register_overload(function)


def _register_overload(function: Callable[..., object]) -> None:
    signature = inspect.signature(function)

    def select_implementation(*args: types.Type, **kwargs: types.Type) -> Callable[..., object]:
        bound = signature.bind(*args, **kwargs)
        return _generate_implementation(function.__name__, signature, bound.arguments)

    overload(function, prefer_literal=True, strict=False, jit_options={"forceinline": True})(select_implementation)


def _generate_implementation(
    function_name: str, signature: inspect.Signature, arguments: Mapping[str, types.Type]
) -> Callable[..., object]:
    """Return a function of the public parameters, which passes them to the result of `_make_submitter`."""
    call, choices = _encode_call(function_name, signature, arguments)
    parameters, inputs = [], []
    for name, parameter in signature.parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL:  # Numba cannot compile keyword parameters that follow it
            names = expressions = [f"{name}_{index}" for index in range(len(call.arrays[name]))]
        else:
            names = [name if parameter.default is parameter.empty else f"{name}={parameter.default!r}"]
            indices = range(len(call.arrays.get(name, ())))
            expressions = [f"{name}[{index}]" if name == SEQUENCE_PARAMETER else name for index in indices]
        parameters += names
        inputs += expressions if name not in ("c", "out") else []

    index = "0"  # into the combinations of the options that are known only at run time
    for name, values in choices.items():
        value_index = f"find_axis({name}, {values[-1] + 1})" if name == "axis" else f"(1 if {name} else 0)"
        index = f"({index}) * {len(values)} + {value_index}"
    combinations = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    calls = [call._replace(constants=call.constants | options) for options in combinations]

    c, alpha, beta, out = (name if name in signature.parameters else None for name in ("c", "alpha", "beta", "out"))
    borrowed_inputs = "".join(f"borrow({expression}), " for expression in inputs)
    result = f"submit({index}, ({borrowed_inputs}), borrow({c}), {alpha}, {beta}, borrow({out}))"
    if "out" in call.arrays:
        result = f"restore({result}, get_meminfo(out))"
    namespace = {"borrow": borrow_array, "restore": restore_meminfo, "get_meminfo": get_meminfo_address}
    namespace |= {"submit": _make_submitter(calls), "find_axis": _find_axis, "__name__": __name__}
    return eval(f"lambda {', '.join(parameters)}: {result}", namespace)


def _encode_call(
    function_name: str, signature: inspect.Signature, arguments: Mapping[str, types.Type]
) -> tuple[EncodedCall, dict[str, Sequence[int]]]:
    """Also return the possible values of each option that is not a constant."""
    call = EncodedCall(function_name, {}, {}, {})
    choices: dict[str, Sequence[int]] = {}
    for name, parameter in signature.parameters.items():
        argument = arguments.get(name, types.Omitted(parameter.default))
        if parameter.kind == parameter.VAR_POSITIONAL or name == SEQUENCE_PARAMETER:
            call.arrays[name] = _get_array_types(function_name, name, arguments.get(name, ()))
        elif name in ("a", "b"):
            call.arrays[name] = [_get_array_type(name, argument)]
        elif isinstance(argument, types.Omitted | types.NoneType) or not isinstance(argument, types.Type):
            continue
        elif name in ("alpha", "beta") or (name == "c" and isinstance(argument, types.Number | types.Boolean)):
            if not isinstance(argument, types.Number | types.Boolean):
                raise TypeError(f"{name} must be a number, not {argument}")
            call.numbers[name] = as_dtype(types.unliteral(argument)).char
        elif name in ("c", "out"):
            call.arrays[name] = [_get_array_type(name, argument)]
            if name == "out" and not argument.mutable:
                raise ValueError(READ_ONLY)
        elif name == "dtype":
            if (dtype := parse_dtype(argument)) is None:
                raise errors.TypingError(
                    f"in compiled code, dtype must be a NumPy type such as np.float32, not {argument}"
                )
            call.constants[name] = as_dtype(dtype).char
        elif name == "axis":
            if not isinstance(argument, types.Integer):
                raise TypeError(f"axis must be an integer, not {argument}")
            rank = max(call.arrays["a"][0].ndim, 1)
            choices[name] = range(-rank, rank)
        elif isinstance(argument, types.Literal):
            call.constants[name] = argument.literal_value
        elif name in _CONSTANT_KINDS:
            raise errors.TypingError(f"in compiled code, {name} must be {_CONSTANT_KINDS[name]}, not {argument}")
        else:
            choices[name] = (False, True)
    if "beta" in call.numbers:
        call.numbers.setdefault("alpha", "l")
    return call, choices


def _get_array_type(name: str, array: types.Type) -> ArrayType:
    if not isinstance(array, types.Array) or not has_kernel(as_dtype(array.dtype)):
        raise errors.TypingError(f"in compiled code, {name} must be an array of numbers, not {array}")
    return ArrayType(as_dtype(array.dtype).char, array.ndim)


def _get_array_types(function_name: str, name: str, arrays: Sequence[types.Type]) -> list[ArrayType]:
    if not isinstance(arrays, tuple | types.BaseTuple):
        raise errors.TypingError(f"in compiled code, {function_name} takes a tuple of arrays, not {arrays}")
    if name == SEQUENCE_PARAMETER and len(arrays) > MAX_FUSED_LENGTH:
        raise errors.TypingError(f"in compiled code, {function_name} takes at most {MAX_FUSED_LENGTH} arrays")
    return list(map(_get_array_type, name_operands(len(arrays)), arrays))


def _make_submitter(calls: Sequence[EncodedCall]) -> Callable[..., object]:
    """Return the compiled function that runs `calls[index]`. The calls have the same types."""
    call = calls[0]
    operation, operands, _ = parse_call(call)
    dtype = operation.infer_dtype(operands)
    rank = len(operation.get_labels(operands)[Operand.OUT] or ())
    allocates_result = "out" not in call.arrays
    if not allocates_result:
        check_cast("the result", dtype, "out's dtype", operands[Operand.OUT].dtype)
    is_scalar = rank == 0 and allocates_result
    is_c_number = "c" in call.numbers
    has_c = is_c_number or "c" in call.arrays
    c_dtype = operands[operation.name_operands().index("c")].dtype if has_c else dtype
    has_scalars = "alpha" in call.numbers
    is_integer = dtype.kind in "iu"
    alpha_message, beta_message = (format_fraction_error(name, dtype) for name in ("alpha", "beta"))
    get_table_address = make_table_getter(list(map(json.dumps, calls)))
    read_shape = make_tuple_reader(rank)

    @register_jitable(forceinline=True)
    def submit(index, inputs, c, alpha, beta, out):  # type: ignore[no-untyped-def]
        request = _stack_allocate(ChainRequest)
        request.dispatch_table, exception_address = get_table_address(index)
        if exception_address:
            raise ResolutionError(exception_address)
        scalars = _stack_allocate(Scalars)
        if has_scalars:
            store_scalar(scalars.alpha, alpha)
            store_scalar(scalars.beta, beta)
            if is_integer:
                if not _store_integer(scalars.alpha, alpha):
                    raise ValueError(alpha_message)
                if not _store_integer(scalars.beta, beta) and has_c:
                    raise ValueError(beta_message)
        request.inputs = store_inputs(inputs, _get_address(scalars))
        if has_c:
            addend = np.full((), c, c_dtype) if is_c_number else c
            store_array(request.c, addend)
        else:
            addend = None
        if allocates_result:
            _submit_request(request, SHAPE_ONLY)
            result = np.empty(read_shape(request.out.shape), dtype)
        else:
            result = out
        store_array(request.out, result)
        _submit_request(request, NEW_OUT if allocates_result else 0)
        keep_alive(addend)
        return result[()] if is_scalar else result

    return submit


@register_jitable(forceinline=True)
def _submit_request(request: ChainRequest, flags: int) -> None:
    request.flags = flags
    if _call_function(_cast_to_struct(DispatchTable, request.dispatch_table).function, _get_address(request)) != DONE:
        raise ResolutionError(request.exception)


@register_jitable(forceinline=True)
def _find_axis(axis: int, rank: int) -> int:
    """Return the index of `axis` in `range(-rank, rank)`."""
    signed_axis = int(np.int64(axis))
    if not -rank <= signed_axis < rank:
        raise np.exceptions.AxisError(signed_axis, rank, "a")
    return signed_axis + rank


@register_jitable(forceinline=True)
def _store_integer(scalar: Scalar, value: Any) -> bool:
    """Store a real number modulo 2**64, and return whether it is integral."""
    if isinstance(value, (float, np.float32)):
        scalar.integer = int(np.int64(np.uint64(abs(np.float64(value)) % 2.0**64))) * (-1 if value < 0 else 1)
        return value % 1 == 0
    scalar.integer = int(np.int64(value))
    return True
