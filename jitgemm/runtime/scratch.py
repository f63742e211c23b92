"""Scratch memory. Idle buffers wait in a pool, so that a call takes no page faults for them."""

from __future__ import annotations

import ctypes
import sys
from enum import IntEnum

from jitgemm.jit.compiler import jitable
from jitgemm.jit.intrinsics import atomic_exchange, bind_function, load_word, store_word
from jitgemm.jit.pointers import get_field_address
from jitgemm.runtime.state import MAX_THREADS, get_state
from jitgemm.targets import CACHE_LINE_BYTES

# LLVM searches all loaded libraries at each link. On Windows it could take `malloc` and `free` from different runtimes.
_C_RUNTIME = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
malloc = bind_function("malloc", ctypes.cast(_C_RUNTIME.malloc, ctypes.c_void_p).value)
free = bind_function("free", ctypes.cast(_C_RUNTIME.free, ctypes.c_void_p).value)
_MARGIN_BYTES = 256  # holds the header, and lets a vector load start before the buffer or end after it
_CAPACITY_OFFSET, _ALLOCATION_OFFSET = -128, -120  # header fields
_MAX_IDLE_BYTES = 16 << 20  # a larger buffer is freed on release


class ScratchSlot(IntEnum):
    """The first pool slot for each use of scratch that can be live at once. A thread adds its worker index."""

    PACKING = 0
    PARTIAL_SUMS = MAX_THREADS
    INTERMEDIATES = 2 * MAX_THREADS


@jitable
def acquire_scratch(slot: int, size: int) -> int:
    """Return a 64-byte-aligned buffer of at least `size` bytes, or 0 if memory is exhausted."""
    buffer = atomic_exchange(get_field_address(get_state().idle_scratch[slot], "buffer"), 0)
    if buffer != 0:
        if load_word(buffer + _CAPACITY_OFFSET) >= size:
            return buffer
        free(load_word(buffer + _ALLOCATION_OFFSET))
    allocation = malloc(size + 2 * _MARGIN_BYTES)
    if allocation == 0:
        return 0
    buffer = allocation + _MARGIN_BYTES & -CACHE_LINE_BYTES
    store_word(buffer + _CAPACITY_OFFSET, size)
    store_word(buffer + _ALLOCATION_OFFSET, allocation)
    return buffer


@jitable
def release_scratch(slot: int, buffer: int) -> None:
    if load_word(buffer + _CAPACITY_OFFSET) <= _MAX_IDLE_BYTES:
        buffer = atomic_exchange(get_field_address(get_state().idle_scratch[slot], "buffer"), buffer)
    if buffer != 0:
        free(load_word(buffer + _ALLOCATION_OFFSET))
