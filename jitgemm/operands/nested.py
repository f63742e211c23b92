"""Finds the array objects inside nested sequences, whose metadata `np.asarray` would drop."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeGuard

import numpy as np

from jitgemm.spec.shapes import MAX_RANK

_PLAIN_TYPES = frozenset({bool, int, float, complex, type(None), np.ndarray, *np.sctypeDict.values()})
_has_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)(("PyObject_CheckBuffer", ctypes.pythonapi))


def iterate_leaves(x: object) -> Iterator[object]:
    """Yield `x`, or the elements of a nested sequence `x`, except for built-in numbers and plain ndarrays."""
    sequences: list[Sequence[object]] = [(x,)]
    for _ in range(MAX_RANK + 1):  # the bound terminates on a list that contains itself
        if _PLAIN_TYPES.issuperset(map(type, chain.from_iterable(sequences))):
            return
        elements = {id(item): item for item in chain.from_iterable(sequences) if type(item) not in _PLAIN_TYPES}
        sequences = []
        for element in elements.values():
            if _is_nested_sequence(element):
                sequences.append(element)
            else:
                yield element


def _is_nested_sequence(x: object) -> TypeGuard[Sequence[object]]:
    if type(x) is list:
        return True
    if not isinstance(x, Sequence) or isinstance(x, str | range):
        return False
    return not (hasattr(type(x), "__array__") or _has_buffer(ctypes.py_object(x)))
