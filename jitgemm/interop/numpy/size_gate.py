"""A builtin that passes small calls to NumPy's own function, in far less time than a Python wrapper would take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jitgemm.dispatch.python_entry import get_slot, is_ndarray
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import load_word, multiply_saturating
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.structs import WORD_BYTES
from jitgemm.runtime.cpython import ArrayObject, make_builtin, unbox_integer, vectorcall

_MAX_WEIGHT = 1 << 40


class _Gate:
    """The builtin's `self`. Compiled code reads the slots by position, which is in the order of their names."""

    __slots__ = ("large_function", "min_weight", "small_function", "stack_weight")

    def __init__(self, large_function: object, min_weight: int, small_function: object, stack_weight: int) -> None:
        self.large_function = large_function
        self.min_weight = min_weight
        self.small_function = small_function
        self.stack_weight = stack_weight


_LARGE_FUNCTION, _MIN_WEIGHT, _SMALL_FUNCTION, _STACK_WEIGHT = range(4)


def make_size_gate(
    small_function: Callable[..., Any], large_function: Callable[..., Any], min_weight: int, stack_weight: int
) -> Callable[..., Any]:
    """`large_function` gets the calls whose positional ndarrays weigh at least `min_weight` together.

    An element weighs 1, or `stack_weight` if its array has three axes or more, or if there are three arrays or more.
    """
    gate = _Gate(large_function, min_weight, small_function, stack_weight)
    return make_builtin(_call_by_size, gate, takes_keywords=True)


@jitable
def _call_by_size(gate: int, arguments: int, argument_count: int, keyword_names: int) -> int:
    stack_weight = unbox_integer(get_slot(gate, _STACK_WEIGHT))
    array_count = 0
    size = 0
    weight = 0
    for index in range(argument_count):
        argument = load_word(arguments + WORD_BYTES * index)
        if is_ndarray(argument):
            array = cast_to_struct(ArrayObject, argument)
            rank = array.ndim & 0xFF
            array_size = 1
            for axis in range(rank):
                array_size = multiply_saturating(array_size, load_word(array.shape + WORD_BYTES * axis))
            array_count += 1
            size += min(array_size, _MAX_WEIGHT)
            weight += min(array_size, _MAX_WEIGHT) * (stack_weight if rank > 2 else 1)
    is_large = (size * stack_weight if array_count > 2 else weight) >= unbox_integer(get_slot(gate, _MIN_WEIGHT))
    function = get_slot(gate, _LARGE_FUNCTION if is_large else _SMALL_FUNCTION)
    return vectorcall(function, arguments, argument_count, keyword_names)
