"""`EncodedCall`: a call of a public function by the types of its arguments, and the `Operation` that it is."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np

import jitgemm
from jitgemm.api.operation import Operands, Operation
from jitgemm.dispatch.dispatch_cache import DispatchCache

SEQUENCE_PARAMETER = "arrays"  # takes a tuple of arrays


class ArrayType(NamedTuple):
    dtype_character: str
    ndim: int


class EncodedCall(NamedTuple):
    """Users' cached functions contain its JSON. It refers to the public API alone, so it outlives an upgrade."""

    function_name: str
    arrays: dict[str, list[ArrayType]]  # by parameter; several for `*operands` or a tuple
    numbers: dict[str, str]  # the dtype character of each number that is known only at run time
    constants: dict[str, object]


class ParsedCall(NamedTuple):
    operation: Operation
    operands: Operands  # stand-ins, with one element each
    inputs: list[np.ndarray]  # the stand-ins for the array arguments other than `c` and `out`


class _RecordingCache(DispatchCache):
    def __init__(self) -> None:
        self.call = lambda *arguments: arguments


def parse_call(call: EncodedCall) -> ParsedCall:
    """Call the function on stand-ins, to see what it passes to the dispatcher."""
    function = getattr(jitgemm, call.function_name)
    arrays = {name: [np.zeros((1,) * ndim, dtype) for dtype, ndim in types] for name, types in call.arrays.items()}
    values: dict[str, Any] = {name: x if name == SEQUENCE_PARAMETER else x[0] for name, x in arrays.items() if x}
    values |= {name: _make_number(np.dtype(character)) for name, character in call.numbers.items()} | call.constants
    positional = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL:
            values.pop(name, None)
            positional += arrays[name]
        elif parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            positional.append(values.pop(name, parameter.default))
    *arguments, operation_class = function(*positional, **values, _cache=_RecordingCache())
    inputs = [x for name, group in arrays.items() if name not in ("c", "out") for x in group]
    operation, operands = operation_class.parse(arguments)
    return ParsedCall(operation, operands, inputs)


def _make_number(dtype: np.dtype) -> object:
    """Numba cannot distinguish 1.0 from np.float64(1), so both count as a Python number."""
    one = dtype.type(1)
    return one.item() if np.asarray(one.item()).dtype == dtype else one
