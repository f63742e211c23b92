"""Test data for every kernel dtype, and copies of it in different memory layouts."""

import numpy as np
from ml_dtypes import bfloat16

HALF_DTYPES = [np.dtype(np.float16), np.dtype(bfloat16)]
FLOAT_DTYPES = [np.dtype(np.float32), np.dtype(np.float64), *HALF_DTYPES]
COMPLEX_DTYPES = [np.dtype(np.complex64), np.dtype(np.complex128)]
INTEGER_DTYPES = [np.dtype(f"{kind}{size}") for size in (1, 2, 4, 8) for kind in "iu"]
KERNEL_DTYPES = [*FLOAT_DTYPES, *COMPLEX_DTYPES, *INTEGER_DTYPES, np.dtype(bool)]


def make_random_array(rng, shape, dtype=np.float32):
    """Return normally distributed floats, sparse bools, or full-range integers in which min and max are frequent."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.15)
    if dtype.kind in "iu":
        min_value, max_value, native_dtype = np.iinfo(dtype).min, np.iinfo(dtype).max, dtype.newbyteorder("=")
        values, selector = (
            rng.integers(min_value, max_value, shape, native_dtype, endpoint=True),
            rng.integers(0, 8, shape, np.uint8),
        )
        return np.where(selector == 0, min_value, np.where(selector == 1, max_value, values)).astype(dtype)
    values = rng.standard_normal(shape)
    return np.array(values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


def make_exact_array(rng, shape, dtype=np.float32):
    """Like `make_random_array`, but floats are small integers, so that every summation order is exact."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return make_random_array(rng, shape, dtype)
    real, imaginary = rng.integers(-5, 6, (2, *shape), np.int8)
    return np.array(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def make_poisoned_array(shape, dtype=np.float32):
    """Return an output array of NaN or 0x5B, which exposes elements that are read or left unwritten."""
    return np.full(shape, 0x5B if np.dtype(dtype).kind in "biu" else np.nan, dtype)


def assert_still_poisoned(out):
    assert out.tobytes() == make_poisoned_array(out.shape, out.dtype).tobytes()


def make_strided_copy(values, order=None, steps=None, padding=0):
    """Return a copy whose axes are stored in `order`, outermost first, with the slice step `steps[axis]` on each.

    The skipped elements, and `padding` more on each axis, are poisoned.
    """
    order = list(range(values.ndim) if order is None else order)
    steps = [1] * values.ndim if steps is None else steps
    buffer = make_poisoned_array([values.shape[axis] * abs(steps[axis]) + padding for axis in order], values.dtype)
    view = buffer.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view = view[(*map(slice, values.shape), ...)]
    view[...] = values
    return view


def make_offset_copy(values, offset_bytes):
    """Return a C-contiguous copy that starts `offset_bytes` after a cache line boundary."""
    memory = np.zeros(values.nbytes + 64 + offset_bytes, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, -memory.ctypes.data % 64 + offset_bytes)
    view[...] = values
    return view


def make_record_field_copy(values):
    """Return a copy whose strides are not multiples of the item size."""
    view = np.zeros(values.shape, [("tag", np.uint8), ("value", values.dtype)])["value"]
    view[...] = values
    return view


def make_byte_swapped_copy(values):
    return values.astype(values.dtype.newbyteorder())


def _make_transposed_copy(values):
    axes = list(range(values.ndim))
    return make_strided_copy(values, axes[:-2] + axes[:-3:-1])


# Each function returns a writable copy with the same shape, dtype and values.
LAYOUTS = {
    "contiguous": np.array,
    "transposed": _make_transposed_copy,
    "fortran": lambda x: make_strided_copy(x, reversed(range(x.ndim))),
    "batch-last": lambda x: make_strided_copy(x, np.roll(range(x.ndim), min(2, x.ndim)).astype(int)),
    "padded": lambda x: make_strided_copy(x, padding=3),
    "stepped": lambda x: make_strided_copy(x, steps=[2] * x.ndim),
    "reversed": lambda x: make_strided_copy(x, steps=[-1] * x.ndim),
    "unaligned": lambda x: make_offset_copy(x, 1),
    "records": make_record_field_copy,
}
