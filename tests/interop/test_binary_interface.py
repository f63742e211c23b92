"""What the machine code of a function that was cached with jitgemm 0.1 does, written out with its literal values."""

import ctypes

import numpy as np
from llvmlite import binding

import jitgemm  # noqa: F401  defines the symbol

ARRAY_WORDS = 3 + 2 * 64  # data, ndim, itemsize, shape, strides


def test_first_interface_still_runs():
    type_code = ctypes.c_int64(int.from_bytes(b"ddddd\1"))  # float64 operands, result, out and c; "relu"
    resolve = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_int64))(binding.address_of_symbol("jitgemm_resolve_1"))
    resolve(type_code)
    table_address = type_code.value
    submit = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(ctypes.c_int64.from_address(table_address).value)

    a, b, c, out = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(4, 3), np.ones(4), np.empty((2, 4))
    request = np.zeros(8 + 4 * ARRAY_WORDS, np.int64)
    request[:2] = table_address, 2 | 4 | 8 | 32  # HAS_C, SCALES, READS_C, TRANSPOSE_B
    request.view(float)[[2, 5]] = 2, -30  # alpha, beta
    for words, x in zip(request[8:].reshape(4, -1), (a, b, c, out), strict=True):
        words[: 3 + x.ndim], words[67 : 67 + x.ndim] = (x.ctypes.data, x.ndim, x.itemsize, *x.shape), x.strides
    assert submit(request.ctypes.data) == 0
    np.testing.assert_array_equal(out, np.maximum(2 * a @ b.T - 30, 0))
    request[1] &= ~32
    assert submit(request.ctypes.data) == 1  # BAD_SHAPES
