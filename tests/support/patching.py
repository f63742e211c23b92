"""Observes which calls of a patched ufunc reach NumPy's own loop."""

import ctypes
from contextlib import contextmanager

import pytest

from jitgemm import VectorizedFunction
from jitgemm.interop.numpy import linalg_kernels
from jitgemm.interop.numpy.ufunc_loop import LOOP_TABLE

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


@contextmanager
def record_factorizations():
    """Yield a list that receives the name of each gufunc of `np.linalg` that runs on our kernels."""
    names = []

    def record_and_call(kernel, *operands):
        names.append(kernel._gufunc.__name__)
        return VectorizedFunction.__call__(kernel, *operands)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linalg_kernels._GufuncKernel, "__call__", record_and_call)
        yield names
