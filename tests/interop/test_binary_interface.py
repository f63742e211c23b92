"""What the machine code of a function that was cached with jitgemm 0.2.0 does, written out with its literal values."""

import ctypes
import importlib

import numpy as np
import pytest

from jitgemm.interop.overloads import ShapeError
from jitgemm.interop.resolver import ResolutionError, resolve_call, resolve_chain_types, resolve_type_code
from jitgemm.interop.vector_overloads import VectorShapeError

ARRAY_WORDS = 3 + 2 * 64  # data, ndim, itemsize, shape, strides


def submit(request):
    function_address = ctypes.c_int64.from_address(int(request[0])).value
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(function_address)(request.ctypes.data)


def store_arrays(all_words, arrays):
    for words, x in zip(all_words.reshape(-1, ARRAY_WORDS), arrays, strict=True):
        words[: 3 + x.ndim], words[67 : 67 + x.ndim] = (x.ctypes.data, x.ndim, x.itemsize, *x.shape), x.strides


def test_layout_of_request():
    table_address = resolve_type_code(int.from_bytes(b"ddddd\1"))  # float64 operands, result, out and c; "relu"
    a, b, c, out = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(4, 3), np.ones(4), np.empty((2, 4))
    request = np.zeros(8 + 4 * ARRAY_WORDS, np.int64)
    request[:2] = table_address, 2 | 4 | 8 | 32  # HAS_C, SCALES, READS_C, TRANSPOSE_B
    request.view(float)[[2, 5]] = 2, -30  # alpha, beta
    store_arrays(request[8:], (a, b, c, out))
    assert submit(request) == 0
    np.testing.assert_array_equal(out, np.maximum(2 * a @ b.T - 30, 0))
    request[1] &= ~32
    assert submit(request) == 1  # BAD_SHAPES


@pytest.mark.parametrize(
    ("resolve", "encoded"),
    [
        (resolve_chain_types, '[null, [2, 2], ["d", "d"], "d", "d", "d", true]'),
        (resolve_call, '["multi_dot", {"arrays": [["d", 2], ["d", 2]], "c": [["d", 1]], "out": [["d", 2]]}, {}, {}]'),
    ],
)
def test_layout_of_chain_request(resolve, encoded):
    a, b, c, out = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4), np.ones(4), np.empty((2, 4))
    inputs, request = np.zeros(2 * ARRAY_WORDS, np.int64), np.zeros(4 + 2 * ARRAY_WORDS, np.int64)
    store_arrays(inputs, (a, b))
    request[:3] = resolve(encoded), 1, inputs.ctypes.data  # SHAPE_ONLY
    store_arrays(request[4:], (c, out[:0, :0]))
    assert submit(request) == 0
    assert request[4 + ARRAY_WORDS + 3 :][:2].tolist() == [2, 4]

    store_arrays(request[4:], (c, out))
    for flags in (64, 0):  # NEW_OUT, and the caller's `out`
        request[1], out[...] = flags, 0
        assert submit(request) == 0
        np.testing.assert_array_equal(out, a @ b + c)

    store_arrays(inputs, (a, a))
    assert submit(request) != 0
    with pytest.raises(ValueError, match="K is 3 in the first and 2 in the second"):
        raise ResolutionError(int(request[3]))


@pytest.mark.parametrize("name", ["overloads", "vector_overloads", "chain_overloads", "resolver", "numba.overloads"])
def test_modules_that_numba_imports_to_load_a_cached_caller(name):
    importlib.import_module(f"jitgemm.interop.{name}")


def test_exceptions_take_their_arguments():
    with pytest.raises(ValueError, match="K is 3 in a and 4 in b"):
        raise ShapeError((2, 3), (4, 5), (), (2, 5), (40, 8), 0)
    with pytest.raises(ValueError, match="matvec cannot multiply"):
        raise VectorShapeError("matvec", (2, 3), (4,), -1)
    with pytest.raises(ValueError, match="overlaps itself"):
        raise VectorShapeError("matvec", (2, 3), (3,), -1, ((2,), (0,), 8))
