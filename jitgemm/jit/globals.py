"""Process-wide structs that compiled code finds by symbol name, so that cached machine code holds no address."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llvmlite import binding

from jitgemm.jit.compiler import KernelSpec, WordFunction, jitable, load_function
from jitgemm.jit.intrinsics import declare_symbol, store_release
from jitgemm.jit.pointers import cast_to_struct
from jitgemm.jit.structs import Struct, get_field_offset
from jitgemm.targets import CACHE_LINE_BYTES

S = TypeVar("S", bound=Struct)


def make_immortal(owner: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def define_global(name: str, struct_type: type[S]) -> tuple[S, Callable[[], S]]:
    """Return a zeroed struct for Python, and the `jitable` function that returns it to compiled code.

    Its pages take no memory until they are written. It is never freed: worker threads may outlive the interpreter.
    """
    memory = np.zeros(ctypes.sizeof(struct_type) + CACHE_LINE_BYTES, np.uint8)
    make_immortal(memory)
    address = memory.ctypes.data + -memory.ctypes.data % CACHE_LINE_BYTES
    binding.add_symbol(name, address)
    get_symbol_address = declare_symbol(name)

    @jitable
    def get_global() -> S:
        return cast_to_struct(struct_type, get_symbol_address())

    return struct_type.from_address(address), get_global


class _Publication(Struct):
    address: int
    value: int


@jitable
def _store_publication(address: int) -> int:
    publication = cast_to_struct(_Publication, address)
    store_release(publication.address, publication.value)
    return 0


def publish_field(struct: Struct, name: str, value: int) -> None:
    """Set a field with release ordering, for compiled code that reads it with `load_acquire` and without the GIL."""
    publication = _Publication(ctypes.addressof(struct) + get_field_offset(type(struct), name), value)
    WordFunction(load_function(KernelSpec(_store_publication)))(ctypes.addressof(publication))
