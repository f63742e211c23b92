"""Observes which calls of a patched ufunc reach NumPy's own loop."""

import ctypes
from contextlib import contextmanager

from jitgemm.interop.numpy.matmul_loop import LOOP_TABLE

_LoopFunction = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)


@contextmanager
def record_numpy_loop_calls():
    """Yield a list that receives the batch size of each such call. NumPy must be patched."""
    calls = []

    def wrap_loop(address):
        def run_loop(args, dimensions, steps, data):
            calls.append(ctypes.c_int64.from_address(dimensions).value)
            _LoopFunction(address)(args, dimensions, steps, data)

        return _LoopFunction(run_loop)

    replacements = [(x, x.numpy_function, wrap_loop(x.numpy_function)) for x in LOOP_TABLE.loops if x.numpy_function]
    for loop, _, wrapper in replacements:
        loop.numpy_function = ctypes.cast(wrapper, ctypes.c_void_p).value
    try:
        yield calls
    finally:
        for loop, address, _ in replacements:
            loop.numpy_function = address
