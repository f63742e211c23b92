"""Resolves a call from `@njit` code to the address of its dispatch table, once per process.

Users' `cache=True` functions contain the names in this module and the encodings of their arguments, so none may change.
Those that 0.2.0 compiled call `resolve_type_code` and `resolve_chain_types`, and later ones `resolve_call`.
"""

from __future__ import annotations

import ctypes
import json

import numpy as np

from jitgemm.interop.numba import entry, gemm_entry
from jitgemm.interop.numba.calls import ArrayType, EncodedCall
from jitgemm.spec.dtypes import ACTIVATIONS

_TYPE_CODE_BYTES = 7


def resolve_call(encoded: str) -> int:
    """Load or compile the kernels for an `EncodedCall` in JSON, and return the address of their dispatch table."""
    return entry.get_table_address(encoded)


def resolve_type_code(type_code: int) -> int:
    """Big-endian bytes: a bit for each conjugation, each dtype's character (0 for no `c`), the activation's index."""
    conjugations, *characters, c_character, activation_index = type_code.to_bytes(_TYPE_CODE_BYTES)
    a, b, result, out = (np.dtype(chr(character)) for character in characters)
    c = np.dtype(chr(c_character)) if c_character else None
    activation = ACTIVATIONS[activation_index]
    return gemm_entry.get_site_address(a, b, result, out, c, activation, bool(conjugations & 1), bool(conjugations & 2))


def resolve_chain_types(encoded: str) -> int:
    """JSON of the subscripts or null, the ranks, and the characters of the dtypes: inputs, result, `out` and `c`."""
    subscripts, ranks, dtypes, result, out, c, _ = json.loads(encoded)
    inputs = list(map(ArrayType, dtypes, ranks))
    constants = {"dtype": result} | ({} if subscripts is None else {"subscripts": subscripts})
    arrays = {"arrays" if subscripts is None else "operands": inputs, "out": [ArrayType(out, 0)]}
    arrays |= {"c": [ArrayType(c, 0)]} if c else {}
    return resolve_call(json.dumps(EncodedCall("multi_dot" if subscripts is None else "einsum", arrays, {}, constants)))


class ResolutionError(Exception):
    """Compiled code can raise only a constant class. Instantiating this one raises the original exception instead."""

    def __init__(self, exception_address: int) -> None:
        owned_reference = ctypes.cast(exception_address, ctypes.py_object)
        exception = owned_reference.value
        ctypes.pythonapi.Py_DecRef(owned_reference)
        raise exception
