"""Measurement of memory allocation."""

import re
import tracemalloc
from pathlib import Path


def measure_peak_bytes(call):
    """Return the peak bytes that Python and NumPy allocate during `call()`, after one warm-up call."""
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def read_resident_bytes(field="VmRSS"):
    """Linux only. Unlike tracemalloc, this counts what compiled code allocates."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def measure_peak_resident_growth(call):
    """Return how many bytes `call()` adds to the process's peak resident memory. Use it in a new process."""
    initial_bytes = read_resident_bytes("VmHWM")
    call()
    return read_resident_bytes("VmHWM") - initial_bytes
