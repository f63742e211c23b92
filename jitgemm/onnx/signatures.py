"""The dictionary key by which an op finds its binding. In Python it would cost more than a small product."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import declare_function, load_word, store_word
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.structs import WORD_BYTES
from jitgemm.onnx.compilation import add_source_to_cache_key
from jitgemm.runtime.cpython import ArrayObject, DescrObject, make_builtin

_new_bytes, _get_bytes_data = map(declare_function, ("PyBytes_FromStringAndSize", "PyBytes_AsString"))


@jitable
@add_source_to_cache_key
def _build_signature(ndarray_type: int, arguments: int, argument_count: int) -> int:
    signature = _new_bytes(0, WORD_BYTES * argument_count)
    if signature:
        words = _get_bytes_data(signature)
        for index in range(argument_count):
            array = cast_to_struct(ArrayObject, load_word(arguments + WORD_BYTES * index))
            word = array.type
            if word == ndarray_type:  # the sign bit distinguishes the word from an address
                word = cast_to_struct(DescrObject, array.descr).type_word ^ (array.ndim & 0xFF | 1 << 8) << 55
            store_word(words + WORD_BYTES * index, word)
    return signature


@cache
def load_signature_function() -> Callable[..., bytes]:
    """Return a function that encodes the numeric dtype and the rank of each ndarray, and any other argument's type."""
    return make_builtin(_build_signature, np.ndarray)
