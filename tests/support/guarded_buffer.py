"""A buffer between two guard pages, so that an out-of-bounds access causes a segmentation fault."""

import ctypes
import mmap
import sys

import numpy as np

CAPACITY_BYTES = 1 << 25
_PAGE_NOACCESS = 1


def _protect_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(*page, _PAGE_NOACCESS, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


class GuardedBuffer:
    """Stores one array at a time, of at most `CAPACITY_BYTES`."""

    def __init__(self):
        self._bytes = np.frombuffer(mmap.mmap(-1, CAPACITY_BYTES + 2 * mmap.PAGESIZE), np.uint8)
        for offset in (0, mmap.PAGESIZE + CAPACITY_BYTES):
            _protect_page(self._bytes.ctypes.data + offset)

    def store(self, array, *, at_end):
        """Return a copy with the same strides, whose last byte (if `at_end`) or first byte adjoins a guard page."""
        start_address, end_address = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        assert end_address - start_address <= CAPACITY_BYTES
        offset = (
            mmap.PAGESIZE
            + (CAPACITY_BYTES - (end_address - start_address)) * at_end
            + array.ctypes.data
            - start_address
        )
        view = np.ndarray(array.shape, array.dtype, self._bytes, offset, array.strides)
        view[...] = array
        return view
