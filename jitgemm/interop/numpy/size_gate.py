"""A builtin that passes small or refused calls to NumPy's own function, far faster than a Python wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jitgemm.dispatch.hash_table import mix_hash, reduce_hash
from jitgemm.dispatch.python_entry import get_slot, is_ndarray
from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import load_word, multiply_saturating, store_word
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.structs import WORD_BYTES
from jitgemm.runtime.cpython import (
    ArrayObject,
    DescrObject,
    decref,
    hash_object,
    make_builtin,
    unbox_integer,
    vectorcall,
)

_MAX_WEIGHT = 1 << 40
_TABLE_CAPACITY = 256


class _Gate:
    """The builtin's `self`. Compiled code reads the slots by position, which is in the order of their names."""

    __slots__ = ("large_function", "min_weight", "refusal", "refused_hashes", "small_function", "stack_weight", "text")

    def __init__(self, large_function: object, min_weight: int, small_function: object, stack_weight: int) -> None:
        self.large_function = large_function
        self.min_weight = min_weight
        self.refusal = None
        self.refused_hashes = np.zeros(_TABLE_CAPACITY, np.int64)
        self.small_function = small_function
        self.stack_weight = stack_weight
        self.text = str


_LARGE_FUNCTION, _MIN_WEIGHT, _REFUSAL, _REFUSED_HASHES, _SMALL_FUNCTION, _STACK_WEIGHT, _TEXT = range(7)


def make_size_gate(
    small_function: Callable[..., Any], large_function: Callable[..., Any], min_weight: int, stack_weight: int
) -> Callable[..., Any]:
    """`large_function` gets the calls whose positional ndarrays weigh at least `min_weight` together.

    An element weighs 1, or `stack_weight` if its array has three axes or more, or if there are three arrays or more.
    `large_function` refuses a call by returning None. The gate remembers that for the strings and the array layouts
    of the call, and for whether it has keywords, so nothing else may decide it.
    """
    gate = _Gate(large_function, min_weight, small_function, stack_weight)
    return make_builtin(_call_by_size, gate, takes_keywords=True)


@jitable
def _call_by_size(gate: int, arguments: int, argument_count: int, keyword_names: int) -> int:
    if _is_large(gate, arguments, argument_count):
        call_hash = _hash_call(gate, arguments, argument_count, keyword_names != 0)
        table = cast_to_struct(ArrayObject, get_slot(gate, _REFUSED_HASHES)).data
        entry = table + WORD_BYTES * reduce_hash(call_hash, _TABLE_CAPACITY)
        if call_hash == 0 or load_word(entry) != call_hash:
            result = vectorcall(get_slot(gate, _LARGE_FUNCTION), arguments, argument_count, keyword_names)
            if result != get_slot(gate, _REFUSAL):
                return result
            decref(result)
            store_word(entry, call_hash)
    return vectorcall(get_slot(gate, _SMALL_FUNCTION), arguments, argument_count, keyword_names)


@jitable
def _hash_call(gate: int, arguments: int, argument_count: int, has_keywords: bool) -> int:
    """Return 0 if an argument is neither an ndarray nor a string."""
    call_hash = mix_hash(argument_count, 1 << 32 if has_keywords else 0)
    for index in range(argument_count):
        argument = load_word(arguments + WORD_BYTES * index)
        array = cast_to_struct(ArrayObject, argument)
        if is_ndarray(argument):
            call_hash = mix_hash(call_hash, cast_to_struct(DescrObject, array.descr).type_word)
            for axis in range(array.ndim & 0xFF):
                call_hash = mix_hash(call_hash, load_word(array.shape + WORD_BYTES * axis))
                call_hash = mix_hash(call_hash, load_word(array.strides + WORD_BYTES * axis))
        elif array.type == get_slot(gate, _TEXT):
            call_hash = mix_hash(call_hash, hash_object(argument))
        else:
            return 0
    return call_hash


@jitable
def _is_large(gate: int, arguments: int, argument_count: int) -> bool:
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
    return (size * stack_weight if array_count > 2 else weight) >= unbox_integer(get_slot(gate, _MIN_WEIGHT))
